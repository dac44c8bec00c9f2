"""SymPy expressions compiled to plain data, which evaluates on numbers, arrays and tensors."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch import Tensor

from lightmeter.metrics.cost.algebra.parsing import Expression
from lightmeter.metrics.kernels import arrays

Value: TypeAlias = Any  # a float, or an array with a value for each cell
Values: TypeAlias = Mapping[str, Value]
_Tree: TypeAlias = Any  # a number, a name, or (function, *arguments)

# By torch's names, which but for "pow" are NumPy's too.
_FUNCTIONS = {
    **{
        getattr(sympy, name): name for name in ("exp", "log", "sin", "cos", "tanh", "floor", "sign")
    },
    sympy.ceiling: "ceil",
    sympy.Abs: "abs",
    sympy.Pow: "pow",
    sympy.Lt: "less",
    sympy.Le: "less_equal",
    sympy.Gt: "greater",
    sympy.Ge: "greater_equal",
}
_REDUCTIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    sympy.Min: "minimum",
    sympy.Max: "maximum",
    sympy.And: "logical_and",
    sympy.Or: "logical_or",
}


@dataclass(frozen=True)
class Formula:
    """A function of named values. Unlike generated code, it pickles and compares by content."""

    text: str
    names: frozenset[str] = field(repr=False, compare=False)
    tree: _Tree = field(repr=False, hash=False)

    @classmethod
    def of(cls, expression: Expression) -> "Formula":
        """Compile an expression or a condition."""
        names = frozenset(symbol.name for symbol in expression.free_symbols)
        return cls(str(expression), names, _compile(expression))

    @property
    def key(self) -> str:
        """Its spelling in stored state, which does not follow how SymPy prints or orders terms."""
        return _spelt(self.tree)

    def __call__(self, values: Values) -> Value:
        """The result: a float if it depends on floats alone."""
        return _evaluate(self.tree, values)


def apply(function: str, *arguments: Value) -> Value:
    """A NumPy or torch function, whichever suits the arguments. Flags count as 0 and 1."""
    like = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
    if like is None:
        with arrays.quietly():
            result = getattr(np, "power" if function == "pow" else function)(*arguments)
        return result if result.ndim else float(result)
    tensors = [a if isinstance(a, Tensor) else like.new_full((), a) for a in arguments]
    if function == "where":
        tensors[0] = tensors[0].bool()
    return arrays.real(getattr(torch, function)(*tensors))


def _compile(node: Expression) -> _Tree:
    if node in (sympy.true, sympy.false):
        return float(bool(node))
    if node.is_number and node.is_extended_real is not False:
        return float(node)
    if node.is_Symbol:
        return node.name
    if node.func is sympy.Piecewise:
        tree = float("nan")
        for value, where in reversed(node.args):
            tree = ("where", _compile(where), _compile(value), tree)  # type: ignore[assignment]
        return tree
    if node.func in _FUNCTIONS:
        return (_FUNCTIONS[node.func], *map(_compile, node.args))
    if node.func in _REDUCTIONS:
        return functools.reduce(
            lambda a, b: (_REDUCTIONS[node.func], a, b), map(_compile, node.args)
        )
    known = ", ".join(kind.__name__ for kind in (*_REDUCTIONS, *_FUNCTIONS, sympy.Piecewise))
    raise ValueError(f"Cannot compute {node}. Use {known}, or pass its value as a parameter.")


def _spelt(tree: _Tree) -> str:
    if not isinstance(tree, tuple):
        return tree if isinstance(tree, str) else f"{tree:.15g}"
    function, *arguments = tree
    if function not in _REDUCTIONS.values():
        return f"{function}({', '.join(map(_spelt, arguments))})"
    while isinstance(arguments[0], tuple) and arguments[0][0] == function:
        arguments[:1] = arguments[0][1:]
    return f"{function}({', '.join(sorted(map(_spelt, arguments)))})"


def _evaluate(tree: _Tree, values: Values) -> Value:
    if isinstance(tree, float):
        return tree
    if isinstance(tree, str):
        return values[tree]
    arguments = [_evaluate(argument, values) for argument in tree[1:]]
    if tree[0] in ("add", "mul"):
        return getattr(operator, tree[0])(*arguments)
    return apply(tree[0], *arguments)
