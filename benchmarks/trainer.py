"""The time that measuring and logging add to a training step, in a real Trainer.

It is small beside a shared machine's noise. So the Trainers take turns of a few dozen steps, and a
turn's time is divided by that of some fixed arithmetic in it before the bare loop's is subtracted.
The forward pass would be no fair reference: it slows down when logging empties the caches.
"""

import importlib.util
import queue
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, loggers
from torch import nn
from torch.nn import functional

from benchmarks import harness
from benchmarks.harness import Comparison, wait
from benchmarks.metrics import FOUR
from benchmarks.peers import Problem
from lightmeter.callbacks import MetricMonitor

ROUNDS = 45
WARM_STEPS = 5  # untimed, at the start of each turn
HEADS = {"digit": Problem("multiclass", FOUR, 10), "odd": Problem("binary", FOUR)}
TERMS = [f"term{number}" for number in range(8)]


class Turn(NamedTuple):
    """The seconds that some steps took, and the part of them spent on the reference."""

    seconds: float
    reference: float
    steps: int


class TwoHeads(LightningModule):
    """`measure(model, loss, preds, targets)` gives what a step returns.

    It trains `steps` timed steps whenever it gets a `go`, and puts what they took in `turns`.
    """

    def __init__(self, measure: Callable[..., Any], steps: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 11))
        self.measure, self.steps = measure, steps
        self.go, self.turns = threading.Semaphore(0), queue.SimpleQueue()
        self.began = self.reference = 0.0
        self.register_buffer("term", torch.rand(()))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        position = batch_idx % (WARM_STEPS + self.steps)
        if position == 0:
            wait()
            self.turns.put(Turn(time.perf_counter() - self.began, self.reference, self.steps))
            self.go.acquire()
        elif position == WARM_STEPS:
            wait()
            self.began, self.reference = time.perf_counter(), 0.0

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        start = time.perf_counter()
        sum(range(5000))
        self.reference += time.perf_counter() - start
        pixels, digit, odd = batch
        logits = self.net(pixels)
        preds = {"digit": logits[:, :10], "odd": logits[:, 10].sigmoid()}
        loss = functional.cross_entropy(preds["digit"], digit)
        loss = loss + functional.binary_cross_entropy(preds["odd"], odd.float())
        return self.measure(self, loss, preds, {"digit": digit, "odd": odd})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def bare(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return loss


def returned(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return {"loss": loss, "preds": preds, "targets": targets}


def only_copied(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return returned(model, loss, preds, targets)


class Copier(Callback):
    """The least that a monitor does. It copies a step's tensors, and logs made-up numbers."""

    def __init__(self) -> None:
        self.kept, self.values = [], dict.fromkeys([f"train/{n}_step" for n in range(9)], 0.5)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any) -> None:
        tensors = outputs["loss"], *outputs["preds"].values(), *outputs["targets"].values()
        self.kept.append([each.detach().clone() for each in tensors])
        if len(self.kept) == trainer.log_every_n_steps:
            self.kept = []
            for logger in trainer.loggers:
                logger.log_metrics(self.values, trainer.global_step)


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


def with_terms(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    return {"loss": loss, "preds": preds, "targets": targets, **dict.fromkeys(TERMS, model.term)}


def logged_terms(model: Any, loss: Any, preds: Any, targets: Any) -> Any:
    for name in TERMS:
        model.log(name, model.term, on_step=True, on_epoch=True, batch_size=64)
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


def fit(model: TwoHeads, every: int, folder: str) -> None:
    """Train for all of the model's turns, logging at `every`th step."""
    device, measure, callbacks = harness.DEVICE, model.measure, []
    if is_ours := measure in (returned, with_terms):
        callbacks = [MetricMonitor(heads={head: problem.ours() for head, problem in HEADS.items()})]
    elif is_ours := measure is only_copied:
        callbacks = [Copier()]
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
        logger=measure is not bare and trackers(folder, is_ours),
        callbacks=callbacks,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = [batch] * (ROUNDS * (WARM_STEPS + model.steps) + 1)
    trainer.fit(model, torch.utils.data.DataLoader(data, None, collate_fn=lambda b: b))


def take_turns(runs: Mapping[str, tuple[Callable[..., Any], int, int]]) -> list[dict[str, Turn]]:
    """Each round's turns. Every Trainer has a thread and a store, and only one runs at a time."""
    models = {name: TwoHeads(measure, steps) for name, (measure, _, steps) in runs.items()}

    def turn(model: TwoHeads) -> Turn:
        model.go.release()
        return model.turns.get(timeout=120)

    with tempfile.TemporaryDirectory() as root:
        threads = {}
        for name, model in models.items():
            arguments = model, runs[name][1], tempfile.mkdtemp(dir=root)
            threads[name] = threading.Thread(target=fit, args=arguments, daemon=True)
            threads[name].start()
            model.turns.get(timeout=120)  # It has come to its first batch.
        dealer = random.Random(0)  # A turn is slower after a heavy one, so the order changes.
        orders = (dealer.sample(list(models), len(models)) for _ in range(ROUNDS))
        rounds = [{name: turn(models[name]) for name in order} for order in orders]
        for name, model in models.items():
            model.go.release()
            threads[name].join()
    return rounds


def comparisons() -> Iterator[Comparison]:
    runs = {  # how it measures, the steps between logging points, and the steps in a turn
        "bare": (bare, 50, 50),
        "ours": (returned, 50, 50),
        "tuned": (hand_tuned, 50, 50),
        "ours, every step": (returned, 1, 20),
        "tuned, every step": (hand_tuned, 1, 5),
        "copied": (only_copied, 50, 50),
        "copied, every step": (only_copied, 1, 20),
        "usual": (as_usual, 50, 50),
        "terms": (with_terms, 50, 50),
        "logged terms": (logged_terms, 50, 50),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The model gains nothing from more, and the sender needs a core.
    rounds = take_turns(runs)[5:]  # Until then, our sender is starting.
    torch.set_num_threads(threads)
    unit = statistics.median(each["bare"].reference / each["bare"].steps for each in rounds)

    def added(name: str, to: str = "bare") -> float:
        pairs = ((each[name], each[to]) for each in rounds)
        return unit * statistics.median(
            own.seconds / own.reference - plain.seconds / plain.reference for own, plain in pairs
        )

    for workload, ours, peer, target in [
        ("a step: hand-tuned, logging every 50", "ours", "tuned", 12),
        ("a step: as usually written", "ours", "usual", 100),
        ("a step: hand-tuned, logging every step", "ours, every step", "tuned, every step", 25),
        ("limit: only copying, logging every 50", "copied", "tuned", 12),
        ("limit: only copying, logging every step", "copied, every step", "tuned, every step", 25),
    ]:
        yield Comparison(workload, added(ours), added(peer), "torchmetrics", target)
    terms = added("terms", to="ours"), added("logged terms")
    yield Comparison("eight terms, on step and epoch", *terms, "self.log", 20)
