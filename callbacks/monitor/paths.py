"""Paths to values in a step's output or in its batch."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

ROOTS = ("outputs", "batch", "module")
_KEY = re.compile(r"\[([^\]]*)\]|([^.\[\]]+)")
_AXIS = r"\s*(\.\.\.|-?\d+|(-?\d*\s*:\s*){1,2}-?\d*)\s*"
_INDEX = re.compile(f"{_AXIS}(,{_AXIS})*")


class NotFound(LookupError):
    """A path that leads nowhere. The message says what was found on the way."""


class Path:
    """A dotted path from `outputs`, `batch` or `module`. A bare name is a key of the outputs.

    Its `keys` keep the brackets of an index, such as `[:, 0]`.
    """

    def __init__(self, path: str) -> None:
        keys = [
            f"[{inner}]" if _INDEX.fullmatch(inner) else name or inner.strip("'\"")
            for inner, name in _KEY.findall(str(path).strip())
        ]
        if not keys or str(path).count("[") != str(path).count("]"):
            raise ValueError(f"{path!r} is no path. Write one like batch.1 or module.head[:, 0].")
        if str(path).lstrip().startswith("lambda "):
            raise ValueError("In YAML, give a function as a `_target_`, with `_partial_: true`.")
        self.root = keys.pop(0).lower() if keys[0].lower() in ROOTS else "outputs"
        self.keys = keys
        self.text = functools.reduce(_joined, keys, self.root)
        self.key = keys[0] if self.root == "outputs" and len(keys) == 1 else None  # if that is all

    def read(self, outputs: Any, batch: Any, module: nn.Module) -> Any:
        """The value in this step."""
        return follow(outputs if self.root == "outputs" else batch, self.keys, self.root)


class FunctionPath(Path):
    """A function of any of `outputs`, `batch` and `module`: by those names, else in that order."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = getattr(function, "func", function)  # through functools.partial
        self.root, self.keys, self.key, self._function = "function", [], None, function
        self.text = str(getattr(inner, "__name__", type(inner).__name__))
        parameters = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        ).parameters.values()
        self._named = [p.name for p in parameters if p.name in ROOTS and p.kind == p.KEYWORD_ONLY]
        needed = [
            p.name
            for p in parameters
            if p.kind <= p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or p.name in ROOTS)
        ]
        others = (root for root in ROOTS if root not in (*needed, *self._named))
        self._in_order = [name if name in ROOTS else next(others, "") for name in needed]
        if "" in self._in_order or not (self._in_order or self._named):
            raise ValueError(
                f"A path cannot be {self.text}({', '.join(p.name for p in parameters)}). Have it "
                "take some of outputs, batch and module, and give any other parameter a value."
            )

    @property
    def takes_outputs(self) -> bool:
        """Whether it is given what the step returned."""
        return "outputs" in (*self._in_order, *self._named)

    @torch.no_grad()
    def read(self, outputs: Any, batch: Any, module: nn.Module) -> Any:
        """The value in this step."""
        roots = {"outputs": outputs, "batch": batch, "module": module}
        try:
            return self._function(
                *map(roots.get, self._in_order), **{name: roots[name] for name in self._named}
            )
        except (LookupError, AttributeError, TypeError) as error:
            given = ", ".join(f"{root} {describe(roots[root])}" for root in ROOTS[:2])
            raise NotFound(f"{self.text} raised {error!r}, with {given}.") from error


def follow(value: Any, keys: Sequence[str], where: str) -> Any:
    """Step through mappings, sequences, attributes and the axes of tensors."""
    for key in keys:
        if isinstance(value, Mapping) and (plain := key.strip("[]")) in value:
            value = value[plain]
        elif key[:1] == "[" or (key.lstrip("-").isdigit() and not isinstance(value, Tensor)):
            try:
                value = value[_index(key)]
            except (LookupError, TypeError):
                raise NotFound(f"{where} is {describe(value)}, with no item {key}.") from None
        elif not isinstance(value, Tensor) and _is_data(getattr(value, key, follow)):
            value = getattr(value, key)
        else:
            hint = " To index it, write [:, 0], say." * isinstance(value, Tensor)
            raise NotFound(f"{where} is {describe(value)}, with no {key!r}.{hint}")
        where = _joined(where, key)
    return value


def _is_data(attribute: Any) -> bool:
    return not callable(attribute) or isinstance(attribute, nn.Module)


def _joined(where: str, key: str) -> str:
    return where + key if key[:1] == "[" else f"{where}.{key}"


@functools.cache
def _index(key: str) -> Any:
    def axis(text: str) -> Any:
        if ":" in text:
            return slice(*(int(end) if end else None for end in text.split(":")))
        return ... if text == "..." else int(text)

    axes = tuple(map(axis, "".join(key.strip("[]").split()).split(",")))
    return axes if axes[1:] else axes[0]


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
