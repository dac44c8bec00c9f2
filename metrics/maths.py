"""Arithmetic for formulas, on NumPy arrays or tensors alike, that keeps gradients finite."""

import math

import numpy as np
from torch import Tensor

from lightmeter.metrics.arrays import Array, known_all, library, on_all_cores


def ratio(numerator: Array, denominator: Array, empty: float = 0.0) -> Array:
    """`numerator / denominator`, and `empty` where the denominator is 0."""
    if known_all(denominator):
        return numerator / denominator
    xp, defined = library(denominator), denominator != 0
    return xp.where(defined, numerator / xp.where(defined, denominator, 1), empty)


def clipped(values: Array, low: float, high: float = math.inf) -> Array:
    """The values, moved into [low, high]. NaN stays. NumPy's own `clip` is slow to start."""
    if isinstance(values, float):
        return type(values)(low if values < low else high if values > high else values)
    return values.clip(low, high)


def root(value: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    if isinstance(value, float) and value > 0:
        return type(value)(math.sqrt(value))
    xp = library(value)
    positive = ~(value <= 0)  # NaN passes
    if known_all(positive):
        return xp.sqrt(value)
    return xp.where(positive, xp.sqrt(xp.where(positive, value, 1)), 0)


def sigmoid(logits: Array) -> Array:
    """The logistic function."""
    return on_all_cores(_sigmoid, logits)


def _sigmoid(logits: Array) -> Array:
    return logits.sigmoid() if isinstance(logits, Tensor) else 1 / (1 + np.exp(-logits))


def defined_where(condition: Array, values: Array) -> Array:
    """The values, and NaN where the condition fails."""
    return values if known_all(condition) else library(values).where(condition, values, math.nan)


def mean_of_defined(values: Array, weights: Array | None = None) -> Array:
    """The weighted mean along the last axis, leaving out NaN; NaN when nothing is left."""
    defined = values == values
    if not known_all(defined):
        values = library(values).where(defined, values, 0)
    if weights is None:
        return ratio(values.sum(-1), defined.sum(-1), math.nan)
    weights = weights * defined
    counted = library(values).where(weights > 0, values, 0)  # 0 * inf is not 0
    return ratio((counted * weights).sum(-1), weights.sum(-1), math.nan)
