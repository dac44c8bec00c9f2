"""Arrays, and moving them between libraries, types and devices.

Statistics and formulas are written once, for an `Array`. On the CPU that is a NumPy view, since
NumPy is several times faster there. Elsewhere, or when a gradient is wanted, it is a tensor.
"""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.kernels.protocol import Array

NUMPY_ON_CPU = True  # Tests turn this off, to run on the CPU what an accelerator runs.
NO_FLOAT64_DEVICES = {"mps"}
HALF_PRECISION = {torch.float16, torch.bfloat16}
LARGE = 1 << 17  # From here torch's threads repay their start.

# A context in which NumPy gives NaN and inf without a warning, like torch.
quietly = functools.partial(np.errstate, all="ignore")


def library(array: Array) -> Any:
    """`torch` or `numpy`, for the functions that both spell alike."""
    return torch if isinstance(array, Tensor) else np


def home(device: torch.device) -> torch.device | None:
    """Where the state of a device's tensors is kept. None is the host, in NumPy."""
    return None if NUMPY_ON_CPU and device.type == "cpu" else device


def as_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    """A tensor, array, list or number as a plain tensor, sharing its memory where it can."""
    if not isinstance(value, Tensor):
        value = _from_numpy(value)
    elif hasattr(value, "placements"):
        value = _local(value)
    tensor: Tensor = value
    if device is None or tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64 and device.type in NO_FLOAT64_DEVICES:
        tensor = tensor.float()
    # Elsewhere, such a copy may read a temporary that is gone. `meta` stands for CUDA in tests.
    return tensor.to(device, non_blocking=device.type in ("cuda", "meta"))


def _from_numpy(value: Any) -> Tensor:
    array = np.asarray(value)
    if min(array.strides, default=0) >= 0 and array.flags.aligned:
        if array.flags.writeable:
            return torch.from_numpy(array)
        if array.size >= LARGE:  # as from pandas. It is only read.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*not writable")
                return torch.from_numpy(array)
    return torch.from_numpy(np.array(array, order="C"))


def _local(spread: Any) -> Any:
    if spread.ndim and not all(placement.is_replicate() for placement in spread.placements):
        raise ValueError(
            f"A DTensor of shape {tuple(spread.shape)} is spread over the ranks, as "
            f"{spread.placements}. Pass its .full_tensor(); or its .to_local(), if the ranks were "
            "given different rows."
        )
    return spread.full_tensor()


def as_numpy(value: Any) -> Any:
    """A tensor, array or number on the host, without its graph and in at least float32."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype in HALF_PRECISION else value).numpy(force=True)


def as_array(value: Any, inputs: Any = None, differentiable: bool = False) -> Array:
    """A value in at least float32, in the form that is fastest on its device, or on `inputs`'."""
    inputs = value if inputs is None else inputs
    if not differentiable and (type(inputs) is np.ndarray or (inputs.is_cpu and NUMPY_ON_CPU)):
        return value if type(value) is np.ndarray else as_numpy(value)
    tensor = as_tensor(value, inputs.device)
    tensor = tensor if differentiable else tensor.detach()
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


def count_rows(targets: Any) -> int:
    """The length of the first axis; of the first entry for a mapping."""
    if (shape := getattr(targets, "shape", None)) is not None:
        return int(shape[0]) if shape else 1
    is_mapping = isinstance(targets, Mapping)
    return count_rows(next(iter(targets.values()))) if is_mapping else len(targets)


def beside(value: Any, like: Array) -> Array:
    """A value in the library and on the device of `like`, without waiting for that device."""
    return as_tensor(value, like.device) if isinstance(like, Tensor) else as_numpy(value)


def arange(size: int, like: Array) -> Array:
    """0, 1, ... beside `like`."""
    return torch.arange(size, device=like.device) if isinstance(like, Tensor) else np.arange(size)


def full(size: int, value: int, like: Array) -> Array:
    """`size` times `value`, as int64 beside `like`."""
    if isinstance(like, Tensor):
        return torch.full((size,), value, device=like.device)
    found = np.empty(size, np.int64)
    found.fill(value)  # `np.full` takes three times as long to start.
    return found


def zeros(shape: Sequence[int], like: Any) -> Array:
    """Zeros beside `like`, and of its dtype."""
    return like.new_zeros(shape) if isinstance(like, Tensor) else np.zeros(shape, like.dtype)


def is_floating(array: Any) -> bool:
    """Whether the array can hold fractions, and so NaN."""
    return bool(array.dtype.kind == "f" if type(array) is np.ndarray else array.is_floating_point())


def cast(array: Any, dtype: str) -> Array:
    """The array as a dtype that both libraries name alike."""
    if isinstance(array, Tensor):
        return array.to(getattr(torch, dtype))
    return np.asarray(array, dtype)


def cast_like(array: Any, like: Any) -> Array:
    """The array in the dtype of another, which is of the same library."""
    return array.to(like.dtype) if isinstance(array, Tensor) else np.asarray(array, like.dtype)


def numpy_name(tensor: Tensor) -> str:
    """What NumPy calls its dtype."""
    return str(tensor.dtype).removeprefix("torch.")


def real(array: Array) -> Array:
    """The array in the widest float type of its device."""
    if type(array) is np.ndarray:
        if array.size >= LARGE and array.dtype == np.float32 and array.flags.carray:
            return torch.from_numpy(array).double().numpy()
    elif isinstance(array, Tensor):
        return array.float() if array.device.type in NO_FLOAT64_DEVICES else array.double()
    wide: Any = np.asarray(array, np.float64)
    return wide


def floating(values: Array) -> Array:
    """Floats as they are, and anything else as `real`."""
    return values if is_floating(values) else real(values)


def widened(labels: Array) -> Array:
    """Labels in a type that compares rightly with any integer: uint8 would wrap -1 to 255."""
    return labels if is_floating(labels) else cast(labels, "int64")


def on_all_cores(function: Callable[..., Any], *operands: Array) -> Array:
    """Arithmetic that both libraries spell alike. Large NumPy arrays borrow torch's threads."""
    if type(first := operands[0]) is np.ndarray and first.size >= LARGE:
        return function(*map(as_tensor, operands)).numpy()
    return function(*operands)


def transposed(matrix: Any) -> Any:
    """A NumPy matrix's columns as contiguous rows, copied in pieces that stay in the cache."""
    if matrix.T.flags.c_contiguous:
        return matrix.T
    found = np.empty(matrix.shape[::-1], matrix.dtype)
    step = max((1 << 15) // matrix.shape[1], 64)
    for start in range(0, len(matrix), step):
        found[:, start : start + step] = matrix[start : start + step].T
    return found


def blocks(shape: Sequence[int], size: int, whole_rows: bool = False) -> Iterator[Any]:
    """Slices that cover an array in order, each of at most `size` entries, or one whole row."""
    steps = []
    for axis, length in enumerate(shape):
        fit = max(size // max(math.prod(shape[axis + 1 :]), 1), 1)
        is_whole = not length or (whole_rows and axis == len(shape) - 1 > 0)
        steps.append(length or 1 if is_whole else math.ceil(length / math.ceil(length / fit)))
    return itertools.product(
        *(
            [slice(start, start + step) for start in range(0, length or 1, step)]
            for length, step in zip(shape, steps, strict=True)
        )
    )


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested dicts, lists, tuples and dataclasses, with `function` applied to every array."""
    if isinstance(tree, Tensor | np.ndarray | np.generic):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_arrays(function, value) for value in tree]
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        own = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **map_arrays(function, own))
    return tree


def arrays_in(tree: Any) -> list[Any]:
    """Every array that `map_arrays` would meet."""
    found: list[Any] = []
    map_arrays(found.append, tree)
    return found


def device_of(tree: Any) -> torch.device | None:
    """The device of the first tensor; None if there are only NumPy arrays."""
    return next((each.device for each in arrays_in(tree) if isinstance(each, Tensor)), None)


def moved(tree: Any, device: torch.device | None) -> Any:
    """The arrays on a device. For None, they are fetched to the host in one read."""
    if device is not None:
        return map_arrays(lambda array: as_tensor(array, device), tree)
    tensors = [each for each in arrays_in(tree) if isinstance(each, Tensor)]
    if not tensors:
        return tree
    # A single number is contiguous whatever its stride, but cannot then be viewed as bytes.
    raw = [t.contiguous().as_strided([t.numel()], [1]).view(torch.uint8) for t in tensors]
    fetched = torch.cat(raw).cpu().numpy()
    spans = itertools.pairwise(itertools.accumulate((t.nbytes for t in tensors), initial=0))

    def unpack(array: Array) -> Array:
        if not isinstance(array, Tensor):
            return array
        return fetched[slice(*next(spans))].copy().view(numpy_name(array)).reshape(array.shape)

    return map_arrays(unpack, tree)


def to_host(tree: Any) -> Any:
    """The tensors as NumPy arrays."""
    return moved(tree, None)
