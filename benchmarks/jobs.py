"""Whole jobs, with their starts and ends: what every callback and both loggers add to them."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.harness import Figure, race
from benchmarks.metrics import batches
from benchmarks.trainer import trackers
from lightmeter import callbacks
from lightmeter.comparison import compare, rank
from lightmeter.metrics import Bootstrap, SpearmanCorrCoef

TRIALS = 200
QUIET = dict.fromkeys(
    ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Screen(LightningModule):
    """A binary classifier, whose step takes a few milliseconds."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(96, 384), nn.ReLU(), nn.Linear(384, 1), nn.Flatten(0))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        logits = self.net(batch[0])
        loss = functional.binary_cross_entropy_with_logits(logits, batch[1].float())
        return {"loss": loss, "preds": logits, "targets": batch[1]}

    validation_step = test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def loader(count: int, rows: int = 192) -> DataLoader:
    features = torch.randn(count, rows, 96)
    labels = (features[..., :4].sum(-1) + torch.randn(count, rows) > 1).long()
    return DataLoader(list(zip(features, labels, strict=True)), None)


def measuring() -> list[Any]:
    monitor = callbacks.MetricMonitor(kind="binary", options={"from_logits": True}, intervals=0.95)
    return [monitor, callbacks.ThresholdTuner(), callbacks.MetricReport()]


def job(train: DataLoader, held: DataLoader, epochs: int, **options: Any) -> Trainer:
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", **QUIET, **options)
    trainer.fit(model := Screen(), train, held)
    trainer.test(model, held, verbose=False)
    return trainer


def with_everything(name: str, *arguments: Any) -> str:
    """The id of its run, which is a child of the run `name`."""
    own = [callbacks.BestMetrics(), callbacks.BestModel(), callbacks.HealthMonitor()]
    own += [*measuring(), callbacks.RunRecorder({"model": {"width": 384}}, parent=name)]
    return job(*arguments, callbacks=own, logger=trackers(".", ours=True)).loggers[0].run_id


def seconds(run: Any) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def figures() -> Iterator[Figure]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield from _long_job()
        yield from _trials()
        yield from _evaluation()
    yield from _intervals()
    command = [Path(sys.executable).with_name("lightmeter"), "train", "--help"]
    (taken,) = race({"": lambda: subprocess.run(command, check=True, capture_output=True)}).values()
    yield Figure("lightmeter train --help", f"{taken:.2f} s", "under 1 s", taken < 1)


def _added(name: str, bare: float, ours: float) -> Figure:
    return Figure(name, f"{bare:.2f} s + {ours - bare:.2f} s")


def _long_job() -> Iterator[Figure]:
    arguments, runs = (loader(250), loader(25), 10), []
    runners = {
        "bare": lambda: job(*arguments, logger=False),
        "ours": lambda: runs.append(with_everything("long", *arguments)),
    }
    yield _added("fit and test, 10 epochs of 250 steps", *race(runners, rounds=2).values())
    (taken,) = race({"": lambda: compare(*runs[:2], tracking_uri="sqlite:///mlflow.db")}).values()
    yield Figure("comparing two such runs", f"{taken:.2f} s")


def _trials() -> Iterator[Figure]:
    arguments, bare, ours, held = (loader(10), loader(3), 2), [], [], []
    for _ in range(TRIALS):
        bare.append(seconds(lambda: job(*arguments, logger=False)))
        ours.append(seconds(lambda: with_everything("trials", *arguments)))
        held.append(psutil.Process().memory_info().rss / 1e6)
    tenth = TRIALS // 10
    for name, own in ("first", slice(tenth)), ("last", slice(-tenth, None)):
        medians = (statistics.median(each[own]) for each in (bare, ours))
        yield _added(f"a trial of 20 steps, among the {name} {tenth} of {TRIALS}", *medians)
    yield Figure(
        f"memory gained from the {tenth}th trial to the last", f"{held[-1] - held[tenth]:.0f} MB"
    )
    taken = seconds(lambda: rank("trials", tracking_uri="sqlite:///mlflow.db"))
    yield Figure(f"ranking the {TRIALS} trials", f"{taken:.2f} s")


def _evaluation() -> Iterator[Figure]:
    held, model = loader(400, rows=500), Screen()

    def evaluate(own: list[Any]) -> None:
        trainer = Trainer(accelerator="cpu", callbacks=own, logger=False, **QUIET)
        trainer.validate(model, held, verbose=False)
        trainer.test(model, held, verbose=False)

    times = race({"bare": lambda: evaluate([]), "ours": lambda: evaluate(measuring())}, rounds=2)
    yield _added("validating and testing 200,000 rows: tuner, intervals, report", *times.values())


def _intervals() -> Iterator[Figure]:
    for rows in 4000, 150_000:
        bootstrap = Bootstrap(SpearmanCorrCoef())
        bootstrap.update(*batches("regression", 1, rows)[0])
        yield Figure(
            f"intervals of Spearman, {rows:,} rows", f"{seconds(bootstrap.intervals):.2f} s"
        )
