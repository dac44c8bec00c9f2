"""Each cell's best class. Which search is quickest on the CPU depends on the scores' shape."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.protocol import Array

_BLOCK = 256
_SCORES_AT_ONCE = 1 << 21  # A search may copy its scores, so it is given a part at a time.


def best_class(scores: Any, axis: int) -> tuple[Array, Array]:
    """The highest score along `axis` (NaN if there is one) and the first index that has it."""
    shape = scores.shape
    classes, size, is_last = shape[axis], math.prod(shape), axis == len(shape) - 1
    if size and (type(scores) is np.ndarray or arrays.home(scores.device) is None):
        if size > _SCORES_AT_ONCE and is_last and classes >= 8 * _BLOCK and scores.itemsize > 1:
            return _by_blocks(arrays.as_tensor(scores).detach())
        if size > max(_SCORES_AT_ONCE, classes):
            return _in_parts(arrays.as_tensor(scores), axis)
        if not is_last and isinstance(scores, Tensor) and scores.stride(axis) == 1:
            return best_class(scores.movedim(axis, -1), len(shape) - 1)  # as in channels_last
        is_tall = size >= 512 * classes
        if is_tall and classes <= 255 and not is_last:
            return _by_planes(arrays.as_numpy(scores), axis)
        if is_last and (classes >= 32 or not is_tall):
            return _by_rows(arrays.as_numpy(scores).reshape(-1, classes))
        if is_last and classes <= 16 and size >= 4096 * classes and torch.get_num_threads() <= 2:
            return _by_planes(arrays.transposed(arrays.as_numpy(scores).reshape(-1, classes)), 0)
    return tuple(arrays.as_tensor(scores).detach().max(axis))  # type: ignore[return-value]


def _in_parts(scores: Tensor, axis: int) -> tuple[Array, Array]:
    outermost = next(at for at, size in enumerate(scores.shape) if size > 1 and at != axis)
    length = max(scores.shape[outermost] * _SCORES_AT_ONCE // scores.numel(), 1)
    parts = [best_class(part, axis) for part in torch.split(scores, length, outermost)]
    best, index = (
        np.concatenate([arrays.as_numpy(part).ravel() for part in column])
        for column in zip(*parts, strict=True)
    )
    return best, index


def _by_rows(rows: Any) -> tuple[Array, Array]:
    index = rows.argmax(1)
    return rows.take(index + np.arange(0, rows.size, rows.shape[1])), index


def _by_planes(scores: Any, axis: int) -> tuple[Array, Array]:
    """Few classes: byte arithmetic on a plane per class beats a search in every cell."""
    classes = scores.shape[axis]
    planes = scores.reshape(math.prod(scores.shape[:axis]), classes, -1)
    best = np.maximum.reduce(planes, 1, keepdims=True)
    from_end = (planes == best).view(np.uint8)
    from_end *= np.arange(classes, dtype=np.uint8)[::-1, None]
    return best, (classes - 1 - np.maximum.reduce(from_end, 1)).astype(np.int64)


def _by_blocks(scores: Tensor) -> tuple[Array, Array]:
    """Many classes: `amax` finds the best block on all cores, and only that one is searched."""
    last = scores.shape[-1] - _BLOCK  # The last block overlaps its neighbour, so all are whole.
    peaks = [scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), scores[..., last:].amax(-1, keepdim=True)]
    start = (torch.cat(peaks, -1).argmax(-1, keepdim=True) * _BLOCK).clamp(max=last)
    windows = scores.unfold(-1, _BLOCK, 1)
    block = windows.gather(-2, start[..., None].expand(*start.shape, _BLOCK))
    best, offset = _by_rows(arrays.as_numpy(block).reshape(-1, _BLOCK))
    return best, start.numpy().reshape(-1) + offset
