"""The table of a head's worst rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightmeter.callbacks.report.findings import Table, printable
from lightmeter.callbacks.report.heads import HeadResults, row_errors
from lightmeter.metrics.errors import RowError
from lightmeter.metrics.maths import sigmoid
from lightmeter.metrics.statistics import BinaryCounts, ClassCounts, ScoreRange, State

_SOURCES = {
    "index": "An id is the row's index in the data set.",
    "place": "An id is the row's place in the pass, from 0.",
}
_EXACT = 1 << 53  # A browser rounds larger numbers.


def tables(
    head: HeadResults, classes: Sequence[str] | None, from_logits: bool | str | None
) -> Iterator[Table]:
    """That table, if the head has a metric that tells what an error is."""
    choices = row_errors(head.every_metric, from_logits)
    if not choices or (ids := head.ids) is None:
        return
    error = choices[len(choices) > 1 and _are_probabilities(head, choices[0])]
    if not (rows := head.summary(error.statistic)) or not len(rows["key"]):
        return
    names = [ids.names.get(key, key) for key in rows["key"].tolist()]
    is_text = any(isinstance(name, str) or abs(name) > _EXACT for name in names)
    columns: dict[str, Any] = {"id": [printable(str(name)) if is_text else name for name in names]}
    shown, note = _shown(rows, error, classes)
    columns |= shown | {"error": (rows["error"] + 0.0).tolist()}
    yield Table(
        name="worst_rows",
        title=f"The {len(names)} rows with the largest error",
        columns=list(columns),
        data=[list(row) for row in zip(*columns.values(), strict=True)],
        note=f"The error is {printable(error.name)}. {_SOURCES.get(ids.source, '')} {note}".strip(),
    )


def _are_probabilities(head: HeadResults, error: RowError) -> bool:
    found = head.summary(ScoreRange(error.statistic.reader))
    return bool(
        found and found["low"] >= 0 and found["high"] <= 1 and not found.get("unnormalised")
    )


def _shown(
    rows: State, error: RowError, classes: Sequence[str] | None
) -> tuple[dict[str, list[Any]], str]:
    """The columns that say what was true and what was predicted, and how to read them."""
    metric, part = error.metric, error.statistic.parts[-1]
    found = {"target": rows["target"], "prediction": rows["prediction"]}
    is_binary = metric.kind == "binary" and not isinstance(part, BinaryCounts)
    if is_binary and error.from_logits:
        found["prediction"] = sigmoid(found["prediction"])
    columns = {name: column.tolist() for name, column in found.items()}
    for name, column in columns.items():
        if metric.kind == "multiclass" and classes and max(column) < len(classes):
            columns[name] = [printable(classes[int(each)]) for each in column]
        elif metric.kind not in ("regression", "spectral") and not (
            is_binary and name == "prediction"
        ):
            columns[name] = [each if each % 1 else int(each) for each in column]
    if isinstance(part, BinaryCounts):
        return columns, "The target and the prediction count the row's positive cells."
    if isinstance(part, ClassCounts):
        return columns, (
            "The target is the class with the most cells missed, and the prediction is the class "
            "with the most cells claimed wrongly."
        )
    if metric.task_names:
        columns["task"] = [printable(metric.task_names[int(at)]) for at in rows["task"]]
    note = "It is the mean over a row's cells, and its worst cell is shown."
    note = note if error.statistic.score is None else "A row's worst cell is shown."
    notes = [note] if rows["has_several"] else []
    if metric.kind == "retrieval":
        notes.append("The target is the most relevant candidate, and the prediction the first.")
    return columns, " ".join(notes)
