"""Metrics of one score per target of 0 or 1."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar

import numpy as np

from lightmeter import naming
from lightmeter.metrics import outcomes
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.readers import BinaryReader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.maths import Array, ratio, root
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.outcomes import Beta, Finding, Smoothed
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import BinaryCounts, Counts, Statistic
from lightmeter.metrics.statistics.counts import thresholds


@options
class BinaryMetric(CellMetric):
    """The base for binary metrics. A subclass gives a `statistic` and a `formula`.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1. Without `tasks` or
        `multilabel`, inputs may instead hold a score for each of the two classes, on the last axis
        or the second.

    Args:
        from_logits: Whether inputs are logits. It is never guessed: a probability outside [0, 1] is
            an error.
        mask_target: A target value that means missing, a list of them, or None. A NaN target is
            always missing.
        soft_targets: Whether targets may lie between 0 and 1. Cross-entropy and the Brier score use
            them as they are, and other metrics cut them at 0.5.
        multilabel: Whether each target is a label of its own, so that two scores for one target are
            refused.
        tasks: A count or names for the columns on the targets' last axis. Each column is then
            scored alone, and the defined scores are averaged. With None or "pooled", all targets
            are scored together.
        task_weights: A weight for each column. With `tasks` it weights the average of their scores,
            and otherwise it multiplies the weights of the column's targets.
        per_sample: Whether to score each row, such as an image, alone. The defined scores are then
            averaged by `sample_weight`.
    """

    mask_target: int | Sequence[int] | None = -1
    from_logits: bool = False
    soft_targets: bool = field(default=False, repr=False)
    multilabel: bool = field(default=False, repr=False)

    direction = Direction.MAXIMIZE
    kind = "binary"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(mask_target=naming.ignored_labels(self.mask_target))
        for flag in ("from_logits", "soft_targets", "multilabel"):
            self._set_flag(flag)

    @property
    def takes_probabilities(self) -> bool:
        """Whether a score outside [0, 1] is an error."""
        return not self.from_logits

    @property
    def reader(self) -> BinaryReader:
        return BinaryReader(
            **self.reading,
            mask_target=tuple(naming.as_list(self.mask_target)),
            probabilities=self.takes_probabilities,
            soft=self.soft_targets,
            from_logits=self.from_logits,
        )

    def check(self, batch: Batch, layout: Layout) -> None:
        if layout.class_axis is not None and (self.multilabel or self.task_names):
            raise ValueError(
                f"Inputs of shape {tuple(batch.inputs.shape)} have two scores per target, but with "
                "tasks or several labels each target takes one. Give a target for each score; or "
                'for two classes, use kind="binary" without tasks.'
            )
        if layout.from_logits not in (None, self.from_logits):
            raise ValueError(
                "With two scores per target, all metrics must be told whether those are logits. "
                "Give each the same from_logits."
            )

    def guess_statistics(self) -> Sequence[Statistic]:
        if any(each.keywords != () for each in self.statistics()):
            return ()  # It reads more than the targets.
        return (BinaryCounts(self.reader, 0.5, self.from_logits),)

    def guesses(self, counts: Counts) -> list[Array]:
        return self._guesses(counts.tn + counts.fp, counts.tp + counts.fn)

    def _guesses(self, negatives: Array, positives: Array) -> list[Array]:
        """Always no, always yes, and always the share of positives."""
        own = {"threshold": 0.5} if hasattr(self, "threshold") else {}  # which parts no from yes
        score = self._scorer(np.arange(2)[:, None], np.stack([negatives, positives]), own)
        share = ratio(positives, positives + negatives)
        return [score(constant) for constant in (0 * share, 0 * share + 1, share)]


@options
class DecisionMetric(BinaryMetric):
    """A formula of `Counts`, where positive means a probability above `threshold`.

    With `tasks`, each may have a threshold of its own.
    """

    threshold: float | Sequence[float] = field(default=0.5, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(threshold=thresholds(self.threshold))
        if isinstance(self.threshold, tuple) and len(self.threshold) != len(self.task_names):
            raise ValueError(f"{len(self.threshold)} thresholds need as many tasks: {self.tasks}.")

    def statistic(self) -> Statistic:
        return BinaryCounts(self.reader, thresholds(self.threshold), self.from_logits)

    def guess_statistics(self) -> Sequence[Statistic]:
        return self.statistics()


class SoftMetric(BinaryMetric):
    """A formula of `Counts` that sum probabilities instead of decisions."""

    differentiable = True

    def statistic(self) -> Statistic:
        return BinaryCounts(self.reader, None, self.from_logits)


@register()
@options
class ConfusionCounts(DecisionMetric):
    """The numbers of true and false positives and negatives, as `tp`, `fp`, `fn` and `tn`.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to count each column too.
        task_weights: A weight for each column, which has no effect with `tasks`.
        per_sample: It has no effect, since counts are totals.
    """

    direction = None  # type: ignore[assignment]
    is_count: ClassVar[bool] = True

    def formula(self, counts: Counts) -> dict[str, Any]:
        return counts._asdict()


@register("accuracy")
@options
class BinaryAccuracy(DecisionMetric):
    """The share of decisions that are right.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        return ratio(counts.tp + counts.tn, sum(counts))


@register()
@options
class BinaryBalancedAccuracy(DecisionMetric):
    """The mean of recall and specificity, or the one of them whose class is present.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        positives, negatives = counts.tp + counts.fn, counts.tn + counts.fp
        present = (positives > 0) * 1 + (negatives > 0)
        return ratio(ratio(counts.tp, positives) + ratio(counts.tn, negatives), present)


@register()
@options
class BinaryPrecision(DecisionMetric, Finding, Smoothed):
    """The share of predicted positives that are right: tp / (tp + fp).

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.precision(counts, self.eps)


@register()
@options
class BinaryRecall(DecisionMetric, Finding, Smoothed):
    """The share of positives that are found: tp / (tp + fn).

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    is_unbeatable = True

    def formula(self, counts: Counts) -> Array:
        return outcomes.recall(counts, self.eps)


@register("f1")
@options
class BinaryF1(DecisionMetric, Finding, Smoothed):
    """The harmonic mean of precision and recall.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.f_beta(counts, 1, self.eps)


@register()
@options
class BinaryDice(BinaryF1):
    """The F1 of each image or volume, averaged over those that have or predict a positive.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    per_sample: bool = field(default=True, repr=False)


@register()
@options
class BinaryFBeta(DecisionMetric, Finding, Smoothed, Beta):
    """The harmonic mean of precision and recall, with recall weighted by `beta` squared.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        beta: How many times as much recall counts as precision.
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.f_beta(counts, self.beta, self.eps)


@register()
@options
class BinarySpecificity(DecisionMetric):
    """The share of negatives that are predicted negative: tn / (tn + fp).

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    is_unbeatable = True

    def formula(self, counts: Counts) -> Array:
        return outcomes.specificity(counts)


@register("binary_npv")
@options
class BinaryNegativePredictiveValue(DecisionMetric):
    """The share of predicted negatives that are right: tn / (tn + fn).

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.negative_predictive_value(counts)


@register("binary_iou")
@options
class BinaryJaccard(DecisionMetric, Finding):
    """The intersection over union of predicted and true positives: tp / (tp + fp + fn).

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.jaccard(counts)


@register()
@options
class BinaryCohenKappa(DecisionMetric):
    """The agreement of decisions and targets beyond chance, as a share of the most possible.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        tp, fp, fn, tn = counts
        return ratio(2 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


@register()
@options
class BinaryMCC(DecisionMetric):
    """Matthews' correlation between decisions and targets, from -1 to 1.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        threshold: A probability above this is a positive decision. With `tasks`, one or one each.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "binary-mcc"

    def formula(self, counts: Counts) -> Array:
        return _matthews(counts)


@register()
@options
class SoftBinaryPrecision(SoftMetric, Finding, Smoothed):
    """Precision with a gradient: the share of all predicted probability that is on positives.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def formula(self, counts: Counts) -> Array:
        return outcomes.precision(counts, self.eps)


@register()
@options
class SoftBinaryRecall(SoftMetric, Finding, Smoothed):
    """Recall with a gradient: the mean probability that is given to positives.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    is_unbeatable = True

    def formula(self, counts: Counts) -> Array:
        return outcomes.recall(counts, self.eps)


@register()
@options
class SoftBinaryMCC(SoftMetric):
    """Matthews' correlation with a gradient: it sums probabilities instead of decisions.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, counts: Counts) -> Array:
        return _matthews(counts)


def _matthews(counts: Counts) -> Array:
    tp, fp, fn, tn = counts
    return ratio(tp * tn - fp * fn, root((tp + fp) * (tp + fn)) * root((tn + fp) * (tn + fn)))
