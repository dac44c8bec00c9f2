"""The text and integers that are pickled with an object, under their names."""

import enum
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from omegaconf import Container

from lightmeter.loggers.plain import with_types

_DEEPEST, _MOST_SETTINGS = 50, 10_000  # More in one place are data, such as a vocabulary.
_OPAQUE = torch.Tensor | np.ndarray | np.generic | enum.Enum | type | float | None


def contents(value: Any) -> list[Any]:
    """The value as plain data, then the parts that its names say nothing about."""
    walk = _Walk()
    return [walk.opened(value, _DEEPEST), *walk.unnamed]


def leaves(found: Any, shown: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each value in some contents, with its name, and what stands for it in their like."""
    if isinstance(found, dict):
        for key, old, new in zip(found, found.values(), shown.values(), strict=False):
            yield from leaves(old, new, str(key))
    elif isinstance(found, list | tuple):
        for old, new in zip(found, shown, strict=True):
            yield from leaves(old, new, name)
    elif isinstance(raw := getattr(found, "original", None), bytes) and found != shown:
        yield name, raw.decode("latin-1"), shown
    elif isinstance(found, str | int):
        yield name, found, shown


class _Walk:
    def __init__(self) -> None:
        self.unnamed: list[Any] = []
        self._seen: dict[int, Any] = {}

    def opened(self, value: Any, depth: int) -> Any:
        if type(value) in (str, int, bytes, bytearray):
            return value if isinstance(value, str | int) else value.decode("latin-1")
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return str(value)
        if id(value) in self._seen or not depth or isinstance(value, _OPAQUE):
            return None
        self._seen[id(value)] = value
        if isinstance(value, Container):  # It is pickled with the whole of which it is a part.
            self._add_unnamed(value._get_root(), depth)
            return with_types(value)
        if isinstance(value, Logger):  # It comes with a trainer, and its run's key is no secret.
            return getattr(value, "_tracking_uri", None)
        if isinstance(value, functools.partial):  # Its function names the positional arguments.
            with suppress(TypeError, ValueError):
                bound = inspect.signature(value.func).bind_partial(*value.args)
                self._add_unnamed(bound.arguments, depth)
        if not isinstance(value, dict | list | tuple | set | frozenset | deque):
            return self._state(value, depth)
        self._add_unnamed(getattr(value, "__dict__", None), depth)
        if len(value) > _MOST_SETTINGS:
            return None
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            value = dict(zip(value._fields, value, strict=True))
        if isinstance(value, dict):
            return {str(key): self.opened(item, depth - 1) for key, item in value.items()}
        return [self.opened(item, depth - 1) for item in value]

    def _state(self, value: Any, depth: int) -> Any:
        """What rebuilds an object, such as a date's bytes, is no secret for its holder's name."""
        with suppress(Exception):
            recipe: Any = value.__reduce_ex__(2)
            arguments, state = recipe[1], recipe[2] if len(recipe) > 2 else None
            # Objects with slots may pickle their values without the names.
            slots = (
                name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())
            )
            fields = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
            if isinstance(state, dict) or (state and fields):
                fields |= getattr(value, "__dict__", {})
                if isinstance(state, dict):  # A module leaves out its trainer, with all the data.
                    fields |= {name: None for name, own in state.items() if own is None}
                return self.opened(fields or state, depth - 1)
            # Bytes are in the object's own format, as a tokenizer's are. An edit would break it.
            self._add_unnamed([arguments, None if isinstance(state, bytes) else state], depth)
        return None

    def _add_unnamed(self, value: Any, depth: int) -> None:
        if value is not None:
            self.unnamed.append({"": self.opened(value, depth - 1)})
