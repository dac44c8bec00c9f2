"""Metrics of the probabilities themselves: cross-entropy, Brier score and calibration."""

from collections.abc import Callable
from dataclasses import field

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.binary import BinaryMetric
from lightmeter.metrics.categorical import CategoricalMetric
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.maths import ratio, sigmoid
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import Calibration, ClassTotals, Mean, State, Statistic
from lightmeter.metrics.statistics.sums import ScoreMean


@options
class ClassProbabilityMetric(CategoricalMetric):
    """The base for metrics of class probabilities, or of logits with `from_logits`."""

    from_logits: bool = False

    needs_scores = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_flag("from_logits")

    @property
    def takes_probabilities(self) -> bool:
        return not self.from_logits


@options
class CalibrationError(CellMetric):
    """The weighted mean gap between confidence and outcome, over `bins` equal-width bins."""

    bins: int = field(default=15, repr=False)

    direction = Direction.MINIMIZE
    is_unbeatable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_count("bins", 1)

    def formula(self, bins: State) -> Array:
        return ratio(abs(bins["confidence"] - bins["true"]).sum(-1), bins["weight"].sum(-1))


@register()
@options
class BinaryCrossEntropy(BinaryMetric):
    """The log loss: the mean of -ln(the probability given to the target).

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

    direction = Direction.MINIMIZE
    differentiable = uses_soft_targets = True

    def statistic(self) -> Statistic:
        return _mean(self, "binary_cross_entropy", binary_surprise)


@register()
@options
class BinaryBrierScore(BinaryMetric):
    """The mean squared gap between probability and target.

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

    direction = Direction.MINIMIZE
    differentiable = uses_soft_targets = True

    def statistic(self) -> Statistic:
        return _mean(self, "binary_brier", _binary_squared_gap)


@register("binary_ece")
@options
class BinaryCalibrationError(CalibrationError, BinaryMetric):
    """The expected calibration error of the probability of a positive.

    It is the gap between a bin's mean probability and its share of positives, averaged over the
    bins by their weight.

    Shapes:
        Inputs (N, ...) are probabilities, and targets (N, ...) are 0 or 1.

    Args:
        bins: The number of equal-width bins of probability.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether each score is for a label of its own, and never one of a pair.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        options = self.reader, _binary_forecast, self.from_logits, self.bins
        return Calibration(*options, cellwise=True, name="binary_calibration")


@register()
@options
class CategoricalCrossEntropy(ClassProbabilityMetric):
    """The mean, per target or token, of -ln(the probability given to it).

    Shapes:
        Inputs (N, ..., C) are probabilities. Targets are class indices (N, ...), or one-hot or soft
        rows (N, ..., C).

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    direction = Direction.MINIMIZE
    differentiable = uses_soft_targets = True

    def statistic(self) -> Statistic:
        return _mean(self, "cross_entropy", surprise)

    def guesses(self, totals: ClassTotals) -> list[Array]:
        """Always the classes' shares. This is in closed form, for whole vocabularies."""
        shares = np.asarray(totals.labelled / totals.labelled.sum(1)[:, None])
        entropy = -(shares * np.log(shares + (shares == 0))).sum(1)
        return [self.evaluate({}, entropy, by_task=True)]


@register()
@options
class Perplexity(CategoricalCrossEntropy):
    """The exponential of the mean cross-entropy per token.

    Shapes:
        Inputs (N, ..., C) are probabilities. Targets are class indices (N, ...), or one-hot or soft
        rows (N, ..., C).

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, cross_entropy: Array) -> Array:
        return library(cross_entropy).exp(cross_entropy)


@register()
@options
class CategoricalBrierScore(ClassProbabilityMetric):
    """The mean squared distance between the probabilities and the one-hot or soft target.

    Shapes:
        Inputs (N, ..., C) are probabilities. Targets are class indices (N, ...), or one-hot or soft
        rows (N, ..., C).

    Args:
        from_logits: Whether inputs are logits instead of probabilities.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    direction = Direction.MINIMIZE
    differentiable = uses_soft_targets = True

    def statistic(self) -> Statistic:
        return _mean(self, "brier", _squared_distance)


@register("categorical_ece")
@options
class CategoricalCalibrationError(CalibrationError, ClassProbabilityMetric):
    """The expected calibration error of the highest probability.

    It is the gap between a bin's mean confidence and its accuracy, averaged over the bins by their
    weight.

    Shapes:
        Inputs (N, ..., C) are probabilities. Targets are class indices (N, ...), or one-hot or soft
        rows (N, ..., C).

    Args:
        bins: The number of equal-width bins of probability.
        from_logits: Whether inputs are logits instead of probabilities.
        class_dim: The axis of the inputs that holds the classes.
        num_classes: The number of classes, if it should be checked against the scores.
        mask_target: The target values that mean missing.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        options = self.reader, _forecast, self.from_logits, self.bins
        return Calibration(*options, cellwise=True, name="calibration")


def _mean(
    metric: BinaryMetric | ClassProbabilityMetric,
    name: str,
    value: Callable[..., Array | tuple[Array, Array]],
) -> Mean:
    key = Key(name, {"logits": metric.from_logits})
    kind = ScoreMean if isinstance(metric, ClassProbabilityMetric) else Mean
    return kind(metric.reader, value, (metric.from_logits,), cellwise=True, key=key)


def _binary_forecast(cells: Cells, from_logits: bool) -> tuple[Array, Array]:
    scores = arrays.real(cells.inputs)
    return sigmoid(scores) if from_logits else scores, cells.targets


def _binary_squared_gap(cells: Cells, from_logits: bool) -> tuple[Array, Array]:
    probability, positive = _binary_forecast(cells, from_logits)
    gap = probability - arrays.real(positive if cells.soft is None else cells.cleaned(cells.soft))
    return gap, gap


def binary_surprise(cells: Cells, from_logits: bool) -> Array:
    """Each binary cell's cross-entropy."""

    def of_label(positive: Array) -> Array:
        if not from_logits:
            negative = arrays.cast_like(~positive, cells.inputs)
            return -library(negative).log(abs(cells.inputs - negative))
        logits, flags = arrays.as_tensor(cells.inputs), arrays.as_tensor(positive)
        margin = logits * (flags.to(torch.uint8).to(logits.dtype) * 2 - 1)
        return cells.matrix(-torch.nn.functional.logsigmoid(margin))

    if cells.soft is None:
        return of_label(cells.targets)
    # The other class has the lesser share. Where that is 0, its surprise may be infinite.
    other = arrays.real(cells.cleaned(library(cells.soft).minimum(cells.soft, 1 - cells.soft)))
    return (1 - other) * of_label(cells.targets) + other * of_label(cells.targets ^ (other > 0))


def surprise(cells: Cells, from_logits: bool) -> Array:
    """Each cell's cross-entropy. It reads every score, so it is worked out once for a batch."""

    def log_probability(scores: Tensor, labels: Tensor) -> Tensor:
        is_soft = labels.is_floating_point()  # A class without a share may have a probability of 0.
        own = _wide(scores.where(labels != 0, 1) if is_soft else scores.gather(1, labels))
        if from_logits:
            # On trust, the target's own score stands in for the best: an overflow would show.
            pivot = own if cells.is_trusted and not is_soft else _best(scores)
            own = own - pivot - _odds(scores, pivot).sum(1, keepdim=True).log()
        else:
            own = own.log()
        return (own * labels).sum(1) if is_soft else own

    memo = cells.batch.memo
    key = (surprise, from_logits, cells.layout, cells.tasks, cells.is_trusted)
    if key not in memo:
        memo[key] = -cells.map_scores(log_probability, soft=True, copies=1)
    return memo[key]


def _squared_distance(cells: Cells, from_logits: bool) -> Array:
    def distance(scores: Tensor, labels: Tensor) -> Tensor:
        probabilities = _softmax(scores) if from_logits else _wide(scores)
        if labels.is_floating_point():
            return (probabilities - labels).square().sum(1)
        gaps = probabilities.scatter(1, labels, probabilities.gather(1, labels) - 1)
        return gaps.square().sum(1)

    return cells.map_scores(distance, soft=True)


def _forecast(cells: Cells, from_logits: bool) -> tuple[Array, Array]:
    hits = cells.inputs == cells.labels
    if from_logits:
        return cells.map_scores(lambda z, _: 1 / _odds(z, _best(z)).sum(1), copies=1), hits
    return cells.best, hits


def _wide(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _best(logits: Tensor) -> Tensor:
    return _wide(logits.detach().amax(1, keepdim=True))


def _odds(logits: Tensor, pivot: Tensor) -> Tensor:
    """The start of a softmax. torch's own loses a vocabulary's small terms in its float32 sum."""
    return (logits - pivot).exp_()


def _softmax(logits: Tensor) -> Tensor:
    odds = _odds(logits, _best(logits))
    return odds / odds.sum(1, keepdim=True)
