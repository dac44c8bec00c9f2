"""Formulas of the four outcomes, and their options, for binary and categorical metrics alike."""

from dataclasses import field

from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.maths import Array, ratio
from lightmeter.metrics.statistics.counts import Outcomes


@options
class Smoothed(CellMetric):
    """`eps` is added to both sides of a ratio whose denominator is not 0. `dim` is the rows'."""

    eps: float = 0
    dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_number("eps", 0)
        if self.dim != 0:
            raise ValueError(
                f"dim must be 0, not {self.dim!r}. For pooled classes use average='micro'; for a "
                "score per column use tasks."
            )


class Finding(CellMetric):
    """A formula without true negatives, which cannot score a row that has nothing else."""

    def is_scored(self, counts: Outcomes) -> Array:
        return counts.labelled + counts.predicted > 0


@options
class Beta(CellMetric):
    """Recall counts `beta` times as much as precision."""

    beta: float = field(default=1, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_number("beta", 0)


def precision(counts: Outcomes, eps: float) -> Array:
    """tp / (tp + fp)."""
    return ratio(counts.tp, counts.predicted, eps=eps)


def recall(counts: Outcomes, eps: float) -> Array:
    """tp / (tp + fn)."""
    return ratio(counts.tp, counts.labelled, eps=eps)


def f_beta(counts: Outcomes, beta: float, eps: float) -> Array:
    """The weighted harmonic mean of precision and recall."""
    labelled, predicted = counts.labelled, counts.predicted
    between = (beta**2 * labelled + predicted) / (1 + beta**2)
    is_defined = (labelled != 0) & (predicted != 0)  # Otherwise recall or precision is 0/0.
    return ratio(counts.tp, between * is_defined, eps=eps)


def specificity(counts: Outcomes) -> Array:
    """tn / (tn + fp)."""
    return ratio(tn := counts.tn, tn + counts.fp)


def negative_predictive_value(counts: Outcomes) -> Array:
    """tn / (tn + fn)."""
    return ratio(tn := counts.tn, tn + counts.fn)


def jaccard(counts: Outcomes) -> Array:
    """tp / (tp + fp + fn)."""
    return ratio(counts.tp, counts.predicted + counts.fn)
