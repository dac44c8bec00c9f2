"""Metrics of one real prediction per real target."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from lightmeter import naming
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout, trimmed
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.maths import clipped, ratio, root, where
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import CoMoments, KeptPairs, Mean, Moments, State, Statistic
from lightmeter.metrics.statistics.foreign import Parameters
from lightmeter.metrics.statistics.samples import BOUNDS, ValueSample
from lightmeter.metrics.statistics.sums import ErrorMean
from lightmeter.naming import AnySpelling

_HALVINGS = 20


class RegressionMetric(CellMetric):
    """The base for metrics of real numbers. A subclass gives a `statistic` and a `formula`.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...). A NaN target is missing.

    Args:
        tasks: A count or names for the columns on the targets' last axis. Each column is then
            scored alone, and the defined scores are averaged. With None or "pooled", all targets
            are scored together.
        task_weights: A weight for each column. With `tasks` it weights the average of their scores,
            and otherwise it multiplies the weights of the column's targets.
        per_sample: Whether to score each row, such as an image, alone. The defined scores are then
            averaged by `sample_weight`.
    """

    direction = Direction.MINIMIZE
    differentiable = True
    kind: ClassVar[str | None] = "regression"
    bounded: ClassVar[bool] = False  # whether it reads `lt_mask` and `gt_mask`


class _MeanOfCode(Mean):
    """A `Mean` whose option is the `Parameters` of a user's function."""

    stored_key = Mean.stored_key

    @property
    def named_keywords(self) -> Collection[str]:
        return self.options[0].names[2:]


class ElementwiseMetric(RegressionMetric):
    """The weighted mean of a value per target. Subclass it and override `unreduced`.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.

    Example:
        >>> class CubedError(ElementwiseMetric):
        ...     def unreduced(self, inputs, targets, **extras):
        ...         return (inputs - targets).abs() ** 3
        >>> CubedError()(torch.tensor([1.0, 5.0, 9.0]), torch.tensor([1.0, 3.0, float("nan")]))
        tensor(4.)
    """

    def unreduced(self, inputs: Tensor, targets: Tensor, **extras: Any) -> Tensor:
        """A value per cell. `lt_mask` and `gt_mask` are always among the extras."""
        raise NotImplementedError(f"{type(self).__name__} must define unreduced(inputs, targets).")

    def statistic(self) -> Statistic:
        parameters = Parameters.of(self.unreduced)
        reader = Reader(**self.reading, eager=True)
        key = Key("elementwise", is_custom=True)
        return _MeanOfCode(reader, self._values, (parameters,), parameters.keywords, key=key)

    def _values(self, cells: Cells, parameters: Parameters) -> Array:
        batch = cells.batch
        dtype = torch.promote_types(batch.inputs.dtype, torch.float32)

        def shaped(array: Array) -> Tensor:
            return arrays.as_tensor(array).reshape(batch.targets.shape)

        inputs, targets = (
            shaped(each).to(dtype, copy=True) for each in (cells.inputs, cells.targets)
        )
        extras = dict(batch.extras)
        for name in BOUNDS:
            extras[name] = shaped(cells.flags(name))
        values = self.unreduced(inputs, targets, **parameters.select(extras))
        if trimmed(values.shape) != cells.layout.shape:
            raise ValueError(
                f"{type(self).__name__}.unreduced gave shape {tuple(values.shape)}, but must give "
                f"one value per target: {tuple(targets.shape)}. Do not sum or average in it."
            )
        return arrays.real(cells.matrix(values))


class ConvexError(RegressionMetric):
    """An error that is convex in a constant prediction, so that a search finds the best one."""

    def guess_statistics(self) -> Sequence[Statistic]:
        return (ValueSample(self.reader, BOUNDS if self.bounded else ()),)

    def guesses(self, sample: Any) -> list[Array]:
        if not sample["weight"].any():
            return []
        targets, bounds = (
            sample["targets"],
            {name: sample[name] for name in BOUNDS if name in sample},
        )
        score = self._scorer(targets, sample["weight"], {}, **bounds)
        low, high = targets.min(0), targets.max(0)
        for _ in range(_HALVINGS):
            left, right = low + 0.49 * (high - low), low + 0.51 * (high - low)
            falls = score(right) < score(left)
            low, high = np.where(falls, left, low), np.where(falls, high, right)
        # Absolute errors are least at one of the targets.
        nearest = np.take_along_axis(targets, abs(targets - low).argmin(0)[None], 0)[0]
        return [score(low), score(nearest)]


class SquaredError(ConvexError):
    """A function of squared errors. Without bounds, the best constant is the targets' mean."""

    def guess_statistics(self) -> Sequence[Statistic]:
        return super().guess_statistics() if self.bounded else (Moments(self.reader),)

    def guesses(self, moments: Any) -> list[Array]:
        if self.bounded:
            return super().guesses(moments)
        spread = root(ratio(moments.yy, moments.weight))
        targets = np.stack([moments.y - spread, moments.y + spread])
        return [self._scorer(targets, np.stack([moments.weight] * 2), {})(moments.y)]


@register()
@options
class MSE(SquaredError):
    """The mean squared error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        return _mean(self, "squared_error", _squared_error)


@register()
@options
class MAE(ConvexError):
    """The mean absolute error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        return _mean(self, "absolute_error", absolute_error)


@register()
@options
class RMSE(MSE):
    """The root of the mean squared error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, mean: Array) -> Array:
        return root(mean)


@register()
@options
class PSNR(MSE):
    """The peak signal-to-noise ratio of each image, in decibels: 10 log10(data_range² / MSE).

    The images' values are averaged, and a perfect image scores inf.

    Shapes:
        Inputs and targets have the same shape (N, ...), with an image in each row.

    Args:
        data_range: The greatest possible value less the least, such as 1 or 255. It is required.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    data_range: float | None = None
    per_sample: bool = field(default=True, repr=False)

    direction = Direction.MAXIMIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._set_number("data_range", sys.float_info.min, sys.float_info.max)
        except ValueError:
            raise ValueError(
                f"PSNR needs data_range, one number above 0, and not {self.data_range!r}: 1 for "
                "images from 0 to 1, 2 from -1 to 1, or 255 for bytes."
            ) from None

    def formula(self, mean: Array) -> Array:
        noise = library(mean).log10(where(mean != 0, mean, 1))  # The gradient must stay finite.
        return where(mean != 0, 20 * math.log10(self.data_range or 1) - 10 * noise, math.inf)


@register()
@options
class BoundedMSE(MSE):
    """The mean squared error, for targets of which some are only upper or lower bounds.

    A prediction below a target flagged by `lt_mask`, or above one flagged by `gt_mask`, has no
    error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...). `lt_mask` and `gt_mask` are
        booleans of that shape, given with each batch.

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "bounded-mse"
    bounded = True


@register()
@options
class BoundedMAE(MAE):
    """The mean absolute error, for targets of which some are only upper or lower bounds.

    A prediction below a target flagged by `lt_mask`, or above one flagged by `gt_mask`, has no
    error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...). `lt_mask` and `gt_mask` are
        booleans of that shape, given with each batch.

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "bounded-mae"
    bounded = True


@register()
@options
class BoundedRMSE(RMSE):
    """The root mean squared error, for targets of which some are only upper or lower bounds.

    A prediction below a target flagged by `lt_mask`, or above one flagged by `gt_mask`, has no
    error.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...). `lt_mask` and `gt_mask` are
        booleans of that shape, given with each batch.

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "bounded-rmse"
    bounded = True


@register()
@options
class MAPE(ConvexError):
    """The mean of |error| / |target|, as a fraction. A target of 0 counts as 2.2e-16.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        return ErrorMean(self.reader, _relative_error, cellwise=True, key=Key("relative_error"))


class Agreement(RegressionMetric):
    """A metric relative to the targets' spread, which pooling columns would inflate."""

    direction = Direction.MAXIMIZE

    def statistic(self) -> Statistic:
        return Moments(self.reader)

    def check(self, batch: Batch, layout: Layout) -> None:
        is_series = self.per_sample and len(layout.shape) == 2
        if self.tasks is None and layout.columns > 1 and not is_series:
            raise ValueError(
                f"{self.alias} was given {layout.columns} columns. Set tasks={layout.columns} to "
                "score each and average, or tasks='pooled' to treat them as one."
            )


@register()
@options
class R2Score(Agreement, SquaredError):
    """The coefficient of determination: 1 - residual sum of squares / total sum of squares.

    For constant targets it is 1 if the predictions are exact, and otherwise 0.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names of columns to score and average, or "pooled". Several need it.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "r2"

    def formula(self, moments: CoMoments) -> Array:
        bias = moments.x - moments.y
        return _explained(moments.ee + moments.weight * bias**2, moments.yy)


@register()
@options
class ExplainedVariance(Agreement, SquaredError):
    """1 - variance of the errors / variance of the targets. Unlike R², it ignores a bias.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names of columns to score and average, or "pooled". Several need it.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def formula(self, moments: CoMoments) -> Array:
        return _explained(moments.ee, moments.yy)


@register("pearson")
@options
class PearsonCorrCoef(Agreement):
    """Pearson's correlation of inputs and targets. It is NaN if either is constant.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        transform_inputs: "sigmoid" or "tanh", to apply to the inputs first.
        tasks: A count or names of columns to score and average, or "pooled". Several need it.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    transform_inputs: AnySpelling[Literal["sigmoid", "tanh"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transform_inputs is not None:
            name = naming.one_of("transform_inputs", self.transform_inputs, ("sigmoid", "tanh"))
            self._set(transform_inputs=name)

    def statistic(self) -> Statistic:
        return Moments(self.reader, self.transform_inputs)

    def formula(self, moments: CoMoments) -> Array:
        return _correlation(moments.xx, moments.yy, moments.xy)


@register("spearman")
@options
class SpearmanCorrCoef(Agreement):
    """Pearson's correlation of the ranks. Ties share their mean rank, and every pair is kept.

    Shapes:
        Inputs and targets are real numbers of the same shape (N, ...).

    Args:
        tasks: A count or names of columns to score and average, or "pooled". Several need it.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    differentiable = False

    def statistic(self) -> Statistic:
        return KeptPairs(self.reader)

    def formula(self, ranks: State) -> Array:
        return _correlation(**ranks)


def _mean(metric: RegressionMetric, name: str, value: Callable[..., Any]) -> Mean:
    kind, reads = (Mean, BOUNDS) if metric.bounded else (ErrorMean, ())  # A bound may hide an inf.
    key = Key(name, {"bounded": metric.bounded})
    return kind(metric.reader, value, (metric.bounded,), reads, cellwise=True, key=key)


def _error(cells: Cells, bounded: bool) -> Array:
    error = cells.difference
    if bounded and "lt_mask" in cells.batch.extras:
        error = library(error).where(cells.flags("lt_mask") & (error < 0), 0, error)
    if bounded and "gt_mask" in cells.batch.extras:
        error = library(error).where(cells.flags("gt_mask") & (error > 0), 0, error)
    return error


def _squared_error(cells: Cells, bounded: bool) -> tuple[Array, Array]:
    error = _error(cells, bounded)
    return error, error


def absolute_error(cells: Cells, bounded: bool) -> Array:
    """Each cell's; if `bounded`, none on the far side of a bound."""
    return arrays.on_all_cores(abs, _error(cells, bounded))


def _relative_error(cells: Cells) -> Array:
    def relative(error: Array, targets: Array) -> Array:
        return abs(error) / abs(targets).clip(sys.float_info.epsilon)

    return arrays.on_all_cores(relative, cells.difference, cells.targets)


def _explained(residual: Array, total: Array) -> Array:
    """For constant targets: 1 if nothing is left over, else 0."""
    return where(total != 0, 1 - ratio(residual, total), residual == 0)


def _correlation(xx: Array, yy: Array, xy: Array) -> Array:
    return clipped(ratio(xy, root(xx) * root(yy), math.nan), -1, 1)
