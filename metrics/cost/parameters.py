"""The named values that costs are made of: where each comes from, and what it may be."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sympy

from lightmeter import naming
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.algebra.formula import Formula, Value, Values
from lightmeter.metrics.engine.batch import CELL_KEYWORDS

_RESERVED = {*CELL_KEYWORDS, "groups", "baseline", "validate", "self"}
_RESERVED |= {"inputs", "targets", "y_true", "y_score"}


@dataclass(frozen=True)
class Rule:
    """A formula of the parameters, or a user's function of them."""

    text: str
    function: Callable[[Values], Any] = field(repr=False, hash=False)

    @classmethod
    def of(cls, function: Callable[[Values], Any]) -> "Rule":
        """The function under a name that is the same in every process."""
        name = getattr(function, "__qualname__", type(function).__name__)
        return cls(function.text if isinstance(function, Formula) else name, function)

    @property
    def key(self) -> str:
        """Its spelling in stored state."""
        return self.function.key if isinstance(self.function, Formula) else "custom"

    @property
    def names(self) -> frozenset[str] | None:
        """The parameters that it reads; None if it may read any."""
        return self.function.names if isinstance(self.function, Formula) else None

    def __call__(self, values: Values) -> Any:
        """Its result for these values."""
        try:
            return self.function(values)
        except KeyError as error:
            raise ValueError(
                f"{self.text!r} reads the parameter {error}, which has no value. Give it a default."
            ) from None


def constraint(subject: Any, lower: Any, upper: Any, message: str | None) -> Rule:
    """Inclusive bounds on a name, a comparison as text, or a predicate. Its text is its message."""
    if not callable(subject) or isinstance(subject, sympy.Basic):
        if lower is None and upper is None:
            test = subject if isinstance(subject, sympy.Rel) else parsing.condition(str(subject))
            text = str(subject)
        else:
            low = -sympy.oo if lower is None else float(lower)
            high = sympy.oo if upper is None else float(upper)
            if low > high:
                raise ValueError(f"The bounds of {subject} are reversed: {lower} is above {upper}.")
            value = parsing.expression(subject)
            test = sympy.And(sympy.Ge(value, low), sympy.Le(value, high))
            text = f"{float(low):g} <= {subject} <= {float(high):g}"
        return Rule(message or text, Formula.of(test))
    if lower is not None or upper is not None:
        raise ValueError("A predicate takes no bounds. Pass its explanation as message=...")
    return Rule(message or Rule.of(subject).text, subject)


@dataclass(frozen=True)
class Parameters:
    """Finds each symbol's value: a fixed one, else a keyword by name or alias, else its default."""

    symbols: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...] = ()  # (alias, symbol)
    defaults: tuple[tuple[str, float], ...] = ()
    fixed: tuple[tuple[str, float], ...] = ()
    constraints: tuple[Rule, ...] = ()
    optional: tuple[str, ...] = ()  # symbols that only a user's function might read

    def __post_init__(self) -> None:
        if taken := sorted(_RESERVED.intersection(self.keywords)):
            raise ValueError(f"{taken[0]!r} is an argument of every metric. Rename the parameter.")

    @cached_property
    def keywords(self) -> dict[str, str]:
        """The symbol that each keyword sets."""
        return {symbol: symbol for symbol in self.symbols} | dict(self.aliases)

    @property
    def key_options(self) -> dict[str, Any]:
        """Their part of a stored key. An alias chooses a column; constraints change no value."""
        pairs = {"aliases": self.aliases, "defaults": self.defaults, "fixed": self.fixed}
        return {"symbols": self.symbols} | {name: dict(own) for name, own in pairs.items()}

    def by_symbol(self, given: Mapping[str, Any]) -> dict[str, str]:
        """For each symbol that is given, the keyword that gives it."""
        found: dict[str, str] = {}
        for keyword in given:
            symbol = self.keywords.get(keyword)
            if symbol is not None and found.setdefault(symbol, keyword) != keyword:
                raise ValueError(
                    f"{found[symbol]!r} and {keyword!r} are the same parameter. Give only one."
                )
        return found

    def under(self, fixed: Mapping[str, float], defaults: Mapping[str, float]) -> "Parameters":
        """As seen through an outer mixture, whose values count as a caller's would."""

        def merged(weaker: Mapping[str, float], stronger: Mapping[str, float]) -> Any:
            pairs = ((s, v[k]) for v in (weaker, stronger) for s, k in self.by_symbol(v).items())
            return tuple(sorted(dict(pairs).items()))

        return replace(
            self,
            fixed=merged(fixed, dict(self.fixed)),
            defaults=merged(dict(self.defaults), defaults),
        )

    def unconstrained(self) -> "Parameters":
        """The same parameters, free to take any value."""
        return replace(self, constraints=())

    def resolve(self, given: Mapping[str, Any], per_row: Callable[[str], Any]) -> dict[str, Value]:
        """The values by symbol and by alias: floats, or what `per_row` makes of a keyword."""
        values: dict[str, Value] = dict(self.defaults)
        for symbol, keyword in self.by_symbol(given).items():
            value = given[keyword]
            is_plain = isinstance(value, int | float | str)
            values[symbol] = parsing.number(repr(keyword), value) if is_plain else per_row(keyword)
        values.update(self.fixed)
        for symbol in self.symbols:
            if symbol not in values and symbol not in self.optional:
                raise ValueError(
                    f"The parameter {self.spelt(symbol)} has no value. Pass it as a keyword, "
                    "return it from the step, or give it a default."
                )
        return values | {alias: values[symbol] for alias, symbol in self.aliases}

    def check(self, given: Mapping[str, Any]) -> dict[str, Value] | None:
        """Raise for all that plain numbers show. Returns the values, unless some are per row."""
        values = self.resolve(given, lambda keyword: None)
        for rule in self.constraints:
            if _is_plain(rule, values) and not rule(values):
                names = sorted(rule.names or values)
                shown = ", ".join(f"{name} = {values[name]:g}" for name in names)
                raise ValueError(f"A constraint is broken: {rule.text} ({shown}).")
        return None if None in values.values() else values

    def per_row_constraints(self, values: Values) -> Iterator[Rule]:
        """The constraints that `check` cannot decide."""
        return (rule for rule in self.constraints if not _is_plain(rule, values))

    def spelt(self, symbol: str) -> str:
        """The symbol and its aliases, for a message."""
        return " or ".join(repr(name) for name, own in self.keywords.items() if own == symbol)


def refuse_unknown(what: str, names: Any, known: Any) -> None:
    """Raise `ValueError` for a name that is no parameter's."""
    for name in names:
        if name not in known:
            hint = naming.suggestion(name, sorted(known)) if known else "There are none."
            raise ValueError(f"{what} is for {name!r}, which is not a parameter. {hint}")


def numbers(values: Mapping[Any, Any] | None) -> dict[str, float]:
    """A mapping of names to single numbers, as a config may hold it."""
    return {str(name): parsing.number(repr(name), value) for name, value in (values or {}).items()}


def _is_plain(rule: Rule, values: Values) -> bool:
    return all(isinstance(values[name], float) for name in rule.names or values)
