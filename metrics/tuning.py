"""The threshold that serves an objective best."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightmeter import naming
from lightmeter.metrics.binary import BinaryMetric
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.snapshot import Name, Snapshot
from lightmeter.metrics.statistics import BinaryCounts, Census, KeptScores, State, Statistic
from lightmeter.metrics.statistics.cuts import ROUNDING, Cuts, by_lane


class KeptCuts(KeptScores):
    """Each lane's `Cuts`, whose gain is the weight of the positives above the cut."""

    def finish(self, state: State) -> list[Cuts]:  # type: ignore[override]
        kept, lane, lanes = self.rows(state)
        weight = arrays.real(kept["labels"] >= 0) * kept.get("weight", 1)
        rows = by_lane(lane, lanes, weight, kept["scores"], kept["labels"])
        return [Cuts.of(scores, weight, labels) for weight, scores, labels in rows]


class Labelled(Statistic):
    """How many `cells` each lane has, whatever their weights."""

    cellwise = True

    def from_batch(self, cells: Any) -> State:
        return {"cells": cells.by_lane(cells.counted)}


@dataclass(frozen=True)
class Objective:
    """The least cost, the best F-beta, or the strictest or laxest cut that meets a requirement."""

    name: str
    beta: float
    at_least: float

    @classmethod
    def parse(cls, name: str, beta: Any, at_least: Any) -> "Objective":
        """An objective from options as people type them."""
        name = naming.one_of("objective", name, ("f_beta", "f1", "cost", "recall", "precision"))
        if (at_least is None) == (name in ("recall", "precision")):
            raise ValueError(
                "at_least goes with the objectives recall and precision, and only them."
            )
        if name != "f_beta" and naming.number("beta", beta, 0) != 1:
            raise ValueError("beta goes only with the objective f_beta.")
        least = 0 if at_least is None else naming.number("at_least", at_least, 0, 1)
        return cls(name, naming.number("beta", beta, 0), least)

    @property
    def text(self) -> str:
        """What it aims at."""
        if self.name in ("recall", "precision"):
            return f"a {self.name} of at least {self.at_least:g}"
        return "the least cost" if self.name == "cost" else f"the best F{self.beta:g}"

    def fits(self, metric: Any) -> bool:
        """Whether a metric can say how the scores are read, and what they cost if that matters."""
        return isinstance(metric, BinaryMetric) and (
            self.name != "cost" or hasattr(metric, "gains")
        )

    def statistic(self, template: Any) -> Statistic:
        """What to gather, with scores read as `template` reads them."""
        found: Statistic = template.gains() if self.name == "cost" else KeptCuts(template.reader)
        return found

    def cuts(self, snapshot: Snapshot, head: Name, template: BinaryMetric) -> list[float]:
        """Per task, the point midway between two scores; NaN if there is none to prefer."""
        if (summary := snapshot.summary(head, self.statistic(template))) is None:
            return [math.nan] * (len(template.task_names) or 1)
        lanes = [lane.cuts for lane in summary.lanes] if self.name == "cost" else summary
        nans = snapshot.summary(head, Census(template.reader)).get("nans", 0)
        with arrays.quietly():
            return list(map(float, np.where(nans, math.nan, list(map(self._cut, lanes)))))

    def _cut(self, cuts: Cuts) -> float:
        if len(cuts.gain) == 1 or (self.name != "cost" and not cuts.gain[-1]):
            return math.nan
        at = self._best(cuts)
        if at in (0, len(cuts.gain) - 1):  # nobody, or everybody
            return -math.inf if at else math.inf
        above, below = map(float, cuts.threshold[at : at + 2])
        midway = (above + below) / 2
        return midway if np.float32(midway) < above else below  # Neighbours have nothing between.

    def _best(self, cuts: Cuts) -> int:
        hits, flagged, least = cuts.gain, cuts.weight, self.at_least - ROUNDING
        if self.name == "cost":
            return int(np.argmax(cuts.gain >= cuts.gain.max() - ROUNDING * np.ptp(cuts.gain)))
        if self.name == "recall":
            return int(np.argmax(hits >= least * hits[-1]))
        if self.name != "precision":
            return int(np.nanargmax(hits / (self.beta**2 * hits[-1] + flagged)))
        precision = np.nan_to_num(hits / flagged)
        if precision.max() < least:
            warnings.warn(
                f"No threshold reaches a precision of {self.at_least}. The most precise is used.",
                stacklevel=1,
            )
        return int(np.argmax(hits * (precision >= min(least, precision.max()))))


class Tuning(NamedTuple):
    """A head's tuned thresholds, one for each task, and how they were chosen."""

    cuts: list[float]
    from_logits: bool
    objective: Objective
    rows: float | None  # how many targets validation had, in the task with the fewest
    counts: BinaryCounts | None  # what a test gathers at them
