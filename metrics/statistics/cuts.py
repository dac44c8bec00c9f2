"""Cuts: acting on every row at or above a score. These work on the host, a lane at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.curves import sort_into_runs, stable_order
from lightmeter.metrics.maths import Array, HostArray, sigmoid

ROUNDING = 1e-12  # Sums this close, for their size, are equal: the smaller cut wins.


class Cut(NamedTuple):
    """Acting on scores at or above `threshold`: the share acted on, and the gain per row."""

    threshold: float
    rate: float
    gain: float


@dataclass
class Cuts:
    """Every cut of some rows, from acting on nobody to acting on all, with running totals."""

    threshold: HostArray
    weight: HostArray
    gain: HostArray

    @classmethod
    def of(cls, scores: HostArray, weight: HostArray, gain: HostArray) -> "Cuts":
        """The cuts of flat arrays of rows, whose weights are above 0."""
        if not len(scores):
            return cls(np.full(1, math.nan), np.zeros(1), np.zeros(1))
        runs = sort_into_runs(scores, np.zeros(len(scores), np.int8), 1)
        steps = runs.run[-1] + 1
        totals = (np.append(0, runs.sum(each)[:steps].cumsum()) for each in (weight, weight * gain))
        return cls(np.append(_above(runs.score), runs.score[:steps]), *totals)

    def as_probabilities(self) -> "Cuts":
        """The cuts of logits, with their thresholds as probabilities."""
        chances = sigmoid(self.threshold[1:])
        return replace(self, threshold=np.append(_above(chances), chances))

    def best(self) -> Cut:
        """The cut that gains most."""
        top = self.gain.max()
        at = np.argmax(self.gain >= top - ROUNDING * (top - self.gain.min()))
        rate, gain = self.weight[at] / self.weight[-1], self.gain[at] / self.weight[-1]
        return Cut(float(self.threshold[at]), float(rate), float(gain))

    def threshold_at(self, rate: HostArray | float) -> HostArray:
        """The threshold of the cut whose share is nearest to each rate."""
        midway = (self.weight[1:] + self.weight[:-1]) / 2
        found = self.threshold[np.searchsorted(midway, (rate - ROUNDING) * self.weight[-1])]
        return np.where(np.isnan(rate), math.nan, found)


def by_lane(lane: Array, lanes: int, weight: Array, *columns: Array) -> list[list[HostArray]]:
    """Per lane, the weights and other columns of its cells, without those of weight 0."""
    lane, weight, *rest = (
        array.reshape(-1)
        for array in np.broadcast_arrays(*arrays.to_host([lane, weight, *columns]))
    )
    kept = np.flatnonzero(weight > 0)
    if lanes > 1:
        kept = kept[stable_order(lane[kept])]
    parts = np.split(kept, np.searchsorted(lane[kept], np.arange(1, lanes)))
    return [[array[part] for array in (weight, *rest)] for part in parts]


def cuts_of_cells(cells: Cells) -> list[Cuts]:
    """The cuts of each lane of a batch, where the gain is the weight of positives."""
    weight = arrays.real(cells.counted) if cells.weight is None else cells.weight
    lanes = by_lane(cells.lane_of_cells, cells.lanes, weight, cells.inputs, cells.targets)
    return [Cuts.of(scores, weight, positive) for weight, scores, positive in lanes]


def _above(falling: Array) -> Any:
    """A threshold that none of the scores reaches."""
    return np.where(falling[:1] < 1, 1.0, math.inf) if len(falling) else math.nan
