"""What is known of a monitor's keys before they have values."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from lightmeter import naming
from lightmeter.callbacks.monitor.keys import MOVED, Results, direction_of
from lightmeter.loggers.headlines import headline_of
from lightmeter.metrics import Direction
from lightmeter.metrics.snapshot import Member


class Meaning(NamedTuple):
    """What a key is."""

    stage: str
    is_step: bool
    direction: Direction | None


class KnownKeys:
    """The keys of the loss, of each stage's members, and of the terms that have come so far."""

    def __init__(self, prefix: str, members: Mapping[str, Sequence[Member]]) -> None:
        self.prefix = prefix
        everywhere = {"/".join(m.name): m.metric for each in members.values() for m in each}
        if "loss" in everywhere:
            raise ValueError("The key 'loss' is the step's own. Give that metric another name.")
        # The keys, without their stage, of the metrics that are single numbers.
        self.names = ["loss", *(name for name, metric in everywhere.items() if not metric.is_count)]
        self._with_parts = {n for n, m in everywhere.items() if m.is_count or not m.has_lanes}
        heads = {member.head for each in members.values() for member in each}
        self._taken = {"loss", *everywhere, *("/".join([*head, "support"]) for head in heads)}
        self._directions = {
            stage: {"loss": Direction.MINIMIZE}
            | {"/".join(name): direction_of(metric) for _, name, metric in own}
            for stage, own in members.items()
        }
        self._terms: dict[str, dict[str, str]] = {stage: {} for stage in members}

    def of_terms(self, stage: str, terms: Iterable[str]) -> Mapping[str, str]:
        """The names that terms are logged under. One that is named like a metric makes way."""
        known = self._terms[stage]
        for term in {*terms}.difference(known, ["loss"]):
            stem = headline_of(term).removesuffix("_step")
            is_taken = stem in self._taken or stem.rpartition("/")[0] in self._with_parts
            known[term] = f"terms/{term}" if is_taken else term
        return known

    def suggestion(self, key: str) -> str:
        """A sentence that offers the keys nearest to this one."""
        keys = [
            f"{self.prefix}{stage}/{name}"
            for stage, names in self._directions.items()
            for name in (*names, *self._terms[stage].values())
        ]
        return naming.suggestion(key, keys)

    def look_up(
        self, key: str, loaders: Collection[str] | None = None, theirs: Collection[str] = ()
    ) -> Meaning | None:
        """What a key is, if it is a headline of this monitor's, or a part of one that is a dict.

        It may have the name of one of `loaders` in it; of any loader, while those are not known.
        It is no term's if it is among `theirs`, the module's own.
        """
        is_theirs = key in theirs
        key = key.removeprefix(MOVED) if key.startswith(MOVED + self.prefix) else key
        stage, _, name = key.removeprefix(self.prefix).partition("/")
        if not key.startswith(self.prefix) or stage not in self._directions:
            return None
        is_step = stage == "train" and name.endswith("_step")
        name = name.removesuffix("_step") if is_step else name
        if loaders is None:
            loaders = [name.partition("/")[0]]
        for rest in (name, *(name.removeprefix(f"{e}/") for e in loaders if stage != "train")):
            for own, direction in self._directions[stage].items():
                if rest == own or (rest.startswith(f"{own}/") and own in self._with_parts):
                    return Meaning(stage, is_step, direction)
            if rest in self._terms[stage].values() and not is_theirs:
                return Meaning(stage, is_step, None)
        return None

    def warn_of_unknown(self, shown: Iterable[str], results: Sequence[Results]) -> None:
        """Name a key for the progress bar that a stage's first values lack. It may be a term's."""
        for key in shown:
            is_due = key.startswith(f"{self.prefix}{results[0].stage}/") and "*" not in key
            if is_due and not self.look_up(key):
                hint = self.suggestion(key)
                warnings.warn(f"prog_bar has {key!r}, which is not logged. {hint}", stacklevel=1)
