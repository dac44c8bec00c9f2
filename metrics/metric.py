"""What every metric is: a statistic and a formula."""

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, get_origin

import numpy as np
from torch.utils._pytree import tree_map_only

from lightmeter import naming
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.snapshot import Member, Snapshot
from lightmeter.metrics.statistics import State, Statistic
from lightmeter.metrics.statistics.functions import BatchMean


class Direction(enum.Enum):
    """Which way a metric gets better. The value is the `mode` of Lightning's callbacks."""

    MAXIMIZE = "max"
    MINIMIZE = "min"


class Measure:
    """A metric, or a collection of them: something that scores a batch and keeps nothing."""

    tolerated_fault: ClassVar[str | None] = None  # by a direct call

    def members(self) -> Iterator[Member]:
        """The metrics in it, with where their inputs come from and their results go."""
        raise NotImplementedError

    @cached_property
    def _empty(self) -> Snapshot:
        return Snapshot.empty(self.members())

    def __call__(
        self,
        inputs: Any,
        targets: Any,
        mask: Any = None,
        sample_weight: Any = None,
        lt_mask: Any = None,
        gt_mask: Any = None,
        **extras: Any,
    ) -> Any:
        """The value for this batch alone.

        Args:
            inputs: The model's predictions, in the shape that the metric's class describes.
            targets: The true values. Those that are NaN are left out.
            mask: False where a row or a single target is to be left out.
            sample_weight: A weight for each row or target: 2 repeats it, and 0 drops it.
            lt_mask: For the bounded errors, true where a target is only an upper bound.
            gt_mask: For the bounded errors, true where a target is only a lower bound.
            **extras: Further keywords for the metrics that take them, such as costs.
        """
        extras = self._empty.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        return call(self._empty, inputs, targets, extras, self.tolerated_fault)[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_empty"}


def call(
    like: Snapshot,
    inputs: Any,
    targets: Any,
    extras: dict[str, Any],
    tolerated: str | None = None,
    differentiable: bool = False,
    is_kept: bool = False,
) -> tuple[Any, Snapshot]:
    """A batch's value and its snapshot. Wrong values raise, unless a look at them would wait."""
    snapshot, returned = like.of_batch(inputs, targets, extras, differentiable, is_kept)
    if snapshot.device is None or snapshot.device.type == "cpu":
        snapshot.check(tolerated)
    return snapshot.compute(returned, tolerated), snapshot


class Metric(Measure, naming.Spellchecked):
    """The base of all metrics. Call one for a batch's value, or accumulate it with `Running`.

    A subclass with only `forward` is treated as a plain function: its running value is the mean of
    its batch values, weighted by rows. For an exact metric, subclass `ElementwiseMetric`, or give a
    `BinaryMetric`, `CategoricalMetric` or `RegressionMetric` a `statistic` and a `formula`.

    Shapes:
        Inputs and targets have a row for each sample on their first axis, (N, ...). The rest is up
        to the subclass.
    """

    alias: str  # the name it is logged under; by default the class's, in snake case
    direction: Direction | None = None
    is_count: ClassVar[bool] = False  # Counts are float64, which is exact up to 2**53.
    has_lanes: ClassVar[bool] = False  # whether `evaluate` gives a value for each group
    may_round: ClassVar[bool] = False  # whether it can go on in bins, and has an `error_bound`
    is_built_in: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.is_built_in = cls.__module__.startswith("lightmeter.")
        cls.may_round = cls.may_round and cls.is_built_in
        if "alias" not in vars(cls):
            cls.alias = naming.snake_case(cls.__name__)

    @property
    def overall(self) -> Any:
        """Whose statistics and formulas give its value over many rows: by default, its own."""
        return self

    def forward(self, inputs: Any, targets: Any, **extras: Any) -> Any:
        """The value for one batch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs, targets).")

    def statistic(self) -> Statistic:
        """What to gather from each batch."""
        return BatchMean(None, self.forward)

    def statistics(self) -> Sequence[Statistic]:
        """All the statistics whose summaries `formula` takes, if there are several."""
        return (self.statistic(),)

    def formula(self, *summaries: Any, **_: Any) -> Any:
        """The value, from the statistic's summary."""
        return summaries[0]

    def check(self, batch: Batch, layout: Layout) -> None:
        """Raise `ValueError` for a batch that this metric cannot score, without reading values."""

    def evaluate(self, census: State, *summaries: Any) -> Any:
        """The value over everything that was gathered."""
        return self.applied(self.formula, summaries)

    def applied(self, formula: Callable[..., Any], summaries: Sequence[Any]) -> Any:
        """One of its formulas on some summaries. A user's is given tensors, which are its own."""
        if self.is_built_in:
            return formula(*summaries)
        device = arrays.device_of(summaries)
        value = formula(*arrays.map_arrays(lambda a: arrays.as_tensor(a).clone(), summaries))
        value = tree_map_only((int, float), lambda number: np.array(float(number)), value)
        if self.has_lanes:  # Its only lane may have lost its axis.
            value = arrays.map_arrays(lambda a: a if a.ndim else a.reshape(1), value)
        return arrays.moved(value, device)

    def members(self) -> Iterator[Member]:
        yield Member((), (), self)

    def state_settings(self) -> Any:
        """What a stored or merged state must share with it, if it runs code of your own.

        By default that is each plain attribute that the code reads. Return a dict to choose them.
        """
        return self

    def __repr__(self) -> str:
        fields = getattr(self, "option_fields", {}).values()
        options = [field for field in fields if get_origin(field.type) is not ClassVar]
        shown = [
            f"{option.name}={getattr(self, option.name)!r}"
            for option in sorted(options, key=lambda option: not option.repr)
            if option.repr or getattr(self, option.name) != option.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
