"""From scores to ROC curves and ranks, for all lanes in one sort."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightmeter.metrics.kernels import arrays, sort_keys, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array

_SORTED_AT_ONCE = 1 << 17  # scores, whose keys and running sums stay in the cache


@dataclass
class Curve:
    """The ROC curves of all lanes, as one list of steps from the highest score down.

    A step is a distinct score: `step_tp` and `step_fp` are the weights at it, `tp` and `fp` those
    at or above it. Steps without positives add no corner to the curve, and may be left out or
    have no weight at all.
    """

    lane: Array | None  # None: there is one lane
    step_tp: Array
    step_fp: Array
    tp: Array
    fp: Array
    positives: Array  # per lane
    negatives: Array
    classes: int = 1  # Each class against the rest has a lane; classes vary fastest.
    is_rounded: bool = False  # whether a step may stand for several scores that differ

    def sum_over_positives(self, values: Array) -> Array:
        """Per lane, the sum of a value per step over the positives at that step."""
        if self.lane is None:
            return sums.column_sums(values.reshape(-1, 1), self.step_tp.reshape(-1, 1))
        return sums.sums_by_index(self.lane, len(self.positives), values * self.step_tp)


class Scored(NamedTuple):
    """Matrices of cells. A dropped cell is neither positive nor negative."""

    scores: Array
    positive: Array
    negative: Array
    weight: Array | None
    lane: Array  # It broadcasts to the cells.
    lanes: int
    classes: int = 1


class Runs(NamedTuple):
    """Cells ordered by lane, then by falling score. Equal scores in a lane form a run.

    Arrays per run are as long as those per cell, because their true length is on the device.
    """

    order: Array
    run: Array  # per sorted cell
    lane: Array  # per run
    score: Array

    def sum(self, weights: Array) -> Array:
        """The weight of each run, from weights in the cells' original order."""
        return sums.sums_by_index(self.run, len(self.run), weights[self.order])


def falling_order(scores: Array, lane: Array, lanes: int) -> Array:
    """The indices that sort flat arrays by lane, and then by falling score."""
    order = sort_keys.order(scores, lane, lanes) if type(scores) is np.ndarray else None
    if order is None:
        order = library(scores).argsort(-scores)
        if lanes > 1:
            narrow = arrays.cast(lane[order], "int16" if lanes < 1 << 15 else "int64")  # radix sort
            order = order[stable_order(narrow)]
    return order


def stable_order(values: Any) -> Array:
    """The indices that sort the values, with equal ones left in their order."""
    is_numpy = type(values) is np.ndarray
    return values.argsort(kind="stable") if is_numpy else values.argsort(stable=True)


def sort_into_runs(scores: Array, lane: Array, lanes: int) -> Runs:
    """Sort flat arrays of scores and their lanes."""
    xp, order = library(scores), falling_order(scores, lane, lanes)
    scores = scores[order]
    starts = scores[1:] != scores[:-1]
    if lanes > 1:
        lane = lane[order]
        starts |= lane[1:] != lane[:-1]
    run = xp.concatenate([xp.zeros_like(order[:1]), starts.cumsum(0)])
    run_score = xp.zeros_like(scores)
    run_score[run] = scores
    if lanes == 1:
        return Runs(order, run, lane, run_score)
    run_lane = xp.full_like(lane, lanes - 1)
    run_lane[run] = lane
    return Runs(order, run, run_lane, run_score)


def cumulative(weights: Array, lane: Array, lanes: int) -> tuple[Array, Array]:
    """Running sums that restart with each lane, and each lane's total."""
    totals, xp = sums.sums_by_index(lane, lanes, weights), library(weights)
    if lanes == 1:
        return weights.cumsum(0), totals
    # Each lane is scaled by a power of 2, or a heavy one would swallow the next one's digits.
    scales = xp.exp2(xp.floor(xp.log2(totals + (totals == 0))))
    shares, scale = totals / scales, scales[lane]
    return ((weights / scale).cumsum(0) - (shares.cumsum(0) - shares)[lane]) * scale, totals


def curve_of_steps(lane: Array, lanes: int, step_tp: Array, step_fp: Array) -> Curve:
    """The curve through steps that are ordered by lane, then by falling score."""
    tp, positives = cumulative(step_tp, lane, lanes)
    fp, negatives = cumulative(step_fp, lane, lanes)
    return Curve(lane if lanes > 1 else None, step_tp, step_fp, tp, fp, positives, negatives)


def curve_of_cells(cells: Scored) -> Curve:
    """The curve of some scores."""
    scores, _, _, weight, lane, _, classes = cells
    fits = weight is None or scores.dtype == np.float32  # Weights need bits for their place.
    is_keyed = lane.ndim == 1 and type(scores) is np.ndarray and scores.size and fits
    curve = (is_keyed and _curve_of_columns(cells)) or _curve_of_runs(cells)
    curve.classes = classes
    return curve


def _curve_of_runs(cells: Scored) -> Curve:
    scores, positive, negative, weight, lane, lanes, _ = cells
    lane = library(scores).broadcast_to(lane, scores.shape).reshape(-1)
    runs = sort_into_runs(scores.reshape(-1), lane, lanes)
    step_tp, step_fp = (
        arrays.real(runs.sum((flags if weight is None else flags * weight).reshape(-1)))
        for flags in (positive, negative)
    )
    return curve_of_steps(runs.lane, lanes, step_tp, step_fp)


def _curve_of_columns(cells: Any) -> Curve | None:
    """By sorting keys, as many lanes at a time as the cache holds. None if they have no keys."""
    parts, by_lane = [], [arrays.transposed(each) for each in cells[:4] if each is not None]
    for own, _ in arrays.blocks(by_lane[0].shape, _SORTED_AT_ONCE, whole_rows=True):
        scores, positive, negative, *weights = (each[own] for each in by_lane)
        if (keys := sort_keys.with_labels(scores, positive, negative)) is None:
            return None
        keys, weight = sort_keys.sorted_rows(keys, *weights)
        curve = _curve_of_keys(keys, sums.row_sums(negative[..., None])[:, 0])
        parts.append(curve if weight is None else _weighted(curve, keys, weight))
    return _side_by_side(parts) if parts[1:] else parts[0]


def _side_by_side(parts: list[Any]) -> Curve:
    lanes, start = [], 0
    for each in parts:
        lanes.append(np.full(len(each.tp), start) if each.lane is None else each.lane + start)
        start += len(each.positives)
    names = "step_tp", "step_fp", "tp", "fp", "positives", "negatives"
    columns: Any = {name: np.concatenate([getattr(each, name) for each in parts]) for name in names}
    return Curve(np.concatenate(lanes), **columns)


def _curve_of_keys(keys: Any, negatives: Any) -> Curve:
    """The steps that have positives. Counts follow from positions, so nothing is summed."""
    lanes, cells = keys.shape
    flat = keys.reshape(-1)
    first, before, before_lane = _positive_runs(flat, cells)
    step_fp: Any = np.zeros(len(first))
    (tied,) = (flat[1:] ^ flat[:-1] == 1).nonzero()  # a score that both labels have
    if len(tied):
        start = tied[tied % cells < cells - 1] + 1
        step_fp[first.searchsorted(start)] = _run_lengths(flat, start, start // cells * cells)
    tp, fp, lane = before[1:], first - before[:-1], None
    del first  # Fresh memory costs more than the arithmetic does.
    if lanes > 1:
        lane = np.repeat(np.arange(lanes), np.diff(before.searchsorted(before_lane)))
        tp, fp = tp - before_lane[lane], fp - (np.arange(lanes) * cells - before_lane[:-1])[lane]
    positives = arrays.real(before_lane[1:] - before_lane[:-1])
    step_tp = before[1:] - before[:-1]
    return Curve(lane, step_tp, step_fp, tp, fp, positives, arrays.real(negatives))


def _weighted(counted: Curve, keys: Any, weight: Any) -> Curve:
    """A curve of counts, with the weights of its sorted cells in their place."""
    lanes, cells = keys.shape
    # Places in the running sums. A step has its negatives first, and a lane its dropped cells last.
    starts = np.arange(lanes) * (cells + 1)
    kept = arrays.cast(counted.positives + counted.negatives, "int64") + starts
    end = arrays.cast(counted.tp + counted.fp, "int64")
    end = end if counted.lane is None else end + starts[counted.lane]
    middle = end - arrays.cast(counted.step_tp, "int64")
    running = np.zeros((lanes, cells + 1))

    def weigh(side: Any, low: Array, high: Array) -> tuple[Any, Any, Any]:
        torch.cumsum(torch.from_numpy(side), 1, out=torch.from_numpy(running)[:, 1:])
        reached = running.take(high)
        return reached - running.take(low), reached, running.take(kept)

    step_tp, tp, positives = weigh(own := weight * (keys.astype(np.uint8) & 1), middle, end)
    weight -= own
    step_fp, fp, negatives = weigh(weight, middle - arrays.cast(counted.step_fp, "int64"), middle)
    return Curve(counted.lane, step_tp, step_fp, tp, fp, positives, negatives)


def _positive_runs(flat: Any, cells: int) -> tuple[Any, Any, Any]:
    """Where each run of equal positives starts, and the positives before each run and each lane.

    Those two end with the total.
    """
    (at,) = (flat.astype(np.uint8) & 1).view(bool).nonzero()
    before_lane = at.searchsorted(np.arange(0, flat.size + 1, cells))
    key = flat.take(at, mode="clip")  # which is quicker than checking
    is_bound = np.empty(len(at) + 1, dtype=bool)
    np.not_equal(key[1:], key[:-1], out=is_bound[1:-1])
    is_bound[before_lane] = True
    return at[is_bound[:-1]], arrays.real(is_bound.nonzero()[0]), before_lane


def _run_lengths(flat: Any, end: Any, floor: Any) -> Any:
    """The lengths of the runs of equal keys that stop at `end`, and start no lower than `floor`."""
    key, length, stride = flat[end - 1], np.zeros_like(end), 1
    # Most runs are short, so strides double while any run goes on, and then halve.
    growing = True
    while stride:
        probe = end - length - stride
        goes_on = (probe >= floor) & (flat.take(probe, mode="clip") == key)
        length += goes_on * stride
        growing = growing and goes_on.any()
        stride = stride * 2 if growing else stride // 2
    return length
