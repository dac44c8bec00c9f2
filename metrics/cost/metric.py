"""A cost matrix and a strategy, as a metric."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import Self, Unpack

from lightmeter.metrics.cost.base import READING_OPTIONS, BaseMetric, ReadingOptions
from lightmeter.metrics.cost.gathering import OutcomeCosts, ParameterMeans, Priced, ThresholdCosts
from lightmeter.metrics.cost.matrix import CostMatrix
from lightmeter.metrics.cost.parameters import Parameters
from lightmeter.metrics.cost.strategies import StrategyName, as_strategy
from lightmeter.metrics.cost.strategies.base import Setting, Strategy
from lightmeter.metrics.cost.strategies.empirical import KeptGains
from lightmeter.metrics.cost.strategies.expected import DecisionCost, MeanCost
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.maths import Array
from lightmeter.metrics.statistics import Census, State, Statistic
from lightmeter.naming import AnySpelling


class CostMetric(BaseMetric):
    """What a binary model's scores are worth under a cost matrix, by one of the strategies.

    A direct call takes scikit-learn's order, `(y_true, y_score, **parameters)`.

    Shapes:
        `y_true` (N, ...) is 0 or 1, and `y_score` has the same shape. A parameter is one number, or
        has a value for each row or target.

    Args:
        matrix: A `CostMatrix`, which is copied, or a mapping of its keywords. It is required.
        strategy: How costs and scores become one number: a `Strategy`, its name, or `{name:
            {option: value}}`.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether to refuse two scores for one target.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.

    Example:
        >>> cost = CostMetric({"fp_cost": 1, "fn_cost": "loss", "defaults": {"loss": 4}}, "cost")
        >>> cost([1, 0], [0.75, 0.5]), cost([1, 0], [0.75, 0.5], loss=[8, 2])
        (0.75, 1.25)
        >>> cost.optimal_threshold([1, 0], [0.75, 0.5])
        0.2
    """

    OPTIONS = ("matrix", "strategy", *READING_OPTIONS)

    def __init__(
        self,
        matrix: CostMatrix | Mapping[str, Any] | None = None,
        strategy: Strategy
        | type[Strategy]
        | AnySpelling[StrategyName]
        | Mapping[str, Any] = "cost",
        **options: Unpack[ReadingOptions],
    ) -> None:
        if not isinstance(matrix, CostMatrix | Mapping):
            raise TypeError(
                "A cost metric needs `matrix`: a CostMatrix, or a mapping such as "
                f"{{'fp_cost': 1, 'fn_cost': 5}}. It was given {matrix!r}."
            )
        self._matrix = (
            CostMatrix(**matrix) if isinstance(matrix, Mapping) else copy.deepcopy(matrix)
        )
        self._pricing = self._matrix.compile()
        self._strategy = as_strategy(strategy)
        self.direction = self._strategy.direction
        super().__init__(self._strategy.name, **options)

    @property
    def matrix(self) -> CostMatrix:
        """A copy of its matrix, to build another metric from."""
        return copy.deepcopy(self._matrix)

    @property
    def strategy(self) -> Strategy:
        return self._strategy

    @property
    def parameter_names(self) -> set[str]:
        return set(self._pricing.parameters.keywords)

    @property
    def takes_probabilities(self) -> bool:
        return self._strategy.takes_probabilities and not self.from_logits

    def statistics_for(self, reader: Reader) -> Sequence[Statistic]:
        means = ParameterMeans(reader, self._pricing.parameters)
        return (means, *self._strategy.statistics(self._setting(reader)))

    def check_keywords(self, given: Mapping[str, Any]) -> None:
        self._pricing.check(given)
        self._strategy.check(given)

    def formula(self, *summaries: Any) -> Array:
        value = self._strategy.value(self._pricing, *summaries)
        return 0 - value if self._strategy.negated else value

    def rate(self, cells: Cells, *summaries: Any) -> Array:
        return self._strategy.rate(self._setting(self.reader), cells, *summaries)

    def rebuilt(
        self,
        parameters: Callable[[Parameters], Parameters] = lambda same: same,
        strategy: Callable[[Strategy], Strategy] = lambda same: same,
        **options: Any,
    ) -> Self:
        twin = super().rebuilt(**options)
        twin._pricing = replace(self._pricing, parameters=parameters(self._pricing.parameters))
        twin._strategy = strategy(self._strategy)
        twin.direction = twin._strategy.direction
        return twin

    def gains(self) -> Statistic:
        """The statistic of what acting on each row gains, from which a threshold is tuned."""
        return KeptGains(self.reader, self._pricing)

    def at_threshold(self, threshold: Any) -> Self:
        """The cost of deciding at a threshold, under this matrix."""
        return self.rebuilt(strategy=lambda _: DecisionCost(threshold))

    def threshold_costs(self) -> Statistic | None:
        """The statistic of its costs by threshold, if it prices rows and reads probabilities."""
        is_declared = self.from_logits or self.takes_probabilities
        if is_declared and any(isinstance(each, Priced) for each in self.statistics()):
            return ThresholdCosts(self.reader, self._pricing, self.from_logits)
        return None

    def outcome_costs(self) -> Statistic:
        """The statistic of what each outcome costs, for a metric that has `threshold_costs`."""
        return OutcomeCosts(self.reader, self._pricing)

    def guess_statistics(self) -> Sequence[Statistic]:
        means, first, *rest = self.statistics()
        if not isinstance(first, MeanCost) or first.logarithmic:
            return ()
        costs = ThresholdCosts(self.reader, self._pricing, self.from_logits)
        return Census(self.reader), means, costs, *rest

    def guesses(self, census: State, means: Any, costs: Array, *rest: Any) -> list[Array]:  # type: ignore[override]
        """Acting on everybody and on nobody, where the value is a formula of the mean cost."""
        return [self.evaluate(census, means, costs[:, end], *rest, by_task=True) for end in (0, -1)]

    def _threshold_of_costs(self, cells: Cells) -> Any:
        return self._strategy.threshold(self._setting(self.reader), cells)

    def _setting(self, reader: Reader) -> Setting:
        return Setting(self._pricing, reader, self.from_logits)

    def __repr__(self) -> str:
        return f"CostMetric({self._matrix!r}, {self._strategy!r}{self._shown_options()})"
