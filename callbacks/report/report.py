"""The callback that shows where a model fails."""

import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import fsspec
import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks.best import best_metrics_in, every_best_metrics_in, is_improvement
from lightmeter.callbacks.health.health import HealthMonitor
from lightmeter.callbacks.health.record import Record
from lightmeter.callbacks.lightning import callbacks_of, hand_back, logger_step
from lightmeter.callbacks.monitor import choices
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.listener import Listener
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.callbacks.report import (
    charts,
    cutoffs,
    health,
    learning,
    summary,
    tables,
    trackers,
    verdicts,
    weakest,
    worst,
)
from lightmeter.callbacks.report.findings import Chart, Findings, HeadFindings, printable
from lightmeter.callbacks.report.heads import HeadResults, requests
from lightmeter.callbacks.run_keeper import run_name
from lightmeter.metrics.snapshot import Name
from lightmeter.metrics.statistics import Statistic
from lightmeter.naming import AnySpelling

log = logging.getLogger(__name__)

STATE_VERSION = 2  # Version 1 lacks the learning curves, and the keys that findings do not require.
_WHOLE_FIT = ".fit.json"  # the callback's state, as of the end of `fit`
_TIME = "%Y%m%d-%H%M%S"
_FIT, _IN_PAGE_ORDER = "fit", ("test", "validate", "fit")


class MetricReport(Listener):
    """Writes an HTML report of where a model fails, and sends its figures to the loggers.

    It reports on what every `MetricMonitor` of the trainer measured. Figures are drawn only when
    `fit`, `validate` or `test` ends, and a failure to draw them never stops the run.

    Args:
        stages: What the report covers: "val" for the best validation epoch, "test", or both.
        from_logits: Whether multiclass scores are logits (True) or probabilities (False). It is
            used only where none of the metrics says, and if it is None there, those scores get no
            curves. "assumed" takes them for logits unless they are plainly probabilities.
        max_figures: The largest number of figures to draw for each of `fit`, `validate` and
            `test`.
        dirpath: The folder for `report.html`. By default it is the run's own folder.
    """

    def __init__(
        self,
        stages: AnySpelling[Literal["val", "test"]]
        | Sequence[AnySpelling[Literal["val", "test"]]] = ("val", "test"),
        *,
        from_logits: bool | AnySpelling[Literal["assumed"]] | None = None,
        max_figures: int = 40,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        self.stages = choices.stages("stages", stages)
        if "train" in self.stages:
            raise ValueError("A report covers 'val' and 'test'. Take 'train' out of its stages.")
        self.from_logits: bool | str | None = "assumed"
        if not choices.is_assumed(from_logits):
            self.from_logits = (
                None if from_logits is None else naming.flag("from_logits", from_logits)
            )
        self.max_figures = int(naming.number("max_figures", max_figures, 0, 10_000))
        self.dirpath = dirpath
        self._call = _FIT  # the trainer's method that is running
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.path: str | None = None
        """The path of the HTML report, once it is written."""
        self._name = f"{time.strftime(_TIME)}-{uuid.uuid4().hex[:6]}"
        self._found: dict[str, dict[str, list[Findings]]] = {}  # by call, then monitor's prefix
        self._history: learning.History = {}
        self._trained: list[str] = []  # what the summary says of a whole `fit`
        self._svgs: dict[str, dict[int, str]] = {}  # by call, then the chart's id
        self._health: tuple[Record, health.Health, dict[int, str]] | None = None  # and its SVGs

    def findings(self, call: str) -> list[Findings]:
        """On rank 0, what is reported of "fit" (its best epoch), "validate" or "test"."""
        return [found for each in self._found.get(call, {}).values() for found in each]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget what no longer describes the model."""
        monitors_in(callbacks_of(trainer), self)  # It raises if there are none.
        self._call = TrainerFn(stage).value
        if self._call != _FIT:
            self._found.pop(self._call, None)
        elif trainer.global_step:  # The same trainer goes on.
            self._found = {_FIT: self._found.get(_FIT, {})}
        else:
            self._start_afresh()
        hand_back(trainer, self, "path", "_name", "_found", "_history", "_trained")

    def names_rows(self, stage: str) -> bool:
        """In the stages that it covers."""
        return stage in self.stages

    def extra_statistics(self, spec: Spec) -> Iterator[tuple[Name, Statistic]]:
        """What the charts, the constant guess and the worst rows need."""
        for head in spec.heads if spec.stage in self.stages else ():
            yield from ((head, each) for each in requests(spec.metrics_of(head), self.from_logits))

    def on_results(self, trainer: Trainer, spec: Spec, results: Sequence[Results]) -> None:
        """Boil a pass down to plain data. Nothing is drawn yet."""
        if self._call == _FIT and trainer.is_global_zero:
            judged = [each.monitor for each in every_best_metrics_in(callbacks_of(trainer))]
            for each in results:
                learning.add(self._history, each, spec.prefix, trainer.global_step, judged)
        if spec.stage not in self.stages or not (results[0].headlines or results[0].modules_own):
            return
        if (self._call != _FIT or is_improvement(trainer, results)) and trainer.is_global_zero:
            found: list[Findings] = []
            with _never_fatal(), np.errstate(all="ignore"):
                found = [_findings(trainer, spec, each, self.from_logits) for each in results]
            self._svgs.pop(self._call, None)
            self._found.setdefault(self._call, {})[spec.prefix] = found

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Draw and publish, now that no step is waiting."""
        records = [e.record for e in callbacks_of(trainer) if isinstance(e, HealthMonitor)]
        record = next((each for each in records if each.history or each.alarm), None)
        is_news = self.findings(self._call) or ((record or self._history) and self._call == _FIT)
        if trainer.is_global_zero and is_news:
            with _never_fatal():
                self._publish(trainer, record)

    def _publish(self, trainer: Trainer, record: Record | None) -> None:
        from lightmeter.callbacks.report import drawing, page

        path = os.path.join(self.dirpath or self._run_folder(trainer), trackers.PAGE)
        self._exchange_fit(trainer, os.path.join(os.path.dirname(path), _WHOLE_FIT))
        for call in self._found:
            if call == self._call or call not in self._svgs:
                is_sent = call == self._call and trackers.take_figures(trainer.loggers)
                chosen = _in_turns(self.findings(call))[: self.max_figures]
                drawn = {id(chart): drawing.draw(chart, is_sent) for chart in chosen}
                self._svgs[call] = {key: picture.svg for key, picture in drawn.items()}
                pngs = {key: picture.png for key, picture in drawn.items()}
                for found in self.findings(call) if is_sent else ():
                    trackers.send_figures(trainer.loggers, found, pngs)
        passes = [found for call in _IN_PAGE_ORDER for found in self.findings(call)]
        svgs = {key: svg for call in self._found for key, svg in self._svgs[call].items()}
        if record and (self._health is None or self._health[0] is not record):
            section = health.section(record)
            shown = section.charts[: self.max_figures]
            self._health = record, section, {id(c): drawing.draw(c, False).svg for c in shown}
        _, own, drawn_too = self._health if record and self._health else (None, None, {})
        best = next(iter(self.findings(_FIT)), None)
        is_best = best and best["stem"].startswith("best/") and "epoch" in best
        mark = (best["epoch"], best["step"] + 1) if best and is_best else None
        curves = list(learning.charts(self._history, mark))
        svgs |= {id(each): drawing.draw(each, False).svg for each in curves[: self.max_figures]}
        title = f"{type(trainer.lightning_module).__name__} report"
        title += f": {printable(name)}" if (name := run_name(trainer)) else ""
        began = time.strftime("%Y-%m-%d at %H:%M", time.strptime(self._name[:15], _TIME))
        latest = next(filter(None, map(self.findings, _IN_PAGE_ORDER)), [])
        said = [summary.of_the_run(trainer, began), *self._trained, *summary.of_passes(latest)]
        html = page.render(title, said, curves, passes, own, svgs | drawn_too)
        alarm = [own.alarm] if own and own.alarm else []
        described = summary.as_markdown([*alarm, *said[1:], said[0]])  # MLflow shows three lines.
        trackers.send_page(trainer.loggers, html, passes, described)
        _write(path, html)
        self.path = path

    def _exchange_fit(self, trainer: Trainer, path: str) -> None:
        """A `fit` leaves what it found beside the page, for a later job that tests a checkpoint."""
        if self._call == _FIT:
            self._trained = summary.of_training(trainer, self._history)
            with suppress(OSError):  # The page will say so, once the trackers have it.
                _write(path, json.dumps(self.state_dict() | {"trained": self._trained}))
        elif not self._trained:
            files, target = fsspec.url_to_fs(path)
            whole = json.loads(files.cat_file(target)) if files.exists(target) else {}
            if whole.get("name") == self._name:
                self._take(whole)

    def _take(self, state: dict[str, Any]) -> None:
        self.check_version(state, STATE_VERSION)
        self._name, self._found[_FIT] = state["name"], json.loads(state["best"])
        self._history, self._trained = (
            json.loads(state.get("curves", "{}")),
            state.get("trained", []),
        )
        self._svgs.pop(_FIT, None)

    def _run_folder(self, trainer: Trainer) -> str:
        for logger in trainer.loggers:
            if logger.log_dir:
                return logger.log_dir
        for logger in trainer.loggers:
            if logger.save_dir:  # beside the checkpoints
                return os.path.join(logger.save_dir, str(logger.name), str(logger.version))
        return os.path.join(trainer.default_root_dir, "reports", self._name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_svgs": {},
            "_health": None,
        }  # A copy's charts have other ids.

    def state_dict(self) -> dict[str, Any]:
        """The best validation epoch's findings, and the learning curves."""
        best = json.dumps(self._found.get(_FIT, {}), separators=(",", ":"))
        return {
            "version": STATE_VERSION,
            "name": self._name,
            "best": best,
            "curves": json.dumps(self._history),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint. Evaluating an earlier one keeps what the whole fit found."""
        if self._call == _FIT or state_dict["name"] != self._name or not self.findings(_FIT):
            self._start_afresh()
            self._take(state_dict)


def _write(path: str, text: str) -> None:
    files, target = fsspec.url_to_fs(path)
    files.makedirs(os.path.dirname(target), exist_ok=True)
    files.pipe_file(target, text.encode())


def _findings(
    trainer: Trainer, spec: Spec, results: Results, from_logits: bool | str | None
) -> Findings:
    heads, stem = HeadResults.of(results), results.stem
    if trainer.state.fn != TrainerFn.FITTING:
        title = "Test" if results.stage == "test" else "Validation"
        name = trainer.ckpt_path and os.path.basename(trainer.ckpt_path)
        about = f"The checkpoint {name}." if name else "The weights in memory."
    else:
        about = f"Epoch {trainer.current_epoch}, after {trainer.global_step:,} steps."
        best = best_metrics_in(callbacks_of(trainer))
        if best and not best.judges_training:
            title, stem = "Best validation epoch", f"best/{stem}"
        else:
            title = "Last validation epoch"
    if results.stem != f"{results.stage}/":
        title += f": {results.stem.removesuffix('/')}"
    return Findings(
        stem=stem,
        title=printable(title),
        about=printable(about),
        step=logger_step(trainer),
        epoch=results.epoch,
        level=spec.intervals,
        lines=[*verdicts.lines(results, heads), *verdicts.modules_lines(results)],
        heads=[_of_head(head, spec.classes.get(head.name), from_logits) for head in heads],
    )


def _of_head(
    head: HeadResults, classes: Sequence[str] | None, from_logits: bool | str | None
) -> HeadFindings:
    counts = head.class_counts
    names = tables.names_for(classes, len(counts.tp)) if counts else ()
    return HeadFindings(
        summary=verdicts.notes(head)
        if head.nans
        else [*weakest.sentences(head, names), *cutoffs.advice(head)],
        route=list(head.name),
        notes=verdicts.notes(head),
        charts=charts.charts(head, classes, from_logits),
        tables=[*tables.tables(head, classes), *worst.tables(head, classes, from_logits)],
    )


def _in_turns(passes: Sequence[Findings]) -> list[Chart]:
    """Every head's first chart, then every head's second, and so on."""
    ranked = [
        pair for each in passes for head in each["heads"] for pair in enumerate(head["charts"])
    ]
    return [chart for _, chart in sorted(ranked, key=lambda pair: pair[0])]


@contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception:  # A full disk or a user's odd metric must not cost them the run.
        log.exception("MetricReport could not finish its report. The run goes on without it.")
