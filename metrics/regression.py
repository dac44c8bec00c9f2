"""Metrics of one real prediction per real target."""

import math
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightmeter import naming
from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array, library
from lightmeter.metrics.core.cell_metric import CellMetric, options
from lightmeter.metrics.core.metric import Direction
from lightmeter.metrics.core.registry import register
from lightmeter.metrics.maths import clipped, ratio, root
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.reading.cells import Cells
from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.reading.shapes import Layout, trimmed
from lightmeter.metrics.statistics import CoMoments, KeptPairs, Mean, Moments, State, Statistic
from lightmeter.metrics.statistics.foreign import Parameters
from lightmeter.metrics.storage.keys import Key

_BOUNDS = ("lt_mask", "gt_mask")


class RegressionMetric(CellMetric):
    """The base for metrics of real numbers. A NaN target is missing."""

    direction = Direction.MINIMIZE
    differentiable = True


class ElementwiseMetric(RegressionMetric):
    """The weighted mean of a value per cell. Subclass it and override `unreduced`.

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
        return Mean(reader, self._values, (parameters,), parameters.keywords, key=key)

    def _values(self, cells: Cells, parameters: Parameters) -> Array:
        batch = cells.batch
        dtype = torch.promote_types(batch.inputs.dtype, torch.float32)

        def shaped(array: Array) -> Tensor:
            return arrays.as_tensor(array).reshape(batch.targets.shape)

        inputs, targets = (
            shaped(each).to(dtype, copy=True) for each in (cells.inputs, cells.targets)
        )
        extras = dict(batch.extras)
        for name in _BOUNDS:
            flags = cells.flags(name)
            extras[name] = (
                torch.zeros_like(targets, dtype=torch.bool) if flags is None else shaped(flags)
            )
        values = self.unreduced(inputs, targets, **parameters.select(extras))
        if trimmed(values.shape) != cells.layout.shape:
            raise ValueError(
                f"{type(self).__name__}.unreduced gave shape {tuple(values.shape)}, but must give "
                f"one value per target: {tuple(targets.shape)}. Do not sum or average in it."
            )
        return arrays.real(cells.matrix(values))


@register()
class MSE(RegressionMetric):
    """The mean squared error."""

    bounded: ClassVar[bool] = False

    def statistic(self) -> Statistic:
        reads = _BOUNDS if self.bounded else ()
        key = Key("squared_error", {"bounded": self.bounded})
        return Mean(self.reader, _squared_error, (self.bounded,), reads, cellwise=True, key=key)


@register()
class MAE(RegressionMetric):
    """The mean absolute error."""

    bounded: ClassVar[bool] = False

    def statistic(self) -> Statistic:
        reads = _BOUNDS if self.bounded else ()
        key = Key("absolute_error", {"bounded": self.bounded})
        return Mean(self.reader, _absolute_error, (self.bounded,), reads, cellwise=True, key=key)


@register()
class RMSE(MSE):
    """The root of the mean squared error."""

    def formula(self, mean: Array) -> Array:
        return root(mean)


@register()
class BoundedMSE(MSE):
    """MSE with no error below a target flagged by `lt_mask`, or above one flagged by `gt_mask`."""

    alias = "bounded-mse"
    bounded = True


@register()
class BoundedMAE(MAE):
    """MAE with no error below a target flagged by `lt_mask`, or above one flagged by `gt_mask`."""

    alias = "bounded-mae"
    bounded = True


@register()
class BoundedRMSE(RMSE):
    """The root of `BoundedMSE`."""

    alias = "bounded-rmse"
    bounded = True


@register()
class MAPE(RegressionMetric):
    """The mean of |error| / |target|, as a fraction. A target of 0 counts as 2.2e-16."""

    def statistic(self) -> Statistic:
        return Mean(self.reader, _relative_error, cellwise=True, key=Key("relative_error"))


class Agreement(RegressionMetric):
    """A metric relative to the targets' spread, which pooling columns would inflate."""

    direction = Direction.MAXIMIZE

    def statistic(self) -> Statistic:
        return Moments(self.reader)

    def check(self, batch: Batch, layout: Layout) -> None:
        if self.tasks is None and layout.columns > 1:
            raise ValueError(
                f"{self.alias} was given {layout.columns} columns. Set tasks={layout.columns} to "
                "score each and average, or tasks='pooled' to treat them as one."
            )


@register()
class R2Score(Agreement):
    """1 - residual sum of squares / total sum of squares."""

    alias = "r2"

    def formula(self, moments: CoMoments) -> Array:
        bias = moments.x - moments.y
        return _explained(moments.ee + moments.weight * bias**2, moments.yy)


@register()
class ExplainedVariance(Agreement):
    """1 - variance of the errors / variance of the targets."""

    def formula(self, moments: CoMoments) -> Array:
        return _explained(moments.ee, moments.yy)


@register("pearson")
@options
class PearsonCorrCoef(Agreement):
    """Pearson's r, after an optional "sigmoid" or "tanh" of the inputs."""

    transform_inputs: str | None = None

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
class SpearmanCorrCoef(Agreement):
    """Pearson's r of the ranks; ties share their mean rank. It keeps every pair."""

    differentiable = False

    def statistic(self) -> Statistic:
        return KeptPairs(self.reader)

    def formula(self, ranks: State) -> Array:
        return _correlation(**ranks)


def _error(cells: Cells, bounded: bool) -> Array:
    error = cells.difference
    if bounded and (below := cells.flags("lt_mask")) is not None:
        error = library(error).where(below & (error < 0), 0, error)
    if bounded and (above := cells.flags("gt_mask")) is not None:
        error = library(error).where(above & (error > 0), 0, error)
    return error


def _squared_error(cells: Cells, bounded: bool) -> tuple[Array, Array]:
    error = _error(cells, bounded)
    return error, error


def _absolute_error(cells: Cells, bounded: bool) -> Array:
    return arrays.on_all_cores(abs, _error(cells, bounded))


def _relative_error(cells: Cells) -> Array:
    def relative(error: Array, targets: Array) -> Array:
        return abs(error) / abs(targets).clip(sys.float_info.epsilon)

    return arrays.on_all_cores(relative, cells.difference, cells.targets)


def _explained(residual: Array, total: Array) -> Array:
    """For constant targets: 1 if nothing is left over, else 0."""
    share = 1 - ratio(residual, total)
    if arrays.known_all(total):
        return share
    return library(total).where(total == 0, residual == 0, share)


def _correlation(xx: Array, yy: Array, xy: Array) -> Array:
    return clipped(ratio(xy, root(xx) * root(yy), math.nan), -1, 1)
