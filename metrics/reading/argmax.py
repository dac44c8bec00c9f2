"""Each cell's best class. Which search is quickest depends on the shape of the scores."""

import math

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array

_BLOCK = 512


def best_class(scores: Array, axis: int) -> tuple[Array, Array]:
    """The highest score along `axis` (NaN if there is one) and the first index that has it."""
    shape = scores.shape
    classes, size, is_last = shape[axis], math.prod(shape), axis == len(shape) - 1
    if size and arrays.uses_numpy(scores):
        if size >= 512 * classes and classes <= (24 if is_last else 255):
            return _by_planes(arrays.as_numpy(scores), axis)
        if is_last and classes >= 4 * _BLOCK and size >= 1 << 21:
            return _by_blocks(arrays.as_tensor(scores).detach())
        if is_last:
            return _by_rows(arrays.as_numpy(scores).reshape(-1, classes))
    return tuple(arrays.as_tensor(scores).detach().max(axis))  # type: ignore[return-value]


def _by_rows(rows: Array) -> tuple[Array, Array]:
    index = rows.argmax(1)
    return rows.take(index + np.arange(0, rows.size, rows.shape[1])), index


def _by_planes(scores: Array, axis: int) -> tuple[Array, Array]:
    """Few classes: byte arithmetic on a plane per class beats a search in every cell."""
    classes = scores.shape[axis]
    if axis == scores.ndim - 1:
        planes = _transposed(scores.reshape(-1, classes))
    else:
        planes = scores.reshape(math.prod(scores.shape[:axis]), classes, -1)
    best = np.maximum.reduce(planes, 1, keepdims=True)
    from_end = (planes == best).view(np.uint8)
    from_end *= np.arange(classes, dtype=np.uint8)[::-1, None]
    return best, (classes - 1 - np.maximum.reduce(from_end, 1)).astype(np.int64)


def _transposed(rows: Array) -> Array:
    """As (parts, classes, rows): with parts, each core turns its own rows within its cache."""
    if rows.size < 1 << 16:
        return rows.T.copy()[None]
    parts = math.gcd(len(rows), 2 ** (len(rows) >> 12).bit_length())
    return arrays.as_tensor(rows).view(parts, -1, rows.shape[1]).mT.contiguous().numpy()


def _by_blocks(scores: Tensor) -> tuple[Array, Array]:
    """Many classes: `amax` finds the best block on all cores, and only that one is searched."""
    last = scores.shape[-1] - _BLOCK  # The last block overlaps its neighbour, so all are whole.
    peaks = [scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), scores[..., last:].amax(-1, keepdim=True)]
    start = (torch.cat(peaks, -1).argmax(-1, keepdim=True) * _BLOCK).clamp(max=last)
    block = scores.gather(-1, start + torch.arange(_BLOCK))
    best, offset = _by_rows(arrays.as_numpy(block).reshape(-1, _BLOCK))
    return best, start.numpy().reshape(-1) + offset
