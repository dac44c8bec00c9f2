"""Which class or task a head is worst at, by measures that have no units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightmeter.callbacks.report.findings import listed, printable, score_text
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics import Direction, outcomes
from lightmeter.metrics.binary import DecisionMetric
from lightmeter.metrics.maths import HostArray, ratio
from lightmeter.metrics.statistics import Counts

_MOST_NAMES = 5
_ROUNDING = 1e-6


class Skills(NamedTuple):
    """By task: the share of the way from the constant guess to a perfect score in one metric."""

    name: str
    guesses: HostArray
    skills: Any


def task_skills(head: HeadResults) -> Skills | None:
    """By the first metric that has a guess and a perfect score. Those with a cut-off are last."""
    scores = sorted(
        head.scores.items(), key=lambda each: isinstance(each[1].metric, DecisionMetric)
    )
    for name, score in scores:
        if not score.by_task or (guessed := head.task_guesses(score.metric)) is None:
            continue
        values, guesses = np.array([*score.by_task.values()], float), guessed[0]
        perfect = float(score.metric.direction is Direction.MAXIMIZE)
        is_bounded = not (values > 1).any() if perfect else not (values < 0).any()
        if is_bounded and not score.metric.is_unbeatable and "profit" not in score.metric.alias:
            skills = ratio(values - guesses, perfect - guesses, np.nan)
            is_lost = (guesses == perfect) & (abs(values - perfect) > _ROUNDING)  # to a constant
            return Skills(name, guesses, np.where(is_lost, -np.inf, np.asarray(skills)))
    return None


def sentences(head: HeadResults, classes: Sequence[Any]) -> list[str]:
    """The weakest task and class, and any at which guessing does as well."""
    found = []
    if (own := task_skills(head)) and np.count_nonzero(~np.isnan(own.skills)) > 1:
        tasks, at = list(head.scores[own.name].by_task.items()), int(np.nanargmin(own.skills))
        found.append(
            f"The weakest task is {printable(tasks[at][0])}: its {printable(own.name)} is "
            f"{score_text(tasks[at][1])}, and a constant guess gets {score_text(own.guesses[at])}."
        )
        if losing := [t for (t, _), s in zip(tasks, own.skills, strict=True) if s < -_ROUNDING]:
            found.append(f"The model is worse than guessing at {_listed(losing)}.")
    if counts := head.class_counts:
        excluded = [
            n for each in head.metrics for n in getattr(each, "exclude_classes", None) or ()
        ]
        counted = (counts.labelled > 0) & ~np.isin(np.arange(len(counts.tp)), excluded)
        found += _of_classes(counts, counted, classes) if np.count_nonzero(counted) > 1 else []
    return found


def _of_classes(counts: Counts, counted: Any, names: Sequence[Any]) -> list[str]:
    f1 = np.where(counted, outcomes.f_beta(counts, 1, 0), np.nan)
    at = int(np.nanargmin(f1))
    if f1[at] == 1:
        return []
    found = [
        f"The weakest class is {printable(str(names[at]))}, with an F1 of {score_text(f1[at])}."
    ]
    by_chance = counts.labelled * counts.predicted / counts.labelled.sum()
    if len(losing := np.flatnonzero(counted & (counts.tp <= by_chance))):
        which = _listed([names[each] for each in losing.tolist()])
        found.append(f"It finds no more than random guessing would of the classes: {which}.")
    return found


def _listed(names: Sequence[Any]) -> str:
    return listed([printable(str(name)) for name in names], _MOST_NAMES)
