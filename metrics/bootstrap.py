"""Confidence intervals for any built-in metric, by a bootstrap over weights.

A hash of each row's id puts it into one of `BUCKETS` buckets, which are gathered as groups. A
replicate weights each bucket by how often it is drawn from as many draws. So the data is read once,
memory does not grow with it, and the cells of one row, such as a sequence's tokens, stay together.
Two models that are tested on the same rows get the same buckets and draws: their replicates pair.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from lightmeter.metrics.engine.batch import CELL_KEYWORDS, ROW_KEYS
from lightmeter.metrics.engine.head import Arguments, Head, States
from lightmeter.metrics.kernels import arrays, sums
from lightmeter.metrics.kernels.hashing import ODD, mixed
from lightmeter.metrics.maths import HostArray, count_rows
from lightmeter.metrics.ranks import Ranks
from lightmeter.metrics.snapshot import Member, Name, Snapshot
from lightmeter.metrics.stacks import MetricLike, as_measure
from lightmeter.metrics.statistics import Fingerprint

BUCKETS = 256
REPLICATES = 1000
FEWEST_REPLICATES = 200  # for so many kept scores that more would take minutes
MAX_NUMBERS = 1 << 14  # in the state of one bucket
_KEPT_AT_ONCE, _KEPT_IN_ALL = 1 << 18, 1 << 25
_FEWEST_BUCKETS = 20  # that many rows must fill


class Replicates(NamedTuple):
    """A metric's value in each replicate, and a hash of the rows' ids, targets and weights."""

    values: HostArray
    rows: str
    size: int  # their number

    def interval(self, level: float) -> tuple[float, float]:
        """The percentile interval of those that are defined."""
        defined, tails = self.values[~np.isnan(self.values)], [(1 - level) / 2, (1 + level) / 2]
        low, high = np.quantile(defined if len(defined) else self.values, tails, method="nearest")
        return float(low), float(high)


class Bootstrap:
    """Confidence intervals for built-in metrics, by a percentile bootstrap over rows.

    Shapes:
        Each batch has the inputs and targets that `fn` takes, as for `Running`. Rows, on the first
        axis, are resampled whole.

    Args:
        fn: A metric, its name, a `MetricStack` or a `MultiHeadMetric`. Counts, plain functions and
            torchmetrics objects in it get no interval.
        seed: It decides the resampling. The same seed and rows give the same intervals.
        rank: This process's rank in a distributed run, so that its rows get ids of their own.

    Example:
        >>> import torch
        >>> from lightmeter.metrics import BinaryAccuracy
        >>> bootstrap = Bootstrap(BinaryAccuracy())
        >>> bootstrap.update(torch.arange(1000) < 900, torch.ones(1000))
        >>> [round(end, 2) for end in bootstrap.intervals()[()]]
        [0.88, 0.92]
    """

    def __init__(self, fn: MetricLike | list[Member], seed: int = 0, rank: int = 0) -> None:
        """`fn` may also be a list of members."""
        are_members = isinstance(fn, list) and all(isinstance(each, Member) for each in fn)
        members: Any = fn if are_members else as_measure(fn).members()
        members = [each for each in members if each.metric.has_lanes and not each.metric.is_count]
        extra = [(each.head, _fingerprint(each)) for each in members]
        self.snapshot = Snapshot.empty(members, BUCKETS, extra)
        self._salt, self._first_id = np.asarray(mixed(np.array([seed + 1]))).item(), rank << 40
        self._seen: dict[Name, int] = {}
        self._sizes: dict[Name, Any] = {}  # of the buckets, in rows

    def update(self, inputs: Any, targets: Any, *in_order: Any, **extras: Any) -> None:
        """Take in a batch. Unless the monitor gives their ids, rows are numbered as they come."""
        extras |= zip(CELL_KEYWORDS, in_order, strict=False)
        extras, keys = {k: v for k, v in extras.items() if v is not None}, {}
        for name, head in self.snapshot.plan.heads.items():
            if (own := head.select(inputs, targets, extras)) is not None:
                if name not in self._seen:
                    _refuse_if_too_large(head, own)
                keys[name] = self._keys(name, count_rows(own[1]), own[2].get(ROW_KEYS))
        buckets = {name: own & (BUCKETS - 1) for name, own in keys.items()}
        extras |= {"groups": _nested(buckets), ROW_KEYS: _nested(keys)}
        self.snapshot = self.snapshot.updated(inputs, targets, extras)
        for name, own in buckets.items():
            sizes = sums.sums_by_index(own, BUCKETS)
            earlier = self._sizes.get(name)
            self._sizes[name] = sizes if earlier is None else arrays.beside(earlier, sizes) + sizes

    def _keys(self, head: Name, rows: int, ids: Any) -> Any:
        start = self._seen.get(head, self._first_id)
        self._seen[head] = start + rows
        ids = np.arange(start, start + rows) if ids is None else arrays.as_array(ids)
        return mixed(ids * ODD + self._salt)

    def merge_ranks(self, ranks: Ranks) -> None:
        """Take in the other ranks' rows. All must call this."""
        (self.snapshot,) = ranks.merged([self.snapshot])
        every = ranks.gathered(arrays.to_host(self._sizes) if ranks.shard == ranks.rank else {})
        self._sizes = {k: sum(each.get(k, 0) for each in every) for own in every for k in own}

    def replicates(self) -> dict[Name, Replicates]:
        """Each metric's replicates, by the keys that lead to it."""
        (snapshot := self.snapshot.to(None)).check()
        found, sizes = {}, arrays.to_host(self._sizes)
        for name, states in snapshot.states.items():
            head = snapshot.plan.heads[name]
            if _shares_few_ids(head, sizes[name]):
                continue
            values = _replicates(snapshot, name, states, self._salt)
            for member in head.members:
                rows = int(snapshot.summary(name, _fingerprint(member))["hash"]) % 2**64
                found[member.name] = Replicates(
                    values[member.name], f"{rows:016x}", int(sizes[name].sum())
                )
        return found

    def intervals(self, level: float = 0.95) -> dict[Name, tuple[float, float]]:
        """Each metric's interval, by the keys that lead to it."""
        return {name: each.interval(level) for name, each in self.replicates().items()}


def _fingerprint(member: Member) -> Fingerprint:
    return Fingerprint(member.metric.overall.statistics()[0].reader)


def _shares_few_ids(head: Head, sizes: HostArray) -> bool:
    """Rows with one id are drawn together, and so few draws would give too narrow an interval."""
    filled, rows = int(np.count_nonzero(sizes)), int(sizes.sum())
    if is_few := filled < _FEWEST_BUCKETS and rows > 2 * filled + 1:
        warnings.warn(
            f"{head.prefix}There are no intervals, since {rows:,} rows have only about {filled} "
            "different `ids`. Give each row an id of its own, or return none.",
            stacklevel=1,
        )
    return is_few


def _replicates(snapshot: Snapshot, head: Name, states: States, salt: int) -> dict[Name, Any]:
    """Each member's value in every replicate."""
    kept = max(
        len(s["bins"]["lane"]) if "bins" in s else s["size"] if "chunks" in s else 1
        for s in states.values()
    )
    count = min(max(_KEPT_IN_ALL // max(kept, 1), FEWEST_REPLICATES), REPLICATES)
    # Not by NumPy's generators, which may give other numbers in another version.
    draws = np.arange(count * BUCKETS)
    drawn = draws - draws % BUCKETS + (mixed(draws * ODD + ~salt) & (BUCKETS - 1))
    weights = np.bincount(drawn, minlength=len(draws)).reshape(count, BUCKETS) * 1.0
    at_once, resample = (
        min(max(_KEPT_AT_ONCE // max(kept, 1), 1), BUCKETS),
        snapshot.resampler(head),
    )
    parts = [resample(weights[start : start + at_once]) for start in range(0, count, at_once)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _refuse_if_too_large(head: Head, own: Arguments) -> None:
    plain = Snapshot.empty(Member((), name, metric) for _, name, metric in head.members)
    try:
        states = plain.of_batch(*own)[0].states[()]
    except ValueError as error:
        raise ValueError(f"{head.prefix}{error}") from None
    for member in head.members:
        needed = [states[key] for key in plain.plan.heads[()].needs[member.name]]
        size = sum(math.prod(getattr(v, "shape", ())) for state in needed for v in state.values())
        if size > MAX_NUMBERS:
            raise ValueError(
                f"Intervals keep {BUCKETS} copies of each state, up to {MAX_NUMBERS} numbers, but "
                f"{member.label} has {size}. Measure it without."
            )


def _nested(by_head: dict[Name, Any]) -> Any:
    if () in by_head:
        return by_head[()]
    firsts = {name[0] for name in by_head}
    return {k: _nested({n[1:]: v for n, v in by_head.items() if n[0] == k}) for k in firsts}
