"""A metric's mean over single rows, such as images, series or users."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.maths import Array, where
from lightmeter.metrics.statistics import DefinedMeans, RowGuesses, RowMean, Statistic

_OF_THE_READER = ("per_sample", "tasks", "task_weights")


class PerSample:
    """Stands in for a metric that has `per_sample`, with statistics and formulas of its own."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def statistics(self) -> Sequence[RowMean]:
        """The mean of the rows' scores, and of their parts."""
        metric, parts = self._metric, tuple(self._metric.statistics())
        ours: Any = next(kind for kind in type(metric).__mro__ if getattr(kind, "is_built_in", 0))
        options = {
            name: getattr(metric, name)
            for name, option in ours.option_fields.items()
            if name not in _OF_THE_READER and getattr(metric, name) != option.default
        }
        if metric.is_built_in:
            key = Key(f"{type(metric).alias} per sample", options)
            return (RowMean(parts[0].reader, parts, self._of_rows, key.text(), key),)
        key = Key("per sample", options, is_custom=True)
        return (RowMean(parts[0].reader, parts, self._of_rows, metric.formula, key),)

    def _of_rows(self, *summaries: Any) -> Array:
        metric, value = self._metric, self._value(*summaries)[:, None]
        by_class = metric.applied(metric.by_class, summaries)
        return value if by_class is None else library(value).concatenate([value, by_class], 1)

    def _value(self, *summaries: Any) -> Array:
        value = self._metric.applied(self._metric.formula, summaries)
        is_scored = self._metric.is_scored(*summaries)
        return value if is_scored is None else where(is_scored, value)

    def formula(self, means: DefinedMeans) -> Array:
        """The mean score of each lane."""
        return means.values[:, 0]

    def by_class(self, means: DefinedMeans) -> Array | None:
        """Each class's mean, over the rows in which it has a score."""
        return means.values[:, 1:] if means.values.shape[1] > 1 else None

    def guess_statistics(self) -> Sequence[Statistic]:
        """The mean score of each constant, if the metric's statistic knows how those would do."""
        (mean,) = self.statistics()
        if len(mean.parts) > 1 or not hasattr(mean.parts[0], "of_constants"):
            return ()
        return (RowGuesses(mean.reader, mean.parts, self._value, mean.identity, mean.key),)

    def guesses(self, means: DefinedMeans | None) -> list[Array]:
        """Per task, what each constant prediction would score."""
        return [] if means is None else list(np.asarray(means.values).T)

    def check(self, batch: Batch, layout: Layout) -> None:
        """Raise `ValueError` if a row is no more than a cell, or its cells differ in group."""
        alias, has_tasks = self._metric.alias, bool(self._metric.task_names)
        if batch.targets.ndim - layout.is_soft < 2 + has_tasks and self._metric.kind != "retrieval":
            raise ValueError(
                f"{alias} scores each row, such as an image, a series or a user, but targets of "
                f"shape {tuple(batch.targets.shape)} have one cell per row"
                f"{' and task' * has_tasks}. Do not flatten the rows; give a single one a first "
                "axis of 1; or set per_sample=False to pool the cells."
            )
        if not batch.is_per_row("groups"):
            raise ValueError(
                f"{alias} scores whole rows, but groups has shape "
                f"{tuple(batch.extras['groups'].shape)}. Give one group for each row."
            )
