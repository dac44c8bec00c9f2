"""Ways for other code to have more gathered in a `Running`'s one pass."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from lightmeter.metrics.core.head import Member
from lightmeter.metrics.core.metric import Measure, Metric
from lightmeter.metrics.statistics.base import Statistic


class Probe(Metric):
    """A member with no value, that only has a statistic gathered: see `Running.summaries`."""

    def __init__(self, statistic: Statistic) -> None:
        self._statistic = statistic

    def statistic(self) -> Statistic:
        return self._statistic

    def formula(self, summary: Any) -> float:
        return math.nan


class Members(Measure):
    """Any members, each with its own route and path."""

    def __init__(self, members: Iterable[Member]) -> None:
        self._members = list(members)

    def members(self) -> Iterator[Member]:
        return iter(self._members)
