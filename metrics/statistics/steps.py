"""Fixed steps of a binary score, for charts. They are as fine near 0 and 1 as in the middle."""

import math
from dataclasses import dataclass

import numpy as np

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.statistic import State
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.maths import Array, HostArray
from lightmeter.metrics.statistics.scores import BinnedScores
from lightmeter.metrics.statistics.sums import bin_of

_UNIT = 0.25  # Steps are even in logits below this, and in their logarithm above it.
_SPAN = math.asinh(1000 / _UNIT)


def count_steps(tasks: int) -> int:
    """How many each task can afford."""
    return 2000 if tasks <= 100 else 400


def step_of(scores: Array, from_logits: bool, steps: int) -> Array:
    """Which step each score is in."""
    xp, scores = library(scores), arrays.floating(scores)
    logits = scores if from_logits else xp.log(scores / (1 - scores))
    return bin_of(xp.arcsinh(logits.clip(-2000, 2000) / _UNIT) / (2 * _SPAN) + 0.5, steps)


def edges(steps: int) -> HostArray:
    """The logits between the steps. The first and the last stand for all beyond them."""
    return _UNIT * np.sinh(np.linspace(-_SPAN, _SPAN, steps + 1))


@dataclass(frozen=True)
class SteppedScores(BinnedScores):
    """The `Curve` of binary scores that are rounded to those steps."""

    def from_batch(self, cells: Cells) -> State:
        index = step_of(cells.inputs, self.from_logits, self.bins) + cells.targets * self.bins
        return {"counts": cells.histogram(index, 2 * self.bins)}
