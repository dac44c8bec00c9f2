"""Means over the queries that have something relevant."""

from collections.abc import Callable
from dataclasses import dataclass

from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import State
from lightmeter.metrics.kernels.rankings import Ranking
from lightmeter.metrics.maths import Array
from lightmeter.metrics.statistics.sums import DefinedMean

_NUMBERS_PER_PLACE = 4


@dataclass(frozen=True)
class QueryMean(DefinedMean):
    """The mean of `score(ranking, k)`, which gives one or more values for each query.

    All of a head's share one ranking, as deep as the deepest. With `at_random`, every score is
    taken to be equal.
    """

    score: Callable[[Ranking, int | None], Array]
    k: int | None
    name: str | None = None  # in its key
    at_random: bool = False

    by_class = False
    cellwise = True

    def stored_key(self) -> Key:
        options = {"k": self.k, "at_random": self.at_random}
        return Key(self.name, options) if self.name else super().stored_key()

    def width(self, layout: Layout) -> int:
        return max(layout.classes, _NUMBERS_PER_PLACE * (self.places(layout) + 2))

    def places(self, layout: Layout) -> int:
        """How many places of a list it looks at."""
        return min(self.k or layout.classes, layout.classes)

    def values(self, cells: Cells) -> Array:
        """Each query's values, as a row."""
        peers = [each for own in cells.peers for each in own if isinstance(each, QueryMean)]
        depth, candidates = max(each.places(cells.layout) for each in peers), cells.candidates
        ranking = candidates.at_random(depth) if self.at_random else candidates.ranking(depth)
        values = self.score(ranking.first(self.k), self.k)
        return values[:, None] if values.ndim == 1 else values

    def from_batch(self, cells: Cells) -> State:
        return self.of_values(cells, self.values(cells), cells.candidates.relevant > 0)
