"""A cost as a sum of terms, each a certain coefficient times a random factor."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import sympy
from torch import Tensor

from lightmeter.metrics.cost.algebra.distributions import CLOSED_FORMS
from lightmeter.metrics.cost.algebra.formula import Formula, Value, Values
from lightmeter.metrics.cost.algebra.parsing import Expression
from lightmeter.metrics.cost.algebra.variables import Grid, RandomVariable
from lightmeter.metrics.kernels import arrays

_MAX_TERMS = 64
_MAX_DEGREE = 12
_VALUES_AT_ONCE = 1 << 20
_Sum: TypeAlias = dict[Expression, Expression]  # coefficients by factor


@dataclass(frozen=True)
class Term:
    """`coefficient * factor`, where only the factor holds random variables."""

    coefficient: Formula
    factor: Formula
    variables: tuple[RandomVariable, ...]
    powers: tuple[int, ...] | None  # of the variables, if their moments give the factor's mean

    def mean(self, values: Values) -> Value:
        """The term's expectation."""
        mean = self.coefficient(values)
        if self.powers is None:
            return mean * self._integrated(values)
        for variable, power in zip(self.variables, self.powers, strict=True):
            mean = mean * variable.distribution(values).moment(power)
        return mean

    def _integrated(self, values: Values) -> Value:
        axes = len(self.variables)
        grid = Grid("quad", 1, 12) if axes == 1 else Grid("quasi-monte-carlo", axes, 16)
        draws = {v.name: v.at(grid, axis, values) for axis, v in enumerate(self.variables)}
        weights = grid.points()[1]
        given = {name: values[name] for name in self.factor.names - draws.keys()}
        like = next((value for value in given.values() if not isinstance(value, float)), None)
        if like is None:
            return float((self.factor(given | draws) * weights).sum())
        total: Value = 0.0
        step = max(1, _VALUES_AT_ONCE // max(1, int(np.prod(like.shape))))
        for start in range(0, len(weights), step):
            parts: list[Any] = [
                array[start : start + step, None, None] for array in (weights, *draws.values())
            ]
            if isinstance(like, Tensor):
                parts = [arrays.as_tensor(part, like.device) for part in parts]
            factor = self.factor(given | dict(zip(draws, parts[1:], strict=True)))
            total = total + (factor * parts[0]).sum(0)
        return total


def terms_of(expression: Expression, variables: Sequence[RandomVariable]) -> tuple[Term, ...]:
    """The terms of an expression of plain symbols, some of which name the variables."""
    terms = []
    for factor, coefficient in _separate(
        expression, {sympy.Symbol(v.name) for v in variables}
    ).items():
        formula, exponents = Formula.of(factor), factor.as_powers_dict()
        own = tuple(variable for variable in variables if variable.name in formula.names)
        powers = [sympy.S(exponents.get(sympy.Symbol(variable.name), 0)) for variable in own]
        closed = (
            all(variable.family in CLOSED_FORMS for variable in own)
            and all(power.is_Integer and 0 < power <= _MAX_DEGREE for power in powers)
            and len(exponents) == max(len(own), 1)
        )
        moments = tuple(map(int, powers)) if closed else None
        terms.append(Term(Formula.of(coefficient), formula, own, moments))
    return tuple(sorted(terms, key=lambda term: term.factor.text))


def _separate(node: Expression, random: set[Expression]) -> _Sum:
    """Multiply out only what is random: `sympy.expand` may take for ever on the rest."""
    if not node.free_symbols & random:
        return {sympy.S.One: node}
    if node.is_Add:
        return _collected([pair for part in node.args for pair in _separate(part, random).items()])
    if node.is_Mul:
        parts = [_separate(part, random) for part in node.args]
    elif node.is_Pow and node.exp.is_Integer and 1 < node.exp <= 4 and not node.base.has(sympy.Pow):
        parts = [_separate(node.base, random)] * int(node.exp)
    else:
        return {node: sympy.S.One}
    if np.prod([float(len(part)) for part in parts]) > _MAX_TERMS:
        return {node: sympy.S.One}
    return functools.reduce(
        lambda a, b: _collected([(f * g, a[f] * b[g]) for f in a for g in b]), parts
    )


def _collected(pairs: list[tuple[Expression, Expression]]) -> _Sum:
    total: _Sum = {}
    for factor, coefficient in pairs:
        total[factor] = total.get(factor, 0) + coefficient
    return total
