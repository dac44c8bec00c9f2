"""What a report adds to a pass: only what the monitor's metrics do not gather already."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightmeter import metrics as m
from lightmeter.callbacks.report import statistics as own
from lightmeter.metrics import statistics as shared
from lightmeter.metrics.core.cell_metric import CellMetric
from lightmeter.metrics.core.head import Head, Member
from lightmeter.metrics.core.probe import Probe
from lightmeter.metrics.probabilistic import ClassProbabilityMetric
from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.spectral import SpectralMetric
from lightmeter.metrics.statistics import Statistic

# Statistics that can stand in for each other, the exact ones first.
CURVES = (shared.KeptScores, shared.KeptClassScores, shared.BinnedScores)
PAIRS = (shared.PairCounts, own.FewPairCounts)


def probes(head: Head, from_logits: bool | None) -> Iterator[Member]:
    """The members to add. They use the metrics' own readers, so they refuse no further batch."""
    metrics = drawable(head)
    added: list[Statistic] = list(dict.fromkeys(filter(None, map(threshold_costs, metrics))))
    for statistic in _wanted(metrics, from_logits) if metrics else ():
        kind = type(statistic)
        kinds = next((each for each in (CURVES, PAIRS) if kind in each), (kind,))
        present = (*head.statistics.values(), *added)
        if not any(serves(each, kinds, statistic.reader) for each in present):
            added.append(statistic)
    for number, statistic in enumerate(added):
        yield Member(head.route, (*head.route, "report", str(number)), Probe(statistic))


def drawable(head: Head) -> list[CellMetric]:
    """The metrics that tell what kind of head it is. The charts follow the first."""
    metrics: list[Any] = [member.metric for member in head.members]
    kinds = (m.CategoricalMetric, m.BinaryMetric, m.RegressionMetric)
    found = [metric for kind in kinds for metric in metrics if isinstance(metric, kind)]
    return [metric for metric in found if not isinstance(metric, SpectralMetric)]


def serves(statistic: Statistic, kinds: Sequence[type], reader: Reader | None) -> bool:
    """Whether a statistic is of these kinds, and of the cells that `reader` reads."""
    is_soft = isinstance(statistic, shared.BinaryCounts) and statistic.threshold is None
    return type(statistic) in kinds and not is_soft and same_cells(statistic.reader, reader)


def same_cells(first: Reader | None, second: Reader | None) -> bool:
    """Whether two readers differ at most in what they check."""
    if first is None or second is None:
        return False
    return vars(first) | {"probabilities": None} == vars(second) | {"probabilities": None}


def declared_logits(metrics: Sequence[CellMetric]) -> bool | None:
    """Whether the metrics say that scores are logits, or probabilities; None if they do not say."""
    scoring = [
        each for each in metrics if isinstance(each, m.BinaryMetric | ClassProbabilityMetric)
    ]
    if any(metric.from_logits for metric in scoring):
        return True
    return False if any(metric.takes_probabilities for metric in scoring) else None


def threshold_costs(metric: CellMetric) -> own.ThresholdCosts | None:
    """The costs by threshold, for a cost metric that prices each row and reads probabilities."""
    from_logits = declared_logits([metric])
    if hasattr(metric, "matrix") and from_logits is not None:  # Its type would import SymPy.
        for statistic in metric.statistics():
            if hasattr(statistic, "pricing"):
                return own.ThresholdCosts(metric.reader, statistic.pricing, from_logits, statistic)
    return None


def _wanted(metrics: Sequence[CellMetric], from_logits: bool | None) -> Iterator[Statistic]:
    first, declared = metrics[0], declared_logits(metrics)
    if isinstance(first, m.CategoricalMetric):
        yield own.FewPairCounts(first.reader)
        yield own.ClassSample(first.reader, from_logits if declared is None else declared)
    elif isinstance(first, m.BinaryMetric) and declared is not None:
        yield shared.BinnedScores(
            first.reader, 1000 if len(first.task_names) < 20 else 100, declared
        )
        calibration = m.BinaryCalibrationError(from_logits=declared, bins=10).statistic()
        yield replace(calibration, reader=first.reader)
    bounds = own.BOUNDS if any(getattr(each, "bounded", False) for each in metrics) else ()
    for metric in metrics:  # The constant guess needs the targets as each metric reads them.
        if isinstance(metric, m.CategoricalMetric):
            yield shared.ClassCounts(metric.reader)
        elif isinstance(metric, m.BinaryMetric):
            yield shared.BinaryCounts(metric.reader, 0.5, bool(declared))
        else:
            yield from (shared.Moments(metric.reader), own.ValueSample(metric.reader, bounds))
