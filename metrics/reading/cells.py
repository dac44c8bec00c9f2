"""A batch as statistics see it. Masks, weights, tasks and groups are applied here, once."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array, library
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.reading.shapes import Layout, aligned

_SCORES_AT_ONCE = {"cpu": 1 << 20}
_SCORES_AT_ONCE_ON_ACCELERATOR = 1 << 26


class Cells:
    """Predictions and targets as matrices with a column per task; one column when pooled.

    Every sum has one entry per *lane*, a task within a group, and leaves out dropped cells.
    """

    # Both may share the caller's memory, and floats may be float32: see `arrays.real`.
    inputs: Array  # scores, or for classes the predicted labels
    targets: Array
    support: Array  # the weight of each lane

    def __init__(self, batch: Batch, layout: Layout, tasks: int, groups: int) -> None:
        self.batch = batch
        self.layout = layout
        self.tasks = tasks
        self.lanes = tasks * groups
        self.valid: Array | None = None  # None: every cell counts
        self.weight: Array | None = None  # None: every valid cell counts once
        self.lane: Array | None = None  # None: a cell's lane is its column
        self.census: dict[str, Any] = {}
        self._difference: Array | None = None

    def matrix(self, value: Any) -> Array:
        """A value per cell, in the layout of the cells."""
        return self.batch.array(value).reshape(-1, self.tasks)

    def extra(self, name: str) -> Array | None:
        """A keyword given as a number, per row or per cell, as a value per cell."""
        if (value := self.batch.extras.get(name)) is None:
            return None
        array, shape = self.batch.array(value), self.layout.shape
        array = array.reshape(aligned(name, array.shape, shape))
        if array.shape != shape:
            array = library(array).broadcast_to(array, shape)
        return array.reshape(-1, self.tasks)

    def flags(self, name: str) -> Array | None:
        """A mask keyword of any dtype, as booleans per cell."""
        values = self.extra(name)
        return None if values is None else arrays.cast(values, "bool")

    def keep(self, flags: Array) -> None:
        """Drop the cells whose flag is clear."""
        if not arrays.known_all(flags):
            self.valid = self.among_valid(flags)

    def among_valid(self, flags: Array) -> Array:
        """The flags, cleared on dropped cells."""
        return flags if self.valid is None else flags & self.valid

    def tally(self, name: str, flags: Array) -> None:
        """Record in the census how many valid cells are flagged."""
        self.census[name] = arrays.count(self.among_valid(flags))

    def cleaned(self, values: Array, fill: float = 0) -> Array:
        """The values, with `fill` in dropped cells."""
        return values if self.valid is None else arrays.filled(values, self.valid, fill)

    @property
    def difference(self) -> Array:
        """Inputs less targets. It only rounds its last bit, so it is not widened."""
        if self._difference is None:
            self._difference = arrays.on_all_cores(operator.sub, self.inputs, self.targets)
        return self._difference

    def weigh(self) -> None:
        """Set `support`, once it is settled which cells count."""
        if self.valid is not None:
            self.support = self.count(self.valid)
        elif self.weight is None and self.lane is None:
            self.support = arrays.full(self.lanes, len(self.targets), self.targets)
        else:
            self.support = self.count(library(self.targets).ones_like(self.targets, dtype=bool))

    def count(self, flags: Array) -> Array:
        """The weight of the flagged cells in each lane; int64 without weights."""
        if self.weight is not None:
            return self._by_lane(arrays.real(flags), self.weight)
        if self.lane is not None:
            return self._count(self.lane, self.lanes, self.among_valid(flags))
        return arrays.column_sums(self.among_valid(flags))

    def sum(self, values: Array, times: Array | None = None) -> Array:
        """The weighted sum of `values * times` in each lane. Flags are counted."""
        if not arrays.is_floating(values):
            return self.count(values)
        is_square, values = times is values, arrays.real(self.cleaned(values))
        if times is not None:
            times = values if is_square else arrays.real(self.cleaned(times))
        return self.total(values, times)

    def total(self, values: Array, times: Array | None = None) -> Array:
        """`sum`, of floats that are wide already and 0 in dropped cells."""
        if self.weight is None:
            return self._by_lane(values, times)
        return self._by_lane(values if times is None else values * times, self.weight)

    def histogram(self, index: Array, size: int, values: Array | None = None) -> Array:
        """The weight (times `values`) at each index below `size`, as (lanes, size)."""
        if self.lanes > 1:
            index = index + self.lane_of_cells * size
        if values is None and self.weight is None:
            sums = self._count(index, self.lanes * size, self.valid)
        else:
            weights: Array = self.weight if values is None else self.cleaned(arrays.real(values))
            if values is not None and self.weight is not None:
                weights = weights * self.weight
            if weights.shape != index.shape:
                weights = library(index).broadcast_to(weights, index.shape)
            sums = arrays.sums_by_index(index, self.lanes * size, weights)
        return sums.reshape(self.lanes, size)

    def centred(self, values: Array) -> tuple[Array, Array]:
        """A pivot per lane, and the values less it: exactly 0 if dropped, or in a constant lane."""
        if self.weight is self.lane is None and arrays.is_on_host(values) and len(values):
            pivot = self._first(values)
            if len(values) > 4096 and self.valid is None:
                spread = abs(values[:: len(values) // 4] - pivot).max(0)
                if arrays.known_all(abs(pivot) < 32 * spread):
                    return pivot * 0, values  # Near 0 for their spread: nothing will cancel.
            return pivot, self.cleaned(arrays.on_all_cores(operator.sub, values, pivot))
        pivot = ratio(self.sum(values), self.support)
        pivot = pivot + ratio(self.sum(values - self._spread(pivot)), self.support)
        return pivot, self.cleaned(values - self._spread(pivot))

    @property
    def lane_of_cells(self) -> Array:
        """Lane numbers that broadcast to the cells."""
        return arrays.arange(self.tasks, self.targets) if self.lane is None else self.lane

    def _first(self, values: Array) -> Array:
        """Each column's first valid value, or 0."""
        if self.valid is None:
            return values[0].copy() if self.lanes > 1 else values[0, 0]
        at = self.valid.argmax(0), np.arange(self.lanes)
        first = arrays.filled(values[at], self.valid[at])
        return first if self.lanes > 1 else first[0]

    def _spread(self, per_lane: Array) -> Array:
        return per_lane if self.lane is None else per_lane[self.lane]

    def _by_lane(self, values: Array, factor: Array | None) -> Array:
        if self.lane is None:
            return arrays.column_sums(values, factor)
        weights = values if factor is None else values * factor
        return arrays.sums_by_index(self.lane, self.lanes, weights)

    @staticmethod
    def _count(index: Array, size: int, flags: Array | None) -> Array:
        if flags is None:
            return arrays.sums_by_index(index, size)
        return arrays.sums_by_index((index + 1) * flags, size + 1)[1:]


class ClassCells(Cells):
    """Cells whose `inputs` are predicted labels, with the scores behind them."""

    labels: Array  # the targets as indices that are safe to look up: 0 where they are not
    best: Array  # the score of the predicted label

    @cached_property
    def scores(self) -> Tensor:
        """The scores as (cells, classes), in their own dtype."""
        assert self.layout.class_axis is not None
        scores = arrays.as_tensor(self.batch.inputs)
        if not self.batch.differentiable:
            scores = scores.detach()
        return scores.movedim(self.layout.class_axis, -1).reshape(-1, self.layout.classes)

    def map_scores(self, function: Callable[[Tensor, Tensor], Tensor]) -> Array:
        """`function(scores, labels)` per cell, a block at a time so that temporaries stay small."""
        scores, labels = self.scores, arrays.as_tensor(self.labels).reshape(-1, 1)
        if self.batch.differentiable and self.valid is not None:
            scores = scores.where(self.valid.reshape(-1, 1), 1)
        at_once = _SCORES_AT_ONCE.get(scores.device.type, _SCORES_AT_ONCE_ON_ACCELERATOR)
        rows = max(1, at_once // self.layout.classes)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        if len(scores) <= rows:
            return self.matrix(function(scores.to(dtype), labels))
        blocks = zip(torch.split(scores, rows), torch.split(labels, rows), strict=True)
        return self.matrix(torch.cat([function(s.to(dtype), y) for s, y in blocks]))
