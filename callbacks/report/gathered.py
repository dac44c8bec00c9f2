"""What a pass gathered for each head, whoever asked for it."""

from typing import Any

from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.report import probes
from lightmeter.metrics import Score, arrays
from lightmeter.metrics.core.head import Census, Head, States, Summaries
from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.statistics import Statistic


class Gathered:
    """One head's scores and summaries, over all ranks."""

    def __init__(self, head: Head, states: States, results: Results) -> None:
        self.route = head.route
        self.metrics = probes.drawable(head)
        self.scores: dict[str, Score] = {
            "/".join(path[len(route) :]): results.scores[path]
            for route, path, _ in head.members
            if path in results.scores
        }
        self._names = {each: name for name, each in head.statistics.items() if name in states}
        self._summaries = Summaries(head, arrays.map_arrays(arrays.with_lanes, states))

    @classmethod
    def of(cls, results: Results) -> list["Gathered"]:
        """Every head that saw a batch."""
        running = results.meter.metrics
        pairs = zip(running.plan.heads, running.host_states(), strict=True)
        return [cls(head, states, results) for head, states in pairs if states]

    def summary(self, statistic: Statistic | None) -> Any:
        """The summary of this very statistic; None if it was not gathered."""
        found = statistic in self._names and self._summaries([self._names[statistic]])
        return found[0] if found else None

    def statistic(self, kinds: Any, reader: Reader | None = None) -> Any:
        """A statistic of these kinds and cells, by default the first metric's; or None."""
        reader = reader or self.metrics[0].reader
        for kind in kinds if isinstance(kinds, tuple) else [kinds]:
            for statistic in self._names:
                if probes.serves(statistic, [kind], reader):
                    return statistic
        return None

    def find(self, kinds: Any, reader: Reader | None = None) -> Any:
        """The summary of such a statistic, or None."""
        return self.summary(self.statistic(kinds, reader))

    @property
    def nans(self) -> float:
        """The weight of the NaN predictions."""
        census = self.find(Census) if self.metrics else None
        return float(census["nans"].sum()) if census and "nans" in census else 0.0
