"""The accuracy trap: each score against a constant guess, and the positives that were missed."""

import math
from typing import Literal

from lightmeter import metrics as m
from lightmeter.callbacks.monitor.keys import Results, worst_group
from lightmeter.callbacks.report import probes
from lightmeter.callbacks.report.findings import Line, count_text, printable, score_text
from lightmeter.callbacks.report.gathered import Gathered
from lightmeter.callbacks.report.guesses import Guess, best_guess
from lightmeter.metrics.binary import DecisionMetric
from lightmeter.metrics.probabilistic import CalibrationError
from lightmeter.metrics.statistics import BinaryCounts

# Some constant is perfect at these on any data, so losing to it says nothing about a model.
_UNBEATABLE = (m.BinaryRecall, m.SoftBinaryRecall, m.BinarySpecificity, CalibrationError)
_ROUNDING = 1e-6


def lines(results: Results, heads: list[Gathered]) -> list[Line]:
    """A line for each headline value."""
    scored = {
        "/".join([*head.route, name]): (score, best_guess(score.metric, head))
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
            guess=guess.value if guess else None,
            is_estimate=bool(guess and guess.is_estimate),
            verdict=_verdict(score, guess) if score and guess else "",
            worst_group=_worst_group(score) if score else "",
        )
        found.append(line)
    return found


def warning(scored: list[Line]) -> str:
    """A sentence that names the scores at which a constant does as well, if there are any."""
    names = [line["name"] for line in scored if line["verdict"] == "no better"]
    return f"The model does no better than a constant guess at {', '.join(names)}." if names else ""


def decisions(head: Gathered) -> list[BinaryCounts]:
    """A binary head's counts at each of its thresholds."""
    if not head.metrics or not isinstance(head.metrics[0], m.BinaryMetric):
        return []
    own = [each.statistic() for each in head.metrics if isinstance(each, DecisionMetric)]
    if not own and probes.declared_logits(head.metrics) is not None:
        own = [head.statistic(BinaryCounts)]
    return list({each.threshold: each for each in own if isinstance(each, BinaryCounts)}.values())


def notes(head: Gathered) -> list[str]:
    """Sentences on a head's errors."""
    if head.nans:
        return [f"{count_text(head.nans)} predictions are NaN."]
    found = []
    for statistic in decisions(head):
        tp, fp, fn, _ = (float(count.sum()) for count in head.summary(statistic))
        cut = statistic.threshold
        at = "each task's threshold" if isinstance(cut, tuple) else f"threshold {cut:.3g}"
        found.append(
            f"{count_text(fn)} of {count_text(tp + fn)} positives missed at {at}; "
            f"false alarms: {count_text(fp)}."
        )
    return found


def _verdict(score: m.Score, guess: Guess) -> Literal["better", "no better", "unbeatable", ""]:
    if isinstance(score.metric, _UNBEATABLE):
        return "unbeatable"
    if math.isnan(score.value):
        return ""
    if score.metric.direction is m.Direction.MAXIMIZE:
        wins = score.value > guess.value + _ROUNDING * max(abs(guess.value), 1)
    else:  # Errors have units, so they may rightly be tiny.
        wins = score.value < guess.value - _ROUNDING * abs(guess.value)
    return "better" if wins else "no better"


def _worst_group(score: m.Score) -> str:
    name = worst_group(score)
    return "" if name is None else f"{printable(name)}: {score_text(score.by_group[name])}"
