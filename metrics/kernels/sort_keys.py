"""Scores packed into integers, which NumPy sorts several times faster than it orders floats.

Rising keys are falling scores. Each function gives None where the bits do not suffice.
"""

import math
from typing import Any

import numpy as np

from lightmeter.metrics.kernels import checks


def with_labels(scores: Any, positive: Any, negative: Any) -> Any:
    """Keys whose last bit is the label: negatives are first among equals, dropped cells last."""
    keys, highest = _falling(scores)
    if highest >= 2**63 - 1:
        if (small := _below_one(scores)) is None:
            return None
        keys, highest = _falling(small)
    if highest >= 2**31 - 1:
        keys = keys.astype(np.uint64, copy=False)
    keys <<= 1
    keys |= positive
    if not checks.known_all(kept := positive | negative):
        keys |= np.multiply(~kept, np.iinfo(keys.dtype).max - 1, dtype=keys.dtype)
    return keys


def sorted_rows(keys: Any, weight: Any = None) -> tuple[Any, Any]:
    """Each row of keys, sorted; and any weights in that order, if the scores were float32."""
    if weight is None:
        keys.sort()
        return keys, None
    packed = np.left_shift(keys, 30, dtype=np.uint64)  # The keys have 33 bits.
    packed |= np.arange(keys.size, dtype=np.uint64).reshape(packed.shape)
    packed.sort()
    weight = weight.take((packed & (1 << 30) - 1).view(np.int64), mode="clip")
    packed >>= 30
    return packed, weight


def order(scores: Any, lane: Any, lanes: int) -> Any:
    """The order of flat scores by lane, then falling, from keys that end in their position."""
    places = len(scores).bit_length()
    if scores.itemsize > 4 or len(scores) < 2048 or (lanes - 1).bit_length() + places > 32:
        return None
    keys = _falling(scores)[0].astype(np.uint64)
    if lanes > 1:
        keys |= lane.astype(np.uint64) << 32
    keys <<= places
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    keys &= (1 << places) - 1
    return keys.view(np.int64)


def top(scores: Any, k: int) -> Any:
    """Where each row's `k` highest scores are, from keys that end in their column."""
    if scores.dtype != np.float32 or not scores.size:
        return None
    keys = np.left_shift(_falling(scores)[0], 32, dtype=np.uint64)
    keys |= np.arange(scores.shape[1], dtype=np.uint64)
    if scores.shape[1] > 256:  # Shorter rows are sorted as quickly.
        keys.partition(k - 1)
        keys = keys[:, :k]
    keys.sort()
    return (keys[:, :k] & 0xFFFFFFFF).view(np.int64)


def _falling(scores: Any) -> tuple[Any, int]:
    """Unsigned integers of the scores' width, from 0 for the top score; and the highest of them."""
    ordered = np.add(scores, 0, order="C").view(f"i{scores.itemsize}")  # -0.0 + 0 is 0.0
    low, top = map(int, checks.extremes(ordered))
    if low < 0:  # The bits of negative floats run backwards.
        ordered ^= (ordered >> (8 * ordered.itemsize - 1)) & np.iinfo(ordered.dtype).max
        low, top = map(int, checks.extremes(ordered))
    return np.subtract(top, ordered, out=ordered).view(f"u{scores.itemsize}"), top - low


def _below_one(scores: Any) -> Any:
    """Scaled by a power of 2 into (-1, 1), which frees a bit; None if that would change a rank."""
    largest = max(map(abs, checks.extremes(scores)))
    if not math.isfinite(largest):
        return None
    scale = 2.0 ** -math.frexp(largest)[1]
    small = scores * scale
    return small if checks.known_all(small / scale == scores) else None
