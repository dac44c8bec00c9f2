"""Statistics for ranking: every score kept, or a histogram of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightmeter.metrics.engine import head
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays, bins, curves, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.curves import Curve, Scored
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.resampling import Resampler
from lightmeter.metrics.maths import ratio, sigmoid
from lightmeter.metrics.statistics.sums import bin_of

_CHUNK_SCORES = 1 << 16
_BINNED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Kept(Statistic):
    """Keeps `columns(cells)`, with each cell's weight and lane, as lists of chunks of rows."""

    reader: Reader

    def columns(self, cells: Any) -> dict[str, Array]:
        """What to keep, "scores" included. The arrays must not share the caller's memory."""
        raise NotImplementedError

    def lane_size(self, layout: Layout) -> int:
        return 2 * math.prod(layout.shape[1:]) * self.width(layout)  # for sorting a row

    def from_batch(self, cells: Cells) -> State:
        columns = self.columns(cells)
        if cells.weight is not None:
            columns["weight"] = cells.weight * 1
        if cells.lane is not None:
            columns["lane"] = arrays.cast(cells.lane, "int32")
        return {"chunks": [columns], "size": _size(columns)}

    def merge(self, first: State, second: State) -> State:
        chunks = first["chunks"] + second["chunks"]
        # Joining like sizes keeps the list short, and copies a row only a few times.
        while len(chunks) > 1 and _size(chunks[-2]) <= min(2 * _size(chunks[-1]), _CHUNK_SCORES):
            chunks[-2:] = [_join(chunks[-2:])]
        return {"chunks": chunks, "size": first["size"] + second["size"]}

    def check_size(self, state: State) -> None:
        if state["size"] > head.MAX_KEPT_SCORES:
            raise ValueError(
                f"More than {head.MAX_KEPT_SCORES:,} scores would be kept, for Spearman's "
                "correlation, a cost metric of the best cut, a tuned threshold or a ranking metric "
                "of your own. Measure that on fewer rows, or reset more often."
            )

    def reweighted(self, state: State, weights: Array) -> State:
        kept, tasks = _join(state["chunks"]), self.reader.tasks or 1
        weight = weights[:, kept["lane"] // tasks] * kept.get("weight", 1)
        replicate, row = np.nonzero(weight.any(-1))
        lane = replicate[:, None] * tasks + np.arange(tasks)
        chunk = {name: column[row] for name, column in kept.items()}
        chunk.update(weight=weight[replicate, row], lane=lane)
        return {**state, "chunks": [chunk], "groups": len(weights)}

    def rows(self, state: State) -> tuple[dict[str, Array], Array, int]:
        """All that was kept, lane numbers that broadcast to its cells, and the number of lanes."""
        kept, tasks = _join(state["chunks"]), self.reader.tasks or 1
        if "lane" in kept:
            groups = state.get("groups") or self.reader.groups or 1
            return kept, arrays.cast(kept["lane"], "int64"), tasks * groups
        return kept, arrays.arange(tasks, kept["scores"]), tasks


class KeptCurve(Kept):
    """Keeps what gives an exact `Curve`. Once it is `rounded`, its state also has "bins"."""

    cellwise = True

    def scored(self, state: State) -> Scored:
        """The chunks, as scores of positives and negatives."""
        raise NotImplementedError

    def merge(self, first: State, second: State) -> State:
        merged = super().merge(first, second)
        binned = [state for state in (first, second) if "bins" in state]
        if len(binned) == 2:
            parts, size = [state["bins"] for state in binned], len(first["bins"]["lane"])
            return first | merged | {"bins": bins.merged(parts, first["lanes"], size)}
        return binned[0] | merged if binned else merged

    def nbytes(self, state: State) -> int:
        parts = [*state["chunks"], state.get("bins", {})]
        return sum([column.nbytes for part in parts for column in part.values()])

    def rounded(self, state: State, size: int) -> State:
        for chunks in _batched(state["chunks"]):
            cells = self.scored({"chunks": chunks})
            shape = {"lanes": cells.lanes, "classes": cells.classes}
            parts = [bins.of_cells(cells), *([state["bins"]] if "bins" in state else [])]
            del cells
            state = shape | {
                "bins": bins.merged(parts, shape["lanes"], max(size, 2 * shape["lanes"]))
            }
        return state | {"chunks": [], "size": 0} if "bins" in state else state

    def _all_scored(self, state: State) -> Scored:
        if "bins" not in state:
            return self.scored(state)
        state = self.rounded(state, len(state["bins"]["lane"]))
        return bins.as_cells(state["bins"], state["lanes"], state["classes"])

    def finish(self, state: State) -> Curve:
        curve = curves.curve_of_cells(self._all_scored(state))
        curve.is_rounded = "bins" in state
        return curve

    def of_constants(self, curve: Curve) -> Curve:
        """The curve of scores that all tie."""
        totals = curve.positives, curve.negatives
        lane = arrays.arange(len(curve.positives), curve.positives)
        return Curve(lane, *totals, *totals, *totals, curve.classes)

    def resampler(self, state: State) -> Callable[[Array], Curve]:
        return Resampler(self._all_scored(state), self.reader.groups or 1)


@dataclass(frozen=True)
class KeptScores(KeptCurve):
    """The exact `Curve` of binary scores, from 5 bytes per float32 score."""

    def stored_key(self) -> Key:
        return Key("scores")

    def columns(self, cells: Cells) -> dict[str, Array]:
        labels = arrays.cast(cells.targets, "int8")
        return {"scores": cells.inputs * 1, "labels": _marking_dropped(labels, cells)}

    def scored(self, state: State) -> Scored:
        kept, lane, lanes = self.rows(state)
        positive, negative = kept["labels"] == 1, kept["labels"] == 0
        return Scored(kept["scores"], positive, negative, kept.get("weight"), lane, lanes)


@dataclass(frozen=True)
class KeptClassScores(KeptCurve):
    """The exact `Curve` of each class against the rest."""

    softmax: bool = False

    def stored_key(self) -> Key:
        return Key("class_scores", {"logits": self.softmax})

    def width(self, layout: Layout) -> int:
        return layout.classes

    def columns(self, cells: Cells) -> dict[str, Array]:
        dtype = torch.promote_types(cells.scores.dtype, torch.float32)
        own = cells.scores.to(dtype, copy=True, memory_format=torch.contiguous_format)
        scores = arrays.as_array(own)
        return {
            "scores": scores.reshape(-1, cells.tasks, cells.layout.classes),
            "labels": _marking_dropped(arrays.cast(cells.labels, "int32"), cells),
        }

    def scored(self, state: State) -> Scored:
        kept, lane, lanes = self.rows(state)
        scores, labels, weight = kept["scores"], kept["labels"][..., None], kept.get("weight")
        rows, tasks, classes = scores.shape
        if self.softmax:
            scores = arrays.beside(_log_odds(arrays.as_tensor(arrays.real(scores))), scores)
        each = arrays.arange(classes, scores)
        positive = labels == each
        if weight is not None:
            weight = library(weight).broadcast_to(weight[..., None], scores.shape)
        flat: list[Any] = [
            None if array is None else array.reshape(rows, tasks * classes)
            for array in (scores, positive, (labels >= 0) & ~positive, weight)
        ]
        lane = (lane[..., None] * classes + each).reshape(*lane.shape[:-1], tasks * classes)
        return Scored(flat[0], flat[1], flat[2], flat[3], lane, lanes * classes, classes)


@dataclass(frozen=True)
class BinnedScores(Statistic):
    """The `Curve` of probabilities rounded down to `bins` equal steps, in constant memory."""

    bins: int
    from_logits: bool = False

    cellwise = True

    def stored_key(self) -> Key:
        return Key("binned_scores", {"bins": self.bins, "logits": self.from_logits})

    def width(self, layout: Layout) -> int:
        return 2 * layout.classes or 1

    def lane_size(self, layout: Layout) -> int:
        return 2 * self.bins * (layout.classes or 1)

    def from_batch(self, cells: Cells) -> State:
        if not cells.layout.classes:
            scores = sigmoid(arrays.real(cells.inputs)) if self.from_logits else cells.inputs
            index = sums.paired(cells.targets, self.bins, bin_of(scores, self.bins))
            return {"counts": cells.histogram(index, 2 * self.bins)}
        wide = arrays.as_tensor(arrays.real(cells.scores)).reshape(-1, cells.layout.classes)
        scores = arrays.as_array(wide.softmax(-1) if self.from_logits else wide)
        scores = scores.T.reshape(cells.layout.classes, -1, cells.tasks)
        each = arrays.arange(cells.layout.classes, scores)[:, None, None]
        index = sums.paired((cells.labels == each) + 2 * each, self.bins, bin_of(scores, self.bins))
        return {"counts": cells.histogram(index, 2 * self.bins * cells.layout.classes)}

    def finish(self, state: State) -> Curve:
        counts = arrays.real(state["counts"]).reshape(-1, 2, self.bins)
        falling = self.bins - 1 - arrays.arange(self.bins, counts)
        step_fp, step_tp = (counts[:, label][:, falling].reshape(-1) for label in (0, 1))
        step = arrays.arange(len(step_tp), counts)
        curve = curves.curve_of_steps(step // self.bins, len(counts), step_tp, step_fp)
        return replace(curve, classes=len(counts) // len(state["counts"]))


@dataclass(frozen=True)
class KeptPairs(Kept):
    """Centred products of the ranks of inputs (x) and targets (y): `xx`, `yy` and `xy` per lane."""

    cellwise = True

    def stored_key(self) -> Key:
        return Key("pairs")

    def columns(self, cells: Cells) -> dict[str, Array]:
        return {"scores": cells.inputs * 1, "targets": cells.cleaned(cells.targets * 1, math.nan)}

    def finish(self, state: State) -> State:
        kept, lane, lanes = self.rows(state)
        return _rank_products(kept, lane, lanes)(1)

    def resampler(self, state: State) -> Callable[[Array], State]:
        (kept, lane, _), tasks = self.rows(state), self.reader.tasks or 1
        group, task = np.divmod(lane, tasks)
        products = _rank_products(kept, task, tasks)

        def resample(weights: Any) -> State:
            found = [products(each.take(group.ravel())) for each in weights]
            return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

        return resample


def _rank_products(kept: dict[str, Array], lane: Array, lanes: int) -> Callable[[Any], State]:
    """From a factor for each pair's weight to the products of ranks. The pairs are sorted once."""
    xp, targets = library(lane), kept["targets"]
    lane = xp.broadcast_to(lane, targets.shape).reshape(-1)
    given = (arrays.real(targets == targets) * kept.get("weight", 1)).reshape(-1)
    sides = []
    for values in kept["scores"], targets:
        runs = curves.sort_into_runs(values.reshape(-1), lane, lanes)
        sides.append((run := xp.empty_like(runs.run), runs.lane))
        run[runs.order] = runs.run

    def centred_ranks(run: Array, run_lane: Array, weight: Array) -> Array:
        run_weight = sums.sums_by_index(run, len(run), weight)
        above, total = curves.cumulative(run_weight, run_lane, lanes)
        varies = sums.sums_by_index(run_lane, lanes, run_weight > 0) > 1
        scale = ratio(arrays.real(varies), total)[run_lane]
        return ((above - (run_weight + total[run_lane]) / 2) * scale)[run]

    def products(factor: Any) -> State:
        weight = given * factor
        x, y = (centred_ranks(*side, weight) for side in sides)
        pairs = {"xx": x * x, "yy": y * y, "xy": x * y}
        return {k: sums.sums_by_index(lane, lanes, v * weight) for k, v in pairs.items()}

    return products


def _log_odds(logits: torch.Tensor) -> torch.Tensor:
    """Each class's, which ranks as its softmax does but does not tie confident rows at 1."""
    logits = logits.clamp(-1e30, 1e30)
    top, index = logits.max(-1, keepdim=True)
    below = logits - top
    shares = below.exp().scatter(-1, index, 0.0)
    rest = shares.sum(-1, keepdim=True)
    return (below - (1 + rest - shares).scatter(-1, index, rest).log()).clamp(max=1e31)


def _marking_dropped(labels: Array, cells: Cells) -> Array:
    """The labels, with -1 in dropped cells."""
    return labels if cells.valid is None else (labels + 1) * cells.valid - 1


def _size(chunk: dict[str, Array]) -> int:
    return torch.Size(chunk["scores"].shape).numel()


def _batched(chunks: list[dict[str, Array]]) -> Iterator[list[dict[str, Array]]]:
    """The chunks' rows, in lots that are few enough to be binned at once."""
    lot: list[dict[str, Array]] = []
    size = 0
    for chunk in filter(_size, chunks):
        for rows, *_ in arrays.blocks(
            chunk["scores"].shape, max(_BINNED_AT_ONCE, _size(chunk) // len(chunk["scores"]))
        ):
            part = {name: column[rows] for name, column in chunk.items()}
            if lot and size + _size(part) > _BINNED_AT_ONCE:
                yield lot
                lot, size = [], 0
            lot, size = [*lot, part], size + _size(part)
    yield from [lot] if lot else []


def _join(chunks: list[dict[str, Array]]) -> dict[str, Array]:
    if len(chunks) == 1:
        return chunks[0]
    xp = library(chunks[0]["scores"])
    if any("weight" in chunk for chunk in chunks):
        chunks = [chunk if "weight" in chunk else _evenly_weighted(chunk) for chunk in chunks]
    return {name: xp.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _evenly_weighted(chunk: dict[str, Array]) -> dict[str, Array]:
    cells = chunk.get("labels", chunk["scores"])
    return {**chunk, "weight": arrays.real(library(cells).ones_like(cells))}
