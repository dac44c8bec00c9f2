"""The few sentences that open the report, and that are the run's description in MLflow."""

import re
from collections.abc import Iterator, Sequence

from lightning.pytorch import Trainer

from lightmeter.callbacks.best import every_best_metrics_in
from lightmeter.callbacks.lightning import callbacks_of
from lightmeter.callbacks.recorder.recorder import RunRecorder
from lightmeter.callbacks.report import learning
from lightmeter.callbacks.report.findings import (
    Findings,
    Line,
    guess_text,
    listed,
    printable,
    score_text,
)
from lightmeter.callbacks.run_keeper import run_name

_MOST_SENTENCES, _MOST_NAMES = 16, 6


def of_training(trainer: Trainer, history: learning.History) -> list[str]:
    """What only the end of a `fit` knows: a checkpoint lacks the later epochs."""
    judged = "".join(each.monitor for each in every_best_metrics_in(callbacks_of(trainer)))
    return list(filter(None, [_best_epoch(trainer), learning.overfitting(history, judged)]))


def of_passes(passes: Sequence[Findings]) -> list[str]:
    """Each pass against guessing, and what each head has to say."""
    found = []
    for own in passes:
        found.append(_against_guessing(own))
        for head in (head for head in own["heads"] if head.get("summary")):
            name = printable((own["stem"] if passes[1:] else "") + "/".join(head["route"])).strip(
                "/"
            )
            found.append(f"For {name}: " * bool(name) + " ".join(head["summary"]))
    found = list(filter(None, found))
    rest = f"{len(found) - _MOST_SENTENCES} more such findings are left to the tables."
    return found[:_MOST_SENTENCES] + [rest] * (len(found) > _MOST_SENTENCES)


def as_markdown(summary: Sequence[str]) -> str:
    """A list, in which the users' names stay text."""
    items = (re.sub(r"([\\`*_\[\]<>&~|$!@]|:(?=/)|(?<=www)\.)", r"\\\1", each) for each in summary)
    return "".join(f"- {each}\n" for each in items) + "\nThe artifact report.html has the details."


def of_the_run(trainer: Trainer, began: str) -> str:
    """Its name, its start, and what sets it apart."""
    name, module = run_name(trainer), type(trainer.lightning_module).__name__
    text = f"This is {f'the run {name}' if name else 'a run'} of {module}, started on {began}"
    for each in callbacks_of(trainer):
        if isinstance(each, RunRecorder) and each.sweep and each.sweep.varied:
            varied = " ".join(f"{key}={value}" for key, value in each.sweep.varied.items())
            return printable(f"{text}, with {varied} in the {each.sweep.name}.")
        if isinstance(each, RunRecorder) and each.job.overrides:
            return printable(f"{text}, with {' '.join(each.job.overrides)[:300]}.")
    return printable(f"{text}.")


def _best_epoch(trainer: Trainer) -> str:
    for best in every_best_metrics_in(callbacks_of(trainer)):
        if best.score is not None:
            end = "lowest" if best.mode_among(callbacks_of(trainer)) == "min" else "highest"
            return (
                f"The best epoch is {best.values['best/epoch']:g}, counted from 0. It has the "
                f"{end} {printable(best.monitor)}: {score_text(best.score)}."
            )
    return ""


def _against_guessing(found: Findings) -> str:
    judged = [line for line in found["lines"] if line["verdict"] not in ("", "unbeatable")]
    if not judged:
        return ""
    parts = list(_verdicts(judged))
    wins = [line for line in judged if line["verdict"] == "better"]
    if wins:
        which = (
            f"{len(wins)} of the {len(judged)} metrics" if parts else "every metric that is judged"
        )
        example = (
            f"{wins[0]['name']} is {score_text(wins[0]['value'])} against {guess_text(wins[0])}"
        )
        doubt = (
            "" if wins[0]["interval"] else " No interval was measured, so a small gain may be luck."
        )
        parts.insert(0, f"The model beats a constant guess at {which}: {example}.{doubt}")
    weights = found["about"][0].lower() + found["about"][1:-1]
    return f"{found['title']} ({weights}): {parts[0][0].lower()}{' '.join(parts)[1:]}"


def _verdicts(judged: Sequence[Line]) -> Iterator[str]:
    for verdict, words in (
        ("not clearly better", "The model is not clearly better than a constant guess at"),
        ("no better", "The model does no better than a constant guess at"),
    ):
        if names := [line["name"] for line in judged if line["verdict"] == verdict]:
            yield f"{words} {listed(names, _MOST_NAMES)}."
