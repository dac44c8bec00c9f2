"""A batch as statistics see it. Masks, weights, tasks and groups are applied here, once."""

import math
import operator
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.shapes import Layout, aligned
from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.kernels.arithmetic import ratio
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.pivots import less_pivots
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.rankings import Candidates

_SCORE_BYTES_AT_ONCE = {True: 1 << 23, False: 3 << 25}  # by whether they are on the CPU


class Cells:
    """Predictions and targets as matrices with a column per task; one column when pooled.

    Every sum has one entry per *lane*, a task within a group, and leaves out dropped cells.
    """

    # These may share the caller's memory, and floats may be float32: see `arrays.real`.
    inputs: Array  # scores, or for classes the predicted labels
    labels: Array  # for classes, the targets as indices that are safe to look up
    best: Array  # for classes, the score of the predicted label
    quantiles: Array  # for quantiles, all of the predictions, on a last axis
    candidates: Candidates  # for queries
    support: Array  # the weight of each lane
    peers: Collection[Any] = ()  # the collections of statistics that are given these cells
    is_trusted = False  # If so, no value was looked at to see that it is finite: see `Head`.

    def __init__(self, batch: Batch, layout: Layout, tasks: int, groups: int) -> None:
        self.batch = batch
        self.layout = layout
        self.tasks = tasks
        self.lanes = tasks * groups
        # Targets that have the class axis too are left to their reader.
        self.targets = self.matrix(self.shares[..., 0] if layout.is_soft else batch.targets)
        self.soft: Array | None = None  # binary targets between 0 and 1, as they were given
        self.valid: Array | None = None  # None: every cell counts
        self.weight: Array | None = None  # None: every valid cell counts once
        self.lane: Array | None = None  # None: a cell's lane is its column
        self.census: dict[str, Any] = {}

    def matrix(self, value: Any) -> Array:
        """A value per cell, in the layout of the cells."""
        batch = self.batch
        return arrays.as_array(value, batch.inputs, batch.differentiable).reshape(-1, self.tasks)

    def extra(self, name: str) -> Array:
        """A keyword that was given as a number, per row or per cell, as a value per cell."""
        batch, shape = self.batch, self.layout.shape
        array = arrays.as_array(batch.extras[name], batch.inputs, batch.differentiable)
        array = array.reshape(aligned(name, array.shape, shape))
        if array.shape != shape:
            array = library(array).broadcast_to(array, shape)
        return array.reshape(-1, self.tasks)

    def flags(self, name: str) -> Array:
        """A mask keyword of any dtype, as booleans per cell; all clear if it was not given."""
        return arrays.cast(self.extra(name), "bool") if name in self.batch.extras else ~self.ones

    @property
    def ones(self) -> Array:
        """A flag that is set for every cell."""
        return library(self.targets).ones_like(self.targets, dtype=bool)

    @property
    def counted(self) -> Array:
        """A flag for every cell, which is clear if it was dropped."""
        return self.ones if self.valid is None else self.valid

    @property
    def lane_of_cells(self) -> Array:
        """Lane numbers that broadcast to the cells."""
        return arrays.arange(self.tasks, self.targets) if self.lane is None else self.lane

    @cached_property
    def difference(self) -> Array:
        """Inputs less targets. It only rounds its last bit, so it is not widened."""
        return arrays.on_all_cores(operator.sub, self.inputs, self.targets)

    def keep(self, flags: Array) -> None:
        """Drop the cells whose flag is clear."""
        if not checks.known_all(flags):
            self.valid = flags if self.valid is None else flags & self.valid

    def tally(self, name: str, flags: Array) -> None:
        """Record in the census how many valid cells are flagged."""
        self.census[name] = sums.count(flags if self.valid is None else flags & self.valid)

    def cleaned(self, values: Array, fill: float = 0) -> Array:
        """The values, with `fill` in dropped cells."""
        return values if self.valid is None else sums.filled(values, self.valid, fill)

    def count(self, flags: Array) -> Array:
        """The weight of the flagged cells in each lane; int64 without weights."""
        if self.weight is not None:
            return self.total(arrays.real(flags))
        return self.by_lane(flags if self.valid is None else flags & self.valid)

    def sum(self, values: Array, times: Array | None = None) -> Array:
        """The weighted sum of `values * times` in each lane. Flags are counted."""
        if not arrays.is_floating(values):
            return self.count(values)
        cleaned = self.cleaned(values)
        if times is not None:
            times = cleaned if times is values else self.cleaned(arrays.floating(times))
        return self.total(*sums.wide(cleaned, times))

    def total(self, values: Array, times: Array | None = None) -> Array:
        """`sum`, of floats that are 0 in dropped cells. In float32, terms must not cancel."""
        if self.weight is not None:
            values, times = sums.product(values, times), self.weight
        return self.by_lane(values, times)

    def totals(self, values: Array) -> Array:
        """`total`, of several values per cell on a last axis, as (lanes, values)."""
        return self.by_lane(values if self.weight is None else values * self.weight[..., None])

    def by_lane(self, values: Array, times: Array | None = None) -> Array:
        """The plain sum of `values * times` in each lane; int64 for flags."""
        if values.ndim > 2:
            size = values.shape[2]
            if self.lane is None:
                return sums.column_sums(values.reshape(-1, self.tasks * size)).reshape(-1, size)
            index = sums.paired(self.lane[..., None], size, arrays.arange(size, values))
            return sums.sums_by_index(index, self.lanes * size, values).reshape(-1, size)
        if self.lane is None:
            return sums.column_sums(values, times)
        return sums.sums_by_index(self.lane, self.lanes, sums.product(values, times))

    def places(self, index: Array, size: int) -> Array:
        """Indices below `size`, moved to the stretch of that size which is their lane's."""
        return sums.paired(self.lane_of_cells, size, index)

    def histogram(self, index: Array, size: int, values: Array | None = None) -> Array:
        """The weight (times `values`) at each index below `size`, as (lanes, size)."""
        weights: Any = self.valid if self.weight is None else self.weight
        if self.lanes > 1:
            index = self.places(index, size)
        if values is not None:
            weights = sums.product(self.cleaned(values), self.weight)
        if weights is not None and weights.shape != index.shape:
            weights = library(index).broadcast_to(weights, index.shape)
        return sums.sums_by_index(index, self.lanes * size, weights).reshape(-1, size)

    def centred(self, *matrices: Array) -> list[tuple[Array, Array]]:
        """For each, a pivot per lane and the values less it: exactly 0 if dropped, or constant.

        The values must be 0 in dropped cells. They stay in float32 only if they will be summed so.
        """
        if self.weight is self.lane is None and len(self.targets):
            return less_pivots(matrices, self.valid)
        return [self._less_mean(arrays.real(values)) for values in matrices]

    def _less_mean(self, values: Array) -> tuple[Array, Array]:
        mean = ratio(self.total(values), self.support)
        mean = mean + ratio(self.sum(values - mean[self.lane_of_cells]), self.support)
        return mean, self.cleaned(values - mean[self.lane_of_cells])

    @property
    def scores(self) -> Tensor:
        """For classes, the scores in the cells' shape and then by class. They are not copied."""
        scores = self._by_class(self.batch.inputs)
        return scores if self.batch.differentiable else scores.detach()

    @property
    def shares(self) -> Tensor:
        """Likewise, one-hot or soft targets."""
        return self._by_class(self.batch.targets).detach()

    def _by_class(self, values: Any) -> Tensor:
        (shape, _, axis, *_), inputs = self.layout, arrays.as_tensor(self.batch.inputs)
        assert axis is not None
        values = arrays.as_tensor(values, inputs.device).reshape(inputs.shape)
        return values.movedim(axis, -1).reshape(*shape, self.layout.scores)

    def map_scores(
        self, function: Callable[[Tensor, Tensor], Tensor], soft: bool = False, copies: int = 4
    ) -> Array:
        """`function(scores, labels)` of rows of classes, a block at a time to keep them small.

        With `soft`, one-hot or soft targets come as they are, in place of a column of labels. The
        scores may be in half precision. It holds so many `copies` of them in float32 at once.
        """
        (shape, classes, *_), scores = self.layout, self.scores
        dtype, count = torch.promote_types(scores.dtype, torch.float32), math.prod(shape)
        soft = soft and self.layout.is_soft
        labels = self.shares if soft else arrays.as_tensor(self.labels).reshape(*shape, 1)
        if self.batch.differentiable and self.valid is not None:
            valid = arrays.as_tensor(self.valid).reshape(*shape, 1)
            scores, labels = scores.where(valid, 1), labels.masked_fill(~valid, 0)

        def of(scores: Tensor, labels: Tensor) -> Tensor:
            labels = labels.reshape(-1, labels.shape[-1])
            return function(scores.reshape(-1, classes), labels.to(dtype) if soft else labels)

        copies += 3 * soft
        cells = _SCORE_BYTES_AT_ONCE[scores.is_cpu] // (dtype.itemsize * classes * copies)
        if count <= cells:
            return self.matrix(of(scores, labels))
        found, start = None, 0
        for at in arrays.blocks(shape, cells):
            part = of(scores[at], labels[at])
            # Small parts kept between large temporaries would keep the heap from reusing those.
            found = part.new_empty(count) if found is None else found
            found[start : (start := start + part.numel())] = part.reshape(-1)
        return self.matrix(found)
