"""A head's values by class, task, group and quantile."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightmeter.callbacks.report.findings import Table, printable
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics import outcomes
from lightmeter.metrics.statistics import ClassCounts, Counts

MAX_ROWS = 1000


def tables(head: HeadResults, classes: Sequence[str] | None) -> Iterator[Table]:
    """Whichever of them the head has."""
    has_classes = head.metrics and head.metrics[0].kind == "multiclass" and not head.nans
    if has_classes and (totals := head.summary(ClassCounts(head.metrics[0].reader))):
        counts = Counts(*(count.sum(0) for count in totals.counts))
        columns: dict[str, Any] = {
            "precision": outcomes.precision(counts, 0),
            "recall": outcomes.recall(counts, 0),
            "f1": outcomes.f_beta(counts, 1, 0),
        }
        columns = {k: np.where(totals.scored.any(0), v, np.nan) for k, v in columns.items()}
        for name, score in head.scores.items():
            if score.by_class and score.metric.per_sample:
                columns[f"{name} per sample" if name in columns else name] = score.by_class
            elif score.by_class and name.removeprefix("categorical_") not in columns:
                columns[name] = score.by_class
        yield _table("class", names_for(classes, len(counts.tp)), counts.labelled, columns)
    for kind in ("task", "group"):
        scores = {
            name: (getattr(score, f"by_{kind}"), getattr(score, f"support_by_{kind}"))
            for name, score in head.scores.items()
            if getattr(score, f"by_{kind}") and not score.metric.is_count
        }
        if scores:
            _, support = next(iter(scores.values()))
            columns = {k: [v.get(part, np.nan) for part in support] for k, (v, _) in scores.items()}
            yield _table(kind, list(support), list(support.values()), columns)
    if own := {name: score for name, score in head.scores.items() if score.by_quantile}:
        first = next(iter(own.values()))
        names = [*first.by_quantile]
        columns = {k: [v.by_quantile.get(q, np.nan) for q in names] for k, v in own.items()}
        yield _table("quantile", names, [first.support] * len(names), columns)


def names_for(classes: Sequence[str] | None, count: int) -> Sequence[Any]:
    """The classes' names, or else their numbers."""
    return classes if classes and len(classes) == count else range(count)


def _table(kind: str, names: Sequence[Any], support: Any, columns: Mapping[str, Any]) -> Table:
    kept = np.sort(np.argsort(-np.asarray(support), kind="stable")[:MAX_ROWS])
    values = np.array([support, *columns.values()], dtype=float)[:, kept].T.tolist()
    cut = f": the {MAX_ROWS:,} largest of {len(names):,}" if len(names) > MAX_ROWS else ""
    return Table(
        name=f"by_{kind}",
        title=f"By {kind}{cut}",
        columns=[kind, "support", *map(printable, columns)],
        data=[[printable(str(names[at])), *row] for at, row in zip(kept, values, strict=True)],
    )
