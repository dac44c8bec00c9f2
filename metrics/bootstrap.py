"""Confidence intervals for any built-in metric, by a bootstrap over weights.

Each row falls at random into one of `BUCKETS` buckets, which are gathered as groups. A replicate
weights each bucket by how often it is drawn from as many draws. So the data is read once, memory
does not grow with it, and the cells of one row, such as a sequence's tokens, stay together.
"""

import math
from typing import Any

import numpy as np

from lightmeter.metrics.engine.batch import CELL_KEYWORDS
from lightmeter.metrics.engine.head import Arguments, Head, States
from lightmeter.metrics.maths import count_rows
from lightmeter.metrics.snapshot import Member, Name, Snapshot
from lightmeter.metrics.stacks import as_measure

BUCKETS = 256
REPLICATES = 1000
FEWEST_REPLICATES = 200  # for so many kept scores that more would take minutes
MAX_NUMBERS = 1 << 14  # in the state of one bucket
_KEPT_AT_ONCE, _KEPT_IN_ALL = 1 << 18, 1 << 25


class Bootstrap:
    """Percentile intervals for the built-in metrics in `fn`. It takes batches as `Running` does.

    >>> import torch
    >>> from lightmeter.metrics import BinaryAccuracy
    >>> bootstrap = Bootstrap(BinaryAccuracy())
    >>> bootstrap.update(torch.arange(1000) < 900, torch.ones(1000))
    >>> [round(end, 2) for end in bootstrap.intervals()[()]]
    [0.88, 0.92]
    """

    def __init__(self, fn: Any, seed: int = 0, rank: int = 0) -> None:
        """`fn` may also be a list of members."""
        are_members = isinstance(fn, list) and all(isinstance(each, Member) for each in fn)
        members = fn if are_members else as_measure(fn).members()
        members = [each for each in members if each.metric.has_lanes and not each.metric.is_count]
        self.snapshot = Snapshot.empty(members, groups=BUCKETS)
        self._seed, self._rank = seed, rank
        self._dealers: dict[Name, np.random.Generator] = {}

    def update(self, inputs: Any, targets: Any, *in_order: Any, **extras: Any) -> None:
        """Take in a batch."""
        extras |= zip(CELL_KEYWORDS, in_order, strict=False)
        extras, buckets = {k: v for k, v in extras.items() if v is not None}, {}
        for name, head in self.snapshot.plan.heads.items():
            if (own := head.select(inputs, targets, extras)) is not None:
                if name not in self._dealers:
                    _refuse_if_too_large(head, own)
                    self._dealers[name] = np.random.default_rng([self._seed, self._rank + 1])
                drawn = self._dealers[name].random(count_rows(own[1])) * BUCKETS
                buckets[name] = drawn.astype(np.int64)
        self.snapshot = self.snapshot.updated(
            inputs, targets, extras | {"groups": _nested(buckets)}
        )

    def intervals(self, level: float = 0.95) -> dict[Name, tuple[float, float]]:
        """Each metric's interval, by the keys that lead to it."""
        (snapshot := self.snapshot.to(None)).check()
        found, tails = {}, [(1 - level) / 2, (1 + level) / 2]
        for name, states in snapshot.states.items():
            for member, values in _replicates(snapshot, name, states, self._seed).items():
                defined = values[~np.isnan(values)]
                ends = np.quantile(defined if len(defined) else values, tails, method="nearest")
                found[member] = float(ends[0]), float(ends[1])
        return found


def _replicates(snapshot: Snapshot, head: Name, states: States, seed: int) -> dict[Name, Any]:
    """Each member's value in every replicate."""
    kept = max(
        len(s["bins"]["lane"]) if "bins" in s else s["size"] if "chunks" in s else 1
        for s in states.values()
    )
    count = min(max(_KEPT_IN_ALL // max(kept, 1), FEWEST_REPLICATES), REPLICATES)
    draws = np.random.default_rng([seed, 0]).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, count)
    at_once, resample = (
        min(max(_KEPT_AT_ONCE // max(kept, 1), 1), BUCKETS),
        snapshot.resampler(head),
    )
    parts = [resample(draws[start : start + at_once] * 1.0) for start in range(0, count, at_once)]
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
