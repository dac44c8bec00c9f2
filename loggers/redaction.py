"""Keeps passwords, tokens and keys out of everything that is logged."""

import dataclasses
import enum
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightmeter.loggers import variables
from lightmeter.loggers.secrets import REDACTED, hide_in_text, is_secret

DEEPEST, MOST_VALUES = 100, 1_000_000
# Shorter secrets are hidden where they are named, but occur by chance in harmless text.
_SHORTEST_TRACEABLE = 8


class Described(str):
    """The text of an object that is not plain data."""

    kind: str


class Fields(dict[Any, Any]):
    """The fields of a dataclass or a namespace."""

    kind: str


def redact(config: Any) -> Any:
    """A copy of a nested config as plain dicts, lists and scalars, with its secrets replaced.

    A secret is a value under a name such as `password` or `api_key`, wherever else that value
    occurs, and whatever `redact_text` finds. Objects of other kinds become their `str`.
    """
    return plain(redact_keeping_types(config))


def redact_keeping_types(config: Any) -> Any:
    """Like `redact`, but keys and tuples stay as they are, and objects say what they were."""
    typed, redactor = with_types(config), Redactor()
    return redactor.trace(redactor.hide(typed))


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without `secrets`, URI passwords, `password=...` pairs, well-known kinds of token,
    or the value of any environment variable that is named like a secret."""
    redactor = Redactor(secrets)
    return str(redactor.trace(redactor.hide(text)))


def plain(value: Any, as_key: Callable[[Any], Any] = str) -> Any:
    """What `with_types` gave, as JSON would hold it."""
    if isinstance(value, dict):
        return {as_key(key): plain(item, as_key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, as_key) for item in value]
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
            return _like(value, items)
        if isinstance(value, list | tuple):
            return _like(value, [copied(item, (*path, at)) for at, item in enumerate(value)])
        return value

    return copied(config, ())


class Redactor:
    """`hide` replaces the secrets that it recognises, and learns them for `trace`."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._exact = variables.placeholders()
        self._by_start: dict[str, dict[str, str]] = {}
        for value, placeholder in self._exact.items():
            self._learn(value, placeholder)
        # Paths are left alone: `PWD` is no password, and a credentials file's name is no secret.
        named = (v for k, v in os.environ.items() if is_secret(k, v) and not os.path.exists(v))
        for secret in (*secrets, *named):
            self._learn(secret)

    def hide(self, value: Any, name: str = "", parent: str = "", is_inside: bool = False) -> Any:
        """`is_inside` a section with a secret's name, all text is secret, and any long number."""
        if isinstance(value, dict):
            is_inside = is_inside or is_secret(name, value, parent)
            label = value.get("name", value.get("key"))  # as in {name: DB_PASSWORD, value: ...}
            label = label if isinstance(label, str) else name
            items = {
                self._text(key): self.hide(
                    item, *((label, parent) if key == "value" else (str(key), name)), is_inside
                )
                for key, item in value.items()
            }
            return _like(value, items)
        if isinstance(value, list | tuple):
            names = [name, *(_as_name(item, len(value)) or name for item in value)]
            parts = (
                self.hide(item, own, parent, is_inside or (own != name and is_secret(name, item)))
                for own, item in zip(names, value, strict=False)
            )
            return _like(value, list(parts))
        is_long = not isinstance(value, int) or abs(value) > 999
        if is_secret(name, value, parent) or (is_inside and is_long and is_secret("secret", value)):
            self._learn(str(value))
            return REDACTED
        return self._text(value)

    def trace(self, value: Any) -> Any:
        """Replace the secrets that were learnt, wherever else they stand."""
        if isinstance(value, dict):
            return _like(value, {self._traced(k): self.trace(v) for k, v in value.items()})
        if isinstance(value, list | tuple):
            return _like(value, [self.trace(item) for item in value])
        traced = self._traced(value)
        return self._exact.get(traced, traced) if isinstance(traced, str) else traced

    def finds(self, content: bytes) -> bool:
        """Whether a secret stands in these bytes: a sure one, that is no mere word."""
        known = (
            s for own in self._by_start.values() for s, text in own.items() if text == REDACTED
        )
        distinct = (each for each in known if not re.fullmatch(r"[A-Za-z_/.-]{0,19}", each))
        return any(secret.encode(errors="surrogatepass") in content for secret in distinct)

    def _learn(self, secret: str, placeholder: str = REDACTED) -> None:
        if len(secret) >= _SHORTEST_TRACEABLE:
            self._by_start.setdefault(secret[:_SHORTEST_TRACEABLE], {})[secret] = placeholder

    def _text(self, value: Any) -> Any:
        return _like(value, hide_in_text(value, self._learn)) if isinstance(value, str) else value

    def _traced(self, value: Any) -> Any:
        if not (isinstance(value, str) and self._by_start):
            return value
        starts = self._by_start.keys() & _windows(value)
        found = {
            s: text for start in starts for s, text in self._by_start[start].items() if s in value
        }
        if not found:
            return value
        # A secret that is a plain word counts only where it stands alone.
        patterns = (
            rf"\b{each}\b" if each.isalpha() else re.escape(each)
            for each in sorted(found, key=len, reverse=True)
        )
        return _like(value, re.sub("|".join(patterns), lambda match: found[match[0]], value))


def _windows(text: str) -> Iterator[str]:
    return (text[at : at + _SHORTEST_TRACEABLE] for at in range(len(text)))


def _as_name(item: Any, length: int) -> str | None:
    """What an item calls the next: in ["--password", ...], or in a header's ["X-Api-Key", ...]."""
    is_name = isinstance(item, str) and (item.startswith("--") or length == 2)
    return item if is_name and re.fullmatch(r"[\w.-]+", item) else None


def _like(original: Any, content: Any) -> Any:
    """New content for a dict, sequence or text, in the same type."""
    if isinstance(original, Described | Fields):
        content = type(original)(content)
        content.kind = original.kind
    return tuple(content) if isinstance(original, tuple) else content


def _key(key: Any) -> Any:
    key = _unwrapped(key)
    return key if key is None or type(key) in (bool, int, float, str) else str(key)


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
    if value is None or type(value) in (bool, int, float, str, dict, list):
        return value
    if isinstance(value, Described | Fields | list | tuple):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(value, "shape", None) == () and not isinstance(value, type):  # NumPy's or torch's
        return _unwrapped(value.item())
    if isinstance(value, str | os.PathLike) and not isinstance(value, enum.Enum):
        return f"{value!s}"
    named: Described | Fields
    if isinstance(value, Namespace):
        named = Fields(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        named = Fields({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    else:
        named = Described(f"{value!s}")
    named.kind = type(value).__name__
    return named
