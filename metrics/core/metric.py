"""What every metric is: a statistic and a formula."""

import enum
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, get_origin

from lightmeter import naming
from lightmeter.metrics.core.head import Member
from lightmeter.metrics.core.plan import Plan
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.reading.shapes import Layout
from lightmeter.metrics.statistics.base import State, Statistic
from lightmeter.metrics.statistics.foreign import BatchMean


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
    def plan(self) -> Plan:
        """How a direct call is computed."""
        return Plan(self.members())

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
        """The value for this batch alone."""
        extras = self.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        return self.plan.call(inputs, targets, extras, self.tolerated_fault)[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "plan"}


class Metric(Measure, naming.Spellchecked):
    """The base of all metrics.

    A subclass with only `forward` is treated as a plain function: its running value is the mean of
    its batch values, weighted by rows. For an exact metric, subclass `ElementwiseMetric`, or give
    a `BinaryMetric`, `CategoricalMetric` or `RegressionMetric` a `statistic` and a `formula`.
    """

    alias: str  # the name it is logged under; by default the class's, in snake case
    direction: Direction | None = None
    is_count: ClassVar[bool] = False  # Counts are float64, which is exact up to 2**53.

    def __init_subclass__(cls) -> None:
        if "alias" not in vars(cls):
            cls.alias = naming.snake_case(cls.__name__)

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
        return self.formula(*summaries)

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
            for option in sorted(options, key=lambda option: bool(option.kw_only))
            if not option.kw_only or getattr(self, option.name) != option.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
