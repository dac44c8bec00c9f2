"""Keeps passwords, tokens and keys out of everything that is logged."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lightmeter.loggers import variables
from lightmeter.loggers.plain import like, plain, with_types
from lightmeter.loggers.secrets import REDACTED, hide_in_text, is_secret

# Shorter secrets are hidden where they are named, but occur by chance in harmless text.
_SHORTEST_TRACEABLE = 8
_FEW = 100


def redact(config: Any) -> Any:
    """Copy a nested config as plain dicts, lists and scalars, with its secrets replaced.

    A secret is a value under a name such as `password` or `api_key`, wherever else that value
    occurs, and whatever `redact_text` finds.

    Args:
        config: A mapping, a list or a single value. Objects of other kinds become their `str`.
    """
    return plain(redact_keeping_types(config))


def redact_keeping_types(config: Any) -> Any:
    """Like `redact`, but keys and tuples stay as they are, and objects say what they were."""
    typed = with_types(config)  # first, since it notes the variables that the config reads
    return Redactor().redact(typed)


def redact_shown(value: Any, secrets: Iterable[str] = ()) -> Any:
    """For names, tags and messages, where the value of `${oc.env:...}` is meant to be seen."""
    return plain(Redactor(secrets, hides_variables=False).redact(with_types(value)))


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Copy a text, with its secrets replaced.

    It finds passwords in URIs, pairs such as `password=...`, well-known kinds of token, and the
    value of any environment variable that is named like a secret.

    Args:
        text: The text to clean.
        secrets: Further values to replace wherever they occur.
    """
    return str(redact_shown(text, secrets))


class Redactor:
    """`hide` replaces the secrets that it recognises, and learns them for `trace`."""

    def __init__(self, secrets: Iterable[str] = (), hides_variables: bool = True) -> None:
        self._by_start: dict[str, dict[str, str]] = {}
        read = variables.values() if hides_variables else {}
        self._exact = {value: f"${name}" for name, value in read.items() if is_secret(name, value)}
        for name, value in read.items():
            self._learn(value, f"${name}")
        # Paths are left alone: `PWD` is no password, and a credentials file's name is no secret.
        named = (v for k, v in os.environ.items() if is_secret(k, v) and not os.path.exists(v))
        for secret in (*secrets, *named):
            self._learn(secret)

    def redact(self, value: Any) -> Any:
        """What `with_types` gave, without its secrets."""
        return self.trace(self.hide(value))

    def hide(self, value: Any, name: str = "", parent: str = "", is_inside: bool = False) -> Any:
        """`is_inside` a section with a secret's name, all text is secret, and any long number."""
        if isinstance(value, dict):
            if len(value) > 2 and all(type(item) is int for item in value.values()):
                return value  # a vocabulary or counts, in which any word may stand
            is_inside = is_inside or is_secret(name, value, parent)
            label = value.get("name", value.get("key"))  # as in {name: DB_PASSWORD, value: ...}
            label = label if isinstance(label, str) else name
            items = {
                self._text(key): self.hide(
                    item, *((label, parent) if key == "value" else (str(key), name)), is_inside
                )
                for key, item in value.items()
            }
            return like(value, items)
        if isinstance(value, list | tuple):
            names = [name, *(_as_option(item) or name for item in value)]
            parts = (
                self._hide_pair(item, is_inside)
                if _is_pair(item)
                else self.hide(
                    item, own, parent, is_inside or (own != name and is_secret(name, item))
                )
                for own, item in zip(names, value, strict=False)
            )
            return like(value, list(parts))
        if is_secret(name, value, parent) or (is_inside and is_secret("secret", value)):
            self._learn(str(value))
            return REDACTED
        return self._text(value)

    def trace(self, value: Any) -> Any:
        """Replace the secrets that were learnt, wherever else they stand."""
        if isinstance(value, dict):
            return like(value, {self._traced(k): self.trace(v) for k, v in value.items()})
        if isinstance(value, list | tuple):
            return like(value, [self.trace(item) for item in value])
        traced = self._traced(value)
        return self._exact.get(traced, traced) if isinstance(traced, str) else traced

    def finds(self, content: bytes) -> bool:
        """Whether a secret that was learnt stands in these bytes."""
        known = (secret for own in self._by_start.values() for secret in own)
        return any(secret.encode(errors="surrogatepass") in content for secret in known)

    def _hide_pair(self, pair: Any, is_inside: bool) -> Any:
        return like(pair, [self._text(pair[0]), self.hide(pair[1], pair[0], "", is_inside)])

    def _learn(self, secret: str, placeholder: str = REDACTED) -> None:
        if len(secret) >= _SHORTEST_TRACEABLE:
            self._by_start.setdefault(secret[:_SHORTEST_TRACEABLE], {})[secret] = placeholder

    def _text(self, value: Any) -> Any:
        return like(value, hide_in_text(value, self._learn)) if isinstance(value, str) else value

    def _traced(self, value: Any) -> Any:
        if not (isinstance(value, str) and self._by_start):
            return value
        starts: Iterable[str] = self._by_start
        if len(self._by_start) > _FEW:  # Then a search for each would take quadratic time.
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
        return like(value, re.sub("|".join(patterns), lambda match: found[match[0]], value))


def _windows(text: str) -> Iterator[str]:
    return (text[at : at + _SHORTEST_TRACEABLE] for at in range(len(text)))


def _as_option(item: Any) -> str | None:
    """What an item calls the next, as in ["--password", ...]."""
    return item if isinstance(item, str) and re.fullmatch(r"--[\w.-]+", item) else None


def _is_pair(item: Any) -> bool:
    """As in a list of headers: [["X-Api-Key", ...]]."""
    is_two = isinstance(item, list | tuple) and len(item) == 2
    return is_two and isinstance(item[0], str) and bool(re.fullmatch(r"[\w.-]+", item[0]))
