"""Which of the values that a step returns are terms: numbers to average as the loss is."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.maths import as_tensor

MAX_TERMS = 1000


class Terms:
    """A term is a float without axes. A key that has once had axes holds rows, and is none."""

    def __init__(self) -> None:
        self._floats: set[str] = set()
        self._others: set[str] = set()

    def among(self, values: Mapping[str, Any], keys: Iterable[str], step: Any) -> None:
        """Add to a step those of the values that are terms.

        Integers are added as hidden, since a term may be 0 in the batches that it skips.
        """
        for key in keys:
            value = values[key]
            if value is None or key in self._others:
                continue
            if key in self._floats or self._is_new_term(key, value, step.weight):
                step.means[key] = value
            elif key not in self._others:
                step.means[key], step.hidden = value, (*step.hidden, key)

    def _is_new_term(self, key: str, value: Any, rows: Any) -> bool:
        if is_number(value) and _is_floating(value):
            self._floats.add(key)
            if len(self._floats) > MAX_TERMS:
                raise ValueError(
                    f"The step has returned more than {MAX_TERMS:,} different floats, such as "
                    f"{key!r}, and each is logged. Return those that are not terms within a dict."
                )
            return True
        if not is_number(value):
            self._others.add(key)
            is_one = isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
            if is_one and not (type(rows) is int and rows == 1):
                warnings.warn(
                    f"The step returns {key!r} with shape {tuple(value.shape)}, so it is not "
                    "logged. To log it as a term, return it without axes, or name it in `extras`.",
                    stacklevel=1,
                )
        return False


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value under its name; a mapping's values under theirs too. None is left out."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from flattened(f"{name}/{key}", part)
    elif value is not None:
        yield name, value


def is_number(value: Any) -> bool:
    """Whether it is one real number, without axes."""
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_complex() or value.dtype is torch.bool)
    if isinstance(value, np.ndarray | np.generic):
        return not value.ndim and value.dtype.kind in "fiu"
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_floating(number: Any) -> bool:
    return (
        as_tensor(number).is_floating_point() if hasattr(number, "dtype") else type(number) is float
    )
