"""Any number of scores in a fixed number of bins, which follow the scores' floating-point scale.

A bin is a float32 whose last bits are cleared: as few as leave no more bins than there is room
for. That number only grows, so the bins of some scores do not depend on how they were batched.
"""

from typing import Any, TypeAlias

from lightmeter.metrics.kernels import arrays, curves, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array

# Per bin its "score", its "lane", and the weights of its "positives" and its "negatives"; and how
# many bits were "cleared". The bins that are not needed yet have no weight.
Bins: TypeAlias = dict[str, Array]

_COLUMNS = ("score", "lane", "positives", "negatives")


def of_cells(cells: curves.Scored) -> Bins:
    """A bin for each cell."""
    xp, weight = library(cells.scores), 1 if cells.weight is None else cells.weight
    scores = sums.filled(cells.scores, cells.positive | cells.negative)
    # The odds of a probability rank as it does, and are as finely spaced near 1 as near 0.
    odds = xp.nan_to_num(arrays.cast(scores / (1 - scores.clip(0, 1 - 2**-24)), "float32"))
    lane = xp.broadcast_to(arrays.cast(cells.lane, "int32"), scores.shape)
    columns = odds, lane, arrays.real(cells.positive) * weight, arrays.real(cells.negative) * weight
    flat = {name: column.reshape(-1) for name, column in zip(_COLUMNS, columns, strict=True)}
    return flat | {"cleared": arrays.full(1, 0, odds)}


def merged(parts: list[Bins], lanes: int, size: int) -> Bins:
    """The parts together in `size` bins, which must be at least two for each lane."""
    xp = library(parts[0]["score"])

    def joined(name: str) -> Any:
        return xp.concatenate([part[name] for part in parts])

    score, lane = joined("score"), joined("lane")
    order = curves.falling_order(score, lane, lanes)
    bits, lane = (score[order] + 0).view(xp.int32), lane[order]  # -0.0 + 0 is 0.0
    # The bits in which neighbours differ. Those of two lanes never share a bin.
    gaps: Any = arrays.cast(bits[1:] ^ bits[:-1], "int64") & 0xFFFFFFFF
    gaps = gaps | arrays.cast(lane[1:] != lane[:-1], "int64") * 2**32
    needed = arrays.full(1, 0, gaps)
    for step in (16, 8, 4, 2, 1):  # a search by halves, whose answer stays on the device
        needed = needed + step * (sums.count(gaps >> (needed + step - 1) != 0) >= size)
    cleared = xp.maximum(needed, joined("cleared").max())
    index = xp.concatenate([needed * 0, (gaps >> cleared != 0).cumsum(0)])
    found = {"score": (bits & arrays.cast(-(2**cleared), "int32")).view(xp.float32), "lane": lane}
    for name, column in found.items():
        found[name] = xp.broadcast_to(column[:1], (size,)) * 1
        found[name][index] = column
    for name in _COLUMNS[2:]:
        found[name] = sums.sums_by_index(index, size, joined(name)[order])
    return found | {"cleared": cleared}


def as_cells(bins: Bins, lanes: int, classes: int) -> curves.Scored:
    """The bins as a positive and a negative cell each."""
    xp = library(bins["score"])
    weight = xp.stack([bins["positives"], bins["negatives"]], 1)
    is_first, is_filled = arrays.arange(2, weight) == 0, weight > 0
    scores, lane = xp.stack([bins["score"]] * 2, 1), arrays.cast(bins["lane"], "int64")[:, None]
    sides = is_filled & is_first, is_filled & ~is_first
    return curves.Scored(scores, *sides, weight, lane, lanes, classes)
