"""Reads queries. Each is a cell, and its candidates stand where a cell's classes would."""

import math
from dataclasses import dataclass

from lightmeter.metrics.engine import shapes
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import Reader, as_index, is_present, signed_labels
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.rankings import Candidates


@dataclass(frozen=True)
class QueryReader(Reader):
    """Reads a score per candidate, with a gain for each or the index of the one that is relevant.

    Infinite scores are ordinary ones here.
    """

    mask_target: tuple[int, ...] = (-1,)

    def stored_key(self) -> Key:
        return Key("queries", {**super().stored_key().options, "ignored": self.mask_target})

    def layout(self, batch: Batch) -> Layout:
        weights = shapes.squeezed(getattr(batch.extras.get("sample_weight"), "shape", ()))
        if len(weights) > 1 and weights == shapes.squeezed(batch.inputs.shape):
            raise ValueError("sample_weight has a value for each candidate. Give one per query.")
        mask = getattr(batch.extras.get("mask"), "shape", ())
        return shapes.with_candidates(batch.inputs.shape, batch.targets.shape, mask)

    def doubt(self, census: dict[str, Array]) -> str | None:
        if not census.get("lists"):
            return (
                "Every query has one candidate, so no order can be wrong. Pass a row of scores for "
                "each query, padded to one length, and a `mask` that is false in the padding."
            )
        return signed_labels(census)

    def read_targets(self, cells: Cells) -> None:
        batch, (shape, count, *_) = cells.batch, cells.layout
        scores, present = arrays.as_array(cells.scores).reshape(-1, count), None
        if cells.layout.masks_scores:
            mask = arrays.as_array(batch.extras["mask"], scores)
            mask = mask.reshape(shapes.aligned("mask", mask.shape, (*shape, count)))
            mask = library(mask).broadcast_to(mask, (*shape, count)).reshape(-1, count)
            present = arrays.cast(mask, "bool")
            if arrays.is_floating(mask):
                cells.tally("bad_mask", _any(cells, mask < 0))
        if cells.layout.is_soft:
            gains, present = self._gains(cells, present)
        else:
            index = arrays.widened(cells.targets)
            cells.keep(is_present(index, self.mask_target))
            cells.tally("bad_indices", as_index(index, count) != index)
            gains = index.reshape(-1, 1) == arrays.arange(count, index)
        cells.census["lists"] = int(count > 1)
        # Groups change no query's ranking, so their reader shares it.
        if (key := (Candidates, self.mask_target)) not in batch.memo:
            present = None if present is None or checks.known_all(present) else present
            batch.memo[key] = Candidates(arrays.floating(scores), gains, present)
        cells.candidates = batch.memo[key]

    def _gains(self, cells: Cells, present: Array | None) -> tuple[Array, Array | None]:
        gains = arrays.as_array(cells.shares).reshape(-1, cells.layout.classes)
        gains, span = checks.known_labels(gains, narrow=True)
        if span and max(map(abs, span)) < 1 << 24:  # These types are the quickest to rank.
            gains = arrays.cast(gains, "bool" if span[0] >= 0 and span[1] <= 1 else "float32")
        is_plain = span[0] >= 0 if span else checks.known_within(gains, 0, 1e300)
        if is_plain and max(self.mask_target, default=-1) < 0:
            cells.census["zeros"] = 1  # Only whether there are any matters.
            return gains, present
        if -1 in self.mask_target:
            is_dropped = gains == -1 if present is None else (gains == -1) & present
            cells.tally("minus_ones", _any(cells, is_dropped))
        is_given = is_present(gains, self.mask_target)
        present = is_given if present is None else present & is_given
        cells.tally("zeros", _any(cells, present & (gains != 1)))
        cells.tally("bad_gains", _any(cells, present & ((gains < 0) | (gains == math.inf))))
        return gains, present

    def read_inputs(self, cells: Cells) -> Array | None:
        best = arrays.as_tensor(cells.candidates.scores).amax(1)
        cells.inputs = cells.matrix(best.clamp(0, 0))  # which keeps only a NaN
        return None if checks.known_finite(cells.inputs) else cells.inputs


def _any(cells: Cells, flags: Array) -> Array:
    return sums.row_sums(flags[..., None]).reshape(-1, cells.tasks) > 0
