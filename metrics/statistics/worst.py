"""The rows with the largest errors, kept as a running top-k."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightmeter.metrics.engine.batch import ROW_KEYS
from lightmeter.metrics.engine.rows import RowCells, Rows, RowStatistic
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.top_k import highest, picked
from lightmeter.metrics.maths import Array, ratio, where
from lightmeter.metrics.statistics.counts import BinaryCounts, ClassCounts
from lightmeter.metrics.statistics.rows import RowMean

WORST_ROWS = 20


@dataclass(frozen=True)
class CellErrors(Statistic):
    """Each row's summed error, and its worst cell.

    `errors(cells, *options)` gives each cell's error, and its target and prediction for display.
    """

    errors: Callable[..., tuple[Array, Array, Array]]
    options: tuple[Any, ...] = ()
    reads: tuple[str, ...] = ()

    by_class = False
    cellwise = True

    @property
    def keywords(self) -> Collection[str]:
        return self.reads

    def width(self, layout: Layout) -> int:
        return 1 if layout.class_axis is None else 2

    def from_batch(self, cells: RowCells) -> State:
        error, *shown = self.errors(cells, *self.options)
        rows, _, tasks = cells.by_row
        each = [one.reshape(rows, -1) for one in (cells.cleaned(error, -math.inf), *shown)]
        if cells.row_size == 1:  # Its weight changes nothing.
            return dict(zip(("worst", "target", "prediction"), each, strict=True))
        at = each[0].argmax(1)[:, None]
        worst, target, prediction = (picked(one, at) for one in each)
        state = {"worst": worst, "target": target, "prediction": prediction}
        return state | {"total": cells.sum(error), "task": at % tasks}

    def merge(self, first: State, second: State) -> State:
        is_worse = ~(second["worst"] <= first["worst"])
        xp, total = library(is_worse), first["total"] + second["total"]
        names = first.keys() - {"total"}
        return {name: xp.where(is_worse, second[name], first[name]) for name in names} | {
            "total": total
        }


@dataclass(frozen=True)
class WorstRows(RowStatistic):
    """The `error`, `key`, `target` and `prediction` of the worst rows. Lower keys win ties.

    A row's error is the mean of its cells'; or it is its `score`, or 1 less that if `is_merit`. The
    last of the parts tells what to show of it.
    """

    score: RowMean | None = None
    is_merit: bool = False

    @property
    def keywords(self) -> Collection[str] | None:
        own = super().keywords
        return own if own is None else [*own, ROW_KEYS]

    def from_batch(self, rows: Rows) -> State:
        error, key = self._errors(rows), rows.extra(ROW_KEYS)
        at = highest(_rank(error), key, WORST_ROWS)
        shown = {name: arrays.real(column) for name, column in self._shown(rows, at).items()}
        found = {"error": arrays.real(error[at]), "key": key[at], **shown}
        return {"rows": found, "has_several": rows.size > 1}

    def _errors(self, rows: Rows) -> Array:
        """-inf for a row that has none."""
        if self.score is not None:
            values, counts = (each[:, 0] for each in self.score.scores(rows))
            counts, errors = counts & (rows.support > 0), 1 - values if self.is_merit else values
            total, weight = sums.filled(errors, counts), arrays.real(counts)
        elif "total" in (state := rows.states[self.parts[-1]]):
            total, weight = state["total"], rows.support
        else:
            return state["worst"][:, 0]
        total, weight = (each.reshape(rows.count, -1).sum(1) for each in (total, weight))
        return ratio(total, weight, -math.inf)

    def _shown(self, rows: Rows, at: Array) -> dict[str, Array]:
        if not isinstance(part := self.parts[-1], BinaryCounts | ClassCounts):
            state = rows.states[part]
            found = {name: state[name][at, 0] for name in ("target", "prediction")}
            return found | {"task": state["task"][at, 0] if "task" in state else at * 0}
        summary = rows.summary(part)
        tp, labelled, predicted = (
            each.reshape(rows.count, self.reader.tasks or 1, -1)[at].sum(1)
            for each in (summary.tp, summary.labelled, summary.predicted)
        )
        if isinstance(part, BinaryCounts):
            return {"target": labelled[:, 0], "prediction": predicted[:, 0]}
        share = ratio(tp, tp.sum(1)[:, None]) * 1e-6  # It decides where no cell is wrong.
        wrong = {"target": labelled - tp, "prediction": predicted - tp}
        return {name: (cells + share).argmax(1) for name, cells in wrong.items()}

    def merge(self, first: State, second: State) -> State:
        ours, theirs = first["rows"], second["rows"]
        rows = {name: library(own).concatenate([own, theirs[name]]) for name, own in ours.items()}
        at = highest(_rank(rows["error"]), rows["key"], WORST_ROWS)
        has_several = first["has_several"] or second["has_several"]
        return {"rows": {k: column[at] for k, column in rows.items()}, "has_several": has_several}

    def finish(self, state: State) -> State:
        """On the host, with the worst first."""
        rows = arrays.to_host(state["rows"])
        order = np.lexsort([rows["key"], -np.asarray(_rank(rows["error"]))])
        order = order[rows["error"][order] != -math.inf]
        return {k: column[order] for k, column in rows.items()} | {
            "has_several": state["has_several"]
        }


def _rank(error: Array) -> Array:
    """NaN is worst. In float32, the order of a sum, which depends on the batch, breaks no tie."""
    error = arrays.cast(error, "float32")
    return error if checks.known_finite(error) else where(error == error, error, math.inf)
