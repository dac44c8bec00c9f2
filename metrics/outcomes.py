"""Formulas of the four outcomes, and their options, for binary and categorical metrics alike."""

from lightmeter.metrics.arrays import Array
from lightmeter.metrics.core.cell_metric import CellMetric, options
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.statistics import Counts


@options
class Smoothed(CellMetric):
    """`eps` is added to both sides of a ratio whose denominator is not 0. `dim` is the rows'."""

    eps: float = 1e-8
    dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_number("eps", 0)
        if self.dim != 0:
            raise ValueError(
                f"dim must be 0, not {self.dim!r}. For pooled classes use average='micro'; for a "
                "score per column use tasks."
            )


@options
class Beta(CellMetric):
    """Recall counts `beta` times as much as precision."""

    beta: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_number("beta", 0)


def precision(counts: Counts, eps: float) -> Array:
    """tp / (tp + fp)."""
    return _smoothed(counts.tp, counts.tp + counts.fp, eps)


def recall(counts: Counts, eps: float) -> Array:
    """tp / (tp + fn)."""
    return _smoothed(counts.tp, counts.tp + counts.fn, eps)


def f_beta(counts: Counts, beta: float, eps: float) -> Array:
    """The weighted harmonic mean of precision and recall."""
    p, r = precision(counts, eps), recall(counts, eps)
    return ratio((1 + beta**2) * p * r, beta**2 * p + r)


def specificity(counts: Counts) -> Array:
    """tn / (tn + fp)."""
    return ratio(counts.tn, counts.tn + counts.fp)


def negative_predictive_value(counts: Counts) -> Array:
    """tn / (tn + fn)."""
    return ratio(counts.tn, counts.tn + counts.fn)


def jaccard(counts: Counts) -> Array:
    """tp / (tp + fp + fn)."""
    return ratio(counts.tp, counts.tp + counts.fp + counts.fn)


def _smoothed(part: Array, whole: Array, eps: float) -> Array:
    return (part + eps) / (whole + eps) * (whole != 0) if eps else ratio(part, whole)
