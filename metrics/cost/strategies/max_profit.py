"""The profit of the best cut, for costs that are the same on every row but may be random."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightmeter import naming
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.algebra.formula import Values
from lightmeter.metrics.cost.algebra.variables import Grid
from lightmeter.metrics.cost.pricing import Pricing
from lightmeter.metrics.cost.strategies import scenarios
from lightmeter.metrics.cost.strategies.base import Setting, Strategy
from lightmeter.metrics.cost.strategies.hull import Hull, hulls_of
from lightmeter.metrics.cost.strategies.scenarios import Scenarios
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.sums import sums_by_index
from lightmeter.metrics.maths import Array, HostArray, sigmoid
from lightmeter.metrics.statistics import Curve, KeptScores, State, Statistic
from lightmeter.metrics.statistics.cuts import Cuts, by_lane
from lightmeter.naming import AnySpelling

METHODS = ("auto", "quad", "quasi-monte-carlo", "monte-carlo")
_MAX_EXPONENT = 24


@dataclass(frozen=True)
class MaxProfit(Strategy):
    """The profit per row at the best threshold, with each per-row parameter replaced by its mean.

    With random parameters it is the expectation of that profit.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are any real numbers.

    Args:
        integration_method: How to average over random parameters: "quad", "quasi-monte-carlo" or
            "monte-carlo". "auto" is exact for polynomials in one variable, and otherwise takes
            "quad" for one variable and "quasi-monte-carlo", a Sobol sequence, for several.
        n_mc_samples_exp: The number of points is 2 to this power, which is from 1 to 24.
        random_state: The seed of the points. None is 0, so every read and every rank agrees.
        alpha: The steepness of the soft cut that `as_loss` descends.
    """

    integration_method: AnySpelling[Literal["auto", "quad", "quasi-monte-carlo", "monte-carlo"]] = (
        "auto"
    )
    n_mc_samples_exp: int = 16
    random_state: int | None = None
    alpha: float = 1.0

    def __post_init__(self) -> None:
        exponent = parsing.number("n_mc_samples_exp", self.n_mc_samples_exp)
        if exponent not in range(1, _MAX_EXPONENT + 1):
            raise ValueError(
                f"n_mc_samples_exp is the power of 2 that gives the number of points: a whole "
                f"number from 1 to {_MAX_EXPONENT}, not {self.n_mc_samples_exp!r}."
            )
        if (alpha := parsing.number("alpha", self.alpha)) <= 0:
            raise ValueError(f"alpha must be above 0, not {self.alpha!r}.")
        method = naming.one_of("integration_method", self.integration_method, METHODS)
        vars(self).update(integration_method=method, n_mc_samples_exp=int(exponent), alpha=alpha)
        if self.random_state is not None:
            vars(self).update(random_state=int(parsing.number("random_state", self.random_state)))

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (KeptScores(setting.reader),)

    def value(self, pricing: Pricing, means: Values, curve: Curve) -> Array:
        lanes = self.scenarios(pricing, means, curve)
        return arrays.beside([lane.profit if lane else math.nan for lane in lanes], curve.tp)

    def rate(self, setting: Setting, cells: Cells, means: Values, curve: Curve) -> Any:
        lanes = self.scenarios(setting.pricing, means, curve)
        rates = [(lane.probability * lane.rates).sum() if lane else math.nan for lane in lanes]
        return arrays.beside(rates, curve.tp)

    def scenarios(
        self, pricing: Pricing, means: Values, curve: Curve
    ) -> Iterator[Scenarios | None]:
        """Each lane's scenarios; None where it has no rows, or a parameter is not finite."""
        means = arrays.to_host(means)
        for lane, hull in enumerate(hulls_of(curve)):
            values = {name: float(mean[lane]) for name, mean in means.items()}
            is_defined = hull.weight > 0 and math.isfinite(sum(values.values()))
            yield self._of_lane(hull, pricing, values) if is_defined else None

    def _of_lane(self, hull: Hull, pricing: Pricing, values: Values) -> Scenarios:
        method, axes = self.integration_method, len(pricing.variables)
        if not axes:
            return scenarios.certain(hull, pricing, values)
        if method == "auto":
            if pricing.degree:
                return scenarios.exact(hull, pricing, values)
            method = "quad" if axes == 1 else "quasi-monte-carlo"
        grid = Grid(method, axes, self.n_mc_samples_exp, self.random_state or 0)
        return scenarios.sampled(hull, pricing, values, grid)

    def for_training(self) -> Strategy:
        return SoftMinCost(**asdict(self))


class MinCost(MaxProfit):
    """The cost per row at the best threshold: `MaxProfit`, negated.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are any real numbers.

    Args:
        integration_method: How to average over random parameters, as in `MaxProfit`.
        n_mc_samples_exp: The number of points is 2 to this power, which is from 1 to 24.
        random_state: The seed of the points. None is 0, so every read and every rank agrees.
        alpha: The steepness of the soft cut that `as_loss` descends.
    """

    negated = True


class Logits(NamedTuple):
    """The curve of some logits, and the cells behind it with their graph."""

    curve: Curve
    logits: Tensor
    positive: Tensor
    weight: Tensor
    lane: Tensor


@dataclass(frozen=True)
class KeptLogits(KeptScores):
    """`KeptScores` for a loss."""

    def finish(self, state: State) -> Logits:  # type: ignore[override]
        kept, lane, _ = self.rows(state)
        detached = {name: arrays.as_array(column) for name, column in kept.items()}
        curve = super().finish({"chunks": [detached]})
        weight = arrays.real(kept["labels"] >= 0) * kept.get("weight", 1)
        columns = arrays.real(kept["scores"]), kept["labels"] == 1, weight, lane
        return Logits(curve, *map(arrays.as_tensor, columns))


class SoftMinCost(MinCost):
    """`MinCost`, with the gradient of a soft cut at each scenario's threshold, held fixed."""

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (KeptLogits(setting.reader),)

    def value(self, pricing: Pricing, means: Values, kept: Logits) -> Array:  # type: ignore[override]
        means = {name: mean.detach() for name, mean in means.items()}
        lanes = list(self.scenarios(pricing, means, kept.curve))
        place = torch.arange(kept.logits.numel()).reshape(kept.logits.shape).numpy()
        rows = by_lane(
            kept.lane, len(lanes), kept.weight.detach(), kept.logits.detach(), kept.positive, place
        )
        slopes = np.zeros(place.size)
        for lane, (weight, logits, positive, at) in zip(lanes, rows, strict=True):
            if lane:
                slopes[at] = self._slopes(lane, weight, logits, positive)
        slope = arrays.as_tensor(slopes.reshape(place.shape), kept.logits.device)
        chance = kept.logits.sigmoid()
        lane_of_cells = kept.lane.expand_as(chance)
        moved = sums_by_index(lane_of_cells, len(lanes), slope * (chance - chance.detach()))
        return moved + arrays.beside([lane.profit if lane else math.nan for lane in lanes], moved)

    def _slopes(
        self, lane: Scenarios, weight: HostArray, logits: HostArray, positive: HostArray
    ) -> HostArray:
        """The derivative of the soft profit by each row's probability."""
        rates, scenario = np.unique(np.ravel(lane.rates), return_inverse=True)
        cuts = Cuts.of(logits, weight, weight).as_probabilities()
        thresholds = cuts.threshold_at(rates).clip(0, 1)
        gains = (np.bincount(scenario, np.ravel(gain)) for gain in lane.costs.gains)
        slopes, chance = np.zeros(len(weight)), sigmoid(logits)
        for threshold, on_positive, on_negative in zip(thresholds, *gains, strict=True):
            acted = sigmoid(self.alpha * (chance - threshold))
            slopes += np.where(positive, on_positive, on_negative) * acted * (1 - acted)
        return slopes * self.alpha * weight / lane.hull.weight
