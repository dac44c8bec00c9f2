"""The accuracy trap: each score against a constant guess, and the positives that were missed."""

import math
from collections.abc import Iterator
from typing import Any

from lightmeter.callbacks.monitor.keys import Results, worst_group
from lightmeter.callbacks.report import cutoffs, glossary
from lightmeter.callbacks.report.findings import Line, Verdict, count_text, printable, score_text
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.metrics import Direction, Score

_ROUNDING = 1e-6
_PER_SAMPLE = "Scored row by row, and then averaged"


def lines(results: Results, heads: list[HeadResults]) -> list[Line]:
    """A line for each headline value."""
    scored = {
        "/".join([*head.name, name]): (score, head.guess(score.metric))
        for head in heads
        for name, score in head.scores.items()
    }
    found = []
    for key, value in results.headlines.items():
        name = key.removeprefix(results.stem)
        score, guess = scored.get(name, (None, None))
        line = Line(
            name=printable(name),
            value=value,
            support=score.support if score else None,
            interval=list(score.interval) if score and score.interval else None,
            guess=guess[0] if guess else None,
            is_estimate=bool(guess and guess[1]),
            verdict=_verdict(score, guess[0]) if score and guess else "",
            worst_group=_worst_group(score) if score else "",
            about=glossary.about(score.metric) if score else "",
        )
        found.append(line)
    return found


def modules_lines(results: Results) -> list[Line]:
    """A line for each value that the module logged itself."""
    blank: Any = dict.fromkeys(["support", "interval", "guess"])
    blank |= {"is_estimate": False, "verdict": "", "worst_group": ""}
    return [
        blank | {"name": f"{printable(key)} (logged by the module)", "value": value}
        for key, value in results.modules_own.items()
    ]


def warning(scored: list[Line]) -> str:
    """A sentence that names the scores at which a constant does as well, if there are any."""
    names = [line["name"] for line in scored if line["verdict"] == "no better"]
    return f"The model does no better than a constant guess at {', '.join(names)}." if names else ""


def notes(head: HeadResults) -> list[str]:
    """Sentences on a head's errors."""
    if head.nans:
        return [f"{count_text(head.nans)} predictions are NaN."]
    return [*_on_averages(head), *cutoffs.misses(head)]


def _on_averages(head: HeadResults) -> Iterator[str]:
    """What the metrics' names do not tell."""
    by_sentence: dict[str, list[str]] = {}
    for name, score in head.scores.items():
        if getattr(score.metric, "kind", None) == "retrieval" and score.metric.k:
            words = f"Of each query's first {score.metric.k} candidates"
            by_sentence.setdefault(words, []).append(printable(name))
        elif score.metric.has_lanes and not score.metric.is_count:
            words = _PER_SAMPLE if score.metric.per_sample else "Of all cells together"
            by_sentence.setdefault(words, []).append(printable(name))
    if by_sentence.keys() - {"Of all cells together"}:
        yield " ".join(f"{words}: {', '.join(names)}." for words, names in by_sentence.items())


def _verdict(score: Score, guess: float) -> Verdict:
    # Losing to it says nothing about a model. Per sample, false alarms in empty rows may cost it.
    if score.metric.is_unbeatable and (guess == 1 or not score.metric.per_sample):
        return "unbeatable"
    if math.isnan(score.value):
        return ""
    if score.metric.direction is Direction.MAXIMIZE:
        wins = score.value > guess + _ROUNDING * max(abs(guess), 1)
    else:  # Errors have units, so they may rightly be tiny.
        wins = score.value < guess - _ROUNDING * abs(guess)
    if wins and score.interval and score.interval[0] <= guess <= score.interval[1]:
        return "not clearly better"
    return "better" if wins else "no better"


def _worst_group(score: Score) -> str:
    name = worst_group(score)
    return "" if name is None else f"{printable(name)}: {score_text(score.by_group[name])}"
