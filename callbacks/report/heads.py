"""A head's results, and the statistics that a report adds to its metrics' own."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightmeter.callbacks.monitor.keys import Results, direction_of
from lightmeter.metrics import BinaryCalibrationError, Direction, Score
from lightmeter.metrics import statistics as s
from lightmeter.metrics.maths import mean_of_defined
from lightmeter.metrics.snapshot import Name

_KINDS = ("multiclass", "binary", "regression")  # A head is of the first that a metric has.
_CURVES = (s.KeptScores, s.KeptClassScores, s.BinnedScores)


class HeadResults:
    """One head's scores and summaries, over all ranks. `metrics` are those that have a `kind`."""

    def __init__(self, name: Name, results: Results) -> None:
        members = [member for member in results.members if member.head == name]
        self.name, self.metrics = name, by_kind([member.metric for member in members])
        self.scores: dict[str, Score] = {
            "/".join(member.name[len(name) :]): results.scores[member.name] for member in members
        }
        self.summary = functools.cache(functools.partial(results.snapshot.summary, name))
        census = self.metrics and self.summary(s.Census(self.metrics[0].reader))
        self.nans = float(np.sum(census.get("nans", 0))) if census else 0.0  # their weight

    @classmethod
    def of(cls, results: Results) -> list["HeadResults"]:
        """Every head that saw a batch."""
        names = dict.fromkeys(member.head for member in results.members)
        return [cls(name, results) for name in names if name in results.snapshot.states]

    def guess(self, metric: Any) -> tuple[float, bool] | None:
        """What the best constant prediction would score, and whether that is from a sample.

        Each task gets its own constant. None if it is undefined, or too little was gathered.
        """
        if metric not in self.metrics or not direction_of(metric):
            return None
        if metric.uses_soft_targets and self.summary(s.Census(metric.reader)).get("soft"):
            return None  # Only the largest classes were counted.
        summaries = list(map(self.summary, metric.guess_statistics()))
        if not summaries or any(each is None for each in summaries):
            return None
        if not (guesses := metric.guesses(*summaries)):
            return None
        best = (np.fmax if metric.direction is Direction.MAXIMIZE else np.fmin).reduce(guesses)
        weights = (
            np.array(metric.task_weights) if metric.task_names and metric.task_weights else None
        )
        value = float(mean_of_defined(best, weights))
        is_sampled = isinstance(summaries[0], dict) and not summaries[0].get("is_whole", True)
        return None if math.isnan(value) else (value, is_sampled)


def by_kind(metrics: Sequence[Any]) -> list[Any]:
    """The metrics that tell what kind of head it is. The charts follow the first."""
    return [each for kind in _KINDS for each in metrics if getattr(each, "kind", None) == kind]


def requests(metrics: Sequence[Any], from_logits: bool | str | None) -> Iterator[s.Statistic]:
    """All to gather for a head. It uses the metrics' own readers, so it refuses no batch."""
    if metrics := by_kind(metrics):
        yield from filter(None, chart_statistics(metrics, from_logits).values())
        yield from (statistic for metric in metrics for statistic in metric.guess_statistics())


def chart_statistics(metrics: Sequence[Any], from_logits: bool | str | None) -> dict[str, Any]:
    """By its use, each statistic that the charts want; None where the scores do not allow it."""
    first, logits = metrics[0], declared_logits(metrics)
    reader = first.reader
    if first.kind == "regression":
        return {"sample": s.ValueSample(reader), "moments": s.Moments(reader)}
    curve, calibration = _own(metrics, *_CURVES), _own(metrics, s.Calibration)
    if first.kind == "multiclass":
        pairs = _own(metrics, s.PairCounts) or s.FewPairCounts(reader)
        sample = s.ClassSample(reader, from_logits if logits is None else logits)
        own = {"counts": s.ClassCounts(reader), "pairs": pairs, "sample": sample}
        return own | {"curve": curve, "calibration": calibration}
    if logits is not None:
        curve = curve or s.BinnedScores(reader, 1000 if len(first.task_names) < 20 else 100, logits)
        tenths = BinaryCalibrationError(from_logits=logits, bins=10).statistic()
        calibration = calibration or replace(tenths, reader=reader)
    priced = (each.threshold_costs() for each in metrics if hasattr(each, "threshold_costs"))
    own = {
        "counts": next(iter(decisions(metrics)), None),
        "costs": next(filter(None, priced), None),
    }
    return own | {"curve": curve, "calibration": calibration}


def decisions(metrics: Sequence[Any]) -> list[s.BinaryCounts]:
    """A binary head's counts at each of its thresholds."""
    if not metrics or metrics[0].kind != "binary":
        return []
    own = [each for metric in metrics for each in metric.statistics()]
    counts = {
        e.threshold: e for e in own if isinstance(e, s.BinaryCounts) and e.threshold is not None
    }
    if not counts and (logits := declared_logits(metrics)) is not None:
        return [s.BinaryCounts(metrics[0].reader, 0.5, logits)]
    return list(counts.values())


def declared_logits(metrics: Sequence[Any]) -> bool | None:
    """Whether the metrics say that scores are logits, or probabilities; None if they do not say."""
    if any(getattr(metric, "from_logits", False) for metric in metrics):
        return True
    return False if any(getattr(each, "takes_probabilities", False) for each in metrics) else None


def _own(metrics: Sequence[Any], *kinds: type) -> Any:
    """A statistic that the metrics gather anyway, of the first one's cells."""

    def cells(statistic: Any) -> dict[str, Any]:
        return {**vars(statistic.reader), "probabilities": None, "from_logits": None}

    own = [each for kind in kinds for m in metrics for each in m.statistics() if type(each) is kind]
    return next((each for each in own if cells(each) == cells(metrics[0])), None)
