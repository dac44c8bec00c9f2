"""The statistics that read a batch's cost parameters. None of them waits for the device."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightmeter.metrics.cost.algebra.formula import Value, Values
from lightmeter.metrics.cost.parameters import Parameters
from lightmeter.metrics.cost.pricing import Costs, Pricing
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.statistics import State, Statistic
from lightmeter.metrics.statistics.steps import count_steps, step_of


def values_of(cells: Cells, parameters: Parameters) -> Values:
    """Each parameter as a float, or as a value per cell."""
    return parameters.resolve(cells.batch.extras, lambda name: arrays.real(cells.extra(name)))


def total(cells: Cells, value: Value) -> Array:
    """The weighted sum, in each lane, of a number or a value per cell."""
    if isinstance(value, int | float):
        return value * arrays.real(cells.support)
    return cells.sum(arrays.real(value) + library(value).zeros_like(cells.targets))


def count_unless(cells: Cells, holds: Any) -> Array:
    """How many valid cells fail a test that was answered for each of them, or once for all."""
    return sums.count(cells.counted & (holds == 0))


@dataclass(frozen=True)
class ParameterMeans(Statistic):
    """The weighted mean of each parameter. It also counts the values that are not allowed."""

    parameters: Parameters

    cellwise = True

    def stored_key(self) -> Key:
        return Key("parameter_means", self.parameters.key_options)

    @property
    def keywords(self) -> Collection[str]:
        return self.parameters.keywords

    @cached_property
    def faults(self) -> Mapping[str, str]:
        parameters = self.parameters
        return {
            f"bad {symbol}": f"values of {parameters.spelt(symbol)} are not finite. Fill them in, "
            "or drop their rows with mask."
            for symbol in parameters.symbols
        } | {f"not {r.text}": f"rows break a constraint: {r.text}." for r in parameters.constraints}

    def from_batch(self, cells: Cells) -> State:
        values = values_of(cells, self.parameters)
        state = {"the weight": arrays.real(cells.support)}  # No symbol has a space in it.
        for symbol in self.parameters.symbols:
            if (value := values.get(symbol)) is not None:
                state[symbol] = total(cells, value)
                if not isinstance(value, float):
                    state[f"bad {symbol}"] = count_unless(cells, library(value).isfinite(value))
        for rule in self.parameters.per_row_constraints(values):
            entry = f"not {rule.text}"
            state[entry] = state.get(entry, 0) + count_unless(cells, rule(values))
        return state

    def finish(self, state: State) -> Values:
        found = (symbol for symbol in self.parameters.symbols if symbol in state)
        return {symbol: state[symbol] / state["the weight"] for symbol in found}


@dataclass(frozen=True)
class Priced(Statistic):
    """A statistic of each cell's expected costs."""

    pricing: Pricing

    cellwise = True

    def width(self, layout: Layout) -> int:
        return 1 + len(self.pricing.parameters.symbols) // 2

    @property
    def keywords(self) -> Collection[str]:
        return self.pricing.parameters.keywords

    @property
    def faults(self) -> Mapping[str, str]:
        return {
            "bad_costs": "costs are not finite. Look for a division by 0, or a log or root of a "
            f"negative number: {self.pricing.text}."
        }

    def costs(self, cells: Cells) -> Costs:
        """The four costs: floats, or values per cell that are 0 in dropped cells."""
        memo, key = cells.batch.memo, (self.reader, self.pricing)
        if key not in memo:
            costs = self.pricing.expected(values_of(cells, self.pricing.parameters))
            memo[key] = Costs(*(c if isinstance(c, float) else cells.cleaned(c) for c in costs))
        found: Costs = memo[key]
        return found

    def tally(self, cells: Cells) -> State:
        """The entry of the state that counts costs which are not finite."""
        costs = self.costs(cells)
        return {"bad_costs": sum(sums.count(~library(cost).isfinite(cost)) for cost in costs)}


@dataclass(frozen=True)
class ThresholdCosts(Priced):
    """Per lane, the mean cost of acting at or above each of the `steps.edges`.

    The first is the cost of acting on everybody, and the last that of acting on nobody.
    """

    from_logits: bool

    def from_batch(self, cells: Cells) -> State:
        costs, positive = self.costs(cells), arrays.real(cells.targets)
        acted = positive * costs.tp + (1 - positive) * costs.fp
        passed = positive * costs.fn + (1 - positive) * costs.tn
        steps = count_steps(cells.tasks)
        extra = cells.histogram(
            step_of(cells.inputs, self.from_logits, steps), steps, acted - passed
        )
        return {"extra": extra, "nobody": cells.sum(passed), "weight": cells.support}

    def finish(self, state: State) -> Array:
        above = np.pad(state["extra"], [(0, 0), (0, 1)])[:, ::-1].cumsum(1)[:, ::-1]
        return ratio(state["nobody"][:, None] + above, state["weight"][:, None], np.nan)


@dataclass(frozen=True)
class OutcomeCosts(Priced):
    """The mean cost of each outcome, over the rows that could have it."""

    def from_batch(self, cells: Cells) -> State:
        positive = arrays.real(cells.targets)
        rows = Costs(tp=positive, fn=positive, fp=1 - positive, tn=1 - positive)._asdict()
        state = {
            name: cells.sum(rows[name] * cost) for name, cost in self.costs(cells)._asdict().items()
        }
        return state | {f"{name} rows": cells.sum(own) for name, own in rows.items()}

    def finish(self, state: State) -> dict[str, float]:
        totals = {name: value.sum(keepdims=True) for name, value in state.items()}
        return {k: float(ratio(totals[k], totals[f"{k} rows"], np.nan)[0]) for k in Costs._fields}
