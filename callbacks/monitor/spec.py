"""What a monitor measures, and what it calls the values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightmeter import naming
from lightmeter.callbacks.monitor.keys import direction_of
from lightmeter.callbacks.monitor.steps import HOOKS, Paths, Step, shifted
from lightmeter.callbacks.monitor.units import Units
from lightmeter.metrics import Direction
from lightmeter.metrics.maths import as_tensor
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
    units: dict[str, Units] = field(default_factory=dict)  # by stage

    def __post_init__(self) -> None:
        self.heads = [*dict.fromkeys(member.head for member in self.members)]
        self.empty = Snapshot.empty(self.members, self.groups, limit=TRAINING_BYTES)
        names = [head[0] for head in self.heads if head]
        self.paths = Paths(self.given_paths, names, self.empty.keywords)
        self._directions = {
            "/".join(name): direction_of(metric) for _, name, metric in self.members
        }
        if "loss" in self._directions:
            raise ValueError("The key 'loss' is the step's own. Give that metric another name.")
        self._directions["loss"] = Direction.MINIMIZE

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

    def doubts(self, step: Step) -> Iterator[tuple[Any, str]]:
        """Per head of logits, a warning, and on its device whether they look like probabilities."""
        for head in self.heads:
            metrics = [m for m in self.metrics_of(head) if getattr(m, "from_logits", False)]
            preds = step.preds[head[0]] if head else step.preds
            if metrics and preds is not None:
                yield (
                    _look_like_probabilities(preds, getattr(metrics[0], "class_dim", None)),
                    (f"Head {head[0]!r}: " if head else "")
                    + "The scores look like probabilities, but are read as logits. "
                    "If so, the values are wrong: return the logits, or set from_logits=False "
                    "(in a preset, callbacks.metrics.options.from_logits=false).",
                )

    def suggestion(self, key: str) -> str:
        """A sentence that offers the keys nearest to this one."""
        return naming.suggestion(key, [f"{self.prefix}{s}/{n}" for s in HOOKS for n in self.names])

    def look_up(self, key: str) -> Meaning | None:
        """What a key is, if it is a headline of this monitor's."""
        stage, _, name = key.removeprefix(self.prefix).partition("/")
        if not key.startswith(self.prefix) or stage not in HOOKS:
            return None
        is_step = stage == "train" and name.endswith("_step")
        name = name.removesuffix("_step") if is_step else name
        without_loader = name if stage == "train" else name.partition("/")[2]
        for candidate in (name, without_loader):
            if candidate in self._directions:
                return Meaning(stage, is_step, self._directions[candidate])
        return None


def _look_like_probabilities(preds: Any, class_dim: int | None) -> Any:
    scores = as_tensor(preds).detach()
    if scores.numel() < 8 or not scores.is_floating_point():
        return False
    low, high = scores.amin(), scores.amax()
    within = (low >= 0) & (high <= 1)
    if class_dim is None:  # An untrained model's logits may all be small, but then close together.
        return within & (high - low > 0.3)
    return within & ((scores.sum(class_dim) - 1).abs() < 0.02).all()
