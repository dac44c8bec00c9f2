"""Sums down columns, along rows and by index. Those of floats are in the widest float type."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.protocol import Array

BLAS_THREADS = 10_000  # From here NumPy's BLAS wakes threads of its own, to compete with torch's.
MANY = 8192  # cells, from which it pays to prepare a sum
_RUN = 128  # terms that are added in float32, which has erred by up to 4.4e-7 of their size
_PLACES, _COPIES = 1 << 18, 1 << 12  # the most that a sum by index is spread over


def count(flags: Any) -> Any:
    """How many flags are set."""
    return _counts(flags.reshape(-1)) if isinstance(flags, Tensor) else int(np.count_nonzero(flags))


def _counts(flags: Tensor) -> Tensor:
    """Down the first axis. CUDA copies flags to int64 to sum them, so bytes are added first."""
    if flags.numel() >= arrays.LARGE and (fold := math.gcd(len(flags), 128)) > 1:
        flags = flags.view(fold, -1, *flags.shape[1:]).sum(0, dtype=torch.uint8)
    return flags.sum(0)


def filled(values: Array, keep: Array, fill: float = 0) -> Array:
    """The values, with `fill` where the flag is clear."""
    if fill == 0 and type(values) is np.ndarray and values.dtype.kind == "f":
        # Clearing their bits takes no branches, and so a tenth of the time of `where`.
        return (values.view(f"i{values.itemsize}") * np.asarray(keep)).view(values.dtype)
    return arrays.library(values).where(keep, values, fill)


def wide(values: Any, factor: Any = None) -> tuple[Any, Any]:
    """Both in the widest float type. Flags stay flags, and a square is widened once."""
    if not arrays.is_floating(values):
        return values, factor
    found = arrays.real(values)
    return found, found if factor is values else None if factor is None else arrays.real(factor)


def product(values: Any, factor: Any) -> Array:
    """`values * factor`, which is exact for float32."""
    values, factor = wide(values, factor)
    return values if factor is None else values * factor


def sums_narrowly(values: Any) -> bool:
    """Whether `column_sums` takes a matrix as it is, and not by way of a copy in float64."""
    return (
        type(values) is np.ndarray
        and values.dtype == np.float32
        and values.size == len(values) >= MANY
    )


def column_sums(values: Any, factor: Any = None) -> Array:
    """The sums of `values * factor` down the rows of a matrix; int64 for flags."""
    if sums_narrowly(values) and (found := _narrow_sums(1, values, factor)) is not None:
        return found
    values, factor = wide(values, factor)
    if type(values) is not np.ndarray:
        if values.dtype == torch.bool:
            return _counts(values)
        if factor is not None and values.shape[1] == 1 and values.dtype == factor.dtype:
            return values.reshape(-1).dot(factor.reshape(-1))[None]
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


def _narrow_sums(count: int, values: Any, factor: Any) -> Array | None:
    """Those of so many equal parts of a column; None if float32's range may have been too small.

    Only short runs are added in float32: a longer sum or dot product would drift. So would a
    run with gaps, whose terms are added one by one.
    """
    if factor is not None and factor.dtype != np.float32:
        return None
    size, is_square = values.size // count, factor is values
    end, values = size - size % _RUN, np.ascontiguousarray(values).reshape(count, size)
    runs, rest = values[:, :end].reshape(count, -1, 1, _RUN), values[:, end:]
    if factor is None:
        runs = arrays.on_all_cores(lambda terms: terms.sum(3), runs)
    elif is_square and values.size >= arrays.LARGE:  # A norm rounds more, so its runs are halved.
        halves = arrays.as_tensor(runs).view(count, -1, _RUN // 2)
        runs, rest = torch.linalg.vector_norm(halves, dim=2).numpy() ** 2, rest * rest
    else:
        factor = values if is_square else np.ascontiguousarray(factor).reshape(count, size)
        runs, rest = runs @ factor[:, :end].reshape(count, -1, _RUN, 1), rest * factor[:, end:]
    found = np.add.reduce(np.concatenate([runs.reshape(count, -1), rest], 1), 1, np.float64)
    return found if all(1e-30 * size < abs(each) < math.inf for each in found.tolist()) else None


def row_sums(values: Any, factor: Any = None) -> Array:
    """`column_sums` for each of a stack of matrices."""
    is_narrow = len(values) and sums_narrowly(values[0])
    if is_narrow and (found := _narrow_sums(len(values), values, factor)) is not None:
        return found[:, None]
    if type(values) is np.ndarray and values[:1].size >= BLAS_THREADS:
        pairs = zip(values, [None] * len(values) if factor is None else factor, strict=True)
        return np.stack([column_sums(*pair) for pair in pairs])
    values, factor = wide(values, factor)
    if type(values) is not np.ndarray:
        if values.dtype == torch.bool:
            return _counts(values.transpose(0, 1))
        if factor is values and not values.requires_grad:  # A norm has no second derivative at 0.
            return torch.linalg.vector_norm(values, dim=1).square()
        return (values if factor is None else values * factor).sum(1)
    if values.dtype.kind == "b":
        return np.add.reduce(values, 1, np.uint16).astype(np.int64)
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
    """The total weight at each index below `size`; int64 counts of flags, or without weights."""
    is_count = weights is None or weights.dtype in (bool, torch.bool)
    if size == 1 and weights is not None:
        return column_sums(wide(weights.reshape(-1, 1))[0])
    if type(index) is np.ndarray:
        if weights is None:
            return np.bincount(index.ravel(), None, size)
        if is_count:  # Those whose flag is clear go to a place before all.
            return np.bincount(((index + 1) * weights).ravel(), None, size + 1)[1:]
        return arrays.real(np.bincount(index.ravel(), weights.ravel(), size))
    # torch.bincount would wait for the device to learn its output's size.
    if weights is None:
        weights = index.new_ones((), dtype=torch.int32).expand_as(index)
    weights = (weights if is_count else arrays.real(weights)).reshape(-1)
    index = index.reshape(-1).long()
    room = min(_PLACES, len(index) // 4) // max(size, 1)
    if room < 2 or len(index) < MANY:
        weights = weights.long() if is_count else weights
        return weights.new_zeros(size).scatter_add_(0, index, weights)
    weights = weights.int() if is_count else weights  # Their last sum is in int64.
    # A GPU's additions to one address take turns, so neighbours add to different copies of it.
    copies = min(1 << room.bit_length() - 1, _COPIES)  # A power of 2 seldom leaves a rest.
    # They lie on one axis: on two, the deterministic mode of older torch would wait for the device.
    found, end = weights.new_zeros(size * copies), len(index) - len(index) % copies
    each = torch.arange(copies, device=index.device)
    for part in slice(end), slice(end, None):
        if len(own := index[part]):
            places = paired(own.view(-1, min(copies, len(own))), copies, each[: len(own)])
            found.scatter_add_(0, places.reshape(-1), weights[part])
    return found.view(size, copies).sum(1)


def paired(major: Any, size: int, minor: Any) -> Array:
    """`major * size + minor`: one index for two, of which the second is below `size`."""
    return (
        torch.add(minor, major, alpha=size) if isinstance(major, Tensor) else major * size + minor
    )
