"""Tells users' metrics apart by their settings, since their code declares no key.

Only digests are kept: a setting may be a secret. Two metrics differ if a setting that both have
does, so an attribute that a library adds, removes or renames makes no difference.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from enum import Enum
from itertools import islice
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from lightmeter.metrics.storage.usage import Usage, bases_of, blocks_of

Settings: TypeAlias = dict[str, list[str]]  # the digests by which each setting is known

IDENTITY = "class or function"
_DEPTH, _ITEMS, _VALUES = 4, 256, 2000  # levels, items of one value, and values of one metric
_SUMMED = 100_000
_ENTRIES = ("__call__", "forward", "update", "statistics")  # where a state is gathered
_FORMULAS = ("formula", "by_class", "of_counts")  # Per sample, the state holds what they gave.
_RECORDS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_core_schema__")
_INCIDENTAL = {"device", "training"}


def settings_of(subject: Any) -> Settings:
    """The plain values that the code of an object or function reads, at any depth."""
    return dict(_Search().within(subject, "", Usage(), _DEPTH))


def either(first: Settings, second: Settings) -> Settings:
    """The settings of one metric at two times, since some change as it runs."""
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in first | second}


def difference(first: Settings, second: Settings) -> str | None:
    """A setting in which two metrics differ, if there is one."""
    return next((n for n in first if n in second and {*first[n]}.isdisjoint(second[n])), None)


class _Search:
    """It looks at so many values, and calls none of a user's code but `state_settings`."""

    def __init__(self) -> None:
        self._budget = iter(range(_VALUES))

    def within(
        self, subject: Any, prefix: str, usage: Usage, depth: int
    ) -> Iterator[tuple[str, list[str]]]:
        with contextlib.suppress(Exception):  # An object may raise when it is merely looked at.
            if callable(subject):
                yield _identity(subject, prefix)
        if (declared := _declared(subject)) is not subject:
            yield from self.within(declared, prefix, Usage(), depth)
            return
        parts: dict[Any, Any] = {}
        with contextlib.suppress(Exception):
            parts, usage = _parts(subject, usage)
        for name, value in islice(parts.items(), _ITEMS):
            if name in _INCIDENTAL or name in usage.written or next(self._budget, None) is None:
                continue
            try:
                yield f"{prefix}{name}", [_digest(json.dumps(self._plain(value, _DEPTH)))]
            except (TypeError, RuntimeError):
                if callable(value):  # so that it differs from None
                    yield f"{prefix}{name}", [_digest("callable")]
                if depth and not (isinstance(value, Tensor) or _is_network(value)):
                    yield from self.within(value, f"{prefix}{name}.", usage, depth - 1)

    def _plain(self, value: Any, depth: int) -> Any:
        """The value as JSON data, or a `TypeError`. No device is read."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, int | float) and not isinstance(value, bool):
            # The last digits of a computed number depend on the libraries' versions.
            number = value if value % 1 == 0 else float(f"{value:.6g}")
            return int(number) if number % 1 == 0 else number
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, range | slice):
            return repr(value)
        if not depth or next(self._budget, None) is None:
            raise TypeError
        if isinstance(value, Tensor) and value.is_cpu and not value.requires_grad:
            value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
        if isinstance(value, np.ndarray):
            items = value.flat[_places(value.size)].tolist()
            if _ITEMS < value.size <= _SUMMED:  # for those between the samples
                items[-1] += float(np.abs(value).sum(dtype=float))
            return self._plain(items[0] if len(items) == 1 else items, depth)
        if isinstance(value, list | tuple):
            return [self._plain(value[place], depth - 1) for place in _places(len(value))]
        if isinstance(value, set | frozenset):
            items = value if len(value) <= _ITEMS else [len(value)]
            return sorted(json.dumps(self._plain(item, depth - 1)) for item in items)
        raise TypeError


def _places(size: int) -> list[int]:
    return list(range(0, size, math.ceil(size / _ITEMS) or 1))


def _declared(subject: Any) -> Any:
    owner: Any = subject.__self__ if inspect.ismethod(subject) else subject
    if isinstance(owner, type) or not inspect.getattr_static(owner, "state_settings", None):
        return subject
    return subject if (declared := owner.state_settings()) is owner else declared


def _identity(subject: Any, prefix: str) -> tuple[str, list[str]]:
    """Its name and its code. A rename keeps the second, and an upgrade the first."""
    subject = inspect.unwrap(subject.func if isinstance(subject, functools.partial) else subject)
    if inspect.isroutine(subject):
        name, functions = subject.__name__, [subject]
    else:
        kind = subject if isinstance(subject, type) else type(subject)
        name, functions = str(vars(kind).get("alias", kind.__name__)), list(vars(kind).values())
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in functions)
    blocks = sorted(
        repr((own.co_code, own.co_names, [*map(_constant, own.co_consts)]))
        for code in filter(inspect.iscode, codes)
        for own in blocks_of(code)
    )
    if inspect.isroutine(subject) and "<" in subject.__qualname__:
        # A lambda or an inner function. Only its code tells, which differs between Pythons.
        return f"{prefix}code in Python 3.{sys.version_info.minor}", [_digest("".join(blocks))]
    return prefix + IDENTITY, [_digest(text) for text in (name, "".join(blocks)) if text]


def _constant(value: Any) -> Any:
    if isinstance(value, frozenset):  # Its order differs between processes.
        return sorted(map(repr, value))
    return None if inspect.iscode(value) else value


def _parts(subject: Any, usage: Usage) -> tuple[dict[Any, Any], Usage]:
    """What may be a setting in it, and how the code that holds it, or is in it, uses names."""
    if isinstance(subject, functools.partial):
        parts, usage = _parts(subject.func, usage)
        return parts | {"args": subject.args} | subject.keywords, usage
    if inspect.isroutine(subject):
        return _parts_of_function(subject)
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(subject, omegaconf.Container):
        subject = omegaconf.OmegaConf.to_container(subject)
    if isinstance(subject, nn.ModuleList | nn.Sequential):
        subject = list(subject)
    if isinstance(subject, list | tuple):
        return {"length": len(subject)} | dict(enumerate(subject[:_ITEMS])), usage
    if isinstance(subject, type):
        return {}, usage
    if callable(subject):
        is_per_sample = vars(subject).get("per_sample") if hasattr(subject, "__dict__") else False
        usage = usage.of_methods(type(subject), _ENTRIES + _FORMULAS * (is_per_sample is True))
        return _read_attributes(subject, usage), usage
    is_record = any(hasattr(type(subject), mark) for mark in _RECORDS)
    if is_record or isinstance(subject, dict | Namespace | SimpleNamespace):
        fields = subject if isinstance(subject, dict) else _attributes(subject)
        # A config often holds a whole job's options. If none is asked for, it is used whole.
        named = {name: fields[name] for name in sorted(usage.read) if name in fields}
        is_asked = usage.read & {"get", "getattr"} and not usage.read & {"items", "keys", "values"}
        if named or is_asked:
            return named, usage
        first = dict(islice(fields.items(), _ITEMS))
        return ({"keys": {*map(str, first)}} if fields is subject else {}) | first, usage
    usage = usage.of_methods(type(subject))  # A helper's text is mostly its paths and names.
    parts = _read_attributes(subject, usage)
    return {name: part for name, part in parts.items() if not isinstance(part, str)}, usage


def _parts_of_function(function: Any) -> tuple[dict[str, Any], Usage]:
    usage, parts = Usage().of_function(function), {}
    if inspect.ismethod(function):
        usage = usage.of_methods(type(function.__self__))
        parts = _read_attributes(function.__self__, usage)
    for own in (function, inspect.unwrap(function)):  # A decorator has settings too.
        if inspect.iscode(code := getattr(own, "__code__", None)):
            names = code.co_varnames[: code.co_argcount]
            parts |= zip(names[::-1], (own.__defaults__ or ())[::-1], strict=False)
            parts |= own.__kwdefaults__ or {}
            for name, cell in zip(code.co_freevars, own.__closure__ or (), strict=True):
                if name != "__class__" and cell != type(cell)():  # An empty cell has no contents.
                    parts[name] = cell.cell_contents
    return parts, usage


def _read_attributes(subject: Any, usage: Usage) -> dict[str, Any]:
    found = _attributes(subject)
    if "_hparams" in found:  # a LightningModule's
        found["hparams"] = found["_hparams"]
    states = found.get("_defaults", {})  # torchmetrics', whose values are no settings
    skipped = {*states, "update", "compute"}
    if any(_is_ours(kind) for kind in type(subject).__mro__):
        skipped |= {"alias", "direction", "_empty"}
    parts = {name: found[name] for name in sorted(usage.read - skipped) if name in found}
    return parts | ({"states": sorted(states)} if states else {})


def _attributes(subject: Any) -> dict[str, Any]:
    """The values in the user's classes, then the object's own."""
    found = {}
    for kind in reversed([kind for kind in bases_of(type(subject)) if not _is_ours(kind)]):
        for name, value in vars(kind).items():
            if isinstance(value, MemberDescriptorType):  # one of its `__slots__`
                found[name] = getattr(subject, name, None)
            elif "<locals>" in kind.__qualname__ and inspect.isfunction(value):
                found[name] = value  # for its closure
            elif not (name.startswith("__") or hasattr(value, "__get__")):
                found[name] = value
    found |= getattr(subject, "__dict__", {})
    if isinstance(subject, nn.Module):
        found |= subject._parameters | subject._buffers | subject._modules
    return found


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("lightmeter.")


def _is_network(value: Any) -> bool:
    """What a network holds is learnt, or is about its training."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
