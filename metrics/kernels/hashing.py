"""Hashes of integers that are the same in every library, version and device."""

from typing import Any

from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.protocol import Array

ODD = 0x9E3779B97F4A7C15 - 2**64  # These three are SplitMix64's, as signed numbers.
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def mixed(values: Any) -> Array:
    """An int64 for each int64, whose every bit depends on all of the other's."""
    for shift, factor in _ROUNDS:
        values = (values ^ ((values >> shift) & ((1 << 64 - shift) - 1))) * factor
    return values


def bits(values: Array) -> Array:
    """The same int64 for a number of any dtype, as far as float32 tells numbers apart."""
    narrow: Any = arrays.cast(values, "float32") + 0  # -0 becomes 0.
    return arrays.cast(narrow.view(arrays.library(narrow).int32), "int64")
