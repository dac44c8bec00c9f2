"""What a monitor measures, and what it calls the values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightmeter import naming
from lightmeter.callbacks.monitor.keys import MOVED, direction_of
from lightmeter.callbacks.monitor.logits import AssumedLogits
from lightmeter.callbacks.monitor.steps import HOOKS, Paths, Step, shifted
from lightmeter.callbacks.monitor.units import Units
from lightmeter.metrics import Direction
from lightmeter.metrics.snapshot import Member, Name, Snapshot

TRAINING_BYTES = 20 << 20  # of a head's scores, from which AUROC and AUPRC go on in bins


class Meaning(NamedTuple):
    """What is known of a key before it has a value."""

    stage: str
    is_step: bool
    direction: Direction | None


@dataclass
class Spec:
    """The part of a monitor that is the same in every loop."""

    members: list[Member]
    groups: Any
    classes: Mapping[Name, Sequence[str]]  # by head
    prefix: str
    given_paths: Mapping[str, Any]
    shift: int
    intervals: float | None
    by_epoch: bool
    logits: AssumedLogits
    units: dict[str, Units] = field(default_factory=dict)  # by stage

    def __post_init__(self) -> None:
        self.heads = [*dict.fromkeys(member.head for member in self.members)]
        self.empty = Snapshot.empty(
            self.members, self.groups, self.logits.statistics("train"), TRAINING_BYTES
        )
        names = [head[0] for head in self.heads if head]
        self.paths = Paths(self.given_paths, names, self.empty.keywords)
        self._directions = {
            "/".join(name): direction_of(metric) for _, name, metric in self.members
        }
        if "loss" in self._directions:
            raise ValueError("The key 'loss' is the step's own. Give that metric another name.")
        self._directions["loss"] = Direction.MINIMIZE
        self._with_parts = {
            "/".join(n) for _, n, m in self.members if m.is_count or not m.has_lanes
        }

    @property
    def names(self) -> list[str]:
        """The keys, without their stage, of the values that are single numbers."""
        return ["loss", *("/".join(name) for _, name, m in self.members if not m.is_count)]

    def metrics_of(self, head: Name) -> list[Any]:
        """A head's metrics."""
        return [member.metric for member in self.members if member.head == head]

    def read(self, stage: str, outputs: Any, batch: Any) -> Step:
        """A step's values, as the metrics take them."""
        step = self.paths.read(outputs, batch, stage)
        if self.shift:
            step = shifted(step, self.shift)
        return self.units[stage].restore(step) if stage in self.units else step

    def check(self, snapshot: Snapshot, stage: str, is_window: bool = False) -> None:
        """Raise for what shows only when the device is read, before any value is logged."""
        self.logits.check(snapshot, stage, is_window)
        for path in self.paths.into_module:
            path.check()

    def suggestion(self, key: str) -> str:
        """A sentence that offers the keys nearest to this one."""
        return naming.suggestion(key, [f"{self.prefix}{s}/{n}" for s in HOOKS for n in self.names])

    def look_up(self, key: str, loaders: Collection[str] | None = None) -> Meaning | None:
        """What a key is, if it is a headline of this monitor's, or a part of one that is a dict.

        It may have the name of one of `loaders` in it; of any loader, while those are not known.
        """
        key = key.removeprefix(MOVED) if key.startswith(MOVED + self.prefix) else key
        stage, _, name = key.removeprefix(self.prefix).partition("/")
        if not key.startswith(self.prefix) or stage not in HOOKS:
            return None
        is_step = stage == "train" and name.endswith("_step")
        name = name.removesuffix("_step") if is_step else name
        loaders = (
            [] if stage == "train" else [name.partition("/")[0]] if loaders is None else loaders
        )
        for rest in (name, *(name.removeprefix(f"{loader}/") for loader in loaders)):
            for own, direction in self._directions.items():
                if rest == own or (rest.startswith(f"{own}/") and own in self._with_parts):
                    return Meaning(stage, is_step, direction)
        return None
