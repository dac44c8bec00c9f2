"""Mergeable summaries of batches. A metric names one and applies a formula to it."""

from lightmeter.metrics.statistics.base import State, Statistic
from lightmeter.metrics.statistics.counts import (
    BinaryCounts,
    ClassCounts,
    ClassTotals,
    Counts,
    PairCounts,
)
from lightmeter.metrics.statistics.curves import Curve
from lightmeter.metrics.statistics.moments import CoMoments, Moments
from lightmeter.metrics.statistics.scores import (
    BinnedScores,
    Kept,
    KeptClassScores,
    KeptPairs,
    KeptScores,
)
from lightmeter.metrics.statistics.sums import Calibration, LabelMean, Mean

__all__ = [
    "BinaryCounts",
    "BinnedScores",
    "Calibration",
    "ClassCounts",
    "ClassTotals",
    "CoMoments",
    "Counts",
    "Curve",
    "Kept",
    "KeptClassScores",
    "KeptPairs",
    "KeptScores",
    "LabelMean",
    "Mean",
    "Moments",
    "PairCounts",
    "State",
    "Statistic",
]
