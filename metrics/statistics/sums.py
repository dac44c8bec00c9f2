"""Weighted sums of a value per cell."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.maths import Array, clipped, ratio


@dataclass(frozen=True)
class Mean(Statistic):
    """The weighted mean of `value(cells, *options)`, which may read the keywords in `reads`.

    A value that is a product may be returned as its two factors, which spares a pass. Without a
    `key`, its state is stored under its metric's name and settings.
    """

    value: Callable[..., Array | tuple[Array, Array]]
    options: tuple[Any, ...] = ()
    reads: tuple[str, ...] | None = ()
    cellwise: bool = field(default=False, repr=False, kw_only=True)  # type: ignore[misc]
    key: Key | None = field(default=None, repr=False, compare=False, kw_only=True)

    by_class = False

    def stored_key(self) -> Key:
        return self.key or super().stored_key()

    @property
    def keywords(self) -> Collection[str] | None:
        return self.reads

    def from_batch(self, cells: Cells) -> State:
        value = self.value(cells, *self.options)
        factors = value if isinstance(value, tuple) else (value,)
        return {"total": self._summed(cells, *factors), "weight": cells.support}

    def _summed(self, cells: Cells, *factors: Array) -> Array:
        return cells.sum(*factors)

    def finish(self, state: State) -> Array:
        return ratio(arrays.real(state["total"]), state["weight"])


class ScoreMean(Mean):
    """A `Mean` of a value that is not finite unless the best score is. It needs no best class."""

    shows_non_finite = True
    stored_key = Mean.stored_key


class ErrorMean(Mean):
    """A `Mean` of a value that is 0 where the difference is, and not finite where that is not."""

    shows_non_finite = True
    stored_key = Mean.stored_key

    def _summed(self, cells: Cells, *factors: Array) -> Array:
        return cells.total(*factors)


class LabelMean(Mean):
    """A `Mean` of predicted labels, that does not look at the scores behind them."""

    reads_scores = False
    stored_key = Mean.stored_key


class DefinedMeans(NamedTuple):
    """Some means for each lane, the metric's own first, and the weight behind each."""

    values: Array  # NaN where there is no weight
    weight: Array


class DefinedMean(Statistic):
    """Weighted means of values that only some cells have."""

    @staticmethod
    def of_values(cells: Cells, values: Array, counts: Array) -> State:
        """The state of a row of values for each cell, with flags for those that count."""
        values, counts = (
            each.reshape(-1, cells.tasks, each.shape[-1]) for each in (values, counts)
        )
        counts = counts if cells.valid is None else counts & cells.valid[..., None]
        total = cells.totals(sums.filled(arrays.real(values), counts))
        return {"total": total, "weight": cells.totals(arrays.real(counts))}

    def finish(self, state: State) -> DefinedMeans:
        return DefinedMeans(ratio(state["total"], state["weight"], math.nan), state["weight"])


@dataclass(frozen=True)
class Calibration(Statistic):
    """Per equal-width bin of confidence: its weight, summed confidence and summed outcome.

    `forecast(cells, from_logits)` gives each cell's confidence and whether it came true.
    """

    forecast: Callable[..., tuple[Array, Array]]
    from_logits: bool = False
    bins: int = 15
    cellwise: bool = field(default=False, repr=False, kw_only=True)  # type: ignore[misc]
    name: str | None = field(default=None, repr=False, kw_only=True)  # in its key

    by_class = False

    def stored_key(self) -> Key:
        options = {"bins": self.bins, "logits": self.from_logits}
        return Key(self.name, options) if self.name else super().stored_key()

    def lane_size(self, layout: Layout) -> int:
        return 2 * self.bins

    def from_batch(self, cells: Cells) -> State:
        confidence, outcome = self.forecast(cells, self.from_logits)
        index = bin_of(confidence, self.bins)
        return {
            "outcomes": cells.histogram(sums.paired(outcome, self.bins, index), 2 * self.bins),
            "confidence": cells.histogram(index, self.bins, confidence),
        }

    def finish(self, state: State) -> State:
        outcomes = arrays.real(state["outcomes"])
        false, true = outcomes[:, : self.bins], outcomes[:, self.bins :]
        return {"weight": false + true, "true": true, "confidence": state["confidence"]}


def bin_of(probability: Array, bins: int) -> Array:
    """Which of `bins` equal parts of [0, 1] each value is in. Anything else lands in range too."""
    index = arrays.cast(arrays.real(probability) * bins, "int64")
    return clipped(index, 0, bins - 1)
