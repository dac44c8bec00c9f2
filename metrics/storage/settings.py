"""Tells users' metrics apart by their settings, since their code declares no key.

Only digests are kept: a setting may be a secret. Two metrics differ if a setting that both have
does, so an attribute that a library adds, removes or renames makes no difference.
"""

import contextlib
import functools
import hashlib
import inspect
import json
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import is_dataclass
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

Settings: TypeAlias = dict[str, list[str]]  # the digests by which each setting is known

IDENTITY = "class or function"
_DEPTH, _ITEMS = 3, 1024  # how far into a metric to look
_INCIDENTAL = {"alias", "direction", "device", "training"}


def settings_of(subject: Any, depth: int = _DEPTH, prefix: str = "") -> Settings:
    """The plain values that an object or function holds, and those of the callables in it."""
    found = {}
    with contextlib.suppress(Exception):  # A user's object may raise when it is merely looked at.
        if callable(subject):
            found[prefix + IDENTITY] = _identity(subject)
        for name, value in islice(_parts(subject), _ITEMS):
            if name not in _INCIDENTAL:
                found |= _setting(f"{prefix}{name}", value, depth)
    return found


def either(first: Settings, second: Settings) -> Settings:
    """The settings of one metric at two times, since some change as it runs."""
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in first | second}


def difference(first: Settings, second: Settings) -> str | None:
    """A setting in which two metrics differ, if there is one."""
    return next((n for n in first if n in second and {*first[n]}.isdisjoint(second[n])), None)


def _setting(name: str, value: Any, depth: int) -> Settings:
    with contextlib.suppress(Exception):
        return {name: [_digest(json.dumps(_plain(value, _DEPTH)))]}
    return settings_of(value, depth - 1, f"{name}.") if depth and not _is_network(value) else {}


def _identity(subject: Any) -> list[str]:
    """Its name and its code. A rename keeps the second, and an upgrade the first."""
    subject = inspect.unwrap(subject.func if isinstance(subject, functools.partial) else subject)
    if inspect.isroutine(subject):
        name, functions = subject.__name__, [subject]
    else:
        kind = subject if isinstance(subject, type) else type(subject)
        name, functions = str(vars(kind).get("alias", kind.__name__)), list(vars(kind).values())
    code = sorted(
        repr((own.co_code, own.co_names, [c for c in own.co_consts if not inspect.iscode(c)]))
        for own in (getattr(inspect.unwrap(each), "__code__", None) for each in functions)
        if inspect.iscode(own)
    )
    return [_digest(text) for text in (name, "".join(code)) if text]


def _parts(subject: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(subject, functools.partial):
        yield from _parts(subject.func)
        yield from (("args", subject.args), *subject.keywords.items())
    elif inspect.isroutine(subject):
        yield from _parts_of_function(inspect.unwrap(subject))
    elif isinstance(subject, nn.Module):
        yield from _parts_of_module(subject)
    elif isinstance(subject, Mapping):
        yield from ((name, subject.get(name)) for name in subject)
    elif isinstance(subject, list | tuple):
        yield from enumerate(subject)
    elif callable(subject) or is_dataclass(subject):
        yield from _attributes(subject)
    elif isinstance(subject, Namespace | SimpleNamespace):
        yield from vars(subject).items()


def _parts_of_module(module: nn.Module) -> Iterator[tuple[str, Any]]:
    states = getattr(module, "_defaults", {})  # torchmetrics', whose values are no settings
    skipped = {*vars(nn.Module()), *states, "update", "compute"}
    own = vars(module) | dict(module.named_buffers(recurse=False)) | dict(module.named_children())
    yield "states", sorted(states)
    for name, value in own.items():
        if name not in skipped and not (hasattr(module, "_defaults") and name.startswith("_")):
            yield name, value


def _parts_of_function(function: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(function) and not _is_network(function.__self__):
        yield from _attributes(function.__self__)
    if inspect.iscode(code := getattr(function, "__code__", None)):
        names = code.co_varnames[: code.co_argcount]
        yield from zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != type(cell)():  # An empty cell has no contents.
                yield name, cell.cell_contents


def _attributes(subject: Any) -> Iterator[tuple[str, Any]]:
    """Those of the user's classes, then the object's own."""
    if not isinstance(subject, type):
        for kind in reversed(type(subject).__mro__):
            if not kind.__module__.startswith(("lightmeter.", "torch.", "builtins")):
                yield from ((k, v) for k, v in vars(kind).items() if not k.startswith("__"))
        yield from getattr(subject, "__dict__", {}).items()


def _plain(value: Any, depth: int) -> Any:
    """The value as JSON data, or a `TypeError`. No device is read."""
    if isinstance(value, Tensor) and value.is_cpu and not value.requires_grad:
        value = value.flatten()[:_ITEMS].tolist()
    elif isinstance(value, np.ndarray):
        value = value.flat[:_ITEMS].tolist()
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if value % 1 == 0 else float(value)
    if value is None or isinstance(value, bool | str):
        return value
    if depth and isinstance(value, Mapping | Set):
        items = islice(value.items(), _ITEMS) if isinstance(value, Mapping) else value
        return sorted(json.dumps(_plain(item, depth)) for item in items)
    if depth and isinstance(value, Sequence):
        return [_plain(item, depth - 1) for item in islice(value, _ITEMS)]
    raise TypeError(type(value))


def _is_network(value: Any) -> bool:
    """What a network holds is learnt, or is about its training."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
