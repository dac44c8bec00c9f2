"""The few primitives that differ by device.

Statistics and formulas are written once, for an `Array`: a NumPy view on the CPU, where NumPy is
several times faster and reading a value is free, and a tensor elsewhere or when a gradient is
wanted. The `known_*` checks open shortcuts on the CPU; on a tensor they answer False unseen.

On the host, a sum down a lone column is a NumPy scalar and not an array of one: arithmetic on it is
ten times quicker, and it broadcasts alike. `with_lanes` gives it its axis where one is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any  # numpy.ndarray or torch.Tensor

NUMPY_ON_CPU = True  # Tests turn this off, to run on the CPU what an accelerator runs.
NO_FLOAT64_DEVICES = {"mps"}
HALF_PRECISION = {torch.float16, torch.bfloat16}
_LARGE = 1 << 17  # From here torch's threads repay their start.
_DOT = 10_000  # From here NumPy's BLAS wakes threads of its own, which compete with torch's.


def library(array: Array) -> Any:
    """`torch` or `numpy`, for the functions that both spell alike."""
    return torch if isinstance(array, Tensor) else np


def uses_numpy(array: Array) -> bool:
    """Whether work on this array's device is done in NumPy."""
    return type(array) is np.ndarray or (array.is_cpu and NUMPY_ON_CPU)


def is_on_host(array: Array) -> bool:
    """Whether it is a NumPy array, whose values can be read for free. A scalar is not one."""
    return type(array) is np.ndarray


def as_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    """A tensor, array, list or number as a tensor, sharing its memory where it can."""
    if not isinstance(value, Tensor):
        is_plain = type(value) is np.ndarray and value.flags.carray
        value = torch.from_numpy(value if is_plain else np.array(value, order="C"))
    tensor: Tensor = value
    if device is None or tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64 and device.type in NO_FLOAT64_DEVICES:
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type != "cpu")


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision widened, which is lossless."""
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


def as_numpy(value: Any) -> Array:
    """A tensor, array or number on the host, without its graph and in at least float32."""
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, Tensor):
        return np.array(value)
    return (value.float() if value.dtype in HALF_PRECISION else value).numpy(force=True)


def as_array(tensor: Tensor) -> Array:
    """The tensor, without its graph, in the form that is fastest on its device."""
    return as_numpy(tensor) if uses_numpy(tensor) else at_least_float32(tensor.detach())


def with_lanes(values: Array) -> Array:
    """A value per lane, with an axis for them even if there is only one."""
    return values if values.ndim else values.reshape(1)


def constant(values: Sequence[float], like: Array) -> Array:
    """Host numbers beside `like`, without waiting for its device."""
    array = np.array(values, dtype=np.float64)
    return as_tensor(array, like.device) if isinstance(like, Tensor) else array


def arange(size: int, like: Array) -> Array:
    """0, 1, ... beside `like`."""
    return torch.arange(size, device=like.device) if isinstance(like, Tensor) else np.arange(size)


def full(size: int, value: int, like: Array) -> Array:
    """`value` as int64 in each of `size` lanes, beside `like`."""
    if isinstance(like, Tensor):
        return torch.full((size,), value, device=like.device)
    return np.int64(value) if size == 1 else np.full(size, value)


def is_floating(array: Array) -> bool:
    """Whether the array can hold fractions, and so NaN."""
    if type(array) is not np.ndarray and isinstance(array, Tensor):
        return array.is_floating_point()
    return bool(array.dtype.kind == "f")


def is_double(value: Any) -> bool:
    """Whether this is an array of float64."""
    wanted = np.float64 if type(value) is np.ndarray else torch.float64
    return getattr(value, "dtype", None) == wanted


def cast(array: Array, dtype: str) -> Array:
    """The array as a dtype that both libraries name alike."""
    if isinstance(array, Tensor):
        return array.to(getattr(torch, dtype))
    return array.astype(dtype, copy=False)


def real(array: Array) -> Array:
    """The array in the widest float type of its device."""
    if type(array) is np.ndarray:
        if array.size >= _LARGE and array.dtype == np.float32 and array.flags.carray:
            return torch.from_numpy(array).double().numpy()
        return array.astype(np.float64, copy=False)
    if isinstance(array, np.generic):
        return np.float64(array)
    return array.float() if array.device.type in NO_FLOAT64_DEVICES else array.double()


def on_all_cores(function: Callable[..., Array], *operands: Array) -> Array:
    """Arithmetic that both libraries spell alike. Large NumPy arrays borrow torch's threads."""
    if type(operands[0]) is np.ndarray and operands[0].size >= _LARGE:
        return function(*map(as_tensor, operands)).numpy()
    return function(*operands)


def known_labels(labels: Array) -> tuple[Array, tuple[float, float] | None]:
    """Labels in a type that is quick and right to compare, and their range if it is known."""
    if is_floating(labels):
        return labels, None
    if type(labels) is not np.ndarray:
        return labels.long(), None  # torch would wrap -1 to uint8's 255.
    span = extremes(labels) if labels.size else None
    if span and labels.size >= _LARGE and labels.dtype == np.int64 and max(map(abs, span)) < 128:
        labels = as_tensor(labels).to(torch.int8).numpy()
    return labels, span


def known_all(flags: Array) -> bool:
    """Whether every flag is known to be set, or every number to be other than 0."""
    if type(flags) is np.ndarray:
        is_quick = flags.size < 1024 or flags.dtype.kind == "b"
        return bool(np.count_nonzero(flags if is_quick else flags != 0) == flags.size)
    return isinstance(flags, np.generic) and bool(flags)


def known_none(flags: Array) -> bool:
    """Whether every flag is known to be clear."""
    return not isinstance(flags, Tensor) and not np.count_nonzero(flags)


def known_within(array: Array, low: float, high: float) -> bool:
    """Whether all values are known to lie in [low, high], which rules out NaN."""
    if type(array) is not np.ndarray or not array.size:
        return False
    least, most = extremes(array)
    return least >= low and most <= high


def known_finite(array: Array) -> bool:
    """Whether the array is known to hold no NaN and no infinity: a sum would keep either."""
    if type(array) is not np.ndarray:
        return not is_floating(array) or (type(array) is np.float64 and math.isfinite(array))
    if array.dtype.kind != "f":
        return True
    return math.isfinite(_total(array, array if array.size < _DOT else None))


def extremes(array: Array) -> tuple[float, float]:
    """The least and greatest value of a NumPy array; NaN if there is one."""
    if array.size >= _LARGE and array.flags.carray and array.dtype.kind != "u":
        least, most = torch.aminmax(torch.from_numpy(array))  # one pass, on all cores
        return least.item(), most.item()
    return array.item(array.argmin()), array.item(array.argmax())  # quicker to start than min


def filled(values: Array, keep: Array, fill: float = 0) -> Array:
    """The values, with `fill` where the flag is clear."""
    if fill == 0 and type(values) is np.ndarray and values.dtype.kind == "f":
        # Clearing their bits takes no branches, and so a tenth of the time of `where`.
        return (values.view(f"i{values.itemsize}") * keep).view(values.dtype)
    return library(values).where(keep, values, fill)


def stable_order(values: Array) -> Array:
    """The indices that sort the values, with equal ones left in their order."""
    if isinstance(values, Tensor):
        return values.argsort(stable=True)
    return np.argsort(values, kind="stable")


def count(flags: Array) -> Array:
    """How many flags are set."""
    return flags.sum() if isinstance(flags, Tensor) else int(np.count_nonzero(flags))


def column_sums(values: Array, factor: Array | None = None) -> Array:
    """The sums of `values * factor` down the rows of a matrix; int64 for flags."""
    if type(values) is not np.ndarray:
        return (values if factor is None else values * factor).sum(0)
    if values.shape[1] > 1:
        return _sums_of_several(values, factor)
    if values.dtype.kind == "b":
        return np.int64(np.count_nonzero(values))
    return _total(values, factor)


def _total(values: Array, factor: Array | None) -> Array:
    if values.size < _DOT:
        return np.add.reduce(values, None) if factor is None else np.vdot(values, factor)
    flat = [values.ravel()] if factor is None else [values.ravel(), factor.ravel()]
    if values.size < _LARGE:
        return np.einsum("n->" if factor is None else "n,n->", *flat)
    return np.float64((torch.sum if factor is None else torch.dot)(*map(as_tensor, flat)).item())


def _sums_of_several(values: Array, factor: Array | None) -> Array:
    rows, columns = values.shape
    if columns < 128 and rows >= 2048:  # NumPy is slow on short rows, so they are laid end to end.
        both, end = [values] if factor is None else [values, factor], rows - rows % 128
        sums = column_sums(*(each[:end].reshape(-1, 128 * columns) for each in both))
        return sums.reshape(128, columns).sum(0) + column_sums(*(each[end:] for each in both))
    if values.dtype.kind == "b":
        return np.add.reduce(values, dtype=np.min_scalar_type(rows)).astype(np.int64)
    return np.einsum("nt->t", values) if factor is None else np.einsum("nt,nt->t", values, factor)


def row_sums(values: Array, factor: Array) -> Array:
    """The sums of `values * factor` along the rows of a matrix, which are lanes."""
    if type(values) is np.ndarray and len(values) == 1:
        return _total(values, real(factor))
    return (values * factor).sum(-1)


def sums_by_index(index: Array, size: int, weights: Array | None = None) -> Array:
    """The total weight at each index below `size`; int64 counts without weights."""
    index = index.ravel()
    if type(index) is np.ndarray:
        if weights is None:
            return np.bincount(index, None, size)
        return real(np.bincount(index, weights.ravel(), size))
    # torch.bincount would wait for the device to learn its output's size.
    weights = index.new_ones(()).expand_as(index) if weights is None else weights.reshape(-1)
    return weights.new_zeros(size).index_add(0, index, weights)


def map_arrays(function: Callable[[Array], Any], tree: Any) -> Any:
    """Nested dicts and lists with `function` applied to every array in them."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_arrays(function, value) for value in tree]
    return function(tree) if isinstance(tree, Tensor | np.ndarray | np.generic) else tree


def to_host(tree: Any) -> Any:
    """Nested tensors as NumPy arrays, fetched from their device in one read."""
    tensors: list[Tensor] = []
    map_arrays(lambda array: tensors.append(array) if isinstance(array, Tensor) else None, tree)
    if not tensors:
        return tree
    raw = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in tensors]
    pieces = iter(torch.split(torch.cat(raw).cpu(), [len(piece) for piece in raw]))

    def unpack(array: Array) -> Array:
        if not isinstance(array, Tensor):
            return array
        return next(pieces).clone().view(array.dtype).reshape(array.shape).numpy()

    return map_arrays(unpack, tree)


def quietly() -> np.errstate:
    """A context or decorator in which NumPy gives NaN and inf without a warning, like torch."""
    return np.errstate(all="ignore")
