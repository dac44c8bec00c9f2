"""The highest values of each row."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lightmeter.metrics.kernels import arrays, sort_keys
from lightmeter.metrics.kernels.protocol import Array


def top_k(values: Array, k: int) -> Array:
    """Where each row's `k` highest values are, the highest first. Equal ones are in any order."""
    rows, count = values.shape
    if (folds := math.isqrt(count // k)) < 5:
        return _searched(values, k)
    # A long row is folded, and only the columns with the highest peaks are searched.
    width, xp = count // folds, arrays.library(values)
    peaks = arrays.as_tensor(values)[:, : width * folds].view(rows, folds, width).amax(1)
    columns = _searched(arrays.beside(peaks, values), k)
    among = columns[:, None] + arrays.arange(folds, values)[:, None] * width
    rest = arrays.arange(count % folds, values) + width * folds + columns[:, :1] * 0
    among = xp.concatenate([among.reshape(rows, folds * k), rest], 1)
    return picked(among, _searched(picked(values, among), k))


def _searched(values: Array, k: int) -> Array:
    k = min(k, values.shape[1])
    found = sort_keys.top(values, k) if type(values) is np.ndarray else None
    if found is None:
        found = arrays.beside(arrays.as_tensor(values).topk(k).indices, values)
    return found


def picked(values: Any, index: Any) -> Array:
    """Each row's values at its own indices."""
    if isinstance(values, Tensor):
        return values.gather(1, index)
    if not values.flags.c_contiguous:
        return np.take_along_axis(values, index, 1)
    return values.take(index + np.arange(len(values))[:, None] * values.shape[1])


def highest(values: Array, keys: Array, k: int) -> Array:
    """Where the `k` highest of flat values are, in no order. Of equal ones, the lowest keys win."""
    if len(values) <= k:
        return arrays.arange(len(values), values)
    if isinstance(values, Tensor):
        least = values.topk(k).values[-1]
        rank = arrays.as_tensor(keys).masked_fill(values > least, -(2**63))
        return rank.masked_fill(values < least, 2**63 - 1).topk(k, largest=False).indices
    # A few of the values tell which of the rest can be among the highest.
    near: Any = np.flatnonzero(values >= _kth_highest(values[:: math.isqrt(len(values) // k)], k))
    near = near[values[near] >= _kth_highest(values[near], k)]
    return near[np.lexsort([keys[near], -values[near]])[:k]]


def _kth_highest(values: Any, k: int) -> Any:
    return np.partition(values, -k)[-k]
