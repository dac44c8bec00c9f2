"""Weighted sums of cost metrics, for uncertainty that no one distribution describes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self, Unpack

from lightmeter.metrics.binary import BinaryMetric
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.algebra.formula import Formula, Values
from lightmeter.metrics.cost.base import READING_OPTIONS, BaseMetric, ReadingOptions
from lightmeter.metrics.cost.gathering import ParameterMeans, count_unless, total, values_of
from lightmeter.metrics.cost.parameters import Parameters, Rule, constraint, numbers, refuse_unknown
from lightmeter.metrics.cost.strategies.base import Strategy
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.maths import Array, where
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.statistics import State, Statistic

_SLACK = 1e-6  # for weights that were typed with a few digits, or computed in float32
_WEIGHT_RULE = "A mixture's weights must be 0 or more, and sum to 1"


class MixtureComponent:
    """One term of a `MixtureMetric`.

    Args:
        weight: A number, arithmetic on parameters ("1 - p"), or a function of their dict.
        metric: A `CostMetric` or another `MixtureMetric`.
        parameters: Numbers for the metric's parameters, which override the caller's.
    """

    def __init__(
        self, weight: Any, metric: BaseMetric, parameters: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(metric, BaseMetric):
            raise TypeError(f"A component needs a CostMetric or a MixtureMetric, not {metric!r}.")
        self.weight, self.metric, self.parameters = weight, metric, numbers(parameters)
        refuse_unknown("A component's value", self.parameters, metric.parameter_names)

    def __repr__(self) -> str:
        return f"MixtureComponent({self.weight!r}, {self.metric!r}, {self.parameters})"


def _are_shares(weights: Sequence[Any]) -> Any:
    holds = abs(sum(weights) - 1) <= _SLACK
    for weight in weights:
        holds = holds & (weight >= -_SLACK)
    return holds


@dataclass(frozen=True)
class MeanWeights(Statistic):
    """The mean weight of each component."""

    parameters: Parameters
    weights: tuple[Rule, ...]

    cellwise = True

    def stored_key(self) -> Key:
        options = self.parameters.key_options | {"weights": self.weights}
        return Key("mixture_weights", options, any(each.names is None for each in self.weights))

    @property
    def keywords(self) -> Collection[str]:
        return self.parameters.keywords

    @property
    def faults(self) -> Mapping[str, str]:
        return {"bad_shares": f"rows have wrong weights. {_WEIGHT_RULE}."}

    def from_batch(self, cells: Cells) -> State:
        values = values_of(cells, self.parameters)
        weights = [weight(values) for weight in self.weights]
        state = {str(at): total(cells, weight) for at, weight in enumerate(weights)}
        if (holds := _are_shares(weights)) is not True:
            state["bad_shares"] = count_unless(cells, holds)
        return {**state, "weight": cells.support}

    def finish(self, state: State) -> list[Array]:
        return [state[str(at)] / state["weight"] for at in range(len(self.weights))]


class MixtureMetric(BaseMetric):
    """The weighted sum of several cost metrics' values, and of their rates.

    All components read scores alike: an option that is set on the mixture, or on any of them, holds
    for all.

    Shapes:
        `y_true` (N, ...) is 0 or 1, and `y_score` has the same shape. A parameter is one number, or
        has a value for each row or target.

    Args:
        components: Each is a `MixtureComponent`, or a mapping of its arguments. Their weights must
            be 0 or more, and sum to 1.
        defaults: Numbers for parameters that a call leaves out, in the weights or any component.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether to refuse two scores for one target.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.

    Example:
        >>> from lightmeter.metrics.cost import CostMetric
        >>> cost = CostMetric({"fn_cost": "loss"})
        >>> mild = MixtureComponent("1 - p", cost)
        >>> severe = MixtureComponent("p", cost, {"loss": 100})
        >>> MixtureMetric([mild, severe], defaults={"p": 0.25})([1], [0.5], loss=4)
        14.0
    """

    OPTIONS = ("components", "defaults", *READING_OPTIONS)

    def __init__(
        self,
        components: Sequence[MixtureComponent | Mapping[str, Any]],
        defaults: Mapping[str, Any] | None = None,
        **options: Unpack[ReadingOptions],
    ) -> None:
        self.components = [
            MixtureComponent(**c) if isinstance(c, Mapping) else c for c in components
        ]
        if not self.components:
            raise ValueError("A mixture needs at least one component.")
        metrics = [component.metric for component in self.components]
        options = {**_shared_options(metrics), **options}
        super().__init__(f"MixtureMetric({'+'.join(m.__name__ for m in metrics)})", **options)
        self.alias = "mixture"
        self.defaults = numbers(defaults)
        self._weights = tuple(_as_weight(component.weight) for component in self.components)
        self._parts = [self._bound(component, options) for component in self.components]
        self._sizes = [len(part.statistics()) for part in self._parts]
        self._parameters = Parameters(())
        self._declare(self._weights)
        if all(weight.names is not None for weight in self._weights):
            refuse_unknown("A default", self.defaults, self.parameter_names)

    def _bound(self, component: MixtureComponent, options: Mapping[str, Any]) -> BaseMetric:
        fixed = component.parameters
        return component.metric.rebuilt(lambda own: own.under(fixed, self.defaults), **options)

    def _declare(self, rules: Sequence[Rule]) -> None:
        """Take on the parameters that the rules read. A function may read any that is given."""
        own = self._parameters
        required = {*own.symbols} - {*own.optional}
        required = required.union(*(rule.names or () for rule in rules))
        symbols = required.union(own.symbols)
        if any(rule.names is None for rule in rules):
            symbols |= self.parameter_names.union(self.defaults)
        optional = tuple(sorted(symbols - required))
        own = replace(own, symbols=tuple(sorted(symbols)), optional=optional)
        self._parameters = own.under({}, self.defaults)

    def constrain(
        self, subject: Any, lower: Any = None, upper: Any = None, *, message: str | None = None
    ) -> Self:
        """Add a constraint, as `CostMatrix.constrain` does."""
        rule = constraint(subject, lower, upper, message)
        refuse_unknown("A constraint", rule.names or (), self.parameter_names.union(self.defaults))
        takers = []

        def constrained(own: Parameters) -> Parameters:
            if rule.names is None or not rule.names <= own.keywords.keys():
                return own
            takers.append(own)
            return replace(own, constraints=(*own.constraints, rule))

        # A component knows its parameters' aliases and defaults, so it checks them where it can.
        self._parts = [part.rebuilt(constrained) for part in self._parts]
        if not takers:
            self._declare([rule])
            rules = (*self._parameters.constraints, rule)
            self._parameters = replace(self._parameters, constraints=rules)
        self._passed = None
        vars(self).pop("_empty", None)
        return self

    @property
    def direction(self) -> Direction:  # type: ignore[override]
        """The components' direction; a `ValueError` if they differ."""
        found: Direction = _agreed("direction", [part.direction for part in self._parts])
        return found

    @property
    def strategy(self) -> Strategy:
        """The components' strategy; a `ValueError` if they differ in kind."""
        _agreed("strategy", [type(part.strategy).__name__ for part in self._parts])
        return self._parts[0].strategy

    @property
    def parameter_names(self) -> set[str]:
        return set(self._parameters.keywords).union(*(p.parameter_names for p in self._parts))

    @property
    def takes_probabilities(self) -> bool:
        return any(part.takes_probabilities for part in self._parts)

    def statistics_for(self, reader: Reader) -> Sequence[Statistic]:
        return (
            ParameterMeans(reader, self._parameters),
            MeanWeights(reader, self._parameters, self._weights),
            *(statistic for part in self._parts for statistic in part.statistics_for(reader)),
        )

    def state_settings(self) -> Any:
        """The weights that are functions. All else is in the statistics' keys."""
        weights = (each.weights for each in self.statistics() if isinstance(each, MeanWeights))
        return {"weight": [w.function for own in weights for w in own if w.names is None]}

    def check_keywords(self, given: Mapping[str, Any]) -> None:
        if (values := self._parameters.check(given)) is not None:
            weights = [float(weight(values)) for weight in self._weights]
            if not _are_shares(weights):
                shown = ", ".join(
                    f"{r.text} = {w:g}" for r, w in zip(self._weights, weights, strict=True)
                )
                raise ValueError(f"{_WEIGHT_RULE}: {shown}.")
        for part in self._parts:
            part.check_keywords(given)

    def formula(self, means: Values, weights: list[Array], *summaries: Any) -> Array:
        return _weighted(weights, [part.formula(*own) for part, own in self._split(summaries)])

    def rate(self, cells: Cells, *summaries: Any) -> Array:
        rates = [part.rate(cells, *own) for part, own in self._split(summaries[2:])]
        return _weighted(summaries[1], rates)

    def _split(self, summaries: Sequence[Any]) -> Iterator[tuple[BaseMetric, Sequence[Any]]]:
        for part, size in zip(self._parts, self._sizes, strict=True):
            yield part, summaries[:size]
            summaries = summaries[size:]

    def rebuilt(
        self,
        parameters: Callable[[Parameters], Parameters] = lambda same: same,
        strategy: Callable[[Strategy], Strategy] = lambda same: same,
        **options: Any,
    ) -> Self:
        twin = super().rebuilt(**options)
        twin._parameters = parameters(self._parameters)
        twin._parts = [part.rebuilt(parameters, strategy, **options) for part in self._parts]
        twin._sizes = [len(part.statistics()) for part in twin._parts]
        return twin

    def __repr__(self) -> str:
        return f"MixtureMetric({self.components}, defaults={self.defaults}{self._shown_options()})"


def _as_weight(weight: Any) -> Rule:
    is_function = callable(weight) and not hasattr(weight, "free_symbols")
    return Rule.of(weight if is_function else Formula.of(parsing.expression(weight)))


def _weighted(weights: Sequence[Array], values: Sequence[Array]) -> Any:
    """The weighted sum, to which a component of weight 0 adds nothing even if it is undefined."""
    return sum(w * where(w != 0, v, 0) for w, v in zip(weights, values, strict=True))


def _shared_options(metrics: Sequence[BaseMetric]) -> ReadingOptions:
    shared: Any = {}
    for option in READING_OPTIONS:
        values = [getattr(metric, option) for metric in metrics]
        if changed := [value for value in values if value != getattr(BinaryMetric, option)]:
            shared[option] = _agreed(option, changed)
    return shared


def _agreed(what: str, values: Sequence[Any]) -> Any:
    if any(value != values[0] for value in values):
        raise ValueError(f"The components of a mixture differ in {what}: {list(values)}.")
    return values[0]
