"""What a monitor measures, and what it calls the values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightmeter import naming
from lightmeter.callbacks.monitor import keys
from lightmeter.callbacks.monitor.meters import Meter
from lightmeter.callbacks.monitor.pairings import Key
from lightmeter.callbacks.monitor.step_reader import Step, StepReader, shifted
from lightmeter.callbacks.monitor.units import Units
from lightmeter.metrics import Direction, MetricStack, MultiHeadMetric, Running, arrays
from lightmeter.metrics.core.head import Member, Path
from lightmeter.metrics.core.probe import Members


@dataclass
class Gauge:
    """The part of a monitor that is the same in every loop."""

    stacks: dict[Path, MetricStack]
    groups: Any
    classes: Mapping[Path, Sequence[str]]
    prefix: str
    paths: Mapping[str, Any]
    shift: int
    units: dict[str, Units] = field(default_factory=dict)  # by stage

    def __post_init__(self) -> None:
        self.heads = [route[0] for route in self.stacks if route]
        by_head = {route[0]: stack for route, stack in self.stacks.items() if route}
        measure = MultiHeadMetric(**by_head) if by_head else self.stacks[()]
        self.empty = Meter(Running(measure, self.groups))
        plan = self.empty.metrics.plan
        self.reader = StepReader(self.paths, self.heads, plan)
        self.members = plan.members
        self._directions = {
            "/".join(path): keys.direction_of(metric) for _, path, metric in self.members
        }
        if "loss" in self._directions:
            raise ValueError("The key 'loss' is the step's own. Give that metric another name.")
        self._directions["loss"] = Direction.MINIMIZE

    @property
    def names(self) -> list[str]:
        """The keys, without their stage, of the values that are single numbers."""
        return ["loss", *("/".join(path) for _, path, m in self.members if not m.is_count)]

    def meter(self, extra: Sequence[Member] = ()) -> Meter:
        """An empty meter, with further members if there are any."""
        if not extra:
            return self.empty.fresh()
        return Meter(Running(Members([*self.members, *extra]), self.groups))

    def read(self, stage: str, outputs: Any, batch: Any) -> Step:
        """A step's values, ready for a meter."""
        step = self.reader.read(outputs, batch, HOOKS[stage])
        if self.shift:
            step = shifted(step, self.shift)
        return self.units[stage].restore(step) if stage in self.units else step

    def results(
        self,
        meter: Meter,
        stage: str,
        loader: str | None = None,
        intervals: Mapping[Path, tuple[float, float]] | None = None,
    ) -> keys.Results:
        """An epoch's values under their keys."""
        stem = f"{self.prefix}{stage}/" + ("" if loader is None else f"{loader}/")
        return keys.epoch_results(meter, stage, stem, self.classes, intervals or {})

    def doubts(self, step: Step) -> Iterator[tuple[Any, str]]:
        """Per head of logits, a warning, and on its device whether they look like probabilities."""
        for head in self.empty.metrics.plan.heads:
            metrics = [m.metric for m in head.members if getattr(m.metric, "from_logits", False)]
            if metrics and (own := head.select(step.preds, step.targets, {})):
                yield (
                    _look_like_probabilities(own[0], getattr(metrics[0], "class_dim", None)),
                    f"{head.prefix}The scores look like probabilities, but are read as logits. "
                    "If so, the values are wrong: return the logits, or set from_logits=False "
                    "(in a preset, callbacks.metrics.options.from_logits=false).",
                )

    def nothing_returned(self, stage: str) -> ValueError:
        """The error for an epoch in which every step returned None."""
        hook = HOOKS[stage]
        sought = " and ".join(self.reader.paths_into_outputs)
        return ValueError(
            f"{hook} returned None for every batch, so there is no {sought}. "
            f"{self.reader.advice(hook)}"
        )

    def suggestion(self, key: str) -> str:
        """A sentence that offers the keys nearest to this one."""
        return naming.suggestion(key, [f"{self.prefix}{s}/{n}" for s in HOOKS for n in self.names])

    def look_up(self, key: str) -> Key | None:
        """What a key is, if it is a headline of this monitor's."""
        stage, _, name = key.removeprefix(self.prefix).partition("/")
        if not key.startswith(self.prefix) or stage not in HOOKS:
            return None
        is_step = stage == "train" and name.endswith("_step")
        name = name.removesuffix("_step") if is_step else name
        without_loader = name if stage == "train" else name.partition("/")[2]
        for candidate in (name, without_loader):
            if candidate in self._directions:
                return Key(stage, is_step, self._directions[candidate])
        return None


def _look_like_probabilities(preds: Any, class_dim: int | None) -> Any:
    scores = arrays.as_tensor(preds).detach()
    if scores.numel() < 8 or not scores.is_floating_point():
        return False
    low, high = scores.aminmax()
    within = (low >= 0) & (high <= 1)
    if class_dim is None:  # An untrained model's logits may all be small, but then close together.
        return within & (high - low > 0.3)
    return within & ((scores.sum(class_dim) - 1).abs() < 0.02).all()


HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
