"""A head's values by class, task, group and quantile."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightmeter.callbacks.monitor.keys import direction_of
from lightmeter.callbacks.report.cutoffs import text_in
from lightmeter.callbacks.report.findings import Table, printable
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.callbacks.report.weakest import task_skills
from lightmeter.metrics import outcomes
from lightmeter.metrics.statistics import ClassCounts

MAX_ROWS = 1000


def tables(head: HeadResults, classes: Sequence[str] | None) -> Iterator[Table]:
    """Whichever of them the head has."""
    if counts := head.class_counts:
        scored = head.summary(ClassCounts(head.metrics[0].reader)).scored.any(0)
        columns: dict[str, Any] = {
            "precision": outcomes.precision(counts, 0),
            "recall": outcomes.recall(counts, 0),
            "f1": outcomes.f_beta(counts, 1, 0),
        }
        columns = {k: np.where(scored, v, np.nan) for k, v in columns.items()}
        for name, score in head.scores.items():
            if score.by_class and score.metric.per_sample:
                columns[f"{name} per sample" if name in columns else name] = score.by_class
            elif score.by_class and name.removeprefix("categorical_") not in columns:
                columns[name] = score.by_class
        by_f1 = np.where(counts.labelled > 0, columns["f1"], np.nan)
        yield _table("class", names_for(classes, len(counts.tp)), counts.labelled, columns, by_f1)
    for kind in ("task", "group"):
        scores = {
            name: (getattr(score, f"by_{kind}"), getattr(score, f"support_by_{kind}"))
            for name, score in head.scores.items()
            if getattr(score, f"by_{kind}") and not score.metric.is_count
        }
        if scores:
            _, support = next(iter(scores.values()))
            columns = {k: [v.get(part, np.nan) for part in support] for k, (v, _) in scores.items()}
            ways = ((name, direction_of(head.scores[name].metric)) for name in columns)
            signed = (
                np.array(columns[k]) * (1 if way.value == "max" else -1) for k, way in ways if way
            )
            strength: Any = next(signed, None)
            if kind == "task" and (own := task_skills(head)) and len(own.skills) == len(support):
                strength, first = own.skills, {own.name: columns[own.name]}
                columns = {"skill": strength, **first, "constant guess": own.guesses} | columns
            if kind == "task" and head.tuning and len(head.tuning.cuts) == len(support):
                logits = head.tuning.from_logits
                columns["tuned cut-off"] = [text_in(head, cut, logits) for cut in head.tuning.cuts]
            yield _table(kind, list(support), list(support.values()), columns, strength)
    if quantiles := {name: score for name, score in head.scores.items() if score.by_quantile}:
        score = next(iter(quantiles.values()))
        names = [*score.by_quantile]
        columns = {k: [v.by_quantile.get(q, np.nan) for q in names] for k, v in quantiles.items()}
        yield _table("quantile", names, [score.support] * len(names), columns)


def names_for(classes: Sequence[str] | None, count: int) -> Sequence[Any]:
    """The classes' names, or else their numbers."""
    return classes if classes and len(classes) == count else range(count)


def _table(
    kind: str, names: Sequence[Any], support: Any, columns: Mapping[str, Any], strength: Any = None
) -> Table:
    kept = np.sort(np.argsort(-np.asarray(support), kind="stable")[:MAX_ROWS])
    if strength is not None:
        kept = kept[np.argsort(strength[kept], kind="stable")]
    each = (np.array(support, float), *map(np.asarray, columns.values()))
    values = zip(*(column[kept].tolist() for column in each), strict=True)
    cut = f": the {MAX_ROWS:,} largest of {len(names):,}" if len(names) > MAX_ROWS else ""
    return Table(
        name=f"by_{kind}",
        title=f"By {kind}{', weakest first' * (strength is not None)}{cut}",
        columns=[kind, "support", *map(printable, columns)],
        data=[[printable(str(names[at])), *row] for at, row in zip(kept, values, strict=True)],
    )
