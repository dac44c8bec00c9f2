"""Scores of single rows. A row's cells are gathered as a group's are, but only until it ends."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.arithmetic import ratio
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array


@dataclass(frozen=True)
class RowStatistic(Statistic):
    """A statistic of whole rows. Its `from_batch` is given `Rows`, which gathered its `parts`."""

    reader: Reader
    parts: tuple[Statistic, ...]

    @property
    def reads_scores(self) -> bool:  # type: ignore[override]
        return any(part.reads_scores for part in self.parts)

    @property
    def by_class(self) -> bool:  # type: ignore[override]
        return any(part.by_class for part in self.parts)

    @property
    def cellwise(self) -> bool:  # type: ignore[override]
        """Whether a row may be read in pieces."""
        return all(part.cellwise for part in self.parts)

    @property
    def keywords(self) -> Collection[str] | None:
        each = [part.keywords for part in self.parts]
        return None if None in each else [name for names in each for name in names or ()]

    @property
    def named_keywords(self) -> Collection[str]:
        return [name for part in self.parts for name in part.named_keywords]

    @property
    def faults(self) -> Mapping[str, str]:
        return {entry: text for part in self.parts for entry, text in part.faults.items()}

    def lane_size(self, layout: Layout) -> int:
        return sum(part.lane_size(layout) for part in self.parts)

    def width(self, layout: Layout) -> int:
        per_lane = max(math.prod(layout.shape[1:]) // (self.reader.tasks or 1), 1)
        return max(part.width(layout) for part in self.parts) + self.lane_size(layout) // per_lane


class RowCells(Cells):
    """Some cells again, with a lane for each row and task. A weight per row is left to `Rows`."""

    def __init__(self, cells: Cells, is_weighted: bool) -> None:
        vars(self).update(vars(cells))
        del self.lane
        rows, *rest = cells.layout.shape
        self.row_size = cells.batch.row_size or math.prod(rest)
        self.by_row = rows, math.prod(rest) // self.tasks, self.tasks
        self.lanes, self.weight = rows * self.tasks, cells.weight if is_weighted else None
        if self.valid is self.weight is None:
            self.support = arrays.full(self.lanes, self.by_row[1], self.targets)
        else:
            self.support = self.count(self.counted)

    @cached_property
    def lane(self) -> Array:  # type: ignore[override]
        lanes = self._lanes_by_row()
        return library(lanes).broadcast_to(lanes, self.by_row).reshape(-1, self.tasks)

    def _lanes_by_row(self) -> Array:
        return arrays.arange(self.lanes, self.targets).reshape(-1, 1, self.tasks)

    def by_lane(self, values: Array, times: Array | None = None) -> Array:
        shape = *self.by_row[:2], math.prod(values.shape[1:])
        by_row = values.reshape(shape)
        factor = by_row if times is values else None if times is None else times.reshape(shape)
        found = sums.row_sums(by_row, factor)
        return found.reshape(self.lanes, *values.shape[2:])

    def places(self, index: Array, size: int) -> Array:
        by_row = index.reshape(*index.shape[:-2], *self.by_row)
        return sums.paired(self._lanes_by_row(), size, by_row).reshape(index.shape)


class Rows:
    """What some statistics gather from each of some rows, which may come in several blocks."""

    def __init__(self, reader: Reader, parts: Iterable[Statistic], batch: Batch) -> None:
        self._reader, self._parts, self._batch = reader, parts, batch
        # A row that has a weight for each cell weighs their mean.
        self._has_cell_weights = not batch.is_per_row("sample_weight")
        self._own = Statistic(None)  # which adds up the rows' census
        self.states: dict[Statistic, State] = {}
        self._summaries: dict[Statistic, Any] = {}
        self._cells: dict[int | None, Cells] = {}
        self.memo: dict[Any, Any] = {}  # what several statistics of the rows can share

    def add(self, cells: Cells) -> None:
        """Take in a block of the rows' cells."""
        own = RowCells(cells, self._has_cell_weights or bool(self._reader.column_weights))
        found = {part: part.from_batch(own) for part in self._parts}
        found[self._own] = census = {"support": own.support}
        if self._has_cell_weights:
            census["weight"] = own.by_lane(own.cleaned(arrays.real(own.extra("sample_weight"))))
            census["cells"] = own.by_lane(own.counted)
        self.count, self.size, self.layout = own.by_row[0], own.row_size, cells.layout
        self.states = (
            {part: part.merge(self.states[part], state) for part, state in found.items()}
            if self.states
            else found
        )

    @property
    def support(self) -> Array:
        """The weight of the cells of each row and task."""
        return self.states[self._own]["support"]

    def summary(self, part: Statistic) -> Any:
        """A part's summary, with a lane for each row and task."""
        if part not in self._summaries:
            by_row = replace(part, reader=replace(self._reader, groups=self.count))
            self._summaries[part] = by_row.finish(self.states[part])
        return self._summaries[part]

    def extra(self, name: str) -> Array:
        """A keyword that was given as a number or per row, as a value per row."""
        batch = self._batch
        given = (batch.whole or batch).extras[name]
        values = arrays.as_array(given, batch.inputs, batch.differentiable).reshape(-1)
        if len(values) == 1:
            return library(values).broadcast_to(values, (self.count,))
        return values[batch.rows]

    def as_cells(self, groups: int | None) -> Cells:
        """A cell for each row and task, with the row's weight and group. Empty ones are dropped."""
        if groups not in self._cells:
            census, tasks = self.states[self._own], self._reader.tasks or 1
            present = (self.support > 0).reshape(-1, tasks)
            extras = {"mask": present} | ({"groups": self.extra("groups")} if groups else {})
            if self._has_cell_weights:
                weight = ratio(census["weight"], census["cells"])
                extras["sample_weight"] = weight.reshape(-1, tasks)
            elif "sample_weight" in self._batch.extras:
                extras["sample_weight"] = self.extra("sample_weight")
            batch = Batch(present, present, extras, self._batch.differentiable)
            self._cells[groups] = Reader(tasks, groups=groups).read(batch, Layout(present.shape))
        return self._cells[groups]
