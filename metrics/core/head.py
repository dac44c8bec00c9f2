"""The metrics that read one pair of inputs and targets, and the passes they share."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from lightmeter.metrics import arrays
from lightmeter.metrics.reading.batch import Batch, signature
from lightmeter.metrics.reading.readers import FAULTS, Reader
from lightmeter.metrics.reading.shapes import Layout
from lightmeter.metrics.statistics.base import State, Statistic
from lightmeter.metrics.storage.keys import Key
from lightmeter.metrics.storage.settings import Settings, settings_of

if TYPE_CHECKING:
    from lightmeter.metrics.core.metric import Metric

Path: TypeAlias = tuple[str, ...]
Arguments: TypeAlias = tuple[Any, Any, dict[str, Any]]  # inputs, targets and keywords
States: TypeAlias = dict[str, State]  # by the key of a statistic

_CELLS_AT_ONCE = 1 << 19  # On the CPU, so temporaries stay in the cache; half if with classes.


class Member(NamedTuple):
    """A metric, the keys that lead to its inputs, and the keys that lead to its result."""

    route: Path
    path: Path
    metric: "Metric"

    @property
    def name(self) -> str:
        """What a message calls it."""
        return "/".join(self.path) or self.metric.alias


@dataclass(frozen=True)
class Census(Statistic):
    """What a reader met in its cells: their weight, NaN predictions and wrong values."""

    reads_scores = False
    cellwise = True

    def stored_key(self) -> Key:
        return Key("census")

    @property
    def faults(self) -> Mapping[str, str]:
        return FAULTS

    def from_batch(self, cells: Any) -> State:
        if self.reader is not None:
            return dict(cells.census)
        return {"doubles": 1} if arrays.is_double(cells.inputs) else {}


@dataclass
class Pass:
    """One reading of a batch, and the statistics that it feeds. The first is its census."""

    reader: Reader | None
    statistics: dict[str, Statistic] = field(default_factory=dict)
    metrics: list["Metric"] = field(default_factory=list)

    @cached_property
    def pools_cells(self) -> bool:
        """Whether it would make the same of the cells if they all stood in one column."""
        reader = self.reader
        if reader is None or reader.tasks or reader.column_weights:
            return False
        has_classes_last = getattr(reader, "class_dim", -1) == -1
        return has_classes_last and all(each.cellwise for each in self.statistics.values())


class Head:
    """Turns batches into states, and states into values, for members with the same route."""

    def __init__(self, members: Sequence[Member], groups: int | None) -> None:
        self.route = members[0].route
        self.members = members
        self.name = "/".join(self.route)
        wanted = [_statistics(member.metric, groups) for member in members]
        keys: dict[Statistic, str] = {}
        self.owners: dict[str, Member] = {}  # of the statistics that run a user's code
        # In the order of their names, so that the order of the members changes no key.
        for member, lists in sorted(zip(members, wanted, strict=True), key=lambda p: p[0].path):
            for statistic in (each for own in lists for each in own if each not in keys):
                keys[statistic] = self._key(statistic, member, keys.values())
        # Per member, the keys of its census and its statistics: overall, and by group.
        self.needs = [tuple(keys[each] for each in overall) for overall, _ in wanted]
        self.grouped_needs = [tuple(keys[each] for each in grouped) for _, grouped in wanted]
        self.statistics: dict[str, Statistic] = {}
        passes: dict[Reader | None, Pass] = {}
        for member, lists in zip(members, wanted, strict=True):
            for statistics in filter(None, lists):
                for each in statistics:
                    shared = passes.setdefault(each.reader, Pass(each.reader))
                    shared.statistics[keys[each]] = self.statistics[keys[each]] = each
                passes[statistics[0].reader].metrics.append(member.metric)
        self._faults = {name: s.faults for name, s in self.statistics.items() if s.faults}
        self._last_checked: tuple[Any, bool] = None, False
        self.eager = [p for p in passes.values() if p.reader is None or p.reader.eager]
        self.deferrable = [p for p in passes.values() if p.reader and not p.reader.eager]
        declared = (s.keywords or () for p in self.deferrable for s in p.statistics.values())
        self.keywords = {"mask", "sample_weight", *(["groups"] if groups else [])}.union(*declared)

    def _key(self, statistic: Statistic, member: Member, taken: Collection[str]) -> str:
        declared = statistic.stored_key()
        key = declared.text()
        if statistic.reader is not None:
            key += f" of {statistic.reader.stored_key().text()}"
        if declared.is_custom:
            key += f" for {json.dumps('/'.join(member.path))}"
        while key in taken:  # They differ only in what they check, or are one member's.
            key += " again"
        if declared.is_custom:
            self.owners[key] = member
        return key

    def settings(self) -> dict[str, Settings]:
        """For each statistic that runs a user's code, its metric's settings as they are now."""
        return {key: settings_of(own.metric) for key, own in self.owners.items()}

    def select(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Arguments | None:
        """This head's part of a call; None if its inputs or targets are None."""
        for key in self.route:
            inputs, targets = _entry("inputs", inputs, key), _entry("targets", targets, key)
            if inputs is None or targets is None:
                return None
        return inputs, targets, self.own_keywords(extras) if extras else extras

    def own_keywords(self, extras: dict[str, Any]) -> dict[str, Any]:
        """The keywords that all heads share, and this head's entries of those given by head."""
        for key in self.route:
            chosen = {k: v.get(key) if isinstance(v, Mapping) else v for k, v in extras.items()}
            extras = {name: value for name, value in chosen.items() if value is not None}
        return extras

    def check(self, batch: Batch, passes: Sequence[Pass]) -> list[Layout]:
        """Each pass's layout of a batch of tensors, after raising for any wrong shape."""
        layouts = []
        try:
            for shared in passes:
                assert shared.reader is not None
                layouts.append(shared.reader.check(batch))
                for metric in shared.metrics:
                    metric.check(batch, layouts[-1])
        except ValueError as error:
            raise ValueError(f"{self.prefix}{error}") from None
        return layouts

    def row_axes(self, batch: Batch, layouts: Sequence[Layout]) -> int:
        """How many of a batch's first axes may be split up, or joined to others' as one.

        Where cells are pooled that is all of the targets', so sequences of any length join.
        """
        pooled = all(shared.pools_cells for shared in self.deferrable)
        for axes in (batch.targets.ndim if pooled else 1, 1):
            class_axes = (layout.class_axis for layout in layouts if layout.class_axis is not None)
            if batch.is_aligned(axes) and min(class_axes, default=axes) >= axes:
                return int(axes)
        return 0

    def summarise(self, batch: Batch) -> States:
        """The states of every statistic for a batch as the caller passed it."""
        states = self.summarise_eagerly(batch) if self.eager else {}
        if self.deferrable:
            tensors = batch.as_tensors(self.keywords)
            form = signature(tensors.inputs, tensors.targets, tensors.extras)
            last, divisible = self._last_checked
            if form != last:
                divisible = self.row_axes(tensors, self.check(tensors, self.deferrable)) > 0
                self._last_checked = form, divisible
            states.update(self.summarise_checked(tensors, divisible))
        return states

    def summarise_eagerly(self, batch: Batch) -> States:
        """The states of the statistics that run a user's code."""
        states: States = {}
        for shared in self.eager:
            own = batch
            if shared.reader is not None:
                checked = batch.as_tensors(self.keywords)
                self.check(checked, [shared])
                own = replace(checked, extras={**batch.extras, **checked.extras})
            states.update(_run(own, [shared]))
        return states

    def summarise_checked(self, batch: Batch, divisible: bool) -> States:
        """The states of the other statistics, for tensors that passed `check`."""
        if not divisible or not batch.inputs.is_cpu:
            return _run(batch, self.deferrable)
        size = min(batch.inputs.numel(), 2 * batch.targets.numel())
        if size <= _CELLS_AT_ONCE:
            return _run(batch, self.deferrable)
        states: States = {}
        for part in batch.split(math.ceil(len(batch.targets) / math.ceil(size / _CELLS_AT_ONCE))):
            states = self.merge(states, _run(part, self.deferrable))
        return states

    @arrays.quietly()
    def merge(self, first: States, second: States) -> States:
        """The states of two disjoint sets of rows together."""
        merged = {**first, **second}
        for name in first.keys() & second.keys():
            merged[name] = self.statistics[name].merge(first[name], second[name])
        return merged

    def faults(self, states: States, tolerated: str | None = None) -> list[tuple[Any, str]]:
        """Each count of wrong values that may be above 0, with its explanation."""
        found = []
        for name, faults in self._faults.items():
            for entry in states.get(name, ()):
                if entry in faults and entry != tolerated:
                    found.append((states[name][entry], faults[entry]))
        return found

    def raise_faults(self, states: States, tolerated: str | None = None) -> None:
        """Raise `ValueError` if a wrong value was counted. This reads the counts."""
        for count, explanation in self.faults(states, tolerated):
            if count:
                raise ValueError(f"{self.prefix}{int(count)} {explanation}")

    @cached_property
    def reads_scores(self) -> bool:
        """Whether anything that may be deferred needs more of a cell than its best class."""
        return any(
            getattr(shared.reader, "probabilities", True) or statistic.reads_scores
            for shared in self.deferrable
            for statistic in shared.statistics.values()
        )

    @property
    def prefix(self) -> str:
        """How a message about this head starts."""
        return f"Head {self.name!r}: " if self.route else ""


class Summaries:
    """Finishes each of a head's states on first use, for all the formulas that need it."""

    def __init__(self, head: Head, states: States) -> None:
        self._statistics = head.statistics
        self._states = states
        self._finished: dict[str, Any] = {}

    def __call__(self, names: Sequence[str]) -> list[Any] | None:
        """The summaries with these names; None if there are no names, or one was not gathered."""
        finished, found = self._finished, []
        for name in names:
            if name not in finished:
                if name not in self._states:
                    return None
                finished[name] = self._statistics[name].finish(self._states[name])
            found.append(finished[name])
        return found or None


def _statistics(metric: "Metric", groups: int | None) -> tuple[list[Any], list[Any]]:
    """What a metric gathers overall and by group, each after its census."""
    own: Sequence[Any] = metric.statistics()
    overall: list[Any] = [Census(own[0].reader), *own]
    if not (groups and hasattr(metric, "by_group")):
        return overall, []
    return overall, [replace(each, reader=replace(each.reader, groups=groups)) for each in overall]


@arrays.quietly()
def _run(batch: Batch, passes: Sequence[Pass]) -> States:
    states: States = {}
    for shared in passes:
        cells = batch if shared.reader is None else shared.reader.read(batch)
        for name, statistic in shared.statistics.items():
            states[name] = statistic.from_batch(cells)
    return states


def _entry(name: str, values: Any, head: str) -> Any:
    if not hasattr(values, "keys"):
        raise TypeError(
            f"With heads, {name} must be a mapping such as {{{head!r}: ...}}, "
            f"not a {type(values).__name__}."
        )
    try:
        return values[head]
    except KeyError:
        raise KeyError(
            f"The {name} have no head {head!r}, only {list(values.keys())}. Add it, as None if "
            "this batch has nothing for it."
        ) from None
