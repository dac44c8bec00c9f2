"""Readers turn a batch into cells, and take a census of what they met.

A wrong value is counted, not raised, because looking at it would wait for the device. The census
also holds each lane's `support` and its predictions that are `nans` or `infinities`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightmeter.metrics.engine import shapes
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.kernels.argmax import best_class
from lightmeter.metrics.kernels.arithmetic import clipped
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array

SUM_TOLERANCE = 0.02  # for rows of probabilities in half precision
FAULTS = {
    "bad_weights": "sample weights are negative or not finite. Use weights of 0 or more.",
    "bad_mask": "values of the mask are negative, as in one that is added to scores. A mask is "
    "true where a cell counts: pass `mask == 0`.",
    "infinite_targets": "targets are infinite. Make them NaN to drop them, or use mask.",
    "bad_groups": "group ids are out of range. Number the groups from 0, with -1 for none.",
    "bad_probabilities": "scores lie outside [0, 1], but are read as probabilities. "
    "If they are logits, set from_logits=True; if only in one of a monitor's `stages`, in that "
    "stage's `options`.",
    "bad_binary_labels": "targets are neither 0 nor 1. Check that the order is (inputs, targets); "
    "for two other labels, pass `targets == 255`, say; drop padding with mask_target or mask; for "
    "more classes, use a Categorical metric; for smoothed or mixed labels between 0 and 1, set "
    "soft_targets=True.",
    "bad_rows": "rows of targets are neither one-hot nor soft labels, which are 0 or more and sum "
    'to 1. If several labels may hold at once, use a Binary metric or kind="multilabel". Drop '
    "unlabelled rows with a mask. If the inputs are predicted labels, pass them as integers. If "
    "the classes are not on the last axis, set class_dim.",
    "bad_labels": "targets are negative or not whole numbers. Use class indices from 0, and drop "
    "padding with mask_target (such as mask_target=[-1, -100]) or mask.",
    "large_labels": "targets are past the last class. Number the classes from 0, give the inputs "
    "a score for each, or drop an ignored label with mask_target.",
    "bad_predictions": "predicted labels are not between 0 and num_classes - 1. Check num_classes.",
    "bad_indices": "targets are not the index of a candidate. Give each query its relevant "
    "candidate's column, from 0, or a row of gains. Drop padding with mask_target or mask.",
    "bad_gains": "queries have gains that are negative or infinite. Use 0 for a candidate that is "
    "not relevant, and drop padding with mask_target or mask.",
}


@dataclass(frozen=True)
class Reader:
    """Reads one real number per target. Equal readers read a batch once.

    An `eager` reader feeds a user's code, which must see each batch whole and as it arrives.
    """

    tasks: int | None = None
    column_weights: tuple[float, ...] | None = None
    groups: int | None = None
    eager: bool = False

    def stored_key(self) -> Key:
        """Its part of the key of each statistic that it feeds."""
        lanes = {"tasks": self.tasks, "task_weights": self.column_weights, "groups": self.groups}
        return Key("real", {**lanes, "eager": self.eager})

    def layout(self, batch: Batch) -> Layout:
        """How the batch is laid out."""
        return shapes.same_shape(batch.inputs.shape, batch.targets.shape)

    def check(self, batch: Batch) -> Layout:
        """The layout, after raising `ValueError` for any shape that does not fit it."""
        layout = self.layout(batch)
        if batch.inputs.is_sparse or batch.targets.is_sparse:
            raise ValueError("Inputs and targets cannot be sparse. Pass their .to_dense().")
        expected = self.tasks or (self.column_weights and len(self.column_weights))
        is_lone = expected == 1 and (len(layout.shape) == 1 or batch.targets.shape[-1] == 1)
        if expected and layout.columns != expected and not is_lone:
            option = "tasks" if self.tasks else "task_weights"
            raise ValueError(
                f"{option} is for {expected} columns, but targets of shape "
                f"{tuple(batch.targets.shape)} have {layout.columns}. Put tasks on the last axis."
                + shapes.SQUEEZED
                * (layout.shape == (expected,))
            )
        if self.groups and "groups" not in batch.extras:
            raise ValueError("Groups were named, but this batch has none. Pass `groups`, the ids.")
        for name, value in batch.extras.items():
            if isinstance(value, Tensor) and not (name == "mask" and layout.masks_scores):
                shapes.aligned(name, value.shape, layout.shape)
        return layout

    def doubt(self, census: dict[str, Array]) -> str | None:
        """What is likely wrong with all of some data, although any few rows could be so."""
        return None

    def read(self, batch: Batch, layout: Layout, is_trusted: bool = False) -> Cells:
        """The cells of a batch that passed `check`. One that `is_trusted` is taken as finite."""
        cells = Cells(batch, layout, self.tasks or 1, self.groups or 1)
        cells.is_trusted = is_trusted
        if "mask" in batch.extras and not layout.masks_scores:
            cells.keep(arrays.cast(mask := cells.extra("mask"), "bool"))
            if arrays.is_floating(mask):
                cells.tally("bad_mask", mask < 0)
        weight = None
        if "sample_weight" in batch.extras or self.column_weights:
            weight = self._weight(cells)
            cells.keep(weight != 0)
        self.read_targets(cells)
        if self.groups:
            self._read_groups(cells, self.groups)
        if weight is not None:
            if not checks.known_within(weight, 0, 1e300):
                cells.tally("bad_weights", ~((weight >= 0) & (weight < math.inf)))
            cells.weight = cells.cleaned(weight)
        if (scores := self.read_inputs(cells)) is not None:
            cells.census["nans"] = arrays.real(cells.count(scores != scores))
            if self.tasks or batch.differentiable:  # Only those leave out an undefined value.
                cells.census["infinities"] = arrays.real(cells.count(abs(scores) == math.inf))
        if cells.valid is cells.weight is cells.lane is None:
            support = arrays.full(cells.lanes, len(cells.targets), cells.targets)
        else:
            support = cells.by_lane(cells.counted if cells.weight is None else cells.weight)
        cells.support = cells.census["support"] = support
        return cells

    def read_targets(self, cells: Cells) -> None:
        """Drop the cells without a target, and count wrong targets."""
        # Missing targets are seldom rare, so a look at a few spares reading the rest twice.
        cells.is_trusted = cells.is_trusted and checks.known_finite(cells.targets[:256])
        if not (is_finite := cells.is_trusted or checks.known_finite(cells.targets)):
            cells.keep(cells.targets == cells.targets)
        cells.targets = arrays.floating(cells.cleaned(cells.targets))
        if not (is_finite or checks.known_finite(cells.targets)):
            cells.tally("infinite_targets", abs(cells.targets) == math.inf)

    def read_inputs(self, cells: Cells) -> Array | None:
        """Set `cells.inputs`, count wrong ones, and return the scores if they may not be finite."""
        if self.groups:  # They may have dropped more cells.
            cells.targets = cells.cleaned(cells.targets)
        inputs = cells.cleaned(cells.matrix(cells.batch.inputs))
        cells.inputs = arrays.floating(inputs)
        return None if cells.is_trusted or checks.known_finite(inputs) else cells.inputs

    def _weight(self, cells: Cells) -> Any:
        is_given = "sample_weight" in cells.batch.extras
        weight = arrays.real(cells.extra("sample_weight")) if is_given else None
        if self.column_weights is None:
            return weight
        columns = arrays.beside(self.column_weights, cells.targets)
        tiled = library(columns).broadcast_to(columns, cells.layout.shape).reshape(-1, 1)
        return tiled if weight is None else weight * tiled

    @staticmethod
    def _read_groups(cells: Cells, groups: int) -> None:
        ids = arrays.widened(cells.extra("groups"))
        known = (index := as_index(ids, groups)) == ids
        cells.tally("bad_groups", ~known & (ids != -1))
        cells.keep(known)
        cells.lane = sums.paired(index, cells.tasks, arrays.arange(cells.tasks, ids))


@dataclass(frozen=True)
class BinaryReader(Reader):
    """Reads a score per target of 0 or 1, or the scores of both. The cells' targets are booleans.

    `soft` targets lie between, and are cut at 0.5.
    """

    mask_target: tuple[int, ...] = (-1,)
    probabilities: bool = True
    soft: bool = False
    from_logits: bool = field(default=False, compare=False)  # It matters to two scores alone.

    def stored_key(self) -> Key:
        own = {"ignored": self.mask_target, "probabilities": self.probabilities, "soft": self.soft}
        return Key("binary", {**super().stored_key().options, **own})

    def layout(self, batch: Batch) -> Layout:
        return shapes.binary(batch.inputs.shape, batch.targets.shape, self.from_logits)

    def doubt(self, census: dict[str, Array]) -> str | None:
        return signed_labels(census)

    def read_targets(self, cells: Cells) -> None:
        targets, span = checks.known_labels(cells.targets, narrow=True)
        if span == (0, 1) and 0 not in self.mask_target and 1 not in self.mask_target:
            cells.targets = arrays.cast(targets, "bool")
            cells.census["zeros"] = 1  # Only whether there are any matters.
            return
        positive, negative = targets == 1, targets == 0
        labelled = positive | negative
        if self.soft and arrays.is_floating(targets):
            cells.soft, cut = targets, targets > 0.5
            cells.tally("soft", between := (targets > 0) & (targets < 1))
            labelled, negative, positive = labelled | between, ~cut & (targets >= 0), cut
        if not checks.known_all(labelled) or 0 in self.mask_target or 1 in self.mask_target:
            if -1 in self.mask_target:
                cells.tally("minus_ones", targets == -1)
            cells.keep(is_present(targets, self.mask_target))
            cells.tally("bad_binary_labels", ~labelled)
        cells.tally("zeros", negative)
        cells.targets = positive

    def read_inputs(self, cells: Cells) -> Array | None:
        is_pair = cells.layout.class_axis is not None
        if is_pair:
            first, scores = (
                arrays.floating(cells.matrix(each)) for each in cells.scores.unbind(-1)
            )
            scores = scores - first if self.from_logits else scores
        else:
            scores = cells.matrix(cells.batch.inputs)
        if cells.batch.differentiable:
            scores = cells.cleaned(scores, 0.5)
        cells.inputs = scores = arrays.floating(scores)
        if not self.probabilities and (self.from_logits or not is_pair):
            return None if checks.known_finite(scores) else scores
        if checks.known_within(scores, 0, 1):
            return None
        cells.tally("bad_probabilities", (scores < 0) | (scores > 1))
        return scores


@dataclass(frozen=True)
class ClassReader(Reader):
    """Reads a score per class, or a predicted label, for each target."""

    mask_target: tuple[int, ...] = (-1,)
    probabilities: bool = False
    class_dim: int = -1
    num_classes: int | None = None

    def stored_key(self) -> Key:
        own = {"ignored": self.mask_target, "probabilities": self.probabilities}
        classes = {"class_axis": self.class_dim, "classes": self.num_classes}
        return Key("classes", {**super().stored_key().options, **own, **classes})

    def layout(self, batch: Batch) -> Layout:
        inputs = batch.inputs.shape, arrays.is_floating(batch.inputs)
        return shapes.with_classes(*inputs, batch.targets.shape, self.class_dim, self.num_classes)

    def read_targets(self, cells: Cells) -> None:
        classes = cells.layout.classes
        if cells.layout.is_soft:
            self._read_shares(cells)
        targets, span = checks.known_labels(cells.targets, narrow=False)
        cells.labels = cells.targets = targets
        if span and span[0] >= 0 and span[1] < classes:
            for ignored in self.mask_target:
                if 0 <= ignored < classes:
                    cells.keep(targets != ignored)
            return
        cells.keep(is_present(targets, self.mask_target))
        cells.labels, large = as_index(targets, classes), targets >= classes
        cells.tally("large_labels", large)
        cells.tally("bad_labels", (cells.labels != targets) ^ large)

    def _read_shares(self, cells: Cells) -> None:
        """A row is missing if it holds NaN, or nothing but a negative label that is ignored."""
        assert cells.layout.class_axis is not None
        best = best_class(cells.batch.targets, cells.layout.class_axis)
        largest, cells.targets = map(cells.matrix, best)
        shares, largest = cells.shares, arrays.widened(largest)
        cells.keep(is_present(largest, tuple(each for each in self.mask_target if each < 0)))
        total, least = (
            arrays.widened(cells.matrix(each)) for each in (shares.sum(-1), shares.amin(-1))
        )
        cells.tally("bad_rows", (abs(total - 1) > SUM_TOLERANCE) | (least < 0))
        cells.tally("soft", largest < 1)

    def read_inputs(self, cells: Cells) -> Array | None:
        batch, axis = cells.batch, cells.layout.class_axis
        if axis is None:
            cells.inputs = predicted = arrays.widened(cells.matrix(batch.inputs))
            if not checks.known_within(predicted, 0, cells.layout.classes - 1):
                cells.inputs = as_index(predicted, cells.layout.classes)
                cells.tally("bad_predictions", cells.inputs != predicted)
            return None
        is_in_range = not self.probabilities or checks.known_probabilities(batch.inputs)
        if cells.is_trusted and is_in_range:
            return None
        if axis not in batch.memo:
            batch.memo[axis] = best_class(batch.inputs, axis)
        cells.best, cells.inputs = map(cells.matrix, batch.memo[axis])
        if not is_in_range:
            lowest = cells.matrix(arrays.as_tensor(batch.inputs).amin(axis))
            cells.tally("bad_probabilities", (lowest < 0) | (cells.best > 1))
        return None if checks.known_finite(cells.best) else cells.best


def signed_labels(census: dict[str, Array]) -> str | None:
    """The doubt that labels of -1 and 1 raise: they lose their negatives."""
    if not census.get("minus_ones") or census.get("zeros"):
        return None
    return (
        "The targets have -1 and 1 but no 0. Every -1 was dropped as missing (mask_target), so "
        "only positives were scored. If -1 means negative, pass `targets > 0`; if missing, pass a "
        "`mask`."
    )


def has_cells(targets: Any, extras: Mapping[str, Any], ignored: tuple[int, ...]) -> Any:
    """Whether a reader would keep any cell, in far fewer operations than reading them takes."""
    if not isinstance(targets, Tensor):
        return True
    shape = shapes.trimmed(targets.shape)
    kept = is_present(arrays.widened(arrays.as_tensor(targets)), ignored).reshape(shape)
    for name in extras.keys() & {"mask", "sample_weight"}:
        flags = arrays.as_tensor(extras[name], targets.device).bool()
        try:
            kept = kept & flags.reshape(shapes.aligned(name, flags.shape, shape))
        except ValueError:  # The targets have a class axis, or only a user's code reads them.
            kept = kept & flags.any()
    return kept.any()


def is_present(targets: Array, mask_target: tuple[int, ...]) -> Array:
    """Which targets are neither NaN nor ignored."""
    present = targets != mask_target[0] if mask_target else targets == targets
    for ignored in mask_target[1:]:
        present &= targets != ignored
    return present if checks.known_finite(targets) else present & (targets == targets)


def as_index(values: Array, size: int) -> Array:
    """The values as indices below `size`. One that was no such index comes out changed."""
    index = clipped(values, 0, size - 1)
    if arrays.is_floating(index):
        # A float may round up the last index of very many.
        return clipped(arrays.cast(library(index).nan_to_num(index), "int64"), 0, size - 1)
    return index
