"""The few primitives that differ by device.

Statistics and formulas are written once, for an `Array`: a NumPy view on the CPU, where NumPy is
several times faster and reading a value is free, and a tensor elsewhere or when a gradient is
wanted. The `known_*` checks open shortcuts on the CPU; on a tensor they answer False unseen.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any  # numpy.ndarray or torch.Tensor

NUMPY_ON_CPU = True  # Tests turn this off, to run on the CPU what an accelerator runs.
NO_FLOAT64_DEVICES = {"mps"}
_HALF_PRECISION = (torch.float16, torch.bfloat16)
_BLOCK = 512
_LARGE = 1 << 16
_DOT = 10_000  # From here NumPy's BLAS wakes threads of its own, which compete with torch's.


def library(array: Array) -> Any:
    """`torch` or `numpy`, for the functions that both spell alike."""
    return torch if isinstance(array, Tensor) else np


def uses_numpy(tensor: Tensor) -> bool:
    """Whether work on this tensor's device is done in NumPy."""
    return tensor.is_cpu and NUMPY_ON_CPU


def is_on_host(array: Array) -> bool:
    """Whether its values can be read for free."""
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
    return tensor.float() if tensor.dtype in _HALF_PRECISION else tensor


def as_array(tensor: Tensor) -> Array:
    """The tensor, without its graph, in the form that is fastest on its device."""
    tensor = at_least_float32(tensor.detach() if tensor.requires_grad else tensor)
    return tensor.numpy() if uses_numpy(tensor) else tensor


def constant(values: Sequence[float], like: Array) -> Array:
    """Host numbers beside `like`, without waiting for its device."""
    array = np.array(values, dtype=np.float64)
    return as_tensor(array, like.device) if isinstance(like, Tensor) else array


def arange(size: int, like: Array) -> Array:
    """0, 1, ... beside `like`."""
    return torch.arange(size, device=like.device) if isinstance(like, Tensor) else np.arange(size)


def full(size: int, value: int, like: Array) -> Array:
    """`size` int64 copies of `value` beside `like`."""
    if isinstance(like, Tensor):
        return torch.full((size,), value, device=like.device)
    return np.array([value] * size)


def is_floating(array: Array) -> bool:
    """Whether the array can hold fractions, and so NaN."""
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"


def cast(array: Array, dtype: str) -> Array:
    """The array as a dtype that both libraries name alike."""
    if isinstance(array, Tensor):
        return array.to(getattr(torch, dtype))
    return array.astype(dtype, copy=False)


def real(array: Array) -> Array:
    """The array in the widest float type of its device."""
    if isinstance(array, Tensor):
        return array.float() if array.device.type in NO_FLOAT64_DEVICES else array.double()
    if array.size >= _LARGE and array.dtype == np.float32 and array.flags.carray:
        return torch.from_numpy(array).double().numpy()
    return array.astype(np.float64, copy=False)


def known_labels(labels: Array) -> tuple[Array, tuple[float, float] | None]:
    """Labels in a type that is quick and right to compare, and their range if it is known."""
    if is_floating(labels):
        return labels, None
    if isinstance(labels, Tensor):
        return labels.long(), None  # torch would wrap -1 to uint8's 255.
    span = extremes(labels) if labels.size else None
    if span and labels.size >= _LARGE and labels.dtype == np.int64 and max(map(abs, span)) < 128:
        labels = as_tensor(labels).to(torch.int8).numpy()
    return labels, span


def known_all(flags: Array) -> bool:
    """Whether every flag is known to be set."""
    if type(flags) is np.bool_:
        return bool(flags)
    return not isinstance(flags, Tensor) and np.count_nonzero(flags) == flags.size


def known_none(flags: Array) -> bool:
    """Whether every flag is known to be clear."""
    return not isinstance(flags, Tensor) and not np.count_nonzero(flags)


def known_within(array: Array, low: float, high: float) -> bool:
    """Whether all values are known to lie in [low, high], which rules out NaN."""
    if isinstance(array, Tensor) or not array.size:
        return False
    least, most = extremes(array)
    return bool(least >= low and most <= high)


def known_finite(array: Array) -> bool:
    """Whether the array is known to hold no NaN and no infinity."""
    return not is_floating(array) or known_within(array, -sys.float_info.max, sys.float_info.max)


def extremes(array: Array) -> tuple[float, float]:
    """The least and greatest value of a NumPy array; NaN if there is one."""
    if array.size >= _LARGE and array.flags.carray and array.dtype.kind != "u":
        least, most = torch.aminmax(torch.from_numpy(array))  # one pass, on all cores
        return least.item(), most.item()
    return array.item(array.argmin()), array.item(array.argmax())  # quicker to start than min


def count(flags: Array) -> Array:
    """How many flags are set."""
    return flags.sum() if isinstance(flags, Tensor) else int(np.count_nonzero(flags))


def column_sums(values: Array, factor: Array | None = None) -> Array:
    """The sums of `values * factor` down the rows of a matrix; int64 for flags."""
    if isinstance(values, Tensor):
        return (values if factor is None else values * factor).sum(0)
    if values.dtype.kind == "b":
        return np.array([np.count_nonzero(values)]) if values.shape[1] == 1 else values.sum(0)
    if values.shape[1] > 1:  # NumPy's own sum is slow down a few columns.
        return (
            np.einsum("nt->t", values) if factor is None else np.einsum("nt,nt->t", values, factor)
        )
    if len(values) < _DOT:
        return np.add.reduce(values) if factor is None else values[:, 0] @ factor
    column = as_tensor(values[:, 0])
    total = column.sum() if factor is None else column @ as_tensor(factor[:, 0])
    return np.array([total.item()])


def sums_by_index(index: Array, size: int, weights: Array | None = None) -> Array:
    """The total weight at each index below `size`; int64 counts without weights."""
    index = index.reshape(-1)
    if not isinstance(index, Tensor):
        if weights is None:
            return np.bincount(index, minlength=size)
        return real(np.bincount(index, weights.reshape(-1), size))
    # torch.bincount would wait for the device to learn its output's size.
    weights = index.new_ones(()).expand_as(index) if weights is None else weights.reshape(-1)
    return weights.new_zeros(size).index_add(0, index, weights)


def best_class(scores: Tensor, axis: int) -> tuple[Array, Array]:
    """The highest score along `axis` (NaN if there is one) and the first index that has it."""
    scores = scores.detach() if scores.requires_grad else scores
    classes = scores.shape[axis]
    if not (uses_numpy(scores) and scores.numel()):
        return tuple(scores.max(axis))  # type: ignore[return-value]
    inner, cells = axis < scores.ndim - 1, scores.numel() // classes
    if cells >= 2048 and classes <= (255 if inner else 16):
        return _best_plane(scores, axis)
    if inner or classes < 32:
        return tuple(scores.max(axis))  # type: ignore[return-value]
    if classes >= 4 * _BLOCK and scores.numel() >= 1 << 21:
        return _best_block(scores)
    rows = as_array(scores).reshape(-1, classes)
    index = rows.argmax(1)
    return rows.take(index + np.arange(0, rows.size, classes)), index


def _best_plane(scores: Tensor, axis: int) -> tuple[Array, Array]:
    """Few classes: byte arithmetic on a plane per class beats a search in every cell."""
    array, classes = as_array(scores), scores.shape[axis]
    if axis == array.ndim - 1:
        planes = array.reshape(-1, classes).T.copy()[None]
    else:
        planes = array.reshape(math.prod(array.shape[:axis]), classes, -1)
    best = np.maximum.reduce(planes, 1, keepdims=True)
    from_end = (planes == best).view(np.uint8)
    from_end *= np.arange(classes, dtype=np.uint8)[::-1, None]
    return best, np.subtract(classes - 1, np.maximum.reduce(from_end, 1), dtype=np.int64)


def _best_block(scores: Tensor) -> tuple[Array, Array]:
    """Many classes: `amax` finds the best block on all cores, and only that one is searched."""
    classes = scores.shape[-1]
    last = classes - _BLOCK  # The last block overlaps its neighbour, so that all are whole.
    peaks = [scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), scores[..., last:].amax(-1, keepdim=True)]
    start = (torch.cat(peaks, -1).argmax(-1, keepdim=True) * _BLOCK).clamp(max=last)
    best, offset = best_class(scores.gather(-1, start + torch.arange(_BLOCK)), scores.ndim - 1)
    return best, start.numpy().reshape(-1) + offset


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
    """A context in which NumPy gives NaN and inf without a warning, as torch does."""
    return np.errstate(all="ignore")
