"""Any config or hyperparameters, as dicts, sequences and scalars."""

import dataclasses
import enum
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from types import FunctionType
from typing import Any

from lightmeter.loggers import variables

DEEPEST, MOST_VALUES = 100, 1_000_000


class Described(str):
    """The text of an object that is not plain data. It has the `original` if YAML can hold that."""

    kind: str
    original: Any = None


class Fields(dict[Any, Any]):
    """The fields of a dataclass or a namespace."""

    kind: str


def plain(value: Any) -> Any:
    """What `with_types` gave, as JSON would hold it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def with_types(config: Any) -> Any:
    """A copy made of dicts, lists, tuples and scalars. It raises for a config without an end."""
    budget, roots = iter(range(MOST_VALUES)), {}
    omegaconf = sys.modules.get("omegaconf")  # If it is not loaded, no value is from it.

    def copied(value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > DEEPEST or next(budget, None) is None:
            raise ValueError(
                f"The config cannot be logged: at {'.'.join(map(str, path[:8]))}, it contains "
                f"itself, is over {DEEPEST} levels deep, or has over {MOST_VALUES:,} values. "
                "Leave that part out, for example with save_hyperparameters(ignore=[...])."
            )
        if omegaconf and isinstance(value, omegaconf.Container):
            if id(root := value._get_root()) not in roots:
                roots[id(root)] = root
                variables.note_config(root)
            value = _entries(value)
        value = _unwrapped(value)
        if isinstance(value, dict):
            items = {_key(key): copied(item, (*path, key)) for key, item in value.items()}
            return like(value, items)
        if isinstance(value, list | tuple):
            return like(value, [copied(item, (*path, at)) for at, item in enumerate(value)])
        return value

    return copied(config, ())


def like(original: Any, content: Any) -> Any:
    """New content for a dict, sequence or text, in the same type."""
    if isinstance(original, Described) and content == original:
        return original
    if isinstance(original, Described | Fields):
        content = type(original)(content)
        content.kind = original.kind
    return tuple(content) if isinstance(original, tuple) else content


def _key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_key, key))
    return own if _is_scalar(own := _unwrapped(key)) else str(own)


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _entries(config: Any) -> Any:
    """One level of an OmegaConf config. An entry that cannot be resolved stays as it is written."""
    from omegaconf import OmegaConf, errors

    written: Any = OmegaConf.to_container(config)
    for key in list(written) if isinstance(written, dict) else range(len(written or ())):
        with suppress(errors.OmegaConfBaseException):
            written[key] = config[key]
    return written


def _unwrapped(value: Any) -> Any:
    """A dict, a sequence or a scalar for any value. What it holds is still to be unwrapped."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named(Fields(zip(value._fields, value, strict=True)), value)
    if (
        _is_scalar(value)
        or type(value) is dict
        or isinstance(value, Described | Fields | list | tuple)
    ):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    with suppress(Exception):  # Most values are not NumPy's or torch's, and some of those refuse.
        if value.shape == () and _is_scalar(item := value.item()):
            return item
    if isinstance(value, str | os.PathLike) and not isinstance(value, enum.Enum):
        return f"{value!s}"
    if isinstance(value, Namespace):
        return _named(Fields(vars(value)), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return _named(Fields({name: getattr(value, name) for name in names}), value)
    text = Described(f"{value!s}")
    is_importable = isinstance(value, type | FunctionType) and "<" not in value.__qualname__
    is_simple_set = isinstance(value, set) and all(map(_is_scalar, value))
    if is_importable or is_simple_set or type(value) in (bytes, date, datetime):
        text.original = value
    elif isinstance(value, enum.Enum):
        text.original = value.name  # as Lightning writes it
    return _named(text, value)


def _named(content: Described | Fields, value: Any) -> Described | Fields:
    content.kind = type(value).__name__
    return content
