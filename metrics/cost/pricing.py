"""A cost matrix, compiled: from the values of its parameters to the four costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightmeter.metrics.cost.algebra.formula import Value, Values
from lightmeter.metrics.cost.algebra.terms import Term
from lightmeter.metrics.cost.algebra.variables import RandomVariable
from lightmeter.metrics.cost.parameters import Parameters
from lightmeter.metrics.maths import HostArray


class Costs(NamedTuple):
    """Something for each outcome."""

    tp: Any
    fp: Any
    fn: Any
    tn: Any

    @property
    def gains(self) -> tuple[Value, Value]:
        """What acting on a positive gains, and what acting on a negative does."""
        return self.fn - self.tp, self.tn - self.fp


@dataclass(frozen=True)
class Pricing:
    """The terms of each outcome's cost, and the parameters and random variables in them."""

    text: str  # the four costs, for messages
    variables: tuple[RandomVariable, ...]
    parameters: Parameters
    terms: Costs = field(repr=False, hash=False)
    costs: Costs | None = field(default=None, repr=False, compare=False)  # as formulas

    @property
    def key_options(self) -> dict[str, Any]:
        """Its part of a stored key."""
        random = {each.name: [each.family, *each.arguments] for each in self.variables}
        return {"costs": self.costs or self.text, "random": random} | self.parameters.key_options

    def expected(self, values: Values) -> Costs:
        """Each cost's expectation: a float, or a value per cell."""
        return Costs(*[_mean(terms, values) for terms in self.terms])

    def drawn(self, values: Values) -> Costs:
        """The costs, where `values` holds the random variables too."""
        return Costs(
            *(sum(t.coefficient(values) * t.factor(values) for t in terms) for terms in self.terms)
        )

    @cached_property
    def degree(self) -> int | None:
        """The costs' degree, if they are polynomials in one variable that has closed forms."""
        terms: list[Term] = [term for terms in self.terms for term in terms]
        if len(self.variables) != 1 or any(term.powers is None for term in terms):
            return None
        return max(sum(term.powers or ()) for term in terms)

    def polynomials(self, values: Values) -> Costs:
        """Each cost's coefficients, from the constant up to `degree`."""
        coefficients: HostArray = np.zeros((4, (self.degree or 0) + 1))
        for row, terms in zip(coefficients, self.terms, strict=True):
            for term in terms:
                row[sum(term.powers or ())] += term.coefficient(values)
        return Costs(*coefficients)

    def check(self, given: Mapping[str, Any]) -> None:
        """Raise `ValueError` for all that can be seen without reading an array."""
        if (values := self.parameters.check(given)) is None:
            self._check_integrable(given)
            return
        for outcome, cost in zip(Costs._fields, self.expected(values), strict=True):
            if not math.isfinite(cost):
                raise ValueError(
                    f"The {outcome} cost is {cost} for {values}. Look for a division by 0, a log "
                    f"or root of a negative number, or a distribution without a mean: {self.text}."
                )

    def _check_integrable(self, given: Mapping[str, Any]) -> None:
        values = self.parameters.resolve(given, lambda keyword: None)
        for term in (term for terms in self.terms for term in terms if term.powers is None):
            for name in (name for variable in term.variables for name in variable.names):
                if values[name] is None:
                    raise ValueError(
                        f"The mean of {term.factor.text} has no closed form, so {name!r} must be "
                        "a plain number. Or work out that mean yourself, and pass it per row."
                    )


def _mean(terms: Sequence[Term], values: Values) -> Value:
    total = terms[0].mean(values)
    for term in terms[1:]:
        total = total + term.mean(values)
    return float(total) if isinstance(total, float) else total
