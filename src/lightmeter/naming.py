"""Names and options as users type them."""

import difflib
import inspect
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from typing_extensions import Self

_T = TypeVar("_T")
_OF_TORCHMETRICS = {"ignore_index": "mask_target", "num_labels": "tasks", "num_outputs": "tasks"}

# For a choice among names. Editors offer the exact ones, and LightningCLI, which reads annotations
# at run time, must not refuse another spelling.
if TYPE_CHECKING:
    AnySpelling: TypeAlias = Annotated[_T, "in any letter case, or as one text for a list"]
else:
    AnySpelling = _T | str


def snake_case(name: str) -> str:
    """`BCELoss` as `bce_loss`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def folded(name: str) -> str:
    """The name without the differences that never matter: letter case, `-`, `_` and spaces."""
    return re.sub(r"[-_\s]", "", name).casefold()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, or all of them if none is near."""
    by_folded = {folded(choice): choice for choice in choices}
    near = difflib.get_close_matches(folded(word), by_folded, n=3)
    near += sorted(
        (name for name in by_folded if folded(word) in name and name not in near), key=len
    )[:3]
    if near:
        return f"Did you mean {' or '.join(repr(by_folded[name]) for name in near)}?"
    return f"Choose from: {', '.join(by_folded.values())}."


def one_of(option: str, value: Any, choices: Collection[str]) -> str:
    """The choice that `value` spells, or a `ValueError`."""
    for choice in choices:
        if folded(str(value)) == folded(choice):
            return choice
    raise ValueError(f"{option} cannot be {value!r}. {suggestion(str(value), choices)}")


def refuse_unknown(owner: str, options: Iterable[str], known: Collection[str]) -> None:
    """Raise `TypeError` for a misspelt option."""
    for option in options:
        if option not in known:
            meant = ours if (ours := _OF_TORCHMETRICS.get(option, "")) in known else option
            raise TypeError(f"{owner} has no option {option!r}. {suggestion(meant, known)}")


def option_names(cls: type) -> list[str] | None:
    """The options of a class; None if it takes any. One that passes them on lists its `OPTIONS`."""
    if hasattr(cls, "OPTIONS"):
        return list(cls.OPTIONS)
    code = getattr(inspect.getattr_static(cls, "__init__"), "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARKEYWORDS:
        return None if code else []
    return list(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])


class Spellchecked:
    """A base class that answers a misspelt option with the nearest right one."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if options and (known := option_names(cls)) is not None:
            refuse_unknown(cls.__name__, options, known)
        return super().__new__(cls)


def flag(option: str, value: Any) -> bool:
    """A yes-or-no option. The text "false" would otherwise count as true."""
    if isinstance(value, str):
        return one_of(option, value, ("true", "false", "yes", "no")) in ("true", "yes")
    return bool(value)


def number(option: str, value: Any, low: float, high: float = math.inf) -> float:
    """A numeric option within its range. YAML reads some numbers, such as 1e-3, as text."""
    try:
        found: float = value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        found = math.nan
    if not low <= found <= high:
        raise ValueError(f"{option} must be a number from {low} to {high}, not {value!r}.")
    return found


def as_list(value: Any) -> list[Any]:
    """One item, or a list, array or YAML list of them, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)


def labels(option: str, value: Any) -> tuple[str, ...]:
    """Distinct names for classes, tasks or groups, in the order of their numbers.

    A count names them by number. A mapping goes from numbers to names, or from names to numbers.
    """
    if isinstance(value, int) and not isinstance(value, bool):
        value = range(value)
    elif isinstance(value, Mapping):
        value = _in_order(option, value)
    items = (
        [part.strip() for part in value.split(",")] if isinstance(value, str) else as_list(value)
    )
    names = tuple(map(str, items))
    if any(not isinstance(item, str) and names[at] != str(at) for at, item in enumerate(items)):
        raise ValueError(
            f"{option} has {items}, but names must be text. YAML reads no, on, null, 01 and 1.10 "
            "as values, and so changes them. Put quotes around the names."
        )
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{option} needs one or more distinct names, or their count: {value!r}.")
    return names


def _in_order(option: str, mapping: Mapping[Any, Any]) -> list[Any]:
    numbers = [str(number) for number in range(len(mapping))]
    for by_number in (
        {str(k): v for k, v in mapping.items()},
        {str(v): k for k, v in mapping.items()},
    ):
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    raise ValueError(f"{option} must be a list of names, or pair them with the numbers from 0.")


def ignored_labels(value: Any) -> int | tuple[int, ...]:
    """`mask_target` as one label, or as a tuple of any other number of them."""
    items = [] if value is None else as_list(value)
    if any(float(item) != int(item) for item in items):
        raise ValueError(f"mask_target must be a whole number or a list of them, not {value!r}.")
    ignored = tuple(map(int, items))
    return ignored[0] if len(ignored) == 1 else ignored


def class_numbers(option: str, value: Any) -> tuple[int, ...] | None:
    """One class or a list of them, as distinct numbers in order; None if there are none."""
    items = [] if value is None else as_list(value)
    if not all(re.fullmatch(r"\d+(\.0)?", str(item)) for item in items):
        raise ValueError(
            f"{option} takes the classes' numbers, from 0, such as [0]: not {value!r}."
        )
    return tuple(sorted({int(float(item)) for item in items})) or None
