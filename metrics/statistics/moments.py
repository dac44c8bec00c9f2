"""Centred co-moments of inputs and targets, which a large mean cannot cancel."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.sums import sums_narrowly
from lightmeter.metrics.maths import clipped, ratio, sigmoid


class CoMoments(NamedTuple):
    """Per lane, with x the inputs and y the targets: their means, and centred products."""

    weight: Array
    x: Array
    y: Array
    xx: Array
    yy: Array
    xy: Array

    @property
    def ee(self) -> Array:
        """The centred sum of squared errors."""
        return clipped(self.xx - 2 * self.xy + self.yy, 0)


@dataclass(frozen=True)
class Moments(Statistic):
    """`CoMoments`, of the inputs as they are or after a "sigmoid" or "tanh"."""

    transform: str | None = None

    cellwise = True

    def stored_key(self) -> Key:
        return Key("moments", {"transform": self.transform})

    @property
    def shows_non_finite(self) -> bool:  # type: ignore[override]
        return self.transform is None

    def from_batch(self, cells: Cells) -> State:
        inputs = cells.inputs
        if self.transform:
            inputs = arrays.real(inputs)
            inputs = cells.cleaned(
                sigmoid(inputs) if self.transform == "sigmoid" else library(inputs).tanh(inputs)
            )
        return _co_moments(cells, inputs, cells.targets)._asdict()

    def merge(self, first: State, second: State) -> State:
        a, b = CoMoments(**first), CoMoments(**second)
        weight, dx, dy = a.weight + b.weight, b.x - a.x, b.y - a.y
        share = b.weight / (weight + (weight == 0))
        between = a.weight * share
        parts = zip(a[3:], b[3:], _products(dx, dy), strict=True)
        products = [one + other + between * apart for one, other, apart in parts]
        return CoMoments(weight, a.x + dx * share, a.y + dy * share, *products)._asdict()

    def reweighted(self, state: State, weights: Array) -> State:
        groups = CoMoments(**{k: v.reshape(weights.shape[1], -1) for k, v in state.items()})
        heaviest = groups.weight.argmax(0), range(groups.weight.shape[1])
        x_pivot, y_pivot = groups.x[heaviest], groups.y[heaviest]
        x, y = groups.x - x_pivot, groups.y - y_pivot
        weight = weights @ groups.weight
        dx, dy = (ratio(weights @ (groups.weight * each), weight) for each in (x, y))
        parts = zip(groups[3:], _products(x, y), _products(dx, dy), strict=True)
        products = [weights @ (own + groups.weight * far) - weight * p for own, far, p in parts]
        mixed = CoMoments(weight, x_pivot + dx, y_pivot + dy, *products)
        return {name: lanes.reshape(-1) for name, lanes in mixed._asdict().items()}

    def finish(self, state: State) -> CoMoments:
        return CoMoments(**state)


def _co_moments(cells: Cells, inputs: Array, targets: Array) -> CoMoments:
    (x_pivot, x), (y_pivot, y) = cells.centred(inputs, targets)
    weight, sx, sy = arrays.real(cells.support), cells.total(x), cells.total(y)
    divisor = weight + (weight == 0)
    dx, dy = sx / divisor, sy / divisor
    xx, yy, xy = cells.total(x, x), cells.total(y, y), cells.total(x, y)
    found = CoMoments(weight, x_pivot + dx, y_pivot + dy, xx - sx * dx, yy - sy * dy, xy - sx * dy)
    # Centring magnifies the rounding of sums in float32, and so does R², by their size over yy.
    if (sums_narrowly(x) or sums_narrowly(y)) and not (
        xx <= 1.25 * found.xx and xx + 2 * abs(xy) + yy <= 5.5 * found.yy < math.inf
    ):
        return _co_moments(cells, arrays.real(inputs), arrays.real(targets))
    return found


def _products(x: Array, y: Array) -> tuple[Array, ...]:
    return x * x, y * y, x * y
