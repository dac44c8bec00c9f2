"""What `lightmeter train` prints at the end."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import Trainer
from rich import box
from rich.console import Console
from rich.table import Table

from lightmeter.callbacks.best import BestMetrics, every_best_metrics_in
from lightmeter.callbacks.health.health import HealthMonitor
from lightmeter.callbacks.lightning import callbacks_of
from lightmeter.callbacks.monitor.choices import STAGES
from lightmeter.callbacks.monitor.keys import MOVED
from lightmeter.callbacks.monitor.monitor import MetricMonitor, monitors_in
from lightmeter.callbacks.report import cutoffs, verdicts
from lightmeter.callbacks.report.findings import Line, guess_text, printable, score_text
from lightmeter.callbacks.report.heads import HeadResults
from lightmeter.callbacks.report.report import MetricReport
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.headlines import is_threshold

WIDTH = 80
_MARKS = {"no better": "! ", "not clearly better": "? ", "unbeatable": "* "}


def show(trainer: Trainer, fitted: Mapping[str, Any] | None = None) -> None:
    """Print the results, the report's path and the commands that open the dashboards.

    `fitted` is `callback_metrics` after `fit`: a test clears the module's own values from it.
    """
    callbacks = callbacks_of(trainer)
    monitors = monitors_in(callbacks)
    best = next((each for each in every_best_metrics_in(callbacks) if each.values), None)
    latest = [each for monitor in monitors for s in monitor.results.values() for each in s]
    values = {k: v for each in latest for k, v in each.headlines.items()}
    rows = _rows(values | dict(fitted or {}) | trainer.callback_metrics, monitors, best)
    judged = [each for each in latest if each.stage == "test"] or [
        each for each in (best.results if best else latest) if each.stage == "val"
    ]
    lines: dict[str, Line] = {}
    notes = []
    with np.errstate(all="ignore"):
        for results in judged:
            heads, stem = HeadResults.of(results), _stage_and_name(results.stem, monitors)[1]
            for line in verdicts.lines(results, heads):
                is_moved = results.stem + line["name"] in results.moved
                line["name"] = MOVED * is_moved + printable(stem) + line["name"]
                lines[line["name"]] = line
            for head in heads:
                place = printable(results.stem + "/".join(head.name)).removesuffix("/")
                tuned = cutoffs.advice(head) if head.tuning else []
                notes += [f"{place}: {note}" for note in (*verdicts.notes(head), *tuned)]
    console = Console(markup=False, highlight=False, emoji=False, width=WIDTH)
    if rows:
        levels = {level for monitor in monitors if (level := monitor.specs["test"].intervals)}
        console.print(_table(rows, lines, f"{100 * levels.pop():g}% " if len(levels) == 1 else ""))
        if best:
            epoch, key = int(best.values["best/epoch"]), printable(best.monitor)
            console.print(f"Train and val are those of epoch {epoch}, the best by {key}.")
    if any(line["guess"] is not None for line in lines.values()):
        legend = [f"constant: what the best constant guess gets on {judged[0].stage}."]
        if any(line["verdict"] == "unbeatable" for line in lines.values()):
            legend.append(
                "* A constant guess can always be perfect here, so it is no fair baseline."
            )
        if any(line["verdict"] == "not clearly better" for line in lines.values()):
            legend.append("? Not clearly better: the interval holds the constant's score.")
        if any(line["is_estimate"] for line in lines.values()):
            legend.append("~ Estimated from a sample of the rows.")
        console.print("\n".join(legend), style="dim")
    if warning := verdicts.warning(list(lines.values())):
        console.print(f"! {warning}", style="bold")
    for watcher in (each for each in callbacks if isinstance(each, HealthMonitor)):
        for sentence in watcher.record.diagnoses():
            console.print(f"! {printable(sentence)}", style="bold")
    for note in notes:
        console.print(note)
    if any(isinstance(logger, MLflowLogger) for logger in trainer.loggers):
        console.print('If MLflow opens on "GenAI", choose "Model training".', style="dim")
    print("", *_places(trainer), sep="\n")  # Unwrapped, so that they can be pasted.


def _rows(
    values: Mapping[str, Any], monitors: Sequence[MetricMonitor], best: BestMetrics | None
) -> dict[str, dict[str, float]]:
    """Each name's value by stage."""
    if best:
        tested = {k: v for k, v in values.items() if _stage_and_name(k, monitors)[0] == "test"}
        values = {k.removeprefix("best/"): v for k, v in best.values.items()} | tested
    rows: dict[str, dict[str, float]] = {}
    for key, value in values.items():
        stage, name = _stage_and_name(key, monitors)
        if stage and not name.endswith(("_step", "_ci_low", "_ci_high")) and not is_threshold(key):
            rows.setdefault(printable(name), {})[stage] = float(value)
    return rows


def _stage_and_name(key: str, monitors: Sequence[MetricMonitor]) -> tuple[str, str]:
    """A key's stage, if it has one, and the rest of it."""
    prefixes = [*(monitor.known.prefix for monitor in monitors), ""]
    for prefix in (*prefixes, *(MOVED + each for each in prefixes)):
        stage, slash, name = key.removeprefix(prefix).partition("/")
        if key.startswith(prefix) and slash and stage in STAGES:
            return stage, prefix + name
    return "", key


def _table(rows: Mapping[str, Mapping[str, float]], lines: Mapping[str, Line], level: str) -> Table:
    columns = {
        stage: {name: score_text(row[stage]) for name, row in rows.items() if stage in row}
        for stage in STAGES
    }
    columns[f"{level}interval"] = {
        name: " to ".join(map(score_text, line["interval"]))
        for name, line in lines.items()
        if line["interval"]
    }
    columns["constant"] = {
        name: _MARKS.get(line["verdict"], "") + guess_text(line)
        for name, line in lines.items()
        if line["guess"] is not None
    }
    columns = {title: cells for title, cells in columns.items() if cells}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("metric", overflow="fold")
    for title in columns:
        table.add_column(title, justify="right", no_wrap=title in (*STAGES, "constant"))
    for name in rows:
        table.add_row(name, *(cells.get(name, "") for cells in columns.values()))
    return table


def _places(trainer: Trainer) -> Iterator[str]:
    for callback in callbacks_of(trainer):
        if isinstance(callback, MetricReport) and callback.path:
            yield f"Report:       {shlex.quote(_short(callback.path))}"
    for logger in trainer.loggers:
        if isinstance(logger, MLflowLogger):
            uri = logger.tracking_uri
            store = f"sqlite:///{_short(uri[10:])}" if uri.startswith("sqlite:///") else uri
            command = shlex.join(["mlflow", "ui", "--backend-store-uri", store])
            yield f"MLflow:       {uri if uri.startswith('http') else command}"
        elif isinstance(logger, TensorBoardLogger):
            yield f"TensorBoard:  tensorboard --logdir {shlex.quote(_short(logger.save_dir))}"


def _short(path: str) -> str:
    """The path from the folder where the command was typed, if it lies inside that."""
    start = HydraConfig.get().runtime.cwd if HydraConfig.initialized() else os.getcwd()
    return path.removeprefix(os.path.join(start, ""))
