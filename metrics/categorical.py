"""Metrics of the class that scores highest."""

from collections.abc import Sequence
from dataclasses import field
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from lightmeter import naming
from lightmeter.metrics import outcomes
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import ClassReader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.maths import Array, mean_of_defined, ratio, root, where
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.outcomes import Beta, Smoothed
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import (
    ClassCounts,
    ClassTotals,
    Counts,
    LabelMean,
    Mean,
    PairCounts,
    Statistic,
)
from lightmeter.metrics.statistics.counts import Outcomes, without_classes
from lightmeter.metrics.statistics.samples import MAX_PAIRS
from lightmeter.naming import AnySpelling

MAX_CONFUSION_CLASSES = 8192


@options
class CategoricalMetric(CellMetric):
    """The base for multiclass metrics. A subclass gives a `formula`, and may give a `statistic`.

    Shapes:
        Inputs are a score per class (N, ..., C), or integer predicted labels (N, ...). Targets are
        class indices (N, ...), or one-hot or soft rows in the shape of the scores.

    Args:
        class_dim: The axis of the inputs that holds the classes. Use 1 for segmentation maps of
            shape (N, C, H, W).
        num_classes: The number of classes. Predicted labels need it. Scores show it themselves, and
            must match it if it is given.
        mask_target: A target value that means missing, a list of them, or None. A NaN target is
            always missing.
        tasks: A count or names for the columns on the targets' last axis. Each column is then
            scored alone, and the defined scores are averaged. With None or "pooled", all targets
            are scored together.
        task_weights: A weight for each column. With `tasks` it weights the average of their scores,
            and otherwise it multiplies the weights of the column's targets.
        per_sample: Whether to score each row, such as an image, alone. The defined scores are then
            averaged by `sample_weight`.
    """

    mask_target: int | Sequence[int] | None = -1
    class_dim: int = field(default=-1, repr=False)
    num_classes: int | None = field(default=None, repr=False)

    direction = Direction.MAXIMIZE
    kind = "multiclass"
    needs_scores: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(mask_target=naming.ignored_labels(self.mask_target))
        if self.num_classes is not None:
            self._set_count("num_classes", 2)

    @property
    def takes_probabilities(self) -> bool:
        """Whether a score outside [0, 1] is an error."""
        return False

    @property
    def reader(self) -> ClassReader:
        return ClassReader(
            **self.reading,
            mask_target=tuple(naming.as_list(self.mask_target)),
            probabilities=self.takes_probabilities,
            class_dim=self.class_dim,
            num_classes=self.num_classes,
        )

    def statistic(self) -> Statistic:
        return ClassCounts(self.reader)

    def check(self, batch: Batch, layout: Layout) -> None:
        if self.needs_scores and layout.class_axis is None:
            raise ValueError(f"{self.alias} needs a score per class, not predicted labels.")

    def guess_statistics(self) -> Sequence[Statistic]:
        reads_more = any(each.keywords != () for each in self.statistics())
        return () if reads_more else (ClassCounts(self.reader),)

    def guesses(self, totals: ClassTotals) -> list[Array]:
        """Always the commonest class or the rarest; or for scores, always the classes' shares."""
        weight = np.asarray(totals.labelled)
        classes = weight.shape[1]
        options = {"class_dim": -1, "num_classes": classes}
        score = self._scorer(np.arange(classes)[:, None], weight.T, options)
        if any(each.reads_scores for each in self.statistics()):
            fits = weight.size * classes <= MAX_PAIRS
            return [score(ratio(weight, weight.sum(1)[:, None]))] if fits else []
        return list(map(score, self.guess_classes(weight)))

    def guess_classes(self, weight: Array) -> list[Array]:
        """From each task's weight of each class, the classes that may be best to predict."""
        return [weight.argmax(1), np.where(weight > 0, weight, np.inf).argmin(1)]


@options
class ClassMean(CategoricalMetric):
    """A mean over classes. The cells of those in `exclude_classes` still count against the rest."""

    exclude_classes: int | Sequence[int] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(exclude_classes=naming.class_numbers("exclude_classes", self.exclude_classes))

    def check(self, batch: Batch, layout: Layout) -> None:
        super().check(batch, layout)
        excluded = naming.as_list(self.exclude_classes or ())
        if excluded and (max(excluded) >= layout.classes or len(excluded) == layout.classes):
            raise ValueError(
                f"exclude_classes is {excluded}, but the classes are 0 to {layout.classes - 1}, "
                "and one must be left. To drop the cells of a label, such as 255, use mask_target."
            )

    def included(self, flags: Array) -> Array:
        """Flags by class, with those of the excluded classes cleared."""
        excluded = self.exclude_classes
        return without_classes(flags, naming.as_list(excluded)) if excluded else flags

    def guess_classes(self, weight: Array) -> list[Array]:
        commonest = (weight * self.included(weight > 0)).argmax(1)
        return [*super().guess_classes(weight), commonest]


@options
class ClassAverage(ClassMean):
    """A formula of each class's `Counts`, averaged over the classes present or predicted.

    `average` is "macro" (evenly), "weighted" (by support) or "micro" (the counts pooled).
    """

    average: AnySpelling[Literal["macro", "micro", "weighted"]] = field(default="macro", repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(average=naming.one_of("average", self.average, ("macro", "micro", "weighted")))

    def of_counts(self, counts: Outcomes) -> Array:
        """The score of one class against the rest."""
        raise NotImplementedError

    def formula(self, totals: ClassTotals) -> Array:
        scored = self.included(totals.scored)
        if self.average == "micro":
            value = self.of_counts(Counts(*((n * scored).sum(-1) for n in totals.counts)))
        else:
            weights = scored if self.average == "macro" else totals.labelled * scored
            value = ratio((self.of_counts(totals) * weights).sum(-1), weights.sum(-1))
        return where(scored.any(-1), value) if self.exclude_classes else value

    def by_class(self, totals: ClassTotals) -> Array:
        return where(self.included(totals.scored), self.of_counts(totals))


@register()
@options
class CategoricalAccuracy(CategoricalMetric):
    """The share of targets whose class scores highest.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    tolerated_fault = "large_labels"  # as hearth documents

    def statistic(self) -> Statistic:
        return LabelMean(self.reader, _is_hit, cellwise=True, key=Key("hits"))


@register()
@options
class TopKAccuracy(CategoricalMetric):
    """The share of targets among the `k` highest scores. The first of equals ranks higher.

    Shapes:
        Inputs (N, ..., C) are class scores, and targets (N, ...) are class indices.

    Args:
        k: How many of the highest scores count.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    k: int = field(default=5, repr=False, kw_only=False)

    needs_scores = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_count("k", 1)

    def statistic(self) -> Statistic:
        key = Key("top_k_hits", {"k": self.k})
        return Mean(self.reader, _is_in_top, (self.k,), cellwise=True, key=key)


@register()
@options
class CategoricalBalancedAccuracy(ClassMean):
    """The mean recall of the classes that are present.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, totals: ClassTotals) -> Array:
        present = self.included(totals.labelled > 0)
        return mean_of_defined(where(present, ratio(totals.tp, totals.labelled)))


@register()
@options
class CategoricalPrecision(ClassAverage, Smoothed):
    """The share of a class's predictions that are right, averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.precision(counts, self.eps)


@register()
@options
class CategoricalRecall(ClassAverage, Smoothed):
    """The share of a class's targets that are found, averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.recall(counts, self.eps)


@register()
@options
class CategoricalF1(ClassAverage, Smoothed):
    """The harmonic mean of precision and recall, averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.f_beta(counts, 1, self.eps)


@register("dice")
@options
class CategoricalDice(CategoricalF1):
    """F1, averaged over the classes of each image or volume, and then over those.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).
        For scores of (N, C, H, W), set `class_dim=1`.

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    per_sample: bool = field(default=True, repr=False)


@register()
@options
class CategoricalFBeta(ClassAverage, Smoothed, Beta):
    """The weighted harmonic mean of precision and recall, averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        beta: How many times as much recall counts as precision.
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
        eps: Added to both sides of the ratio, unless its denominator is 0.
        dim: Only 0 is accepted, since samples are always on the first axis.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.f_beta(counts, self.beta, self.eps)


@register()
@options
class CategoricalSpecificity(ClassAverage):
    """Each class's true negative rate, tn / (tn + fp), averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    @property
    def is_unbeatable(self) -> bool:  # type: ignore[override]
        return bool(self.exclude_classes)  # Predicting an excluded class raises no false alarm.

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.specificity(counts)


@register("categorical_npv")
@options
class CategoricalNegativePredictiveValue(ClassAverage):
    """Each class's share of right rejections, tn / (tn + fn), averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.negative_predictive_value(counts)


@register("categorical_iou")
@options
class CategoricalJaccard(ClassAverage):
    """The intersection over union of predictions and targets, averaged over classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).
        For scores of (N, C, H, W), set `class_dim=1`.

    Args:
        average: Over classes: "macro" (evenly), "weighted" (by support) or "micro" (pooled).
        exclude_classes: Classes to leave out of the average, such as a background.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def of_counts(self, counts: Outcomes) -> Array:
        return outcomes.jaccard(counts)


@register()
@options
class CategoricalCohenKappa(CategoricalMetric):
    """The agreement of predictions and targets beyond chance, as a share of the most possible.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, totals: ClassTotals) -> Array:
        return ratio(_beyond_chance(totals), _disagreement(totals.labelled, totals.predicted))


@register()
@options
class CategoricalMCC(CategoricalMetric):
    """Matthews' correlation between predicted and true classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "multiclass-mcc"

    def formula(self, totals: ClassTotals) -> Array:
        spreads = [root(_disagreement(n, n)) for n in (totals.labelled, totals.predicted)]
        return ratio(_beyond_chance(totals), spreads[0] * spreads[1])


@register()
@options
class ConfusionMatrix(CategoricalMetric):
    """Counts with a row per true class and a column per predicted class, for up to 8192 classes.

    Shapes:
        Inputs are class scores (N, ..., C) or integer labels (N, ...), and targets are (N, ...).

    Args:
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, which only predicted labels need.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to count each column too.
        task_weights: A weight for each column, which has no effect with `tasks`.
        per_sample: It has no effect, since counts are totals.
    """

    direction = None  # type: ignore[assignment]
    is_count = True

    def statistic(self) -> Statistic:
        return PairCounts(self.reader)

    def check(self, batch: Batch, layout: Layout) -> None:
        if layout.classes > MAX_CONFUSION_CLASSES:
            raise ValueError(
                f"A confusion matrix is limited to {MAX_CONFUSION_CLASSES} classes, not "
                f"{layout.classes}. Precision and recall by class have no such limit."
            )


def _is_hit(cells: Cells) -> Array:
    return cells.inputs == cells.targets


def _is_in_top(cells: Cells, k: int) -> Array:
    def rank(scores: Tensor, labels: Tensor) -> Tensor:
        own = scores.gather(1, labels)
        earlier = torch.arange(scores.shape[1], device=scores.device) < labels
        return ((scores > own) | ((scores == own) & earlier)).sum(1, dtype=torch.int32)

    return cells.map_scores(rank) < k


def _beyond_chance(totals: ClassTotals) -> Array:
    chance = (totals.labelled * totals.predicted).sum(-1)
    return totals.tp.sum(-1) * totals.labelled.sum(-1) - chance


def _disagreement(first: Array, second: Array) -> Array:
    """The weight of pairs from the two whose classes differ: exactly 0 for one shared class."""
    return (first * (second.sum(-1)[..., None] - second)).sum(-1)
