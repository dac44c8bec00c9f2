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
from lightmeter.metrics.binary import DecisionMetric
from lightmeter.metrics.errors import RowError, row_error, scorer_of_rows
from lightmeter.metrics.maths import HostArray, mean_of_defined
from lightmeter.metrics.per_sample import PerSample
from lightmeter.metrics.snapshot import Name
from lightmeter.metrics.statistics.steps import count_steps

# A head is of the first that a metric has.
_KINDS = ("retrieval", "multiclass", "binary", "regression")
MAX_PLACES = 100  # of a list, in a chart
_CURVES = (s.KeptScores, s.KeptClassScores, s.BinnedScores)


class HeadResults:
    """One head's scores and summaries, over all ranks. `metrics` are those that have a `kind`."""

    def __init__(self, name: Name, results: Results) -> None:
        members = [member for member in results.members if member.head == name]
        self.every_metric = [member.metric for member in members]
        self.name, self.metrics, self.ids = name, by_kind(self.every_metric), results.ids.get(name)
        self.scores: dict[str, Score] = {
            "/".join(member.name[len(name) :]): results.scores[member.name] for member in members
        }
        self.summary = functools.cache(functools.partial(results.snapshot.summary, name))
        census = self.metrics and self.summary(s.Census(self.metrics[0].reader))
        self.nans = float(np.sum(census.get("nans", 0))) if census else 0.0  # their weight
        self.is_double = bool(census and census.get("doubles"))
        self.tuning = results.tunings.get(name)
        self.tuned = self.tuning.counts if self.tuning else None
        own = [each for each in decisions(self.metrics) if each != self.tuned]
        self.decisions = [*own, *filter(None, [self.tuned])]  # its counts at each cut-off
        self.is_decided = any(isinstance(each, DecisionMetric) for each in self.metrics)

    @classmethod
    def of(cls, results: Results) -> list["HeadResults"]:
        """Every head that saw a batch."""
        names = dict.fromkeys(member.head for member in results.members)
        return [cls(name, results) for name in names if name in results.snapshot.states]

    @functools.cached_property
    def class_counts(self) -> s.Counts | None:
        """For a multiclass head, each class's outcomes over all tasks."""
        if not self.metrics or self.metrics[0].kind != "multiclass" or self.nans:
            return None
        totals = self.summary(s.ClassCounts(self.metrics[0].reader))
        return totals and s.Counts(*(count.sum(0) for count in totals.counts))

    def guess(self, metric: Any) -> tuple[float, bool] | None:
        """The mean of `task_guesses`, and whether it is from a sample; None if it is undefined."""
        if (found := self.task_guesses(metric)) is None:
            return None
        weights = metric.task_names and metric.task_weights
        value = float(mean_of_defined(found[0], np.array(weights) if weights else None))
        return None if math.isnan(value) else (value, found[1])

    def task_guesses(self, metric: Any) -> tuple[HostArray, bool] | None:
        """What each task's best constant prediction would score, unless too little was gathered."""
        if metric not in self.metrics or not direction_of(metric):
            return None
        if metric.uses_soft_targets and self.summary(s.Census(metric.reader)).get("soft"):
            return None  # Only the largest classes were counted.
        summaries = list(map(self.summary, metric.overall.guess_statistics()))
        if not summaries or any(each is None for each in summaries):
            return None
        if not (guesses := metric.overall.guesses(*summaries)):
            return None
        best = (np.fmax if metric.direction is Direction.MAXIMIZE else np.fmin).reduce(guesses)
        is_sampled = isinstance(summaries[0], dict) and not summaries[0].get("is_whole", True)
        return best, is_sampled


def by_kind(metrics: Sequence[Any]) -> list[Any]:
    """The metrics that tell what kind of head it is. The charts follow the first."""
    return [each for kind in _KINDS for each in metrics if getattr(each, "kind", None) == kind]


def requests(metrics: Sequence[Any], from_logits: bool | str | None) -> Iterator[s.Statistic]:
    """All to gather for a head. It uses the metrics' own readers, so it refuses no batch."""
    errors = [error.statistic for error in row_errors(metrics, from_logits)]
    yield from errors
    yield from (s.ScoreRange(each.reader) for each in errors[1:])
    if metrics := by_kind(metrics):
        yield from filter(None, chart_statistics(metrics, from_logits).values())
        yield from (
            statistic for metric in metrics for statistic in metric.overall.guess_statistics()
        )


def row_errors(metrics: Sequence[Any], from_logits: bool | str | None) -> list[RowError]:
    """How to find a head's worst rows: both as of logits and of probabilities, if that is open."""
    if (first := next(iter(by_kind(metrics)), scorer_of_rows(metrics))) is None:
        return []
    if (logits := declared_logits(metrics)) is None and isinstance(from_logits, bool):
        logits = from_logits
    found = row_error(first, metrics, logits is not False)
    is_open = logits is None and found.from_logits is not None
    return [found, row_error(first, metrics, False)] if is_open else [found]


def chart_statistics(metrics: Sequence[Any], from_logits: bool | str | None) -> dict[str, Any]:
    """By its use, each statistic that the charts want; None where the scores do not allow it."""
    scorer = scorer_of_rows(metrics)
    rows = scorer and s.RowSample.of(*PerSample(scorer).statistics())
    return {"rows": rows} | _by_kind(metrics, from_logits, is_per_sample=bool(scorer))


def _by_kind(
    metrics: Sequence[Any], from_logits: bool | str | None, is_per_sample: bool
) -> dict[str, Any]:
    first, logits = metrics[0], declared_logits(metrics)
    reader = first.reader
    if first.kind == "retrieval":
        depth = max(each.k or MAX_PLACES for each in metrics if each.kind == "retrieval")
        depth = min(max(depth, 10), MAX_PLACES)
        return {
            "recall": first.recall_curve(depth, False),
            "guess": first.recall_curve(depth, True),
        }
    if first.kind == "regression":
        return {"sample": s.ValueSample(reader), "moments": s.Moments(reader)}
    curve, calibration = _own(metrics, *_CURVES), _own(metrics, s.Calibration)
    if first.kind == "multiclass":
        pairs = _own(metrics, s.PairCounts) or s.FewPairCounts(reader)
        logits_or_not = from_logits if logits is None else logits
        # The curves of a few pixels would say little about images.
        sample = s.ClassSample(reader, None if is_per_sample else logits_or_not)
        own = {"counts": s.ClassCounts(reader), "pairs": pairs, "sample": sample}
        return own | {"curve": curve, "calibration": calibration}
    if logits is not None:
        steps = s.SteppedScores(reader, count_steps(len(first.task_names)), logits)
        curve = _own(metrics, s.KeptScores) or steps
        tenths = BinaryCalibrationError(from_logits=logits, bins=10).statistic()
        calibration = calibration or replace(tenths, reader=reader)
    # The last, as for the tuner.
    priced = next(
        (m for m in metrics[::-1] if hasattr(m, "outcome_costs") and m.threshold_costs()), None
    )
    own = {
        "counts": next(iter(decisions(metrics)), None),
        "costs": priced and priced.threshold_costs(),
        "prices": priced and priced.outcome_costs(),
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

    own = [
        each
        for kind in kinds
        for m in metrics
        for each in m.overall.statistics()
        if type(each) is kind
    ]
    return next((each for each in own if cells(each) == cells(metrics[0])), None)
