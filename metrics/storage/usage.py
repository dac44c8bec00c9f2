"""What a user's code does with names: a setting is a value that it reads, and does not change."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_CHANGES = re.compile(r"append|extend|insert|pop|clear|setdefault|[a-z]\w*[a-z]_")
_MOVES = {
    "to",
    "type_as",
    "cuda",
    "float",
    "double",
}  # as in `self.weight = self.weight.to(device)`
_PLUMBING = re.compile(
    r"(builtins|logging|(pytorch_)?lightning)\..*|torch.nn.modules.module.Module"
    r"|torchmetrics.metric.Metric"
)


class Usage(NamedTuple):
    """The names of attributes, keys and variables."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()

    def of_function(self, function: Any) -> "Usage":
        """With what a function does, and the functions of its module that it names."""
        return self._through([function], lambda name: [])

    def of_methods(self, kind: type, entries: Iterable[str] = ()) -> "Usage":
        """With what the methods do that are read, or are `entries`."""

        def methods(name: str) -> list[Any]:
            return [] if name == "__init__" else [vars(own).get(name) for own in bases_of(kind)]

        start = Usage(self.read.union(entries), self.written)
        return start._through([method for name in start.read for method in methods(name)], methods)

    def _through(self, waiting: list[Any], named: Callable[[str], list[Any]]) -> "Usage":
        read, written = set(self.read), set(self.written)
        done: set[CodeType] = set()
        while waiting:
            if (function := _function_in(waiting.pop())) and function.__code__ not in done:
                done.add(function.__code__)
                own, scope = _usage_in(function.__code__), function.__globals__
                for name in own.read:
                    is_near = inspect.isfunction(it := scope.get(name)) and it.__globals__ is scope
                    waiting += named(name) + [it] * is_near
                read, written = read | own.read, written | own.written
        return Usage(frozenset(read), frozenset(written))


def bases_of(kind: type) -> list[type]:
    """Its classes, less those that only run the others."""
    return [
        own for own in kind.__mro__ if not _PLUMBING.fullmatch(f"{own.__module__}.{own.__name__}")
    ]


def blocks_of(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the comprehensions and functions in it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from blocks_of(inner)


def _function_in(value: Any) -> Any:
    if isinstance(value, property | functools.cached_property):
        value = value.fget if isinstance(value, property) else value.func
    if inspect.isroutine(value):
        value = inspect.unwrap(getattr(value, "__func__", value))
    return value if inspect.isfunction(value) else None


@functools.lru_cache(maxsize=4096)
def _usage_in(code: CodeType) -> Usage:
    read, written, moved = set(), set(), set()
    for block in blocks_of(code):
        for step, following in pairwise(dis.get_instructions(block)):
            if not isinstance(name := step.argval, str):
                continue
            if step.opname in ("STORE_ATTR", "STORE_DEREF"):
                written.add(name)
            elif step.opname.startswith("LOAD") and "FAST" not in step.opname:
                read.add(name)
                method = (
                    following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
                )
                written |= {name} if _CHANGES.fullmatch(method) else set()
                moved |= {name} if method in _MOVES else set()
    return Usage(frozenset(read), frozenset(written - moved - {*code.co_cellvars}))
