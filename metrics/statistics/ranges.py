"""What shows whether scores are probabilities, or may be logits."""

import math
from dataclasses import dataclass

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import SUM_TOLERANCE
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.arrays import library

_SCORES = 1 << 20


@dataclass(frozen=True)
class ScoreRange(Statistic):
    """The `low` and `high` of the scores that count, and how many `cells` have them.

    For classes, `unnormalised` counts those whose scores do not sum to 1; only some are looked at.
    """

    by_class = False
    cellwise = True

    def from_batch(self, cells: Cells) -> State:
        (shape, classes, class_axis, *_), counted = cells.layout, cells.counted
        if not len(counted) or (classes and class_axis is None):
            return {}
        low, high, state = cells.inputs, cells.inputs, {}
        if class_axis is not None:  # A few cells tell as much as a whole vocabulary's scores.
            at = next(arrays.blocks(shape, _SCORES // cells.layout.scores))
            scores, counted = cells.scores[at], counted.reshape(shape)[at]
            ends = scores.amin(-1), scores.amax(-1), scores.sum(-1)
            low, high, total = (arrays.beside(end, counted) for end in ends)
            state["unnormalised"] = sums.count((abs(total - 1) > SUM_TOLERANCE) & counted)
        counted = counted & (high == high)
        low, high = sums.filled(low, counted, math.inf), sums.filled(high, counted, -math.inf)
        span = {"low": library(low).amin(low), "high": library(high).amax(high)}
        return state | {k: arrays.real(v) for k, v in span.items()} | {"cells": sums.count(counted)}

    def merge(self, first: State, second: State) -> State:
        merged = super().merge(first, second)
        if first and second:
            xp = library(first["low"])
            merged["low"] = xp.minimum(first["low"], second["low"])
            merged["high"] = xp.maximum(first["high"], second["high"])
        return merged
