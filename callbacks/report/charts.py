"""Which charts fit a head, each cut down to the few points that will be drawn."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightmeter.callbacks.report import cutoffs
from lightmeter.callbacks.report.chart_data import MAX_CORNERS, MAX_LINES, chart, short_labels
from lightmeter.callbacks.report.cost_chart import cost_chart
from lightmeter.callbacks.report.findings import Chart, printable
from lightmeter.callbacks.report.heads import HeadResults, chart_statistics
from lightmeter.callbacks.report.tables import names_for
from lightmeter.metrics import BinaryAUROC, Direction
from lightmeter.metrics.errors import scorer_of_rows
from lightmeter.metrics.maths import Array, HostArray, mean_of_defined, ratio
from lightmeter.metrics.statistics import Curve, KeptClassScores, State
from lightmeter.metrics.statistics.sums import bin_of

MAX_GRID = 20  # classes
MAX_BARS, MAX_SCATTERS, MAX_DOTS = 15, 4, 400
_BINS = 10
_DIAGONAL = [[0.0, 0.0, 1.0, 1.0]]


def charts(
    head: HeadResults, classes: Sequence[str] | None, from_logits: bool | str | None
) -> list[Chart]:
    """A head's charts, the most telling first. NaN predictions would make them lie."""
    if not head.metrics or head.nans or not any(each.support for each in head.scores.values()):
        return []
    statistics = chart_statistics(head.metrics, from_logits)
    found = {use: each and head.summary(each) for use, each in statistics.items()}
    bins = getattr(statistics.get("curve"), "bins", None)
    found["rounding"] = f"Scores rounded to {bins:,} steps." if bins else ""
    draw = {"binary": _of_decisions, "multiclass": _of_classes, "regression": _of_values}
    own = draw.get(head.metrics[0].kind, _of_queries)(head, classes, found)
    return [*(_of_rows(head, classes, found["rows"]) if found["rows"] else ()), *own]


def _of_rows(head: HeadResults, classes: Any, sample: State) -> Iterator[Chart]:
    """How the rows' scores are spread, and the classes' mean scores."""
    metric = scorer_of_rows(head.metrics)
    name, score = next(each for each in head.scores.items() if each[1].metric is metric)
    name, rows = short_labels({0: name})[0], "Queries" if metric.kind == "retrieval" else "Rows"
    is_drawn = (sample["weight"] > 0) & np.isfinite(sample["inputs"])
    if len(values := sample["inputs"][is_drawn]):
        is_share = metric.kind != "regression" and values.min() >= 0 and values.max() <= 1 + 1e-9
        values, span = (values.clip(0, 1), (0, 1)) if is_share else (values.astype("f4"), None)
        counts, edges = np.histogram(
            values.astype(float), 20, span, weights=sample["weight"][is_drawn]
        )
        note = "Dashed: the mean." * bool(np.isfinite(score.value)) + (
            "" if sample["is_whole"] else f" A sample of {len(values):,}."
        )
        mean = [[score.value, 0, score.value, 1]] if np.isfinite(score.value) else []
        title = f"{rows} by score"
        yield chart("rows", title, "histogram", [name, rows], [[edges], [counts]], {}, note, mean)
    if score.by_class:
        sign = 1 if metric.direction is Direction.MAXIMIZE else -1
        shown, note = _weakest(sign * np.array(score.by_class), MAX_BARS, "classes")
        shown.sort(key=lambda at: sign * score.by_class[at])
        names, bars = names_for(classes, len(score.by_class)), [score.by_class[at] for at in shown]
        named = {at: names[at] for at in shown}
        yield chart("classes", "Classes by score", "bars", [name, "Class"], [[bars]], named, note)


def _of_queries(head: HeadResults, classes: Any, found: dict[str, Any]) -> Iterator[Chart]:
    model, guess = (mean_of_defined(found[use].values.T) for use in ("recall", "guess"))
    if count := np.count_nonzero(np.diff(guess, prepend=0) > 0):  # The longest list may end sooner.
        data = [[np.arange(count) + 1, line[:count]] for line in (model, guess)]
        names = {0: "the model", 1: "a random order"}
        yield chart("recall", "Recall at k", "lines", ["k", "Recall"], data, names, "")


def _of_decisions(head: HeadResults, classes: Any, found: dict[str, Any]) -> Iterator[Chart]:
    tasks = head.metrics[0].task_names
    names = classes if classes and len(classes) == 2 else ["negative", "positive"]
    for statistic in dict.fromkeys(filter(None, [*head.decisions[:1], head.tuned])):
        tp, fp, fn, tn = (count.sum() for count in head.summary(statistic))
        note = f"At {cutoffs.place(head, statistic)}." + " All tasks." * bool(tasks)
        matrix = _matrix(np.array([[tn, fp], [fn, tp]]), names, note)
        if statistic == head.tuned:
            matrix["name"], matrix["title"] = "tuned_confusion", "Confusion at the tuned cut-off"
        yield matrix
    if found["costs"] is not None:
        yield cost_chart(head, found["costs"], found["prices"])
    if found["curve"]:
        yield from _curves(found["curve"], tasks, found["rounding"])
    if found["calibration"]:
        yield _calibration(found["calibration"], ["Predicted probability", "Share positive"], "")


def _of_classes(head: HeadResults, classes: Any, found: dict[str, Any]) -> Iterator[Chart]:
    sample, pairs = found["sample"], found["pairs"]
    names = names_for(classes, found["counts"].tp.shape[1])
    weight, labels, sampled = sample["weight"], sample["labels"], _sampling(sample)
    if pairs is None:
        yield from _confused(labels * len(names) + sample["predicted"], weight, names, sampled)
    elif len(names) > MAX_GRID:
        cells = np.flatnonzero(pairs := pairs.sum(0))
        yield from _confused(cells, pairs.ravel()[cells], names, "")
    else:
        yield _matrix(pairs.sum(0), names, "")
    tasks = head.metrics[0].task_names
    lanes = [f"{task}: {name}" for task in tasks for name in names] if tasks else names
    if found["curve"]:
        yield from _curves(found["curve"], lanes, found["rounding"])
    elif "scores" in sample:
        kept = {"scores": sample["scores"], "labels": labels, "weight": weight}
        curve = KeptClassScores(head.metrics[0].reader).finish({"chunks": [kept]})
        yield from _curves(curve, lanes, sampled)
    axes = ["Confidence in the predicted class", "Share right"]
    if bins := found["calibration"]:
        yield _calibration(bins, axes, "")
    elif "confidence" in sample:
        index = bin_of(sample["confidence"], _BINS).ravel()
        parts = {
            "weight": 1,
            "true": labels == sample["predicted"],
            "confidence": sample["confidence"],
        }
        bins = {k: np.bincount(index, (weight * v).ravel(), _BINS)[None] for k, v in parts.items()}
        yield _calibration(bins, axes, sampled)


def _of_values(head: HeadResults, classes: Any, found: dict[str, Any]) -> Iterator[Chart]:
    sample, moments, tasks = found["sample"], found["moments"], head.metrics[0].task_names
    squares = (sample["weight"] * (sample["inputs"] - sample["targets"]) ** 2).sum(0)
    explained = -ratio(ratio(squares, sample["weight"].sum(0), np.nan), moments.yy / moments.weight)
    lanes, which = _weakest(explained, MAX_SCATTERS, "tasks")
    for lane in sorted(lanes, key=lambda lane: explained[lane]):
        inputs, targets = sample["inputs"][:, lane], sample["targets"][:, lane]
        rows = np.flatnonzero((sample["weight"][:, lane] > 0) & np.isfinite(inputs - targets))
        is_whole = sample["is_whole"] and len(rows) <= MAX_DOTS
        x, y = inputs[rows[:MAX_DOTS]], targets[rows[:MAX_DOTS]]
        note = which + ("" if is_whole else f" A sample of {len(x):,} points.")
        names, title = {lane: tasks[lane]} if tasks else {}, "Predicted against true"
        own = [
            chart(
                "predicted",
                title,
                "points",
                ["True", "Predicted"],
                [[y, x]],
                names,
                note,
                _DIAGONAL,
            )
        ]
        axes, data, zero = ["Predicted", "True − predicted"], [[x, y - x]], [[0.0, 0.0, 1.0, 0.0]]
        own.append(chart("residuals", "Residuals", "points", axes, data, names, note, zero))
        for each in own:
            if tasks:
                each["name"], each["task"] = f"{each['name']}_{tasks[lane]}", printable(tasks[lane])
            yield each


def _matrix(pairs: HostArray, names: Sequence[Any], note: str) -> Chart:
    axes, named = ["Predicted", "True"], dict(enumerate(names))
    return chart("confusion", "Confusion matrix", "matrix", axes, [pairs], named, note)


def _confused(
    pair: HostArray, weight: HostArray, names: Sequence[Any], note: str
) -> Iterator[Chart]:
    """The commonest errors. A pair is numbered as a cell of the confusion matrix."""
    distinct, index = np.unique(pair.ravel(), return_inverse=True)
    true, predicted = np.divmod(distinct, len(names))
    errors = np.bincount(index, weight.ravel()) * (true != predicted)
    if top := [at for at in np.argsort(-errors, kind="stable")[:MAX_BARS] if errors[at]]:
        axes = ["Errors", "True → predicted"]
        found = chart("confusion", "Most confused pairs", "bars", axes, [[errors[top]]], {}, note)
        labels = short_labels({end: names[end] for end in {*true[top], *predicted[top]}})
        for ends in zip(true[top], predicted[top], strict=True):
            found["labels"].append(" → ".join(labels[end] for end in ends))
            found["numbers"].append(" → ".join(f"#{end}" for end in ends))
        yield found


def _curves(curve: Curve, names: Sequence[Any], note: str) -> Iterator[Chart]:
    lanes, which = _weakest(BinaryAUROC().area(curve), MAX_LINES, "by ROC area")
    rocs, prs = [], []
    for lane in lanes:
        steps = (curve.step_tp > 0) & (True if curve.lane is None else curve.lane == lane)
        tp, fp = curve.tp[steps], curve.fp[steps]
        earlier_tp, earlier_fp = tp - curve.step_tp[steps], fp - curve.step_fp[steps]
        recall = _in_turn(earlier_tp, tp) / curve.positives[lane]
        alarms = _in_turn(earlier_fp, fp) / curve.negatives[lane]
        rocs.append(_thinned(np.r_[0, alarms, 1], np.r_[0, recall, 1]))
        prs.append(_thinned(recall, np.repeat(tp / (tp + fp), 2)))
    if not lanes:
        return
    named, note = {lane: names[lane] for lane in lanes if names}, f"{which} {note}"
    axes = ["False positive rate", "True positive rate"]
    yield chart("roc", "ROC curve", "lines", axes, rocs, named, note, _DIAGONAL)
    share = float(ratio(curve.positives, curve.positives + curve.negatives)[lanes[0]])
    axes, chance = ["Recall", "Precision"], [[0, share, 1, share]] if len(lanes) == 1 else []
    yield chart("precision_recall", "Precision and recall", "lines", axes, prs, named, note, chance)


def _calibration(bins: State, axes: list[str], note: str) -> Chart:
    weight, confidence, true = (bins[name].sum(0) for name in ("weight", "confidence", "true"))
    filled = weight > 0
    data = [[confidence[filled] / weight[filled], true[filled] / weight[filled]]]
    note += " All tasks." * (len(bins["weight"]) > 1)
    return chart("calibration", "Calibration", "lines", axes, data, {}, note, _DIAGONAL)


def _weakest(values: Array, most: int, what: str) -> tuple[list[int], str]:
    """The lanes with the lowest defined values, and a note if others are left out."""
    defined = np.count_nonzero(~np.isnan(values))
    lanes = sorted(np.argsort(values, kind="stable")[: min(most, defined)].tolist())
    return lanes, f"The {most} weakest of {defined:,} {what}." if defined > most else ""


def _in_turn(first: Array, second: Array) -> HostArray:
    return np.stack([first, second], 1).ravel()


def _thinned(x: HostArray, y: HostArray) -> list[HostArray]:
    """At most about `MAX_CORNERS` of a line's points, evenly spaced along it."""
    if len(x) <= MAX_CORNERS:
        return [x, y]
    length = np.r_[0, np.hypot(np.diff(x), np.diff(y)).cumsum()]
    kept = np.unique(np.searchsorted(length, np.linspace(0, length[-1], MAX_CORNERS)))
    return [x[kept], y[kept]]


def _sampling(sample: State) -> str:
    return (
        "" if sample["is_whole"] else f"A sample of {np.count_nonzero(sample['weight']):,} targets."
    )
