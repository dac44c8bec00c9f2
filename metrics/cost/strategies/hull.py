"""The convex hull of a ROC curve: the only cuts that can be best, whatever the costs."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.optimize import isotonic_regression

from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import HostArray
from lightmeter.metrics.statistics import Curve
from lightmeter.metrics.statistics.cuts import ROUNDING

_TINY = np.finfo(float).tiny


class Frontier:
    """Of some nested cuts, those that take the most of one class for the least of the other."""

    def __init__(self, wanted: HostArray, unwanted: HostArray) -> None:
        """From each class's running total."""
        wanted, unwanted = np.concatenate([[0.0], wanted]), np.concatenate([[0.0], unwanted])
        steps = wanted[1:] - wanted[:-1]
        if not (gaining := steps > 0).all():
            kept = np.concatenate([[True], gaining])
            wanted, unwanted, steps = wanted[kept], unwanted[kept], steps[gaining]
        corners, self.prices = np.zeros(1, int), steps  # The prices are per edge.
        if len(steps):
            # Pooling neighbours until the price only rises leaves the hull, in one linear pass.
            pooled = isotonic_regression((unwanted[1:] - unwanted[:-1]) / steps, weights=steps)
            corners = pooled["blocks"]
            self.prices = pooled["x"][corners[:-1]]
        self.wanted, self.unwanted = wanted[corners], unwanted[corners]

    def best(self, gain: HostArray, loss: HostArray) -> tuple[HostArray, HostArray]:
        """The smallest best cut, if a wanted row gains `gain` and any other loses `abs(loss)`."""
        corner = self.prices.searchsorted(gain * (1 - ROUNDING) / (abs(loss) + _TINY))
        return self.wanted[corner], self.unwanted[corner]


class Hull:
    """The hull of one lane. Its lower half is found only if acting on negatives can pay."""

    def __init__(self, steps: list[HostArray], positives: float, negatives: float) -> None:
        self._tp, self._fp, self._step_tp, self._step_fp = steps
        self.positives, self.negatives = positives, negatives
        self.weight = positives + negatives
        self.upper = Frontier(self._tp, self._fp)

    @cached_property
    def lower(self) -> Frontier:
        """The cuts that stop just short of a positive."""
        tp = np.append(self._tp - self._step_tp, self.positives)
        fp = np.append(self._fp - self._step_fp, self.negatives)
        return Frontier(fp, tp)

    def best(self, on_positive: HostArray, on_negative: HostArray) -> tuple[HostArray, HostArray]:
        """The true and false positives of the best cut, for each pair of gains from acting."""
        tp, fp = self.upper.best(on_positive, on_negative)
        if (pays := on_negative > 0).any():
            lower_fp, lower_tp = self.lower.best(on_negative, on_positive)
            tp = np.where(pays, np.where(on_positive > 0, self.positives, lower_tp), tp)
            fp = np.where(pays, np.where(on_positive > 0, self.negatives, lower_fp), fp)
        return tp, fp


def hulls_of(curve: Curve) -> list[Hull]:
    """Each lane's hull, on the host. It is kept with the curve, for every metric that reads it."""
    kept: list[Hull] | None = vars(curve).get("hulls")
    return kept or vars(curve).setdefault("hulls", list(_hulls(curve)))


def _hulls(curve: Curve) -> Iterator[Hull]:
    steps = [curve.tp, curve.fp, curve.step_tp, curve.step_fp]
    lane, positives, negatives, steps = arrays.to_host(
        [curve.lane, curve.positives, curve.negatives, steps]
    )
    bounds = [0, len(steps[0])] if lane is None else lane.searchsorted(range(len(positives) + 1))
    for at, (start, end) in enumerate(pairwise(bounds)):
        yield Hull([column[start:end] for column in steps], positives[at], negatives[at])
