"""Samples of rows, and the other bounded statistics that only a report needs."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import SUM_TOLERANCE, Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.curves import stable_order
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.statistics.counts import PairCounts

MAX_SAMPLED_ROWS, MAX_SAMPLED_CELLS = 1 << 13, 1 << 17
MAX_PAIRS = 1 << 20
MAX_CURVES = 32  # classes, over all tasks
MAX_SOFTMAX = 2048  # likewise
BOUNDS = ("lt_mask", "gt_mask")


@dataclass(frozen=True)
class Sample(Statistic):
    """A uniform sample of rows: each draws a random key, and the lowest keys stay."""

    reader: Reader
    # Its own generator, so that a report never changes what a seeded run does.
    dealer: np.random.Generator = field(
        default_factory=lambda: np.random.default_rng(0), compare=False, repr=False, kw_only=True
    )

    cellwise = True

    @property
    def size(self) -> int:
        """The most rows that it keeps."""
        return max(min(MAX_SAMPLED_ROWS, MAX_SAMPLED_CELLS // (self.reader.tasks or 1)), 1)

    def columns(self, cells: Any, rows: Array) -> dict[str, Array]:
        """What to keep of these rows."""
        raise NotImplementedError

    def from_batch(self, cells: Cells) -> State:
        seen = len(cells.targets)
        count = min(seen, self.size)
        rows = arrays.beside(self.dealer.choice(seen, count, replace=False), cells.targets)
        # The lowest of `seen` exponential keys, without drawing the others.
        keys = (self.dealer.exponential(size=count) / (seen - np.arange(count))).cumsum()
        weight = (cells.counted if cells.weight is None else cells.weight)[rows]
        own = {"key": arrays.beside(keys, rows), "weight": arrays.real(weight)}
        return {"seen": seen, "rows": own | self.columns(cells, rows)}

    def merge(self, first: State, second: State) -> State:
        ours, theirs = first["rows"], second["rows"]
        xp = library(ours["key"])
        rows = {k: xp.concatenate([v, theirs[k]]) for k, v in ours.items() if k in theirs}
        if len(rows["key"]) > self.size:
            lowest = stable_order(rows["key"])[: self.size]
            rows = {name: column[lowest] for name, column in rows.items()}
        return {"seen": first["seen"] + second["seen"], "rows": rows}

    def finish(self, state: State) -> State:
        order = np.argsort(state["rows"]["key"])  # so that any first rows are a sample too
        rows = {name: column[order] for name, column in state["rows"].items()}
        return rows | {"is_whole": state["seen"] == len(order)}


@dataclass(frozen=True)
class ValueSample(Sample):
    """Real predictions and targets, with their bounds if a metric reads those."""

    bounds: tuple[str, ...] = ()

    @property
    def keywords(self) -> Collection[str]:
        return self.bounds

    def columns(self, cells: Cells, rows: Array) -> dict[str, Array]:
        kept = {"inputs": cells.inputs[rows], "targets": cells.targets[rows]}
        return kept | {name: cells.flags(name)[rows] for name in self.bounds}


@dataclass(frozen=True)
class ClassSample(Sample):
    """Labels and predictions, with probabilities if they are declared and the classes are few."""

    from_logits: bool | str | None = None  # "assumed": unless they are plainly probabilities

    def width(self, layout: Layout) -> int:
        """The classes, if it takes their probabilities; else 1."""
        has_scores = layout.class_axis is not None and self.from_logits is not None
        fits = layout.classes * (self.reader.tasks or 1) <= MAX_SOFTMAX
        return layout.classes if has_scores and fits else 1

    def columns(self, cells: Cells, rows: Array) -> dict[str, Array]:
        kept = {"labels": cells.labels[rows], "predicted": cells.inputs[rows]}
        if (classes := self.width(cells.layout)) > 1:
            scores = cells.scores.reshape(-1, cells.tasks, classes)[arrays.as_tensor(rows)]
            scores = (
                arrays.as_tensor(arrays.real(scores)) if classes <= MAX_CURVES else scores.float()
            )
            chances = scores.softmax(-1) if self.from_logits else scores
            if self.from_logits == "assumed":
                is_off = (scores.amin(-1) < 0) | ((scores.sum(-1) - 1).abs() > SUM_TOLERANCE)
                chances = chances.where(
                    (is_off & arrays.as_tensor(cells.counted[rows])).any(), scores
                )
            scores = chances.nan_to_num()
            kept["confidence"] = arrays.as_array(scores.amax(-1))
            if classes * cells.tasks <= MAX_CURVES:
                kept["scores"] = arrays.as_array(scores)
        return kept


@dataclass(frozen=True)
class FewPairCounts(PairCounts):
    """The confusion matrix, or None if it would be too large."""

    def from_batch(self, cells: Cells) -> State:
        fits = cells.lanes * cells.layout.classes**2 <= MAX_PAIRS
        return super().from_batch(cells) if fits else {}

    def finish(self, state: State) -> Any:
        return super().finish(state) if state else None
