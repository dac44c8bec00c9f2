"""What users hand to a logger (options, hyperparameters, values), made regular."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lightmeter import naming


def reject_unknown_options(owner: type, given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise for a name in `given` that neither `owner`'s constructor nor `also` lists."""
    parameters = inspect.signature(owner).parameters.values()
    known = [*(p.name for p in parameters if p.kind is not p.VAR_KEYWORD), *also]
    naming.refuse_unknown(owner.__name__, given, known)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested plain data under keys joined by slashes, as Lightning's loggers name them."""
    flat = {}
    for key, value in config.items():
        if value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if value and isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The values that are single numbers. Any other costs a warning, not the training run."""
    numbers = {}
    for key, value in metrics.items():
        try:
            numbers[key] = float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            warnings.warn(
                f"{key!r} was not logged: its {type(value).__name__} is not a single number. "
                "Reduce it to one, or log it with log_hyperparams.",
                stacklevel=3,
            )
    return numbers


def storable(text: str) -> str:
    """`text` with what no database or protobuf takes (NUL, lone surrogates) spelt out."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
