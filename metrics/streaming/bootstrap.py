"""Confidence intervals for any built-in metric, by a bootstrap over weights.

Each row falls at random into one of `BUCKETS` buckets, which are gathered as groups. A replicate
weights each bucket by how often it is drawn from as many draws. So the data is read once, memory
does not grow with it, and the cells of one row, such as a sequence's tokens, stay together.
"""

import math
from typing import Any

import numpy as np

from lightmeter.metrics import arrays
from lightmeter.metrics.core.cell_metric import CellMetric
from lightmeter.metrics.core.collections import as_measure
from lightmeter.metrics.core.head import Head, Path, States
from lightmeter.metrics.core.probe import Members
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.statistics import Kept
from lightmeter.metrics.statistics.foreign import count_rows
from lightmeter.metrics.streaming.running import Running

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
        members = [
            member
            for member in as_measure(fn).members()
            if isinstance(member.metric, CellMetric) and not member.metric.is_count
        ]
        self.running = Running(Members(members), groups=BUCKETS)
        self._seed = seed
        self._unchecked = list(self.running.plan.heads)
        self._dealers = {
            head.route: np.random.default_rng([seed, rank + 1]) for head in self._unchecked
        }

    def update(self, inputs: Any, targets: Any, **extras: Any) -> None:
        """Take in a batch."""
        plan, buckets = self.running.plan, {}
        extras = {k: v for k, v in extras.items() if plan.takes_any_keyword or k in plan.keywords}
        extras = {k: v for k, v in extras.items() if v is not None}
        for head in plan.heads:
            if (own := head.select(inputs, targets, extras)) is not None:
                batch = Batch(*own)
                if head in self._unchecked:
                    _refuse_if_too_large(head, batch)
                    self._unchecked.remove(head)
                drawn = self._dealers[head.route].random(count_rows(batch.targets)) * BUCKETS
                buckets[head.route] = drawn.astype(np.int64)
        if plan.heads:
            self.running.update(inputs, targets, **extras | {"groups": _nested(buckets)})

    def intervals(self, level: float = 0.95) -> dict[Path, tuple[float, float]]:
        """Each metric's interval, by the keys that lead to it."""
        found = {}
        for head, states in zip(self.running.plan.heads, self.running.host_states(), strict=True):
            if states:
                for path, values in _replicates(head, states, self._seed).items():
                    defined = values[~np.isnan(values)]
                    tails = [(1 - level) / 2, (1 + level) / 2]
                    ends = np.quantile(defined, tails, method="nearest") if len(defined) else None
                    low, high = (math.nan, math.nan) if ends is None else ends.tolist()
                    found[path] = low, high
        return found


def _replicates(head: Head, states: States, seed: int) -> dict[Path, Any]:
    """Each member's value in every replicate. Replicates take the place of the groups."""
    names = {name for needs in head.grouped_needs for name in needs}
    kept = max(states[n]["size"] if isinstance(head.statistics[n], Kept) else 1 for n in names)
    count = min(max(_KEPT_IN_ALL // max(kept, 1), FEWEST_REPLICATES), REPLICATES)
    draws = np.random.default_rng([seed, 0]).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, count)
    values: dict[Path, list[Any]] = {member.path: [] for member in head.members}
    at_once = min(max(_KEPT_AT_ONCE // max(kept, 1), 1), BUCKETS)
    with arrays.quietly():
        resamplers = {name: head.statistics[name].resampler(states[name]) for name in names}
        for start in range(0, count, at_once):
            weights = draws[start : start + at_once].astype(np.float64)
            summaries = {name: resample(weights) for name, resample in resamplers.items()}
            for (_, path, metric), needs in zip(head.members, head.grouped_needs, strict=True):
                assert isinstance(metric, CellMetric)
                values[path].append(metric.by_group(*map(summaries.__getitem__, needs)))
    return {path: np.concatenate(parts) for path, parts in values.items()}


def _refuse_if_too_large(head: Head, batch: Batch) -> None:
    plain = Head(head.members, groups=None)
    states = plain.summarise(batch)
    for member, needs in zip(plain.members, plain.needs, strict=True):
        size = sum(math.prod(getattr(v, "shape", ())) for n in needs for v in states[n].values())
        if size > MAX_NUMBERS:
            raise ValueError(
                f"Intervals keep {BUCKETS} copies of each state, up to {MAX_NUMBERS} numbers, but "
                f"{member.name} has {size}. Measure it without."
            )


def _nested(by_route: dict[Path, Any]) -> Any:
    if () in by_route:
        return by_route[()]
    firsts = {route[0] for route in by_route}
    return {k: _nested({r[1:]: v for r, v in by_route.items() if r[0] == k}) for k in firsts}
