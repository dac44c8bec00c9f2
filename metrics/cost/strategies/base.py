"""What a strategy is: a way to turn costs and scores into one number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from lightmeter import naming
from lightmeter.metrics.cost.algebra.formula import Values
from lightmeter.metrics.cost.pricing import Pricing
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.maths import Array
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.statistics import Statistic


class Setting(NamedTuple):
    """What a strategy is applied to: a compiled matrix, and how scores are read."""

    pricing: Pricing
    reader: Reader
    from_logits: bool


@dataclass(frozen=True)
class Strategy(naming.Spellchecked):
    """The base of all strategies. A negated twin only sets `negated`."""

    goal: ClassVar[Direction] = Direction.MAXIMIZE  # before any negation
    negated: ClassVar[bool] = False
    takes_probabilities: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The class's name in spaced lower case."""
        return naming.snake_case(type(self).__name__).replace("_", " ")

    @property
    def direction(self) -> Direction:
        """Which way its value gets better."""
        is_higher = (self.goal is Direction.MAXIMIZE) != self.negated
        return Direction.MAXIMIZE if is_higher else Direction.MINIMIZE

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        """What to gather from each batch, besides the means of the parameters."""
        raise NotImplementedError

    def value(self, pricing: Pricing, means: Values, *summaries: Any, **_: Any) -> Array:
        """The value per lane, before any negation."""
        raise NotImplementedError

    def check(self, given: Mapping[str, Any]) -> None:
        """Raise `ValueError` for a wrong keyword of the strategy's own."""

    def rate(self, setting: Setting, cells: Cells, means: Values, *summaries: Any, **_: Any) -> Any:
        """The share of each lane that is best acted on."""
        raise NotImplementedError(
            f"{type(self).__name__} judges the whole ranking, so it has no best rate or threshold. "
            "EmpiricalMaxProfit gives them for the same costs."
        )

    def threshold(self, setting: Setting, cells: Cells) -> Any:
        """The threshold that follows from the costs alone; None if it follows from the rate."""
        return None

    def for_training(self) -> "Strategy":
        """The strategy whose value is the loss."""
        raise TypeError(
            f"{type(self).__name__} has no gradient. Cost, Profit, LogCost, Savings, MaxProfit and "
            "MinCost do."
        )
