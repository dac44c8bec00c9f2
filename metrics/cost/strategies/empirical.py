"""Strategies that rank rows by score and add up what acting on each of them gains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightmeter import naming
from lightmeter.metrics.cost.algebra.formula import Values
from lightmeter.metrics.cost.gathering import Priced
from lightmeter.metrics.cost.pricing import Pricing
from lightmeter.metrics.cost.strategies.base import Setting, Strategy
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array, HostArray
from lightmeter.metrics.statistics import Kept, State, Statistic
from lightmeter.metrics.statistics.cuts import ROUNDING, Cuts, by_lane

_MAX_POINTS = 1 << 22  # on a profit curve whose weights stand for more rows than that


class Ranking(NamedTuple):
    """One lane's cuts by score, and the weight and gain of each of its rows."""

    cuts: Cuts
    weight: HostArray
    gain: HostArray


class Rankings(NamedTuple):
    """Every lane's `Ranking`, and an array that is where results belong."""

    lanes: list[Ranking]
    like: Array


@dataclass(frozen=True)
class KeptGains(Priced, Kept):
    """Each cell's score, and what acting on it gains: NaN if it is dropped."""

    def stored_key(self) -> Key:
        return Key("gains", self.pricing.key_options)

    def columns(self, cells: Cells) -> dict[str, Array]:
        on_positive, on_negative = self.costs(cells).gains
        positive = arrays.real(cells.targets)
        gains = positive * on_positive + (1 - positive) * on_negative
        return {"scores": cells.inputs * 1, "gains": cells.cleaned(gains, math.nan)}

    def from_batch(self, cells: Cells) -> State:
        return {**super().from_batch(cells), **self.tally(cells)}

    def merge(self, first: State, second: State) -> State:
        faults = first["bad_costs"] + second["bad_costs"]
        return {**super().merge(first, second), "bad_costs": faults}

    def finish(self, state: State) -> Rankings:
        kept, lane, lanes = self.rows(state)
        gains = kept["gains"]
        weight = arrays.real(library(gains).isfinite(gains)) * kept.get("weight", 1)
        rows = by_lane(lane, lanes, weight, kept["scores"], gains)
        return Rankings([Ranking(Cuts.of(s, w, g), w, g) for w, s, g in rows], gains)


class Empirical(Strategy):
    """A strategy that is a function of each lane's `Ranking`."""

    def statistics(self, setting: Setting) -> Sequence[Statistic]:
        return (KeptGains(setting.reader, setting.pricing),)

    def value(self, pricing: Pricing, means: Values, rankings: Rankings) -> Array:
        return arrays.beside(list(map(self.of_ranking, rankings.lanes)), rankings.like)

    def of_ranking(self, ranking: Ranking) -> float:
        """The value for one lane."""
        raise NotImplementedError


class EmpiricalMaxProfit(Empirical):
    """The gain per row of the best threshold over acting on nobody, with each row's own costs.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are any real numbers.
    """

    def of_ranking(self, ranking: Ranking) -> float:
        return ranking.cuts.best().gain

    def rate(self, setting: Setting, cells: Cells, means: Values, rankings: Rankings) -> Any:
        return arrays.beside([lane.cuts.best().rate for lane in rankings.lanes], rankings.like)


class EmpiricalMinCost(EmpiricalMaxProfit):
    """The change in cost per row at the best threshold: `EmpiricalMaxProfit`, negated.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are any real numbers.
    """

    negated = True


@dataclass(frozen=True)
class AUEPC(Empirical):
    """The area under the expected profit curve, as a share of a perfect ranking's profit.

    The curve ends where a perfect ranking stops making a profit.

    Shapes:
        Labels (N, ...) are 0 or 1, and scores of that shape are any real numbers.

    Args:
        normalize: Whether to divide the area by the curve's length, instead of the number of rows.
    """

    normalize: bool = True

    def __post_init__(self) -> None:
        vars(self).update(normalize=naming.flag("normalize", self.normalize))

    def of_ranking(self, ranking: Ranking) -> float:
        cuts, weight, gain = ranking
        perfect = Cuts.of(gain, weight, gain)
        # The curve has a point per row. Whole weights count rows; others are only proportions.
        rows = len(weight)
        if (weight % 1 == 0).all():
            rows = int(min(cuts.weight[-1], max(rows, _MAX_POINTS)))
        top = np.linspace(0, cuts.weight[-1], rows + 1)[1:]
        possible = np.interp(top, perfect.weight, perfect.gain)
        profitable = possible > ROUNDING * perfect.gain.max()
        shares = np.interp(top[profitable], cuts.weight, cuts.gain) / possible[profitable]
        if len(shares) < 2:
            return float(shares.sum()) if self.normalize else 0.0
        area = shares.sum() - (shares[0] + shares[-1]) / 2  # by trapezoids
        return float(area / (len(shares) - 1 if self.normalize else rows))
