"""The curves of many reweightings of the same scores, from one sort. All is on the host."""

from typing import Any

import numpy as np

from lightmeter.metrics.kernels.curves import Curve, Runs, Scored, sort_into_runs
from lightmeter.metrics.kernels.protocol import Array, HostArray


class Resampler:
    """Called with a row of weights by group for each replicate, it gives their curves.

    In that `Curve`, replicates take the place of the groups.
    """

    def __init__(self, cells: Scored, groups: int) -> None:
        self._lanes, self._classes = cells.lanes // groups, cells.classes
        group, lane = np.divmod(
            np.broadcast_to(cells.lane, cells.scores.shape).ravel(), self._lanes
        )
        runs = sort_into_runs(cells.scores.ravel(), lane, self._lanes)
        steps = np.unique(runs.run[cells.positive.ravel()[runs.order]])
        self._lane = runs.lane[steps]
        self._sides = [
            _Side(flags.ravel(), group, cells.weight, runs, steps, self._lanes)
            for flags in (cells.positive, cells.negative)
        ]

    def __call__(self, weights: Any) -> Curve:
        (step_tp, tp, positives), (step_fp, fp, negatives) = (
            side.sums(weights) for side in self._sides
        )
        lane = None
        if len(positives) > 1:
            lane = (np.arange(len(weights))[:, None] * self._lanes + self._lane).ravel()
        return Curve(lane, step_tp, step_fp, tp, fp, positives, negatives, self._classes)


class _Side:
    """The cells of one label in ranked order, and where each step and each lane falls in them."""

    def __init__(
        self,
        flags: Array,
        group: HostArray,
        weight: Array | None,
        runs: Runs,
        steps: HostArray,
        lanes: int,
    ) -> None:
        is_own = flags[runs.order]
        cells, run = runs.order[is_own], np.asarray(runs.run[is_own])
        self._group = group[cells]
        self._weight = None if weight is None else weight.ravel()[cells]
        self._starts, self._ends = run.searchsorted(steps), run.searchsorted(steps, "right")
        self._lane_bounds = np.searchsorted(runs.lane[run], np.arange(lanes + 1))
        self._lane_starts = self._lane_bounds[runs.lane[steps]] if lanes > 1 else None

    def sums(self, weights: Any) -> tuple[HostArray, HostArray, HostArray]:
        """Over all replicates: the weight at each step, at or above it, and in each lane."""
        own = weights.take(self._group, 1)
        running = np.zeros((len(weights), own.shape[1] + 1))
        np.cumsum(own if self._weight is None else own * self._weight, 1, out=running[:, 1:])
        reached = running.take(self._ends, 1)
        at_step = reached - running.take(self._starts, 1)
        if self._lane_starts is not None:
            reached -= running.take(self._lane_starts, 1)
        return at_step.ravel(), reached.ravel(), np.diff(running[:, self._lane_bounds]).ravel()
