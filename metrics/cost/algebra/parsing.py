"""Text as SymPy expressions. It is read as arithmetic, node by node, and never run."""

import ast
import math
import operator
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import sympy

from lightmeter import naming

Expression: TypeAlias = Any  # sympy.Basic

MAX_LENGTH = 2000
MAX_DEPTH = 64
MAX_EXPONENT = 1000

_FUNCTIONS = {
    **{name: getattr(sympy, name) for name in ("exp", "log", "sqrt", "tanh", "floor")},
    "ceil": sympy.ceiling,
    "abs": sympy.Abs,
    "min": sympy.Min,
    "max": sympy.Max,
}
_OPERATORS: dict[type, Callable[..., Expression]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS = {ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge}
# Names are given a prefix, so that Python's keywords (`lambda`, `yield`) are names like any other.
_START_OF_NAME = re.compile(r"(?<![\w.])(?=[^\W\d])")


def expression(term: Any) -> Expression:
    """A number, a string of arithmetic or a SymPy expression, as the last of these."""
    if isinstance(term, sympy.Expr):
        return term
    return _read(term, _arithmetic) if isinstance(term, str) else _constant(number("A cost", term))


def condition(text: str) -> Expression:
    """A comparison such as `0 <= a + b <= 1`."""
    return _read(text, _comparison)


def call(text: str) -> tuple[str, list[Expression]]:
    """The name and the arguments of text such as `Beta(6, 2 * b)`."""
    found: tuple[str, list[Expression]] = _read(text, _call)
    return found


def number(name: str, value: Any) -> float:
    """One finite number, which YAML may have read as text."""
    items = naming.as_list(value)
    try:
        (found,) = map(float, items)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not math.isfinite(found):
        hint = " Pass values per row as keywords, with the rows." if len(items) > 1 else ""
        raise ValueError(f"{name} must be one finite number, not {value!r:.80}.{hint}")
    return found


def _read(text: str, reader: Callable[[ast.expr], Any]) -> Any:
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        source = _START_OF_NAME.sub("_", " ".join(text.split())).replace("^", "**")
        return reader(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, TypeError):
        cause = "it is not well-formed arithmetic"
    except (ValueError, OverflowError) as error:
        cause = str(error).rstrip(".?")
    raise ValueError(
        f"Cannot read {text[:80]!r}: {cause}. Use numbers, names, + - * / **, brackets and the "
        f"functions {', '.join(_FUNCTIONS)}."
    )


def _comparison(node: ast.expr) -> Expression:
    if not isinstance(node, ast.Compare) or any(type(op) not in _COMPARISONS for op in node.ops):
        raise ValueError("a constraint compares with <, <=, > or >=, as in '0 <= rate <= 1'")
    sides = pairwise(map(_arithmetic, [node.left, *node.comparators]))
    return sympy.And(*(_COMPARISONS[type(op)](*next(sides)) for op in node.ops))


def _call(node: ast.expr, depth: int = 0) -> tuple[str, list[Expression]]:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.keywords:
        raise ValueError("expected a name with its arguments in order, such as Beta(6, 14)")
    return node.func.id[1:], [_arithmetic(argument, depth + 1) for argument in node.args]


def _arithmetic(node: ast.expr, depth: int = 0) -> Expression:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} operations")
    match node:
        case ast.Constant(value=int() | float() as value):
            result = _constant(value)
        case ast.Name(id=name):
            result = sympy.Symbol(name[1:])
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_arithmetic(operand, depth + 1))
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            left, right = _arithmetic(node.left, depth + 1), _arithmetic(node.right, depth + 1)
            if isinstance(op, ast.Pow) and right.is_number and abs(float(right)) > MAX_EXPONENT:
                raise ValueError(f"it has an exponent beyond {MAX_EXPONENT}")
            result = _OPERATORS[type(op)](left, right)
        case ast.Call(func=ast.Name()):
            name, arguments = _call(node, depth)
            function = _FUNCTIONS[naming.one_of("a function", name, _FUNCTIONS)]
            if len(arguments) != 1 and function not in (sympy.Min, sympy.Max, sympy.log):
                raise ValueError(f"{name} takes one argument")
            result = function(*arguments, evaluate=function is sympy.log)
        case _:
            raise ValueError("it holds more than arithmetic")
    return _within_floats(result)


def _constant(value: float) -> Expression:
    return (
        sympy.Integer(int(value)) if abs(value) < 2**53 and value % 1 == 0 else sympy.Float(value)
    )


def _within_floats(result: Expression) -> Expression:
    """SymPy's exact numbers grow without bound, so each step is held to what a float can be."""
    coefficient, rest = (result, 1) if result.is_number else result.as_coeff_Mul()
    value = complex(coefficient)
    if value.imag or not math.isfinite(value.real) or result.has(sympy.zoo, sympy.I):
        raise ValueError("part of it is not a finite, real number")
    is_small_fraction = coefficient.is_Rational and max(abs(coefficient.p), coefficient.q) < 2**53
    return result if is_small_fraction else _constant(value.real) * rest
