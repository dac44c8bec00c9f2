"""Arithmetic for formulas that keeps gradients finite. NumPy skips the guards it does not need."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lightmeter.metrics.kernels.arrays import library, on_all_cores
from lightmeter.metrics.kernels.checks import known_all
from lightmeter.metrics.kernels.protocol import Array


def ratio(numerator: Any, denominator: Any, empty: float = 0.0, eps: float = 0.0) -> Array:
    """`(numerator + eps) / (denominator + eps)`, and `empty` where the denominator is 0."""
    defined = denominator != 0
    if eps:
        numerator, denominator = numerator + eps, denominator + eps
    if type(defined) is np.ndarray and np.count_nonzero(defined) == defined.size:
        return numerator / denominator
    xp = library(defined)
    if xp is np or denominator.requires_grad or getattr(numerator, "requires_grad", False):
        denominator = xp.where(defined, denominator, 1)  # or there is a warning, or a NaN gradient
    return xp.where(defined, numerator / denominator, empty)


def root(value: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    if not isinstance(value, Tensor):
        return np.sqrt(np.maximum(np.asarray(value), 0))
    is_flat = value <= 0  # NaN passes
    return value.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)


def clipped(values: Array, low: float, high: float = math.inf) -> Array:
    """The values, moved into [low, high]. NaN stays. NumPy's own `clip` is slow to start."""
    if type(values) is np.ndarray:
        return np.minimum(np.maximum(values, low), high)
    return values.clip(low, high)


def sigmoid(logits: Array) -> Array:
    """The logistic function."""
    return on_all_cores(
        lambda z: z.sigmoid() if isinstance(z, Tensor) else 1 / (1 + np.exp(-z)), logits
    )


def where(condition: Array, values: Array, otherwise: Any = math.nan) -> Array:
    """The values, and `otherwise` where the condition fails."""
    return values if known_all(condition) else library(values).where(condition, values, otherwise)


def mean_of_defined(values: Array, weights: Array | None = None) -> Array:
    """The weighted mean along the last axis, leaving out NaN; NaN when nothing is left."""
    weights = values == values if weights is None else weights * (values == values)
    counted = where(weights > 0, values, 0)  # 0 * inf is not 0
    return ratio((counted * weights).sum(-1), weights.sum(-1), math.nan)
