"""Looks at values that let a reader skip work. They are free on the host.

On a tensor, a look would wait for the device, so each `known_*` answers False unseen.
"""

import math
from typing import Any

import numpy as np
import torch

from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.protocol import Array


def known_all(flags: Array) -> bool:
    """Whether every flag is known to be set."""
    return type(flags) is np.ndarray and bool(np.count_nonzero(flags) == flags.size)


def known_within(array: Array, low: float, high: float) -> bool:
    """Whether all values are known to lie in [low, high], which rules out NaN."""
    if type(array) is not np.ndarray or not array.size:
        return False
    least, most = extremes(array)
    return least >= low and most <= high


def known_finite(array: Array) -> bool:
    """Whether the array is known to hold no NaN and no infinity: a sum would keep either."""
    if type(array) is not np.ndarray:
        return not arrays.is_floating(array)
    is_small = array.size < sums.BLAS_THREADS
    return array.dtype.kind != "f" or math.isfinite(
        np.vdot(array, array) if is_small else sums.total(array, None)
    )


def known_probabilities(scores: Any) -> bool:
    """`known_within` 0 and 1, but False for scores that the look would copy."""
    if scores.itemsize <= 2 or (isinstance(scores, torch.Tensor) and arrays.home(scores.device)):
        return False
    scores = arrays.as_numpy(scores)
    return scores.flags.carray and known_within(scores, 0, 1)


def known_labels(labels: Any, narrow: bool) -> tuple[Array, tuple[float, float] | None]:
    """Labels in a type that compares rightly, and their range if they are integers and it is known.

    That type is int64, unless they are floats, or may be `narrow` where that is quicker.
    """
    if type(labels) is not np.ndarray:  # torch would wrap -1 to uint8's 255.
        return labels if labels.is_floating_point() else labels.long(), None
    if labels.dtype.kind == "f":
        return labels, None
    span = extremes(labels) if labels.size else None
    if not narrow:
        return labels.astype(np.int64, copy=False), span
    is_large = labels.size >= arrays.LARGE and labels.dtype == np.int64
    if span and is_large and max(map(abs, span)) < 128:
        labels = arrays.as_tensor(labels).to(torch.int8).numpy()
    return labels.view(bool) if span == (0, 1) and labels.itemsize == 1 else labels, span


def extremes(array: Any) -> tuple[float, float]:
    """The least and greatest value of a NumPy array; NaN if there is one."""
    if array.size >= arrays.LARGE and array.flags.carray and array.dtype.kind != "u":
        least, most = torch.aminmax(torch.from_numpy(array))  # one pass, on all cores
        return least.item(), most.item()
    return array.item(array.argmin()), array.item(array.argmax())  # quicker to start than min
