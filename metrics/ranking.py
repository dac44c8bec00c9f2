"""Metrics of the order of scores: areas under the ROC and precision-recall curves."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Literal

from lightmeter import naming
from lightmeter.metrics.binary import BinaryMetric
from lightmeter.metrics.categorical import ClassMean
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.maths import Array, mean_of_defined, ratio, where
from lightmeter.metrics.probabilistic import ClassProbabilityMetric
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import (
    BinnedScores,
    Curve,
    KeptClassScores,
    KeptScores,
    Statistic,
)
from lightmeter.naming import AnySpelling


@options
class Area(CellMetric):
    """An area under a `Curve`. It takes any real scores, and is exact until they are too many.

    With `bins`, probabilities that fall in the same of that many equal steps count as tied.
    """

    bins: int | None = field(default=None, repr=False)

    may_round = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bins is not None:
            self._set_count("bins", 2)

    def area(self, curve: Curve) -> Array:
        """The area for each of the curve's lanes."""
        raise NotImplementedError

    def area_error(self, curve: Curve) -> Array:
        """The most that any order of the scores within each step could move the `area`."""
        raise NotImplementedError

    def averaged(self, areas: Array, curve: Curve) -> Array:
        """A value per lane, from one for each class too if there are classes."""
        return areas

    def formula(self, curve: Curve) -> Array:
        return self.averaged(self.area(curve), curve)

    def error_bound(self, curve: Curve) -> Array:
        """The most that the value may be off, if the curve's steps are bins."""
        return self.averaged(self.area_error(curve), curve)


class RocArea(Area):
    """The chance that a positive outscores a negative; ties count half."""

    def area(self, curve: Curve) -> Array:
        outscored = curve.sum_over_positives(curve.fp) - curve.sum_over_positives(curve.step_fp) / 2
        return 1 - ratio(outscored, curve.positives * curve.negatives, math.nan)

    def area_error(self, curve: Curve) -> Array:
        tied = curve.sum_over_positives(curve.step_fp)
        return ratio(tied / 2, curve.positives * curve.negatives, math.nan)


@options
class PrecisionRecallArea(Area):
    """Average precision, or with `method="trapezoid"` trapezoids that start at precision 1."""

    method: AnySpelling[Literal["average_precision", "trapezoid"]] = field(
        default="average_precision", repr=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(method=naming.one_of("method", self.method, ("average_precision", "trapezoid")))

    def area(self, curve: Curve) -> Array:
        precision = ratio(curve.tp, curve.tp + curve.fp)
        if self.method == "trapezoid":
            tp, fp = curve.tp - curve.step_tp, curve.fp - curve.step_fp
            first = tp + fp <= (curve.tp + curve.fp) * 1e-9  # 0, but for rounding
            precision = (precision + ratio(tp, (tp + fp) * ~first, 1)) / 2
        return ratio(curve.sum_over_positives(precision), curve.positives, math.nan)

    def area_error(self, curve: Curve) -> Array:
        # A step's precisions lie between those of its positives coming first, and coming last.
        tp, fp = curve.tp - curve.step_tp, curve.fp - curve.step_fp
        spread = ratio(curve.tp, curve.tp + fp) - ratio(tp, tp + curve.fp, 1)
        return ratio(curve.sum_over_positives(abs(spread)), curve.positives, math.nan)


@options
class BinaryArea(Area, BinaryMetric):
    """An area for one score per target."""

    @property
    def takes_probabilities(self) -> bool:
        return self.bins is not None and not self.from_logits

    def statistic(self) -> Statistic:
        if self.bins is None:
            return KeptScores(self.reader)
        return BinnedScores(self.reader, self.bins, self.from_logits)

    def guess_statistics(self) -> Sequence[Statistic]:
        return self.statistics()

    def guesses(self, curve: Curve) -> list[Array]:  # type: ignore[override]
        return self._guesses(curve.negatives, curve.positives)


@options
class ClassArea(Area, ClassProbabilityMetric, ClassMean):
    """An area for each class against the rest, averaged over the classes where it is defined.

    `average` is "macro" or "weighted". `from_logits` applies softmax before ranking.
    """

    average: AnySpelling[Literal["macro", "weighted"]] = field(default="macro", repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(average=naming.one_of("average", self.average, ("macro", "weighted")))

    @property
    def takes_probabilities(self) -> bool:
        return self.bins is not None and not self.from_logits

    def statistic(self) -> Statistic:
        if self.bins is None:
            return KeptClassScores(self.reader, self.from_logits)
        return BinnedScores(self.reader, self.bins, self.from_logits)

    def by_class(self, curve: Curve) -> Array:
        return self._by_class(self.area(curve), curve)

    def averaged(self, areas: Array, curve: Curve) -> Array:
        support = None if self.average == "macro" else curve.positives.reshape(-1, curve.classes)
        return mean_of_defined(self._by_class(areas, curve), support)

    def _by_class(self, areas: Array, curve: Curve) -> Array:
        areas = areas.reshape(-1, curve.classes)
        return where(self.included(areas == areas), areas)


@register("binary_roc")
@options
class BinaryAUROC(BinaryArea, RocArea):
    """The area under the ROC curve: the chance that a positive outscores a negative.

    Ties count half. It is NaN unless both classes are present.

    Shapes:
        Inputs (N, ...) are any real scores, and targets (N, ...) are 0 or 1.

    Args:
        bins: Round probabilities into this many equal steps, instead of keeping every score.
        from_logits: Whether inputs are logits, which matters with `bins` or two scores per target.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "roc"


@register("binary_prc")
@options
class BinaryAUPRC(BinaryArea, PrecisionRecallArea):
    """The area under the precision-recall curve. It is NaN without positives.

    Shapes:
        Inputs (N, ...) are any real scores, and targets (N, ...) are 0 or 1.

    Args:
        method: "average_precision", or "trapezoid" for trapezoids that start at precision 1.
        bins: Round probabilities into this many equal steps, instead of keeping every score.
        from_logits: Whether inputs are logits, which matters with `bins` or two scores per target.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "prc"


@register("categorical_roc")
@options
class CategoricalAUROC(ClassArea, RocArea):
    """The area under each class's ROC curve against the rest, averaged where it is defined.

    Shapes:
        Inputs (N, ..., C) are class scores, and targets (N, ...) are class indices.

    Args:
        average: Over classes: "macro" (evenly) or "weighted" (by support).
        bins: Round probabilities into this many equal steps, instead of keeping every score.
        from_logits: Whether to apply softmax before ranking.
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "multiclass_auroc"


@register("categorical_prc")
@options
class CategoricalAUPRC(ClassArea, PrecisionRecallArea):
    """The area under each class's precision-recall curve, averaged where it is defined.

    Shapes:
        Inputs (N, ..., C) are class scores, and targets (N, ...) are class indices.

    Args:
        average: Over classes: "macro" (evenly) or "weighted" (by support).
        method: "average_precision", or "trapezoid" for trapezoids that start at precision 1.
        bins: Round probabilities into this many equal steps, instead of keeping every score.
        from_logits: Whether to apply softmax before ranking.
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """
