"""Mergeable summaries of batches. A metric names one and applies a formula to it."""

from lightmeter.metrics.engine.batch import ROW_KEYS
from lightmeter.metrics.engine.readers import SUM_TOLERANCE
from lightmeter.metrics.engine.statistic import Census, State, Statistic
from lightmeter.metrics.kernels.curves import Curve
from lightmeter.metrics.statistics.counts import (
    BinaryCounts,
    ClassCounts,
    ClassTotals,
    Counts,
    PairCounts,
)
from lightmeter.metrics.statistics.fingerprint import Fingerprint
from lightmeter.metrics.statistics.moments import CoMoments, Moments
from lightmeter.metrics.statistics.queries import QueryMean
from lightmeter.metrics.statistics.ranges import ScoreRange
from lightmeter.metrics.statistics.rows import RowGuesses, RowMean, RowSample
from lightmeter.metrics.statistics.samples import ClassSample, FewPairCounts, ValueSample
from lightmeter.metrics.statistics.scores import (
    BinnedScores,
    Kept,
    KeptClassScores,
    KeptPairs,
    KeptScores,
)
from lightmeter.metrics.statistics.steps import SteppedScores
from lightmeter.metrics.statistics.sums import Calibration, DefinedMeans, LabelMean, Mean
from lightmeter.metrics.statistics.worst import WorstRows

__all__ = [
    "ROW_KEYS",
    "SUM_TOLERANCE",
    "BinaryCounts",
    "BinnedScores",
    "Calibration",
    "Census",
    "ClassCounts",
    "ClassSample",
    "ClassTotals",
    "CoMoments",
    "Counts",
    "Curve",
    "DefinedMeans",
    "FewPairCounts",
    "Fingerprint",
    "Kept",
    "KeptClassScores",
    "KeptPairs",
    "KeptScores",
    "LabelMean",
    "Mean",
    "Moments",
    "PairCounts",
    "QueryMean",
    "RowGuesses",
    "RowMean",
    "RowSample",
    "ScoreRange",
    "State",
    "Statistic",
    "SteppedScores",
    "ValueSample",
    "WorstRows",
]
