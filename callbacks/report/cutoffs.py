"""A binary head's cut-offs in words: what each misses, how one was tuned, and whether that paid."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightmeter.callbacks.report.findings import count_text, printable, score_text
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics import outcomes
from lightmeter.metrics.statistics import BinaryCounts, Counts
from lightmeter.metrics.statistics.counts import ExactThreshold

_MOST_TASKS = 8  # in a sentence. The table has all.
_PLACES = 18


def logit_of(cut: float, from_logits: bool) -> float:
    """A cut-off as a logit."""
    if isinstance(cut, ExactThreshold) and from_logits:
        return cut.score
    return math.log(cut / (1 - cut)) if 0 < cut < 1 else math.copysign(math.inf, cut - 0.5)


def cut_text(cut: float, from_logits: bool, dtype: Any = np.float32) -> str:
    """With so many digits that scores of this dtype fall on the same side of the printed number."""
    if not isinstance(cut, ExactThreshold):
        return np.format_float_positional(cut, trim="-")
    if math.isinf(cut.score):
        return "1 (no row is positive)" if cut.score > 0 else "0 (every row is positive)"
    score = np.format_float_positional(dtype(cut.score), trim="-")
    if not from_logits:
        return score
    if 0 < cut < 1 and cut.score < 30:
        chance = 1 / (1 + math.exp(-cut.score))
        for text in (
            np.format_float_positional(chance, n, fractional=False) for n in range(1, _PLACES)
        ):
            if dtype(logit_of(float(text), False)) == dtype(cut.score):
                return f"{text} (logit {score})"
    return f"logit {score}"  # No probability would do.


def text_in(head: HeadResults, cut: float, from_logits: bool) -> str:
    """`cut_text`, for the dtype of a head's scores."""
    return cut_text(cut, from_logits, np.float64 if head.is_double else np.float32)


def place(head: HeadResults, statistic: BinaryCounts) -> str:
    """Where some counts were taken."""
    if isinstance(cut := statistic.threshold, float | int):
        return f"threshold {text_in(head, cut, statistic.from_logits)}"
    return f"each task's {'tuned ' * (statistic == head.tuned)}threshold"


def misses(head: HeadResults) -> Iterator[str]:
    """A sentence for each cut-off."""
    for statistic in filter(head.summary, head.decisions):
        tp, fp, fn, _ = (float(count.sum()) for count in head.summary(statistic))
        yield (
            f"{count_text(fn)} of {count_text(tp + fn)} positives missed at "
            f"{place(head, statistic)}; false alarms: {count_text(fp)}."
        )


def advice(head: HeadResults) -> list[str]:
    """The cut-off to use and how it was chosen; after a test, how it did against the default."""
    if (tuning := head.tuning) is None:
        fixed = [place(head, each) for each in head.decisions if head.is_decided]
        return [f"Rows count as positive above {fixed[0]}, which was not tuned."] if fixed else []
    texts = [text_in(head, cut, tuning.from_logits) for cut in tuning.cuts]
    cuts = f"cut-off is {texts[0]}"
    if texts[1:]:
        pairs = zip(head.metrics[0].task_names, texts[:_MOST_TASKS], strict=False)
        cuts = "cut-offs are " + ", ".join(f"{text} for {printable(task)}" for task, text in pairs)
        cuts += ", and more in the table by task" * (len(texts) > _MOST_TASKS)
    rows = "the" if tuning.rows is None else count_text(tuning.rows)
    each = " for each task" * bool(texts[1:])
    found = f"The tuned {cuts}, chosen{each} for {tuning.objective.text} on {rows} validation rows."
    return [found, *_against_the_default(head)]


def _against_the_default(head: HeadResults) -> Iterator[str]:
    assert head.tuning is not None
    if not (head.tuned and head.summary(head.tuned)):
        return
    objective, default = head.tuning.objective, head.decisions[0]
    tuned, usual = (
        Counts(*(c.sum(keepdims=True) for c in head.summary(s))) for s in (head.tuned, default)
    )
    if objective.name in ("recall", "precision"):
        reached = float(getattr(outcomes, objective.name)(tuned, 0)[0])
        verdict = "meets" if reached >= objective.at_least else "falls short of"
        yield f"On the test, its {objective.name} is {score_text(reached)}, which {verdict} that."
        return
    if objective.name == "cost":
        new, old = (head.scores[f"{stem}decision_cost"].value for stem in ("tuned/", ""))
        said, is_worse = f"it costs {score_text(new)} a row", new > old
    else:
        new, old = (float(outcomes.f_beta(each, objective.beta, 0)[0]) for each in (tuned, usual))
        said, is_worse = f"its F{objective.beta:g} is {score_text(new)}", new < old
    doubt = " It did worse than the default: those rows may be too few to tune on." * is_worse
    yield f"On the test, {said}, against {score_text(old)} at the default cut-off.{doubt}"
