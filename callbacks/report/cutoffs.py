"""A binary head's cut-offs in words: what each misses, how one was tuned, and whether that paid."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightmeter.callbacks.report.findings import count_text, listed, printable, score_text
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics import outcomes
from lightmeter.metrics.statistics import BinaryCounts
from lightmeter.metrics.statistics.counts import ExactThreshold
from lightmeter.metrics.tuning import Objective

_MOST_TASKS = 8  # in a sentence. The table has all.
_PLACES, _ROUNDING = 18, 1e-9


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
        text = f"threshold {text_in(head, cut, statistic.from_logits)}"
        return f"the tuned {text}" if statistic == head.tuned else text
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
        fixed = " and ".join(place(head, each) for each in head.decisions if head.is_decided)
        return [f"The metrics decide at {fixed}, as they were given."] if fixed else []
    names = (
        [f" for {printable(task)}" for task in head.metrics[0].task_names]
        if tuning.cuts[1:]
        else [""]
    )
    tuned, untuned = list[str](), list[str]()
    for cut, name in zip(tuning.cuts, names, strict=True):
        text = text_in(head, cut, tuning.from_logits) + name
        (tuned if isinstance(cut, ExactThreshold) else untuned).append(text)
    found = []
    if tuned:
        each = "at least " * bool(tuned[1:])
        rows = "the" if tuning.rows is None else each + count_text(tuning.rows)
        found.append(
            f"The tuned cut-off is {_listed(tuned)}. It aims at {tuning.objective.text}, and was "
            f"chosen on {rows} validation targets{' each' * bool(tuned[1:])}."
        )
    if untuned:
        found.append(
            f"The cut-off stays {_listed(untuned)}: validation had no positives or had NaN scores, "
            "so there was nothing to tune on."
        )
    is_tested = tuned and head.tuned and head.summary(head.tuned)
    return [*found, _on_the_test(head, tuning.objective, names)] if is_tested else found


def _on_the_test(head: HeadResults, objective: Objective, names: list[str]) -> str:
    tuned, usual = head.summary(head.tuned), head.summary(head.decisions[0])
    if objective.name in ("recall", "precision"):
        reached = getattr(outcomes, objective.name)(tuned, 0)
        short = [
            score_text(value) + name
            for value, name, positives in zip(reached, names, tuned.labelled, strict=False)
            if positives and value < objective.at_least - _ROUNDING
        ]
        if short:
            return f"On the test it falls short, with a {objective.name} of {_listed(short)}."
        return (
            "On the test it reaches that." if tuned.labelled.any() else "The test has no positives."
        )
    if objective.name == "cost":
        new, old = (head.scores[f"{stem}decision_cost"].value for stem in ("tuned/", ""))
        said, is_worse = f"it costs {score_text(new)} a row", new > old
    else:
        scores = (
            outcomes.f_beta(own, objective.beta, 0)[own.labelled + own.tn + own.fp > 0]
            for own in (tuned, usual)
        )
        new, old = (float(each.mean()) for each in scores)
        said, is_worse = f"its F{objective.beta:g} is {score_text(new)}", new < old
        if head.decisions[0] == head.tuned:  # No metric has a cut-off of its own.
            return f"On the test, {said}."
    doubt = " It did worse than the default: those may be too few to tune on." * is_worse
    return f"On the test, {said}, against {score_text(old)} at the default cut-off.{doubt}"


def _listed(texts: list[str]) -> str:
    return listed(texts, _MOST_TASKS, ", and")
