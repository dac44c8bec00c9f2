"""Each cell's best class. Which search is quickest on the CPU depends on the scores' shape."""

import math

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array

_BLOCK = 256
_FEW_CLASSES = 24
_SCORES_AT_ONCE = 1 << 21  # A search may copy its scores, so it is given a part at a time.
_SCORES_FOR_THREADS = 1 << 17


def best_class(scores: Array, axis: int) -> tuple[Array, Array]:
    """The highest score along `axis` (NaN if there is one) and the first index that has it."""
    shape = scores.shape
    classes, size, is_last = shape[axis], math.prod(shape), axis == len(shape) - 1
    if size and arrays.uses_numpy(scores):
        if size > _SCORES_AT_ONCE and is_last and classes >= 8 * _BLOCK:
            return _by_blocks(arrays.as_tensor(scores).detach())
        if size > max(_SCORES_AT_ONCE, classes):
            return _in_parts(arrays.as_tensor(scores), axis)
        has_planes = arrays.is_floating(scores) and classes <= (
            _FEW_CLASSES if is_last else size // 256
        )
        if size >= _SCORES_FOR_THREADS and has_planes:
            return _by_planes(arrays.as_tensor(scores).detach(), axis)
        if is_last:
            rows = arrays.as_numpy(scores).reshape(-1, classes)
            is_tall = len(rows) >= 512 and classes <= _FEW_CLASSES
            return _by_columns(rows) if is_tall else _by_rows(rows)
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


def _by_rows(rows: Array) -> tuple[Array, Array]:
    index = rows.argmax(1)
    return rows.take(index + np.arange(0, rows.size, rows.shape[1])), index


def _by_columns(rows: Array) -> tuple[Array, Array]:
    """Few classes: arithmetic on a whole class at a time beats a search in every row."""
    columns, last = rows.T.copy(), rows.shape[1] - 1
    best = np.maximum.reduce(columns)
    from_end = (columns == best).view(np.uint8)
    from_end *= np.arange(last, -1, -1, dtype=np.uint8)[:, None]
    return best, (last - np.maximum.reduce(from_end)).astype(np.int64)


def _by_planes(scores: Tensor, axis: int) -> tuple[Array, Array]:
    """The same on all cores, for any axis. torch is quick at it only while it stays in floats."""
    classes, before = scores.shape[axis], math.prod(scores.shape[:axis])
    if axis == scores.ndim - 1:  # In strips, which a core can transpose within its cache.
        strips = math.gcd(before, 1 << (before >> 11).bit_length())
        planes = scores.reshape(strips, -1, classes).mT
    else:
        planes = scores.reshape(before, classes, -1)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    planes = planes.to(dtype, memory_format=torch.contiguous_format, copy=True)
    best = planes.amax(1, keepdim=True)
    falling = torch.arange(classes - 1, -1, -1, dtype=dtype, device=planes.device)
    from_end = planes.eq_(best).mul_(falling[:, None])
    return best.numpy(), (classes - 1 - from_end.amax(1).numpy()).astype(np.int64)


def _by_blocks(scores: Tensor) -> tuple[Array, Array]:
    """Many classes: `amax` finds the best block on all cores, and only that one is searched."""
    last = scores.shape[-1] - _BLOCK  # The last block overlaps its neighbour, so all are whole.
    peaks = [scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), scores[..., last:].amax(-1, keepdim=True)]
    start = (torch.cat(peaks, -1).argmax(-1, keepdim=True) * _BLOCK).clamp(max=last)
    windows = scores.unfold(-1, _BLOCK, 1)
    block = windows.gather(-2, start[..., None].expand(*start.shape, _BLOCK))
    best, offset = _by_rows(arrays.as_numpy(block).reshape(-1, _BLOCK))
    return best, start.numpy().reshape(-1) + offset
