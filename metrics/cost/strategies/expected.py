"""Strategies that read each score as a probability of acting. Their state is a few sums."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightmeter import naming
from lightmeter.metrics.cost.algebra.formula import Values
from lightmeter.metrics.cost.gathering import Priced, count_unless
from lightmeter.metrics.cost.pricing import Costs, Pricing
from lightmeter.metrics.cost.strategies.base import Setting, Strategy
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.maths import ratio, sigmoid
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.statistics import State, Statistic
from lightmeter.metrics.statistics.counts import decide, thresholds
from lightmeter.naming import AnySpelling

BASELINES = ("zero_one", "zero", "one", "prior")
_EPSILON = 2.0**-52


def _charged(cells: Cells, costs: Costs, acted: Array | None, passed: Array | None) -> Array:
    """Each lane's cost when cells are acted on, and passed over, by these amounts (None: 0)."""
    positive = arrays.real(cells.targets)
    negative = 1 - positive
    shares = Costs((acted, positive), (acted, negative), (passed, positive), (passed, negative))
    charge = 0 * arrays.real(cells.support)
    if acted is not None and cells.batch.differentiable:
        charge = charge + 0 * cells.sum(acted)  # A loss has a graph even if all costs are 0.
    for cost, (amount, label) in zip(costs, shares, strict=True):
        if amount is None:
            continue
        if not isinstance(cost, float):
            charge = charge + cells.sum(cost * amount, label)
        elif cost:
            charge = charge + cost * cells.sum(amount, label)
    return charge


def _probabilities(cells: Cells, from_logits: bool) -> Array:
    scores = arrays.real(cells.inputs)
    return sigmoid(scores) if from_logits else scores


@dataclass(frozen=True)
class MeanCost(Priced):
    """The mean cost of acting with each score's probability, or with its logarithm."""

    from_logits: bool = False
    logarithmic: bool = False

    def stored_key(self) -> Key:
        own = {"logits": self.from_logits, "logarithmic": self.logarithmic}
        return Key("expected_cost", self.pricing.key_options | own)

    def from_batch(self, cells: Cells) -> State:
        charge = _charged(cells, self.costs(cells), *self._amounts(cells))
        return {"cost": charge, "weight": cells.support, **self.tally(cells)}

    def _amounts(self, cells: Cells) -> Sequence[Array]:
        if not self.logarithmic:
            chance = _probabilities(cells, self.from_logits)
            return chance, 1 - chance
        scores, xp = arrays.real(cells.inputs), library(cells.inputs)
        if self.from_logits:  # 1 - sigmoid(z) would lose the digits that its logarithm needs.
            logs = [-xp.logaddexp(xp.zeros_like(z), z) for z in (-scores, scores)]
            return [log.clip(math.log(_EPSILON), -_EPSILON) for log in logs]
        return [
            xp.log(chance.clip(_EPSILON, 1)).clip(None, -_EPSILON)
            for chance in (scores, 1 - scores)
        ]

    def finish(self, state: State) -> Array:
        return ratio(state["cost"], state["weight"])


@dataclass(frozen=True)
class DecidedCost(MeanCost):
    """The mean cost of acting on the scores above a threshold."""

    threshold: float | tuple[float, ...] = 0.5

    def stored_key(self) -> Key:
        own = {"logits": self.from_logits, "threshold": self.threshold}
        return Key("decision_cost", self.pricing.key_options | own)

    def _amounts(self, cells: Cells) -> Sequence[Array]:
        acted = arrays.real(decide(cells.inputs, self.threshold, self.from_logits))
        return acted, 1 - acted


@dataclass(frozen=True)
class BaselineCost(Priced):
    """The mean cost of the baseline. Rows that name different baselines each get their own."""

    baseline: str

    def stored_key(self) -> Key:
        return Key("baseline_cost", self.pricing.key_options | {"baseline": self.baseline})

    @property
    def keywords(self) -> Collection[str]:
        return (*super().keywords, "baseline")

    @property
    def faults(self) -> Mapping[str, str]:
        return {"bad_baseline": "baseline scores are not in [0, 1]. Give probabilities."}

    def from_batch(self, cells: Cells) -> State:
        costs, state = self.costs(cells), {"weight": cells.support}
        baseline = cells.batch.extras.get("baseline", self.baseline)
        if not isinstance(baseline, str):
            chance = arrays.real(cells.extra("baseline"))
            wrong = count_unless(cells, (chance >= 0) & (chance <= 1))
            return state | {
                "own": _charged(cells, costs, chance, 1 - chance),
                "bad_baseline": wrong,
            }
        ones = arrays.real(cells.ones)
        zero, one = _charged(cells, costs, None, ones), _charged(cells, costs, ones, None)
        match naming.one_of("baseline", baseline, BASELINES):
            case "zero_one":
                return state | {"zero": zero, "one": one}
            case "prior":
                sums = (zero, one, cells.sum(cells.targets), cells.support)
                return state | {"prior": library(zero).stack(list(map(arrays.real, sums)), -1)}
            case constant:
                return state | {"own": one if constant == "one" else zero}

    def finish(self, state: State) -> Array:
        cost, lower = state.get("own", 0), library(state["weight"]).minimum
        if "zero" in state:
            cost = cost + lower(state["zero"], state["one"])
        if "prior" in state:
            zero, one, positives, weight = state["prior"].T
            shift = ratio(positives, weight) * (one - zero)
            cost = cost + lower(zero + shift, one - shift)
        return ratio(cost, state["weight"])


@dataclass(frozen=True)
class Cost(Strategy):
    """The expected cost per row, when each row is acted on with the probability of its score.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are probabilities.
    """

    goal = Direction.MINIMIZE
    takes_probabilities = True

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (MeanCost(setting.reader, setting.pricing, setting.from_logits),)

    def value(self, pricing: Pricing, means: Values, cost: Array) -> Array:
        return cost

    def rate(self, setting: Setting, cells: Cells, means: Values, *summaries: Any) -> Array:
        acted = _probabilities(cells, setting.from_logits) >= self.threshold(setting, cells)
        return ratio(arrays.real(cells.sum(acted)), cells.support)

    def threshold(self, setting: Setting, cells: Cells) -> Any:
        """The probability at which acting and not acting cost the same; NaN in dropped cells."""
        on_positive, on_negative = Priced(setting.reader, setting.pricing).costs(cells).gains
        spread = on_positive - on_negative
        if not isinstance(spread, float):
            spread = cells.cleaned(spread, math.nan)
        if np.any(arrays.to_host(spread <= 0)):
            raise ValueError(
                "There is no threshold, because errors cost no more than right answers: "
                "fp_cost - tn_cost + fn_cost - tp_cost must be above 0. Check the costs' signs."
            )
        threshold = (0 - on_negative) / spread
        if np.any(arrays.to_host((threshold < 0) | (threshold > 1))):
            warnings.warn(
                "One decision is cheaper whatever the label, so a threshold was clipped to [0, 1].",
                stacklevel=4,
            )
        return min(max(threshold, 0.0), 1.0) if isinstance(spread, float) else threshold.clip(0, 1)

    def for_training(self) -> Strategy:
        return Cost()


@dataclass(frozen=True)
class DecisionCost(Cost):
    """The cost per row of acting on the probabilities above a threshold.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are probabilities.

    Args:
        at: The threshold, or one for each task.
    """

    at: float | tuple[float, ...] = 0.5

    def __post_init__(self) -> None:
        vars(self).update(at=thresholds(self.at))

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (
            DecidedCost(setting.reader, setting.pricing, setting.from_logits, threshold=self.at),
        )


class Profit(Cost):
    """The expected profit per row: `Cost`, negated.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are probabilities.
    """

    negated = True


class LogCost(Cost):
    """`Cost` with the logarithms of the probabilities: log loss, when right answers gain 1.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are probabilities.
    """

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (MeanCost(setting.reader, setting.pricing, setting.from_logits, logarithmic=True),)

    def for_training(self) -> Strategy:
        return self


@dataclass(frozen=True)
class Savings(Cost):
    """The share of a baseline's cost that is saved; NaN if the baseline costs nothing.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are probabilities.

    Args:
        baseline: "zero" (act on nobody), "one" (on everybody), "zero_one" (the cheaper of those) or
            "prior" (the cheaper of acting at random with the share of either class). A call's
            keyword of the same name overrides it, and may be another model's probabilities.
    """

    baseline: AnySpelling[Literal["zero_one", "zero", "one", "prior"]] = "zero_one"

    goal = Direction.MAXIMIZE

    def __post_init__(self) -> None:
        vars(self).update(baseline=naming.one_of("baseline", self.baseline, BASELINES))

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        baseline = BaselineCost(setting.reader, setting.pricing, self.baseline)
        return (*super().statistics(setting), baseline)

    def value(self, pricing: Pricing, means: Values, cost: Array, baseline: Array) -> Array:  # type: ignore[override]
        return ratio(baseline - cost, abs(baseline), math.nan)

    def check(self, given: Mapping[str, Any]) -> None:
        if isinstance(baseline := given.get("baseline"), str):
            naming.one_of("baseline", baseline, BASELINES)
