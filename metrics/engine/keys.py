"""The keys that states are stored under. They are a stored format: never change one."""

import json
from collections.abc import Callable, Mapping
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple


class Key(NamedTuple):
    """A declared name, and every option that changes what is gathered.

    An option that is None, False or empty is left out, so a new one changes no earlier key.
    `is_custom` says that a user's code runs, and so that equal keys may hold different things.

    >>> Key("counts", {"threshold": 1.0, "logits": False, "ignored": (-1, 255)}).text()
    'counts(ignored=[-1, 255], threshold=1)'
    """

    name: str
    options: Mapping[str, Any] = {}
    is_custom: bool = False

    def text(self, spell: Callable[[Any], str] = attrgetter("key")) -> str:
        """The key as it is stored. `spell` writes the options that are not plain data."""
        options = (
            f"{name}={json.dumps(value, default=spell, sort_keys=True)}"
            for name, value in sorted(_normalised(self.options).items())
            if not (value is None or value is False or value in ([], {}))
        )
        return f"{self.name}({', '.join(options)})"


def _normalised(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's or torch's
        value = value.tolist()
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(float(value)) if float(value).is_integer() else float(value)
    if isinstance(value, Mapping):
        return {name: _normalised(part) for name, part in value.items()}
    return list(map(_normalised, value)) if isinstance(value, list | tuple) else value
