"""The cost matrix, as a user builds it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from typing_extensions import Self

from lightmeter import naming
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.algebra.formula import Formula
from lightmeter.metrics.cost.algebra.parsing import Expression
from lightmeter.metrics.cost.algebra.terms import terms_of
from lightmeter.metrics.cost.algebra.variables import RandomVariable, plain, variables_in
from lightmeter.metrics.cost.parameters import Parameters, Rule, constraint, numbers, refuse_unknown
from lightmeter.metrics.cost.pricing import Costs, Pricing

_TERMS = [f"{outcome}_{kind}" for kind in ("cost", "benefit") for outcome in Costs._fields]


def _adder(outcome: str, sign: int) -> Callable[["CostMatrix", Any], "CostMatrix"]:
    def add(self: "CostMatrix", term: Any) -> "CostMatrix":
        self._totals[outcome] += sign * parsing.expression(term)
        return self

    add.__doc__ = f"Add a number or an expression to the {'cost' if sign > 0 else 'benefit'}."
    return add


def _total(outcome: str, sign: int) -> property:
    return property(lambda self: sign * self._totals[outcome], doc="The total, as an expression.")


class CostMatrix:
    """What each outcome of a yes-or-no decision costs. A benefit is a negative cost.

    Build it by chained calls, or by keywords as a config does.

    Args:
        random: A distribution for each uncertain parameter, such as `{"rate": "Beta(6, 14)"}`.
        aliases: Second names for parameters, as a mapping from each new name to the symbol.
        defaults: Numbers for the parameters that a call leaves out.
        constraints: Conditions that the parameters must meet, such as "a + b <= 1".
        **terms: `tp_cost`, `fp_cost`, `fn_cost`, `tn_cost` and their `_benefit` twins. Each is a
            number, arithmetic as text, a SymPy expression, or a list of those to add up.

    Example:
        >>> CostMatrix(fp_cost="c").add_fn_cost("loss * rate").add_fp_benefit(1).fp_cost
        c - 1
    """

    def __init__(
        self,
        *,
        random: Mapping[str, Any] | None = None,
        aliases: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        constraints: str | Sequence[Any] | None = None,
        **terms: Any,
    ) -> None:
        options = [*_TERMS, "random", "aliases", "defaults", "constraints"]
        naming.refuse_unknown("CostMatrix", terms, options)
        self._totals: dict[str, Expression] = dict.fromkeys(Costs._fields, sympy.S.Zero)
        self._random: list[RandomVariable] = []
        self._aliases: dict[str, str] = {}
        self._defaults: dict[str, float] = {}
        self._constraints: list[Rule] = []
        for name, value in terms.items():
            for term in [] if value is None else naming.as_list(value):
                getattr(self, f"add_{name}")(term)
        self.set_random(**random or {}).alias(aliases or {}).set_default(**defaults or {})
        for condition in naming.as_list(constraints or []):
            self.constrain(condition)

    add_tp_cost, add_tp_benefit = _adder("tp", 1), _adder("tp", -1)
    add_fp_cost, add_fp_benefit = _adder("fp", 1), _adder("fp", -1)
    add_fn_cost, add_fn_benefit = _adder("fn", 1), _adder("fn", -1)
    add_tn_cost, add_tn_benefit = _adder("tn", 1), _adder("tn", -1)
    tp_cost, tp_benefit = _total("tp", 1), _total("tp", -1)
    fp_cost, fp_benefit = _total("fp", 1), _total("fp", -1)
    fn_cost, fn_benefit = _total("fn", 1), _total("fn", -1)
    tn_cost, tn_benefit = _total("tn", 1), _total("tn", -1)

    def set_random(self, /, **distributions: Any) -> Self:
        """Make names random, each by text such as "Beta(6, 14)" or a `sympy.stats` variable."""
        self._random += [RandomVariable.of(*pair) for pair in distributions.items()]
        return self

    def alias(self, name: str | Mapping[str, Any], symbol: Any = None) -> Self:
        """Give a symbol a second name; or several, from a mapping of names to symbols."""
        pairs = name.items() if isinstance(name, Mapping) else [(name, symbol)]
        self._aliases.update((str(alias), str(target)) for alias, target in pairs)
        return self

    def set_default(self, /, **values: Any) -> Self:
        """Set the numbers to use where no keyword is given, by symbol or by alias."""
        for name, value in numbers(values).items():
            self._defaults[self._aliases.get(name, name)] = value
        return self

    def constrain(
        self, subject: Any, lower: Any = None, upper: Any = None, *, message: str | None = None
    ) -> Self:
        """Require a name to lie within inclusive bounds, or a comparison or predicate to hold.

        A predicate is given the parameters as a dict, and may answer for each row.
        """
        self._constraints.append(constraint(subject, lower, upper, message))
        return self

    def compile(self) -> Pricing:
        """The matrix as it stands, checked and ready to evaluate."""
        costs = [plain(total) for total in self._totals.values()]
        if all(cost == 0 for cost in costs):
            warnings.warn("The cost matrix is empty, so every outcome costs 0.", stacklevel=3)
        names = {symbol.name for cost in costs for symbol in cost.free_symbols}
        variables = self._variables(names)
        symbols = names.union(*(v.names for v in variables)) - {v.name for v in variables}
        parameters = self._parameters(symbols, variables)
        terms = Costs(*(terms_of(cost, variables) for cost in costs))
        text = ", ".join(f"{o}_cost={str(c)!r}" for o, c in zip(self._totals, costs, strict=True))
        return Pricing(text, variables, parameters, terms, Costs(*map(Formula.of, costs)))

    def _variables(self, names: set[str]) -> tuple[RandomVariable, ...]:
        refuse_unknown("A distribution", (variable.name for variable in self._random), names)
        found = {*self._random, *(v for cost in self._totals.values() for v in variables_in(cost))}
        random = [variable.name for variable in found]
        for variable in found:
            if random.count(variable.name) > 1:
                raise ValueError(f"{variable.name!r} has two distributions. Give it one.")
            if variable.names.intersection(random):
                raise ValueError(
                    f"The distribution of {variable.name!r} has a random argument. Random "
                    "parameters must be independent: use numbers or ordinary parameters."
                )
        return tuple(sorted((v for v in found if v.name in names), key=lambda v: v.name))

    def _parameters(self, symbols: set[str], variables: Sequence[RandomVariable]) -> Parameters:
        aliases = {alias: symbol for alias, symbol in self._aliases.items() if alias != symbol}
        if taken := sorted(symbols.intersection(aliases)):
            raise ValueError(f"The alias {taken[0]!r} is already a symbol. Choose another.")
        refuse_unknown("An alias", self._aliases.values(), symbols)
        known = symbols.union(aliases)
        refuse_unknown("A default", self._defaults, known)
        for rule in self._constraints:
            refuse_unknown("A constraint", sorted(rule.names or ()), known)
        valid = [
            Rule(f"the {variable.family} distribution of {variable.name} needs {test.text}", test)
            for variable in variables
            for test in variable.requires
        ]
        return Parameters(
            tuple(sorted(symbols)),
            tuple(sorted(aliases.items())),
            constraints=(*self._constraints, *valid),
        ).under({}, self._defaults)

    def __repr__(self) -> str:
        shown = [f"{o}_cost={str(cost)!r}" for o, cost in self._totals.items() if cost != 0]
        random = {
            variable.name: f"{variable.family}({', '.join(a.text for a in variable.arguments)})"
            for variable in self._random
        }
        parts = {"random": random, "aliases": self._aliases, "defaults": self._defaults}
        shown += [f"{name}={value}" for name, value in parts.items() if value]
        return f"CostMatrix({', '.join(shown)})"
