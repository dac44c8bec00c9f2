"""Plain functions of labels and scores, and the best cut of rows that a `Running` has seen."""

import math
from typing import Any

import numpy as np

from lightmeter import naming
from lightmeter.metrics.cost.algebra import parsing
from lightmeter.metrics.cost.base import BaseMetric
from lightmeter.metrics.cost.prebuilt import prebuilt
from lightmeter.metrics.cost.strategies.empirical import Rankings
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import HostArray
from lightmeter.metrics.running import Running
from lightmeter.metrics.statistics.cuts import Cut, Cuts


def classification_threshold(y_true: Any, y_score: Any, rate: float) -> float:
    """The score at or above which the share of rows is nearest to `rate`.

    Acting on nobody gives 1.0 if that is above every score, and otherwise inf.

    Args:
        y_true: Labels of 0 or 1, of shape (N,).
        y_score: Any real scores, of shape (N,).
        rate: The share of rows to act on, from 0 to 1.

    Example:
        >>> classification_threshold([1, 0, 1, 0], [0.9, 0.6, 0.4, 0.1], 0.5)
        0.6
    """
    cuts = _cuts(*_rows(y_true, y_score, both_classes=False))
    return math.nan if cuts is None else float(cuts.threshold_at(_share("rate", rate)))


def lift_score(y_true: Any, y_score: Any, *, fraction: float = 0.1) -> float:
    """The share of positives among the highest scores, over their share of all rows.

    Args:
        y_true: Labels of 0 or 1, of shape (N,). Both must occur.
        y_score: Any real scores, of shape (N,).
        fraction: The share of rows that count as the highest, from 0 to 1.
    """
    labels, scores = _rows(y_true, y_score)
    top = max(1, round(len(labels) * _share("fraction", fraction)))
    if (cuts := _cuts(labels, scores)) is None:
        return math.nan
    return float(np.interp(top, cuts.weight, cuts.gain) / top / labels.mean())


def cost_loss(y_true: Any, y_pred: Any, *, normalize: bool = False, **costs: Any) -> float:
    """The total cost of some decisions.

    Args:
        y_true: Labels of 0 or 1, of shape (N,). Both must occur.
        y_pred: Decisions of 0 or 1, of shape (N,). Other values are probabilities, which are acted
            on when above the threshold that the costs imply.
        normalize: Whether to give the mean per row instead.
        **costs: `tp_cost`, `fp_cost`, `fn_cost` and `tn_cost`, each one number or one per row.

    Example:
        >>> cost_loss([1, 1, 0], [1, 0, 1], fp_cost=1, fn_cost=5)
        6.0
    """
    labels, decisions = _decisions("cost_loss", y_true, y_pred, costs)
    mean: float = prebuilt("expected_cost_loss")(labels, decisions, **costs)
    return mean if normalize else mean * len(labels)


def savings_score(y_true: Any, y_pred: Any, *, baseline: Any = "zero_one", **costs: Any) -> float:
    """The share of a baseline's `cost_loss` that is saved.

    Args:
        y_true: Labels of 0 or 1, of shape (N,). Both must occur.
        y_pred: Decisions of 0 or 1, of shape (N,). Other values are probabilities, which are acted
            on when above the threshold that the costs imply.
        baseline: "zero" (act on nobody), "one" (on everybody), "zero_one" (the cheaper of those),
            or another model's predictions.
        **costs: `tp_cost`, `fp_cost`, `fn_cost` and `tn_cost`, each one number or one per row.
    """
    labels, decisions = _decisions("savings_score", y_true, y_pred, costs)
    if isinstance(baseline, str):
        naming.one_of("baseline", baseline, ("zero_one", "zero", "one"))
    else:
        _, baseline = _decisions("savings_score", y_true, baseline, costs)
    return float(prebuilt("expected_savings_score")(labels, decisions, baseline=baseline, **costs))


def least_cost_cuts(running: Running, *path: str) -> list[Cut]:
    """The cheapest cut of all the rows seen so far: one, or one per task; none without rows.

    Under `from_logits`, thresholds are probabilities.

    Args:
        running: It holds a metric whose strategy is `EmpiricalMaxProfit`, `EmpiricalMinCost` or
            `AUEPC`, which keep each row's own costs.
        *path: The keys that lead to that metric, if it is in a stack or a head.
    """
    (snapshot := running.snapshot().to(None)).check()
    summaries = snapshot.summaries(path)
    metric = next(each.metric for each in snapshot.plan.members if each.name == path)
    if not isinstance(metric, BaseMetric) or (
        summaries and not isinstance(summaries[-1], Rankings)
    ):
        raise TypeError(f"{metric!r} does not keep each row's costs. Use EmpiricalMaxProfit.")
    if not summaries:
        return []
    lanes = summaries[-1].lanes
    spoilt = np.broadcast_to(summaries[0].get("nans", 0), len(lanes))
    with arrays.quietly():
        cuts = [metric.reported(lane.cuts).best() for lane in lanes]
    undefined = Cut(math.nan, math.nan, math.nan)
    return [undefined if nans else cut for cut, nans in zip(cuts, spoilt, strict=True)]


def _rows(y_true: Any, y_score: Any, both_classes: bool = True) -> tuple[HostArray, HostArray]:
    labels, scores = (
        arrays.as_tensor(values).detach().cpu().double().numpy().squeeze()
        for values in (y_true, y_score)
    )
    if labels.shape != scores.shape or labels.ndim > 1:
        raise ValueError(
            f"Labels of shape {labels.shape} and scores of shape {scores.shape} do not match. "
            "Give one of each per row."
        )
    if not np.isin(labels, (0, 1)).all():
        raise ValueError(
            "y_true must hold only 0 and 1. Check that it is not swapped: it is first."
        )
    if both_classes and not 0 < labels.sum() < labels.size:
        raise ValueError("y_true must hold both classes.")
    return labels.reshape(-1), scores.reshape(-1)


def _cuts(labels: HostArray, scores: HostArray) -> Cuts | None:
    return None if np.isnan(scores).any() else Cuts.of(scores, np.ones(len(scores)), labels)


def _decisions(
    owner: str, y_true: Any, y_pred: Any, costs: dict[str, Any]
) -> tuple[HostArray, HostArray]:
    metric = prebuilt("expected_cost_loss")
    naming.refuse_unknown(owner, costs, sorted(metric.parameter_names))
    labels, scores = _rows(y_true, y_pred)
    if np.isin(scores, (0, 1)).all() or np.isnan(scores).any():
        return labels, scores
    return labels, scores > metric.optimal_threshold(labels, scores, **costs)


def _share(name: str, value: Any) -> float:
    if not 0 <= (share := parsing.number(name, value)) <= 1:
        raise ValueError(f"{name} is a share of the rows, from 0 to 1, not {value!r}.")
    return share
