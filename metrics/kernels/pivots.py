"""Values less a number near their mean, so that sums of their products do not cancel."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.protocol import Array


def less_pivots(matrices: Iterable[Any], valid: Any) -> list[tuple[Array, Array]]:
    """For each matrix, a pivot per column and the values less it; both 0 where nothing is `valid`.

    The values must be 0 where they are not valid. A constant column's pivot is that constant.
    """
    first: Any = 0
    if valid is not None:
        rows = valid.view(arrays.library(valid).uint8).argmax(0)
        first = rows, arrays.arange(len(rows), rows)
    return [_less(values, values[first], valid) for values in matrices]


def _less(values: Any, pivot: Any, valid: Any) -> tuple[Array, Array]:
    if isinstance(values, Tensor):  # One pass widens, shifts and masks.
        pivot = arrays.real(pivot)
        return pivot, values - pivot if valid is None else torch.addcmul(values, valid, -pivot)
    if not sums.sums_narrowly(values):
        values, pivot = arrays.real(values), arrays.real(pivot)
    if len(values) >= sums.MANY:
        # Some of the values tell the mean, about which least will cancel.
        some = slice(None, None, len(values) // 64 | 1)
        sample = values[some] - pivot if valid is None else (values[some] - pivot) * valid[some]
        shift = np.add.reduce(sample) / (
            len(sample) if valid is None else valid[some].sum(0).clip(1)
        )
        pivot = (pivot + shift).astype(values.dtype)
        if (
            12 * pivot * pivot < np.add.reduce(sample * sample) / len(sample) - shift * shift
        ).all():
            return arrays.real(pivot * 0), values  # They are near enough to 0, for their spread.
    shifted = arrays.on_all_cores(operator.sub, values, pivot)
    return arrays.real(pivot), shifted if valid is None else sums.filled(shifted, valid)
