"""The time that measuring and logging add to a training step, in a real Trainer.

It is small beside a shared machine's noise. So runs are interleaved, and each one's step time is
divided by that of some fixed arithmetic in the same steps before the bare loop's is subtracted.
The forward pass would be no fair reference: it slows down when logging empties the caches.
"""

import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, loggers
from torch import nn
from torch.nn import functional

from benchmarks import harness
from benchmarks.harness import Comparison, wait
from benchmarks.metrics import FOUR
from benchmarks.peers import Problem
from lightmeter.callbacks import MetricMonitor

ROUNDS = 7
HEADS = {"digit": Problem("multiclass", FOUR, 10), "odd": Problem("binary", FOUR)}


class TwoHeads(LightningModule):
    """`measure(model, loss, preds, targets)` gives what a step returns."""

    def __init__(self, measure: Callable[..., Any]) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 11))
        self.measure = measure
        self.began = self.ended = self.reference = 0.0

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        start = time.perf_counter()
        self.began = self.began or start
        sum(range(5000))
        self.reference += time.perf_counter() - start
        pixels, digit, odd = batch
        logits = self.net(pixels)
        preds = {"digit": logits[:, :10], "odd": logits[:, 10].sigmoid()}
        loss = functional.cross_entropy(preds["digit"], digit)
        loss = loss + functional.binary_cross_entropy(preds["odd"], odd.float())
        return self.measure(self, loss, preds, {"digit": digit, "odd": odd})

    def on_train_end(self) -> None:
        wait()
        self.ended = time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def bare(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return loss


def returned(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return {"loss": loss, "preds": preds, "targets": targets}


def hand_tuned(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    """`update` only; computed, logged and reset at logging points."""
    for head, collection in model.collections.items():
        collection.update(preds[head].detach(), targets[head])
    model.losses.append(loss.detach())
    if len(model.losses) == model.trainer.log_every_n_steps:
        values = {"loss": torch.stack(model.losses).mean()}
        for head, collection in model.collections.items():
            values |= {f"{head}/{name}": value for name, value in collection.compute().items()}
            collection.reset()
        model.losses = []
        for logger in model.loggers:
            logger.log_metrics({k: v.item() for k, v in values.items()}, model.global_step)
    return loss


def as_usual(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    for head, collection in model.collections.items():
        collection(preds[head], targets[head])
        members = {f"{head}/{name}": metric for name, metric in collection.items()}
        model.log_dict(members, on_step=True, on_epoch=True)
    model.log("loss", loss, on_step=True, on_epoch=True, batch_size=64)
    return loss


def trackers(folder: str, ours: bool) -> list[Any]:
    """MLflow on SQLite and TensorBoard; where those are not installed, CSV for both sides."""
    if not all(importlib.util.find_spec(name) for name in ("mlflow", "tensorboard", "hydra")):
        return [loggers.CSVLogger(folder)]
    from lightmeter.loggers import MLflowLogger, TensorBoardLogger

    mlflow, board = (
        (MLflowLogger, TensorBoardLogger)
        if ours
        else (loggers.MLFlowLogger, loggers.TensorBoardLogger)
    )
    return [mlflow(tracking_uri=f"sqlite:///{folder}/mlflow.db", save_dir=folder), board(folder)]


def run(measure: Callable[..., Any], every: int, steps: int, folder: str) -> tuple[float, float]:
    """A step's time in units of the reference, and that unit in seconds."""
    device, model, callbacks = harness.DEVICE, TwoHeads(measure), []
    if measure is returned:
        callbacks = [MetricMonitor(heads={head: problem.ours() for head, problem in HEADS.items()})]
    elif measure is not bare:
        model.collections = nn.ModuleDict({h: p.torchmetrics(device) for h, p in HEADS.items()})
        model.losses = []
        for module in model.collections.modules():
            if measure is as_usual and hasattr(module, "validate_args"):
                module.validate_args = True
    digits = torch.randint(10, (64,), device=device)
    batch = torch.randn(64, 64, device=device), digits, digits % 2
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        log_every_n_steps=every,
        logger=measure is not bare and trackers(folder, measure is returned),
        callbacks=callbacks,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader([batch] * steps, None, collate_fn=lambda b: b))
    return (model.ended - model.began) / model.reference, model.reference / steps


def comparisons() -> Iterator[Comparison]:
    runs = {
        "bare": (bare, 50, 1500),
        "ours": (returned, 50, 1500),
        "tuned": (hand_tuned, 50, 500),
        "usual": (as_usual, 50, 200),
        "ours, every step": (returned, 1, 500),
        "tuned, every step": (hand_tuned, 1, 50),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The model gains nothing from more, and the sender needs a core.
    with tempfile.TemporaryDirectory() as folder:
        rounds = [
            {name: run(*how, folder) for name, how in runs.items()} for _ in range(ROUNDS + 1)
        ][1:]
    torch.set_num_threads(threads)
    unit = statistics.median(each["bare"][1] for each in rounds)

    def added(name: str) -> float:
        return statistics.median(each[name][0] - each["bare"][0] for each in rounds) * unit

    for workload, ours, peer, target in [
        ("a step: hand-tuned, logging every 50", "ours", "tuned", 10),
        ("a step: as usually written", "ours", "usual", 40),
        ("a step: hand-tuned, logging every step", "ours, every step", "tuned, every step", 25),
    ]:
        yield Comparison(workload, added(ours), added(peer), "torchmetrics", target)
