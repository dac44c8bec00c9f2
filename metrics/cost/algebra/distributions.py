"""Continuous distributions, with the arguments of `sympy.stats`, in closed form where there is one.

`moment` is plain arithmetic, so its arguments may be per row and on any device. The other methods
work on the host.
"""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import sympy
from scipy import special
from torch import Tensor

from lightmeter.metrics.cost.algebra.formula import Value, apply
from lightmeter.metrics.kernels.arrays import quietly
from lightmeter.metrics.kernels.protocol import HostArray

_TAIL = 1e-9  # Little beyond this share is seen by a numerical inverse.


class Distribution:
    """A distribution whose arguments are known."""

    requires: ClassVar[tuple[str, ...]] = ()  # conditions on the arguments

    def quantile(self, share: HostArray) -> HostArray:
        """The values below which these shares of the probability lie."""
        raise NotImplementedError

    def moment(self, k: int) -> Value:
        """E[X**k]."""
        raise NotImplementedError

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        """E[X**k; X <= x], for any x from -inf to inf."""
        raise NotImplementedError


@dataclass
class Uniform(Distribution):
    """Equally likely between two bounds."""

    low: Value
    high: Value
    requires = ("low < high",)

    def quantile(self, share: HostArray) -> HostArray:
        return self.low + (self.high - self.low) * share

    def moment(self, k: int) -> Value:
        return _sum_of_monomials(k, self.low, self.high) / (k + 1)

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        x = x.clip(self.low, self.high)
        return Uniform(self.low, x).moment(k) * (x - self.low) / (self.high - self.low)


@dataclass
class Triangular(Distribution):
    """A density that rises in a line to its mode, and falls in another."""

    low: Value
    high: Value
    mode: Value
    requires = ("low < high", "low <= mode <= high")

    def quantile(self, share: HostArray) -> HostArray:
        width, rise, fall = self.high - self.low, self.mode - self.low, self.high - self.mode
        rising = self.low + np.sqrt(share * width * rise)
        return np.where(
            share * width < rise, rising, self.high - np.sqrt((1 - share) * width * fall)
        )

    def moment(self, k: int) -> Value:
        return 2 * _sum_of_monomials(k, self.low, self.high, self.mode) / ((k + 1) * (k + 2))

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        def tail(end: float) -> HostArray:  # The mass between an end and x is a triangle too.
            area = (x - end) ** 2 / ((self.high - self.low) * abs(self.mode - end) or 1)
            return area * Triangular(end, x, x).moment(k)

        x = x.clip(self.low, self.high)
        rising = (x <= self.mode) & (self.mode > self.low)
        below = np.where(rising, tail(self.low), self.moment(k) - tail(self.high))
        return np.where(x > self.low, below, 0)


@dataclass
class Beta(Distribution):
    """A share between 0 and 1."""

    alpha: Value
    beta: Value
    requires = ("alpha > 0", "beta > 0")

    def quantile(self, share: HostArray) -> HostArray:
        return special.betaincinv(self.alpha, self.beta, share)

    def moment(self, k: int) -> Value:
        return math.prod((self.alpha + i) / (self.alpha + self.beta + i) for i in range(k))

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        return self.moment(k) * special.betainc(self.alpha + k, self.beta, x.clip(0, 1))


@dataclass
class Normal(Distribution):
    """The Gaussian, by mean and standard deviation."""

    mean: Value
    sd: Value
    requires = ("sd > 0",)

    def quantile(self, share: HostArray) -> HostArray:
        return self.mean + self.sd * special.ndtri(share)

    def moment(self, k: int) -> Value:
        return self._by_parts(k, 1.0, 0.0, 0.0)

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        z = ((x - self.mean) / self.sd).clip(-40, 40)
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return self._by_parts(k, special.ndtr(z), self.mean + self.sd * z, density)

    def _by_parts(self, k: int, mass: Value, x: Value, density: Value) -> Value:
        before, moment = 0.0, mass
        for i in range(k):
            edge = self.sd * x**i * density
            before, moment = moment, self.mean * moment + i * self.sd**2 * before - edge
        return moment


@dataclass
class LogNormal(Distribution):
    """The exponential of a Gaussian with this mean and standard deviation."""

    mean: Value
    sd: Value
    requires = ("sd > 0",)

    def quantile(self, share: HostArray) -> HostArray:
        return np.exp(Normal(self.mean, self.sd).quantile(share))

    def moment(self, k: int) -> Value:
        return apply("exp", k * self.mean + (k * self.sd) ** 2 / 2)

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        z = (np.log(x.clip(0)) - self.mean) / self.sd
        return self.moment(k) * special.ndtr(z - k * self.sd)


@dataclass
class Gamma(Distribution):
    """By shape and scale, not rate."""

    shape: Value
    scale: Value
    requires: ClassVar[tuple[str, ...]] = ("shape > 0", "scale > 0")

    def quantile(self, share: HostArray) -> HostArray:
        return self.scale * special.gammaincinv(self.shape, share)

    def moment(self, k: int) -> Value:
        return math.prod((self.shape + i) * self.scale for i in range(k))

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        return self.moment(k) * special.gammainc(self.shape + k, x.clip(0) / self.scale)


class Exponential(Gamma):
    """By rate."""

    requires = ("rate > 0",)

    def __init__(self, rate: Value) -> None:
        super().__init__(1.0, apply("pow", rate, -1.0))


class ChiSquared(Gamma):
    """By degrees of freedom."""

    requires = ("k > 0",)

    def __init__(self, k: Value) -> None:
        super().__init__(k / 2, 2.0)


@dataclass
class Weibull(Distribution):
    """By scale, then shape."""

    scale: Value
    shape: Value
    requires = ("scale > 0", "shape > 0")

    def quantile(self, share: HostArray) -> HostArray:
        return self.scale * (-np.log1p(-share)) ** (1 / self.shape)

    def moment(self, k: int) -> Value:
        order = 1 + k / self.shape
        gamma = order.lgamma().exp() if isinstance(order, Tensor) else special.gamma(order)
        return self.scale**k * gamma

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        reduced = (x.clip(0) / self.scale) ** self.shape
        return self.moment(k) * special.gammainc(1 + k / self.shape, reduced)


@dataclass
class Pareto(Distribution):
    """A power law above a minimum. Moments of order `shape` and higher are infinite."""

    minimum: Value
    shape: Value
    requires = ("minimum > 0", "shape > 0")

    def quantile(self, share: HostArray) -> HostArray:
        return self.minimum * (1 - share) ** (-1 / self.shape)

    def moment(self, k: int) -> Value:
        margin = apply("maximum", self.shape - k, 0.0)
        return apply("divide", self.shape * self.minimum**k, margin)

    def moment_below(self, k: int, x: HostArray) -> HostArray:
        return self.moment(k) * (1 - (self.minimum / x.clip(self.minimum)) ** (self.shape - k))


CLOSED_FORMS: dict[str, type[Distribution]] = {
    family.__name__: family for family in (*Distribution.__subclasses__(), *Gamma.__subclasses__())
}


@functools.lru_cache(maxsize=64)
def inverted(family: Any, *arguments: float) -> Any:
    """The quantile function of any other `sympy.stats` distribution, found from its density."""
    from scipy.stats.sampling import NumericalInversePolynomial  # slow to import, seldom needed

    exact = [sympy.Rational(argument) for argument in arguments]
    family.check(*exact)
    distribution, x = family(*exact), sympy.Dummy(real=True)
    density = sympy.lambdify(x, distribution.pdf(x), ["scipy", "numpy"])
    low, high = float(distribution.set.inf), float(distribution.set.sup)
    # The search starts where the density is highest, which is usually near one of the arguments.
    offsets = np.geomspace(1e-6, 1e9, 2000)
    probes = np.add.outer([0, *arguments], [*offsets, *-offsets]).ravel()
    probes = probes[(probes > low) & (probes < high)]
    with quietly():
        centre = probes[np.nan_to_num(density(probes), posinf=0).argmax()]
        source = SimpleNamespace(pdf=lambda at: float(np.nan_to_num(density(np.float64(at)))))
        quantile = NumericalInversePolynomial(source, center=centre, domain=(low, high)).ppf
    lowest, lower, upper, highest = quantile([_TAIL, 0.25, 0.75, 1 - _TAIL])
    if (highest - lowest) * _TAIL > 1e-4 * (upper - lower):
        raise ValueError(
            f"The tails of {distribution} are too heavy to integrate, and it may have no mean. "
            "Use Pareto or LogNormal, which are exact."
        )
    return quantile


def _sum_of_monomials(degree: int, first: Value, *others: Value) -> Value:
    if not others:
        return first**degree
    return sum(first**i * _sum_of_monomials(degree - i, *others) for i in range(degree + 1))
