"""What stands at the first places of each query's list, when equal scores come in any order."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.kernels.arithmetic import ratio
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.top_k import picked, top_k


class Ranking(NamedTuple):
    """A row for each query and a column for each place. A lone column holds for all places."""

    gain: Array  # the expected one
    hit: Array  # the chance of a relevant candidate
    ideal: Array  # the gain in the best possible order
    tied: Array  # how many candidates have this place's score
    ahead: Array  # how many places before it have that score
    relevant: Array  # how many the query has
    candidates: Array

    def first(self, k: int | None) -> "Ranking":
        """Its first places alone."""
        is_all = k is None or k >= self.hit.shape[1]
        return self if is_all else Ranking(*(each[:, :k] for each in self))

    @property
    def place(self) -> Array:
        """1, 2, ..."""
        return arrays.real(arrays.arange(self.hit.shape[1], self.hit) + 1)

    @property
    def first_hit(self) -> Array:
        """The chance that the first relevant candidate stands at each place."""
        unless_earlier = ratio(self.hit * self.tied, self.tied - self.ahead).clip(0, 1)
        xp, none_yet = library(self.hit), library(self.hit).cumprod(1 - unless_earlier, 1)
        return unless_earlier * xp.concatenate([none_yet[:, :1] * 0 + 1, none_yet[:, :-1]], 1)


class Candidates:
    """Matrices of scores and gains, with a row for each query. Only those `present` are ranked."""

    def __init__(self, scores: Array, gains: Array, present: Array | None) -> None:
        self.count = arrays.real(arrays.full(len(scores), scores.shape[1], scores))[:, None]
        if present is not None:  # The absent come last, even after scores of -inf.
            own, flags = arrays.as_tensor(scores), arrays.as_tensor(present)
            lowest, step = torch.finfo(own.dtype).min, torch.finfo(own.dtype).eps
            own = own.clamp(min=lowest * (1 - step)).masked_fill_(own == -math.inf, lowest)
            own = own.where(flags, -math.inf)
            scores, self.count = arrays.beside(own, scores), _per_query(present)
            gains = sums.filled(gains, present) if arrays.is_floating(gains) else gains * present
        self.scores, self.gains = scores, gains
        self.is_binary = gains.dtype in (torch.bool, bool)
        self._is_relevant = gains if self.is_binary else gains > 0
        self.relevant = _per_query(self._is_relevant)
        self._rankings: dict[int, Ranking] = {}

    def ranking(self, k: int) -> Ranking:
        """The first `k` places, or as many as there are candidates."""
        k = min(k, self.scores.shape[1])
        deepest = max(self._rankings, default=0)
        if k > deepest:
            self._rankings[deepest := k] = self._ranked(k)
        return self._rankings[deepest].first(k)

    def at_random(self, k: int) -> Ranking:
        """The same, had all scores been equal."""
        found = self.ranking(k)
        is_taken, ahead = found.place <= self.count, found.place[None] - 1
        gain, hit = (ratio(n, self.count) * is_taken for n in (self._total_gain, self.relevant))
        return found._replace(gain=gain, hit=hit, tied=self.count, ahead=ahead)

    @cached_property
    def _total_gain(self) -> Array:
        return self.relevant if self.is_binary else _per_query(arrays.real(self.gains))

    def _ranked(self, k: int) -> Ranking:
        order = top_k(self.scores, k + 1)  # One more shows whether a tie goes on past the last.
        scores, gain = picked(self.scores, order), arrays.real(picked(self.gains, order[:, :k]))
        if self.is_binary:
            ideal = arrays.real(arrays.arange(k, gain) < self.relevant)
        else:
            ideal = arrays.real(picked(self.gains, top_k(self.gains, k)))
        falls, one = scores[:, 1:] != scores[:, :-1], self.count * 0 + 1
        own = one, gain, arrays.real(gain > 0)
        if checks.known_all(falls):
            return Ranking(*own[1:], ideal, one, one * 0, self.relevant, self.count)
        (tied, gain, hits), ahead = _sums_of_runs(falls[:, : k - 1], own)
        if k < self.scores.shape[1] and not checks.known_all(falls[:, k - 1]):
            last = scores[:, k - 1 : k]
            pairs = zip(self._sums_at(last), (tied, gain, hits), strict=True)
            tied, gain, hits = (library(gain).where(scores[:, :k] == last, *pair) for pair in pairs)
        return Ranking(gain / tied, hits / tied, ideal, tied, ahead, self.relevant, self.count)

    def _sums_at(self, score: Array) -> tuple[Array, Array, Array]:
        """For each query, the candidates that have its score, their gain, and the relevant ones."""
        is_at = self.scores == score
        hits = _per_query(is_at & self._is_relevant)
        gain = hits if self.is_binary else _per_query(arrays.real(self.gains * is_at))
        return _per_query(is_at), gain, hits


def _per_query(values: Array) -> Array:
    return arrays.real(sums.row_sums(values[..., None]))


def _sums_of_runs(falls: Array, values: tuple[Array, ...]) -> tuple[list[Array], Array]:
    """At each place, the sums over its run of equal scores; and how far into that run it is."""
    xp, shape = library(falls), values[-1].shape
    starts: Any = xp.concatenate([xp.ones_like(values[0], dtype=bool), falls], 1)
    run, size = starts.reshape(-1).cumsum(0) - 1, math.prod(shape)
    totals = [sums.sums_by_index(run, size, xp.broadcast_to(each, shape)) for each in values]
    ahead = arrays.arange(size, run) - (sums.sums_by_index(run, size).cumsum(0))[run]
    found = [total[run].reshape(shape) for total in totals]
    return found, ahead.reshape(shape) + found[0]
