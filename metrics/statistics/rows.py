"""Statistics of a score per row."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.rows import Rows, RowStatistic
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State
from lightmeter.metrics.kernels import arrays, checks
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.maths import Array
from lightmeter.metrics.statistics.samples import ValueSample
from lightmeter.metrics.statistics.sums import DefinedMean

MAX_GUESSED_CLASSES = 256


@dataclass(frozen=True)
class RowMean(RowStatistic, DefinedMean):
    """The mean of `score(*summaries)`, which gives some values for each row and task."""

    score: Callable[..., Array] = field(compare=False, repr=False)
    identity: Hashable  # of that function
    key: Key = field(compare=False, repr=False)

    def stored_key(self) -> Key:
        parts = [part.stored_key() for part in self.parts]
        options = {**self.key.options, "of": [part.text() for part in parts]}
        return Key(self.key.name, options, any(key.is_custom for key in (self.key, *parts)))

    def scores(self, rows: Rows) -> tuple[Array, Array]:
        """The values, and which of them count: all but those that are undefined.

        A NaN that comes of an overflow, and so of a state that is not finite, must show.
        """
        if self not in rows.memo:
            values = self.score(*map(rows.summary, self.parts))
            counts = values == values
            for part in () if checks.known_all(counts) else self.parts:
                for lanes in filter(_has_lanes, rows.states[part].values()):
                    is_finite = library(lanes).isfinite(lanes).reshape(len(values), -1).all(1)
                    counts = counts | ~is_finite[:, None]
            rows.memo[self] = values, counts
        return rows.memo[self]

    def from_batch(self, rows: Rows) -> State:
        faults = {
            entry: count
            for part in self.parts
            for entry, count in rows.states[part].items()
            if entry in part.faults
        }
        return self.of_values(rows.as_cells(self.reader.groups), *self.scores(rows)) | faults


@dataclass(frozen=True)
class RowGuesses(RowMean):
    """The mean score of each constant prediction; None if there are too many of those."""

    def lane_size(self, layout: Layout) -> int:
        constants = layout.classes if layout.classes <= MAX_GUESSED_CLASSES else 0
        return super().lane_size(layout) * (constants or 1)

    def from_batch(self, rows: Rows) -> State:
        part: Any = self.parts[0]
        if rows.layout.classes > MAX_GUESSED_CLASSES and part.by_class:
            return {}
        values = self.score(part.of_constants(rows.summary(part))).reshape(len(rows.support), -1)
        return self.of_values(rows.as_cells(None), values, values == values)

    def finish(self, state: State) -> Any:
        return super().finish(state) if state else None


@dataclass(frozen=True)
class RowSample(RowStatistic):
    """A sample of the rows, whose `inputs` are their scores."""

    mean: RowMean
    sample: ValueSample = field(compare=False, repr=False)

    @classmethod
    def of(cls, mean: RowMean) -> "RowSample":
        """One of the scores that are averaged in `mean`."""
        return cls(mean.reader, mean.parts, mean, ValueSample(mean.reader))

    def from_batch(self, rows: Rows) -> State:
        cells = copy.copy(rows.as_cells(None))
        cells.inputs = self.mean.scores(rows)[0][:, 0].reshape(-1, cells.tasks)
        return self.sample.from_batch(cells)

    def merge(self, first: State, second: State) -> State:
        return self.sample.merge(first, second)

    def finish(self, state: State) -> State:
        return self.sample.finish(state)


def _has_lanes(entry: Any) -> bool:
    return bool(getattr(entry, "ndim", 0)) and arrays.is_floating(entry)
