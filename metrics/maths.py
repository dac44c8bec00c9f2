"""Arithmetic for formulas, on NumPy arrays or tensors alike, and the way from either to torch."""

from lightmeter.metrics.kernels.arithmetic import (
    clipped,
    mean_of_defined,
    ratio,
    root,
    sigmoid,
    where,
)
from lightmeter.metrics.kernels.arrays import as_tensor, count_rows, to_host
from lightmeter.metrics.kernels.protocol import Array, HostArray

__all__ = [
    "Array",
    "HostArray",
    "as_tensor",
    "clipped",
    "count_rows",
    "mean_of_defined",
    "ratio",
    "root",
    "sigmoid",
    "to_host",
    "where",
]
