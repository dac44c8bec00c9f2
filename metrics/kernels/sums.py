"""Sums down columns, along rows and by index."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.protocol import Array

BLAS_THREADS = 10_000  # From here NumPy's BLAS wakes threads of its own, to compete with torch's.


def count(flags: Any) -> Any:
    """How many flags are set."""
    return flags.sum() if isinstance(flags, Tensor) else int(np.count_nonzero(flags))


def filled(values: Array, keep: Array, fill: float = 0) -> Array:
    """The values, with `fill` where the flag is clear."""
    if fill == 0 and type(values) is np.ndarray and values.dtype.kind == "f":
        # Clearing their bits takes no branches, and so a tenth of the time of `where`.
        return (values.view(f"i{values.itemsize}") * np.asarray(keep)).view(values.dtype)
    return arrays.library(values).where(keep, values, fill)


def column_sums(values: Any, factor: Any = None) -> Array:
    """The sums of `values * factor` down the rows of a matrix; int64 for flags."""
    if type(values) is not np.ndarray:
        return (values if factor is None else values * factor).sum(0)
    rows, columns = values.shape
    if columns == 1:
        is_flags = values.dtype.kind == "b"
        return np.array([np.count_nonzero(values) if is_flags else total(values, factor)])
    if columns < 128 and rows >= 2048:  # NumPy is slow on short rows, so they are laid end to end.
        both, end = [values] if factor is None else [values, factor], rows - rows % 128
        sums = column_sums(*(each[:end].reshape(-1, 128 * columns) for each in both))
        return sums.reshape(128, columns).sum(0) + column_sums(*(each[end:] for each in both))
    if values.dtype.kind == "b":
        return np.add.reduce(values, dtype=np.min_scalar_type(rows)).astype(np.int64)
    return np.einsum("nt->t", values) if factor is None else np.einsum("nt,nt->t", values, factor)


def row_sums(values: Any, factor: Any = None) -> Array:
    """`column_sums` for each of a stack of matrices."""
    if type(values) is not np.ndarray:
        return (values if factor is None else values * factor).sum(1)
    if values.shape[1] * values.shape[2] >= BLAS_THREADS and len(values):
        pairs = zip(values, [None] * len(values) if factor is None else factor, strict=True)
        return np.stack([column_sums(*pair) for pair in pairs])
    if values.dtype.kind == "b":
        return np.add.reduce(values.view(np.uint8), 1, np.uint16).astype(np.int64)
    if factor is None:
        return np.einsum("rnt->rt", values)
    return np.einsum("rnt,rnt->rt", values, factor)


def total(values: Any, factor: Any) -> Any:
    """The sum of `values * factor`, for NumPy arrays."""
    if values.size < BLAS_THREADS:
        return np.add.reduce(values, None) if factor is None else np.vdot(values, factor)
    flat = [values.ravel()] if factor is None else [values.ravel(), factor.ravel()]
    if values.size < arrays.LARGE:
        return np.einsum("n->" if factor is None else "n,n->", *flat)
    return (torch.sum if factor is None else torch.dot)(*map(arrays.as_tensor, flat)).item()


def sums_by_index(index: Any, size: int, weights: Any = None) -> Array:
    """The total weight at each index below `size`; int64 counts without weights."""
    index = index.ravel()
    if type(index) is np.ndarray:
        if weights is None:
            return np.bincount(index, None, size)
        return arrays.real(np.bincount(index, weights.ravel(), size))
    # torch.bincount would wait for the device to learn its output's size.
    weights = index.new_ones(()).expand_as(index) if weights is None else weights.reshape(-1)
    return weights.new_zeros(size).index_add_(0, index, weights)


def less_first(values: Any, valid: Any) -> tuple[Array, Array]:
    """A pivot for each column, which is one of its valid values or 0, and the values less it."""
    if valid is None:
        pivot = values[0] * 1
    else:
        at = arrays.cast(valid, "uint8").argmax(0), arrays.arange(values.shape[1], values)
        pivot = filled(values[at], valid[at])
    if type(values) is np.ndarray and len(values) > 4096 and valid is None:
        spread = abs(values[:: len(values) // 4] - pivot).max(0)
        if (abs(pivot) < 32 * spread).all():
            return pivot * 0, values  # Near 0 for their spread: nothing will cancel.
    return pivot, arrays.on_all_cores(operator.sub, values, pivot)
