"""The statistics that only a report needs. Each is bounded, and none waits for the device."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array, library
from lightmeter.metrics.maths import ratio, sigmoid
from lightmeter.metrics.reading.cells import Cells, ClassCells
from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.statistics import PairCounts, State, Statistic
from lightmeter.metrics.statistics.sums import bin_of

MAX_SAMPLED_ROWS, MAX_SAMPLED_CELLS = 1 << 13, 1 << 17
MAX_PAIRS = 1 << 20
MAX_CURVES = 32  # classes, over all tasks
MAX_SOFTMAX = 2048  # likewise
COST_STEPS = 100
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
        rows = cells.batch.array(self.dealer.choice(seen, count, replace=False))
        # The lowest of `seen` exponential keys, without drawing the others.
        keys = (self.dealer.exponential(size=count) / (seen - np.arange(count))).cumsum()
        weight = cells.valid if cells.weight is None else cells.weight
        ones = arrays.real(library(rows).ones_like(cells.targets[rows]))
        own = {
            "key": cells.batch.array(keys),
            "weight": ones if weight is None else ones * weight[rows],
        }
        return {"seen": seen, "rows": own | self.columns(cells, rows)}

    def merge(self, first: State, second: State) -> State:
        ours, theirs = first["rows"], second["rows"]
        xp = library(ours["key"])
        rows = {k: xp.concatenate([v, theirs[k]]) for k, v in ours.items() if k in theirs}
        if len(rows["key"]) > self.size:
            lowest = arrays.stable_order(rows["key"])[: self.size]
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
        for name in self.bounds:
            flags, unset = cells.flags(name), library(rows).zeros_like(kept["targets"], dtype=bool)
            kept[name] = unset if flags is None else flags[rows]
        return kept


@dataclass(frozen=True)
class ClassSample(Sample):
    """Labels and predictions, with probabilities if they are declared and the classes are few."""

    from_logits: bool | None = None

    def columns(self, cells: ClassCells, rows: Array) -> dict[str, Array]:
        kept = {"labels": cells.labels[rows], "predicted": cells.inputs[rows]}
        classes, has_scores = cells.layout.classes, cells.layout.class_axis is not None
        if has_scores and self.from_logits is not None and classes * cells.tasks <= MAX_SOFTMAX:
            scores = cells.scores.reshape(-1, cells.tasks, classes)[arrays.as_tensor(rows)]
            scores = arrays.real(scores) if classes <= MAX_CURVES else scores.float()
            scores = (scores.softmax(-1) if self.from_logits else scores).nan_to_num()
            kept["confidence"] = arrays.as_array(scores.amax(-1))
            if classes * cells.tasks <= MAX_CURVES:
                kept["scores"] = arrays.as_array(scores)
        return kept


@dataclass(frozen=True)
class FewPairCounts(PairCounts):
    """The confusion matrix, or None if it would be too large."""

    def from_batch(self, cells: ClassCells) -> State:
        fits = cells.lanes * cells.layout.classes**2 <= MAX_PAIRS
        return super().from_batch(cells) if fits else {}

    def finish(self, state: State) -> Array:
        return super().finish(state) if state else None


@dataclass(frozen=True)
class ThresholdCosts(Statistic):
    """Per lane, the mean cost of acting at or above each of some even thresholds from 0 to 1.

    The first is the cost of acting on everybody, and the last that of acting on nobody.
    """

    pricing: Any
    from_logits: bool
    priced: Any = field(compare=False, repr=False)  # any statistic that applies `pricing` to cells

    @property
    def keywords(self) -> Collection[str]:
        return tuple(self.priced.keywords)

    def from_batch(self, cells: Cells) -> State:
        costs, positive = self.priced.costs(cells), arrays.real(cells.targets)
        acted = positive * costs.tp + (1 - positive) * costs.fp
        passed = positive * costs.fn + (1 - positive) * costs.tn
        chance = sigmoid(arrays.real(cells.inputs)) if self.from_logits else cells.inputs
        extra = cells.histogram(bin_of(chance, COST_STEPS), COST_STEPS, acted - passed)
        return {"extra": extra, "nobody": cells.sum(passed), "weight": cells.support}

    def finish(self, state: State) -> Array:
        above = np.pad(state["extra"], [(0, 0), (0, 1)])[:, ::-1].cumsum(1)[:, ::-1]
        nobody, weight = (arrays.with_lanes(state[name])[:, None] for name in ("nobody", "weight"))
        return ratio(nobody + above, weight, np.nan)
