"""Paths to values in a step's output or in its batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

ROOTS = ("outputs", "batch", "module")


class NotFound(LookupError):
    """A path that leads nowhere. The message says what was found on the way."""


class Path:
    """A dotted path from `outputs`, `batch` or `module`. A bare name is a key of the outputs."""

    def __init__(self, path: str) -> None:
        keys = str(path).strip().replace("[", ".").replace("]", "").split(".")
        self.root = keys.pop(0).lower() if keys[0].lower() in ROOTS else "outputs"
        self.keys = keys
        self.text = ".".join([self.root, *keys])

    def read(self, outputs: Any, batch: Any) -> Any:
        """The value in this step."""
        return follow(outputs if self.root == "outputs" else batch, self.keys, self.root)


def follow(value: Any, keys: Sequence[str], where: str) -> Any:
    """Step through mappings, sequences and attributes."""
    for key in keys:
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif key.lstrip("-").isdigit() and not isinstance(value, Tensor):
            try:
                value = value[int(key)]
            except (LookupError, TypeError):
                raise NotFound(f"{where} is {describe(value)}, with no item {key}.") from None
        elif not isinstance(value, Tensor) and not callable(getattr(value, key, follow)):
            value = getattr(value, key)
        else:
            raise NotFound(f"{where} is {describe(value)}, with no {key!r}.")
        where = f"{where}.{key}"
    return value


def describe(value: Any) -> str:
    """What a value is, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping of {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)} items"
    public = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
    return "None" if value is None else f"a {type(value).__name__} of {public}"
