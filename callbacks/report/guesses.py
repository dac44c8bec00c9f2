"""What the best constant prediction would score, by asking the metric itself.

A constant's score depends only on how the targets are distributed, so a few weighted rows stand
for the data. Each task gets its own constant.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightmeter import metrics as m
from lightmeter.callbacks.monitor.keys import direction_of
from lightmeter.callbacks.report import probes
from lightmeter.callbacks.report.gathered import Gathered
from lightmeter.callbacks.report.statistics import BOUNDS, MAX_PAIRS, ValueSample
from lightmeter.metrics.arrays import Array
from lightmeter.metrics.core.cell_metric import CellMetric
from lightmeter.metrics.core.head import Census, Summaries
from lightmeter.metrics.maths import mean_of_defined, ratio
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.statistics import BinaryCounts, ClassCounts, Moments

_HALVINGS = 20


class Guess(NamedTuple):
    """A constant's score, and whether it comes from a sample of the rows."""

    value: float
    is_estimate: bool = False


def best_guess(metric: m.Metric, head: Gathered) -> Guess | None:
    """None if the metric is undefined for a constant, or the pass gathered too little to tell."""
    if not isinstance(metric, CellMetric) or metric not in head.metrics or not direction_of(metric):
        return None
    is_estimate = False
    if hasattr(metric, "strategy"):
        candidates = _costs(metric, head)
    elif isinstance(metric, m.RegressionMetric):
        candidates, is_estimate = _values(metric, head)
    elif any(each.keywords != () for each in metric.statistics()):
        return None  # A user's metric that reads more than the targets.
    elif isinstance(metric, m.CategoricalMetric):
        candidates = _classes(metric, head)
    else:
        candidates = _decisions(metric, head)
    if not candidates:
        return None
    best = (np.fmax if metric.direction is m.Direction.MAXIMIZE else np.fmin).reduce(candidates)
    weights = np.array(metric.task_weights) if metric.task_names and metric.task_weights else None
    value = float(mean_of_defined(best, weights))
    return None if math.isnan(value) else Guess(value, is_estimate)


def _scorer(
    metric: CellMetric, targets: Array, weight: Array, options: dict[str, Any], **extras: Array
) -> Callable[[Array], Array]:
    """From a constant per task to the metric per task, on rows with a column per task."""
    twin = copy.copy(metric)
    vars(twin).update(task_weights=None, from_logits=False, **options)
    (head,) = twin.plan.heads
    targets = np.broadcast_to(targets, weight.shape)

    def score(constant: Array) -> Array:
        inputs = np.broadcast_to(constant, (len(weight), *constant.shape))
        states = head.summarise(Batch(inputs, targets, {"sample_weight": weight, **extras}))
        return twin.by_lane(*Summaries(head, states)(head.needs[0]) or ())

    return score


def _decisions(metric: CellMetric, head: Gathered) -> list[Array]:
    """Always no, always yes, and always the share of positives."""
    if (counts := head.find(BinaryCounts, metric.reader)) is None:
        return []
    weight = np.stack([counts.tn + counts.fp, counts.tp + counts.fn])
    score = _scorer(metric, np.arange(2)[:, None], weight, {})
    share = ratio(weight[1], weight.sum(0))
    return [score(constant) for constant in (0 * share, 0 * share + 1, share)]


def _classes(metric: m.CategoricalMetric, head: Gathered) -> list[Array]:
    """Always the commonest class or the rarest; or for scores, always the classes' shares."""
    if (totals := head.find(ClassCounts, metric.reader)) is None:
        return []
    weight = totals.labelled
    classes, shares = weight.shape[1], ratio(weight, weight.sum(1)[:, None])
    if isinstance(metric, m.CategoricalCrossEntropy):  # in closed form, for whole vocabularies
        entropy = -np.nansum(shares * np.log(shares), 1)
        return [metric.by_lane({"support": weight.sum(1)}, entropy)]
    options = {"class_dim": -1, "num_classes": classes}
    score = _scorer(metric, np.arange(classes)[:, None], weight.T, options)
    counts_labels = all(isinstance(each, ClassCounts) for each in metric.statistics())
    if not (counts_labels or isinstance(metric, m.CategoricalAccuracy)):
        return [score(shares)] if weight.size * classes <= MAX_PAIRS else []
    return [score(weight.argmax(1)), score(np.where(weight > 0, weight, np.inf).argmin(1))]


def _values(metric: CellMetric, head: Gathered) -> tuple[list[Array], bool]:
    """The mean for squared errors, and a search for the others."""
    is_squared = isinstance(metric, m.MSE | m.R2Score | m.ExplainedVariance)
    if is_squared and not getattr(metric, "bounded", False):
        if (moments := head.find(Moments, metric.reader)) is None:
            return [], False
        spread = np.sqrt(ratio(moments.yy, moments.weight).clip(0))
        targets = np.stack([moments.y - spread, moments.y + spread])
        return [_scorer(metric, targets, np.stack([moments.weight] * 2), {})(moments.y)], False
    sample = head.find(ValueSample, metric.reader)
    if (
        sample is None
        or not sample["weight"].any()
        or not isinstance(metric, m.MSE | m.MAE | m.MAPE)
    ):
        return [], False
    targets, bounds = sample["targets"], {name: sample[name] for name in BOUNDS if name in sample}
    score = _scorer(metric, targets, sample["weight"], {}, **bounds)
    low, high = targets.min(0), targets.max(0)
    for _ in range(_HALVINGS):  # These errors are convex in the constant.
        left, right = low + 0.49 * (high - low), low + 0.51 * (high - low)
        falls = score(right) < score(left)
        low, high = np.where(falls, left, low), np.where(falls, high, right)
    # Absolute errors are least at one of the targets.
    nearest = np.take_along_axis(targets, abs(targets - low).argmin(0)[None], 0)[0]
    return [score(low), score(nearest)], not sample["is_whole"]


def _costs(metric: CellMetric, head: Gathered) -> list[Array]:
    """Acting on everybody and on nobody, for the strategies that are formulas of the mean cost."""
    statistic: Any = probes.threshold_costs(metric)
    costs = head.summary(statistic)
    if costs is None or getattr(statistic.priced, "logarithmic", True):
        return []
    census = {"support": head.find(Census, metric.reader)["support"]}
    means, _, *rest = map(head.summary, metric.statistics())
    return [metric.by_lane(census, means, costs[:, end], *rest) for end in (0, -1)]
