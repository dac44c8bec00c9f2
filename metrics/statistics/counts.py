"""Counts of outcomes: of a yes-or-no decision, per class, and per pair of classes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lightmeter import naming
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import ClassReader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.maths import sigmoid


class Counts(NamedTuple):
    """True and false positives and negatives, per lane or per lane and class."""

    tp: Array
    fp: Array
    fn: Array
    tn: Array

    @property
    def labelled(self) -> Array:
        """The weight of the positives."""
        return self.tp + self.fn

    @property
    def predicted(self) -> Array:
        """The weight that was called positive."""
        return self.tp + self.fp


@dataclass(frozen=True)
class BinaryCounts(Statistic):
    """The four outcomes of `score > threshold`. Without a threshold, probabilities are summed."""

    threshold: float | tuple[float, ...] | None = 0.5
    from_logits: bool = False

    cellwise = True

    def stored_key(self) -> Key:
        return Key("binary_counts", {"threshold": self.threshold, "logits": self.from_logits})

    def from_batch(self, cells: Cells) -> State:
        positive = cells.targets
        if self.threshold is None:
            scores = arrays.real(cells.inputs)
            yes = sigmoid(scores) if self.from_logits else scores
            no, negative = 1 - yes, ~positive
            outcomes = (yes * positive, yes * negative, no * positive, no * negative)
            return dict(zip(Counts._fields, map(cells.sum, outcomes), strict=True))
        yes = decide(cells.inputs, self.threshold, self.from_logits)
        if cells.weight is not None:
            found = cells.histogram(arrays.cast(positive, "uint8") * 2 + yes, 4)
            return {name: found[:, at] for at, name in enumerate(("tn", "fp", "fn", "tp"))}
        tp, positives = cells.count(yes & positive), cells.count(positive)
        fp = cells.count(yes) - tp  # Whole numbers subtract exactly.
        return {"tp": tp, "fp": fp, "fn": positives - tp, "tn": cells.support - positives - fp}

    def finish(self, state: State) -> Counts:
        return Counts(*map(arrays.real, (state["tp"], state["fp"], state["fn"], state["tn"])))

    def of_constants(self, counts: Counts) -> Counts:
        """For each lane in turn, the counts of always saying no, and of always saying yes."""
        positives, negatives = counts.labelled[:, None], (counts.fp + counts.tn)[:, None]
        yes = arrays.arange(2, positives)
        outcomes = positives * yes, negatives * yes, positives * (1 - yes), negatives * (1 - yes)
        return Counts(*(each.reshape(-1) for each in outcomes))


class ClassTotals(NamedTuple):
    """Per lane and class, the outcomes against the rest: `Counts`, worked out only when read."""

    tp: Array
    labelled: Array
    predicted: Array
    scored: Array  # present or predicted, and not ignored

    @property
    def fp(self) -> Array:
        """False positives."""
        return self.predicted - self.tp

    @property
    def fn(self) -> Array:
        """False negatives."""
        return self.labelled - self.tp

    @property
    def tn(self) -> Array:
        """True negatives."""
        return (self.labelled.sum(-1)[..., None] - self.labelled - self.fp).clip(0)

    @property
    def counts(self) -> Counts:
        """The four outcomes, worked out."""
        return Counts(self.tp, self.fp, self.fn, self.tn)


Outcomes: TypeAlias = Counts | ClassTotals


@dataclass(frozen=True)
class ClassCounts(Statistic):
    """Three counts per class: all that the averaged scores need, without a confusion matrix."""

    reader: ClassReader

    reads_scores = False
    cellwise = True

    def stored_key(self) -> Key:
        return Key("class_counts")

    def lane_size(self, layout: Layout) -> int:
        return 2 * layout.classes

    def from_batch(self, cells: Cells) -> State:
        classes = cells.layout.classes
        # The outcomes are all the misses, and then the hits.
        if 8 * cells.lanes * classes**2 <= len(cells.labels):  # One count of the cells will do.
            pairs, each = _pairs(cells), arrays.arange(classes, cells.labels)
            misses, hits = (pairs * (each[:, None] != each)).sum(2), pairs[:, each, each]
            outcomes = library(pairs).concatenate([misses, hits], 1)
            return {"outcomes": outcomes, "predicted": pairs.sum(1)}
        outcome = sums.paired(cells.inputs == cells.labels, classes, cells.labels)
        return {
            "outcomes": cells.histogram(outcome, 2 * classes),
            "predicted": cells.histogram(cells.inputs, classes),
        }

    def finish(self, state: State) -> ClassTotals:
        outcomes, predicted = arrays.real(state["outcomes"]), arrays.real(state["predicted"])
        classes = predicted.shape[1]
        hits = outcomes[:, classes:]
        predicted = library(hits).maximum(predicted, hits)  # Weights may have rounded it lower.
        return self._totals(hits, outcomes[:, :classes] + hits, predicted)

    def of_constants(self, totals: ClassTotals) -> ClassTotals:
        """For each lane in turn, the totals of always predicting each class."""
        labelled, classes = totals.labelled[:, None], totals.labelled.shape[1]
        each = arrays.arange(classes, labelled)
        always = each[:, None] == each
        own = labelled * always, labelled + 0 * always, labelled.sum(-1)[..., None] * always
        return self._totals(*(counts.reshape(-1, classes) for counts in own))

    def _totals(self, hits: Array, labelled: Array, predicted: Array) -> ClassTotals:
        scored = without_classes(labelled + predicted > 0, self.reader.mask_target)
        return ClassTotals(hits, labelled, predicted, scored)


def without_classes(flags: Array, classes: Iterable[int]) -> Array:
    """Flags by class, with those of some classes cleared."""
    for number in classes:
        if 0 <= number < flags.shape[-1]:
            flags = flags & (arrays.arange(flags.shape[-1], flags) != number)
    return flags


@dataclass(frozen=True)
class PairCounts(Statistic):
    """The confusion matrix, as (lanes, true class, predicted class)."""

    reads_scores = False
    cellwise = True

    def stored_key(self) -> Key:
        return Key("confusion_matrix")

    def from_batch(self, cells: Cells) -> State:
        return {"pairs": _pairs(cells)}

    def finish(self, state: State) -> Array:
        return arrays.real(state["pairs"])


def _pairs(cells: Cells) -> Array:
    classes = cells.layout.classes
    pairs = cells.histogram(sums.paired(cells.labels, classes, cells.inputs), classes * classes)
    return pairs.reshape(-1, classes, classes)


class ExactThreshold(float):
    """A probability that remembers its `score`: a logit past 37 has no probability of its own."""

    score: float

    def __new__(cls, probability: float, score: float = math.nan) -> "ExactThreshold":
        threshold = super().__new__(cls, probability)
        threshold.score = score
        return threshold

    @classmethod
    def at(cls, score: float, from_logits: bool) -> "ExactThreshold":
        """The threshold at a score."""
        probability = (1 + math.tanh(score / 2)) / 2 if from_logits else min(max(score, 0), 1)
        return cls(probability, score)


def thresholds(value: Any) -> float | tuple[float, ...]:
    """A `threshold` option as one probability, or as a tuple of several."""
    cuts = tuple(
        each if isinstance(each, ExactThreshold) else naming.number("threshold", each, 0, 1)
        for each in naming.as_list(value)
    )
    return cuts[0] if len(cuts) == 1 else cuts


def decide(scores: Array, threshold: float | tuple[float, ...], from_logits: bool) -> Array:
    """Which scores are above a probability, or above their own column's."""
    if not isinstance(threshold, tuple):
        return scores > _as_score(threshold, from_logits)
    if len(threshold) != scores.shape[1]:
        raise ValueError(f"There are {len(threshold)} thresholds for {scores.shape[1]} tasks.")
    cuts = arrays.beside([_as_score(each, from_logits) for each in threshold], scores)
    return scores > arrays.cast_like(cuts, scores)


def _as_score(probability: float, from_logits: bool) -> float:
    if isinstance(probability, ExactThreshold):
        return probability.score
    if not from_logits:
        return probability
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))
