"""The chart of what each threshold would cost."""

import numpy as np
from scipy.special import expit

from lightmeter.callbacks.report import cutoffs
from lightmeter.callbacks.report.chart_data import MAX_CORNERS, chart
from lightmeter.callbacks.report.findings import Chart
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics.maths import HostArray
from lightmeter.metrics.statistics.steps import edges

_CROWDED = 3.5  # the logit of 0.97
_OUTCOMES = {"fp": "false alarm", "fn": "miss", "tp": "hit", "tn": "rightly passed"}


def cost_chart(head: HeadResults, costs: HostArray, prices: dict[str, float]) -> Chart:
    """The mean cost of a row against the threshold, with the default and tuned ones marked."""
    mean, logits = np.nanmean(costs, 0), edges(costs.shape[1] - 1)
    first = head.decisions[0] if head.decisions else None
    cuts = {"default": (first.threshold, first.from_logits)} if first else {}
    if head.tuning and not head.tuning.cuts[1:]:
        cuts["tuned"] = head.tuning.cuts[0], head.tuning.from_logits
    marks = {k: cutoffs.logit_of(c, own) for k, (c, own) in cuts.items() if isinstance(c, float)}
    marks = {name: logit for name, logit in marks.items() if np.isfinite(logit)}
    changes = np.flatnonzero(np.diff(mean))
    ends = [0, len(mean) - 1] if not len(changes) else [changes[0], changes[-1] + 1]
    cheapest = logits[ends[0] : ends[1] + 1][mean[ends[0] : ends[1] + 1] == mean.min()]
    # Probabilities would crowd what matters against an end of the axis.
    reach = max(map(abs, [abs(cheapest).min(), *marks.values()]))
    by_logit = reach > _CROWDED and len(changes)
    x, shown = expit(logits), slice(None)
    if by_logit:
        start, stop = np.searchsorted(logits, [-3 * reach, 3 * reach])
        x, shown = (
            logits,
            slice(max(ends[0] - 5, min(start, ends[1]), 0), min(ends[1] + 6, stop + 1)),
        )
    is_corner = np.r_[True, np.diff(mean[shown]) != 0] | np.r_[np.diff(mean[shown]) != 0, True]
    x, y = x[shown][is_corner], mean[shown][is_corner]
    kept = np.union1d(
        np.linspace(0, len(x) - 1, min(len(x), 3 * MAX_CORNERS)).astype(int), y.argmin()
    )
    places = [logit if by_logit else expit(logit) for logit in marks.values()]
    own = (f"{words} {prices[k]:.4g}" for k, words in _OUTCOMES.items() if abs(prices[k]) > 0)
    note = f"Mean costs: {', '.join(own) or 'none'}." + " The mean of the tasks." * (len(costs) > 1)
    axes = ["Threshold" + ", as a logit" * bool(by_logit), "Cost per row"]
    guides = [[place, 0.0, place, 1.0] for place in places]
    found = chart(
        "cost", "Cost against threshold", "lines", axes, [[x[kept], y[kept]]], {}, note, guides
    )
    priced = (each for each in head.scores.values() if hasattr(each.metric, "outcome_costs"))
    costs_at = {getattr(each.metric.strategy, "at", None): each.value for each in priced}
    found["guide_labels"] = [
        name + (f": {costs_at[cuts[name][0]]:.3g}" if cuts[name][0] in costs_at else "")
        for name in marks
    ]
    return found
