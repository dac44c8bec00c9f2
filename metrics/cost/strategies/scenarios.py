"""Random costs as scenarios, within each of which one cut is the best."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from lightmeter.metrics.cost.algebra.formula import Values
from lightmeter.metrics.cost.algebra.variables import Grid
from lightmeter.metrics.cost.pricing import Costs, Pricing
from lightmeter.metrics.cost.strategies.hull import Hull
from lightmeter.metrics.maths import HostArray


class Scenarios(NamedTuple):
    """Per scenario: its probability, its part of each expected cost, and its best cut."""

    hull: Hull
    probability: Any
    costs: Costs
    tp: HostArray
    fp: HostArray

    @property
    def profit(self) -> float:
        """The expected profit per row."""
        hull, costs = self.hull, self.costs
        on_positives = costs.tp * self.tp + costs.fn * (hull.positives - self.tp)
        on_negatives = costs.fp * self.fp + costs.tn * (hull.negatives - self.fp)
        return float(0 - (on_positives + on_negatives).sum() / hull.weight)

    @property
    def rates(self) -> HostArray:
        """The share that each scenario acts on."""
        return (self.tp + self.fp) / self.hull.weight


def certain(hull: Hull, pricing: Pricing, values: Values) -> Scenarios:
    """The one scenario of costs that are not random."""
    costs = Costs(*map(np.float64, pricing.expected(values)))
    return Scenarios(hull, np.float64(1), costs, *hull.best(*costs.gains))


def sampled(hull: Hull, pricing: Pricing, values: Values, grid: Grid) -> Scenarios:
    """A scenario for each point of a grid."""
    draws = {v.name: v.at(grid, axis, values) for axis, v in enumerate(pricing.variables)}
    weights = grid.points()[1]
    costs = Costs(*np.broadcast_arrays(*pricing.drawn({**values, **draws}), weights)[:4])
    parts = Costs(*(cost * weights for cost in costs))
    return Scenarios(hull, weights, parts, *hull.best(*costs.gains))


def exact(hull: Hull, pricing: Pricing, values: Values) -> Scenarios:
    """For polynomials in one variable: the stretches of it between changes of the best cut."""
    costs = pricing.polynomials(values)
    on_positive, on_negative = costs.gains
    # The best cut changes where a gain changes sign, or where an edge of the hull breaks even.
    balances = [[on_positive, on_negative], on_positive + hull.upper.prices[:, None] * on_negative]
    if on_negative[0] > 0 or on_negative[1:].any():
        balances.append(on_negative + hull.lower.prices[:, None] * on_positive)
    roots = _roots(np.concatenate(balances))
    changes = sorted({root for root in roots.tolist() if math.isfinite(root)}) or [0]
    reach = 1 + 2 * max(-changes[0], changes[-1])
    ends = np.array([-reach, *changes, reach], dtype=float)
    orders = np.arange(len(on_positive))
    inside = ((ends[1:] + ends[:-1]) / 2) ** orders[:, None]
    ends[0], ends[-1] = -np.inf, np.inf
    distribution = pricing.variables[0].distribution(values)
    below = np.array([distribution.moment_below(order, ends) for order in range(len(orders))])
    moments = below[:, 1:] - below[:, :-1]
    best = hull.best(on_positive @ inside, on_negative @ inside)
    return Scenarios(hull, moments[0], Costs(*np.array(costs) @ moments), *best)


def _roots(polynomials: HostArray) -> HostArray:
    """At least the real roots of each row. One too many only splits a stretch in two."""
    if polynomials.shape[1] == 2:
        return -polynomials[:, 0] / polynomials[:, 1]
    return np.concatenate([polynomial.polyroots(row).real for row in polynomials])
