"""Random parameters, and the points at which they are integrated when there is no closed form."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy

from lightmeter import naming
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.algebra.distributions import CLOSED_FORMS, Distribution, inverted
from lightmeter.metrics.cost.algebra.formula import Formula, Values
from lightmeter.metrics.cost.algebra.parsing import Expression
from lightmeter.metrics.maths import HostArray

_TANH_SINH_RANGE = 3.1  # Beyond it, a share rounds to 1.


@dataclass(frozen=True)
class RandomVariable:
    """A name that follows a distribution, whose arguments may be formulas of parameters."""

    name: str
    family: str
    arguments: tuple[Formula, ...]
    requires: tuple[Formula, ...]

    @classmethod
    def of(cls, name: str, source: Any) -> "RandomVariable":
        """From text such as "Beta(6, 14)", or from a `sympy.stats` variable."""
        if is_random(source):
            law: Any = getattr(source.pspace, "distribution", None)
            if not source.pspace.is_Continuous or not hasattr(law, "_argnames"):
                raise ValueError(
                    f"{name!r} must be one continuous variable. Write a discrete one as a "
                    "MixtureMetric, with a component for each of its values."
                )
            family, arguments = type(law).__name__.removesuffix("Distribution"), law.args
        else:
            family, arguments = parsing.call(str(source))
        is_closed = naming.folded(family) in map(naming.folded, CLOSED_FORMS)
        families = CLOSED_FORMS if is_closed else _sympy_families()
        family = naming.one_of(f"The distribution of {name!r}", family, families)
        kind: Any = families[family]
        names = tuple(inspect.signature(kind).parameters) if is_closed else kind._argnames
        conditions = kind.requires if is_closed else ()
        if len(arguments) != len(names):
            raise ValueError(f"{name!r} needs the arguments {family}({', '.join(names)}).")
        given = dict(zip(map(sympy.Symbol, names), map(plain, arguments), strict=True))
        requires = [parsing.condition(text).xreplace(given) for text in conditions]
        if sympy.false in requires:
            raise ValueError(f"{name!r} is {family}{tuple(arguments)}, which needs {conditions}.")
        formulas = tuple(map(Formula.of, given.values()))
        return cls(name, family, formulas, tuple(Formula.of(r) for r in requires if r.free_symbols))

    @property
    def names(self) -> frozenset[str]:
        """The parameters that its arguments read."""
        return frozenset().union(*(argument.names for argument in self.arguments))

    def distribution(self, values: Values) -> Distribution:
        """Its distribution, if the family has closed forms."""
        return CLOSED_FORMS[self.family](*(argument(values) for argument in self.arguments))

    def at(self, grid: "Grid", axis: int, values: Values) -> HostArray:
        """Its value at each point of a grid, for parameters that are plain numbers."""
        arguments = tuple(float(argument(values)) for argument in self.arguments)
        return _quantiles(self.family, arguments, grid, axis)


class Grid(NamedTuple):
    """About `2**exponent` weighted points in the unit cube, with an axis per random variable."""

    method: str
    axes: int
    exponent: int
    seed: int = 0

    @functools.lru_cache(maxsize=16)  # noqa: B019 (the key is four plain values)
    def points(self) -> tuple[HostArray, HostArray]:
        """The points as (axes, points), and their weights."""
        if self.method == "quad":
            # The tanh-sinh rule: evenly fine in the middle, and ever finer towards the tails.
            t = np.linspace(-1, 1, 2 ** max(self.exponent // self.axes, 3)) * _TANH_SINH_RANGE
            t = np.stack(np.meshgrid(*[t] * self.axes)).reshape(self.axes, -1)
            stretched = np.pi * np.sinh(t)
            weights = (np.cosh(t) / np.cosh(stretched / 2) ** 2).prod(0)
            return 1 / (1 + np.exp(-stretched)), weights / weights.sum()
        if self.method == "monte-carlo":
            shares = np.random.default_rng(self.seed).random((2**self.exponent, self.axes))
        else:
            from scipy.stats import qmc  # slow to import, seldom needed

            shares = qmc.Sobol(self.axes, seed=self.seed, bits=52).random_base2(self.exponent)
        return shares.T, np.full(len(shares), 1 / len(shares))


def is_random(node: Any) -> bool:
    """Whether this is a `sympy.stats` variable."""
    return isinstance(node, sympy.Expr) and hasattr(node, "pspace")


def variables_in(expression: Expression) -> list[RandomVariable]:
    """The `sympy.stats` variables that an expression holds."""
    nodes = filter(is_random, expression.free_symbols)
    return [RandomVariable.of(node.symbol.name, node) for node in nodes]


def plain(expression: Expression) -> Expression:
    """The expression with bare symbols, so that all things of one name are one thing."""
    symbols = {s: sympy.Symbol(getattr(s, "symbol", s).name) for s in expression.free_symbols}
    return expression.xreplace({old: new for old, new in symbols.items() if old != new})


@functools.lru_cache(maxsize=32)
def _quantiles(family: str, arguments: tuple[float, ...], grid: Grid, axis: int) -> HostArray:
    shares = grid.points()[0][axis]
    if family in CLOSED_FORMS:
        return CLOSED_FORMS[family](*arguments).quantile(shares)
    return inverted(_sympy_families()[family], *arguments)(shares)


def _sympy_families() -> dict[str, Any]:
    from sympy.stats.crv import SingleContinuousDistribution  # slow to import, seldom needed

    families = SingleContinuousDistribution.__subclasses__()
    return {
        family.__name__.removesuffix("Distribution"): family
        for family in families
        if family.__name__.endswith("Distribution")
    }
