"""What `HealthMonitor` adds to a step, against Lightning's three tools and against one read."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ThroughputMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import grad_norm
from torch import nn

from benchmarks import harness
from benchmarks.harness import Comparison
from lightmeter.callbacks import HealthMonitor

STEPS, EVERY = 100, 50


class Idle(torch.optim.Optimizer):
    def step(self, closure: Any) -> Any:  # type: ignore[override]
        return closure()


class Model(LightningModule):
    """It keeps the time that each step spends outside its own forward and backward passes."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.outside: list[float] = []
        self.left = 0.0

    def training_step(self, batch: Any) -> Any:
        harness.wait()
        self.outside.append(time.perf_counter() - self.left)
        return self.net(batch).square().mean()

    def optimizer_zero_grad(self, *_: Any) -> None:
        pass

    def backward(self, loss: torch.Tensor, *_: Any) -> None:  # type: ignore[override]
        self.zero_grad()
        loss.backward()
        harness.wait()
        self.left = time.perf_counter()

    def configure_optimizers(self) -> Any:
        return Idle(self.parameters(), {"lr": 0.1})


class TunedNorm(Callback):
    """It takes the norm at every step, since a spike must show, but logs only at logging points."""

    def __init__(self) -> None:
        self.norms: list[torch.Tensor] = []

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        self.norms.append(grad_norm(module, 2)["grad_2.0_norm_total"])
        if len(self.norms) == EVERY:
            norms, self.norms = torch.stack(self.norms), []
            module.log_dict({"grad_norm": norms.mean(), "grad_norm_max": norms.max()})


class UsualNorm(Callback):
    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        total = grad_norm(module, 2)["grad_2.0_norm_total"]
        module.log("grad_norm", total)
        module.log("grad_norm_max", total, reduce_fx="max")


class BareNorm(Callback):
    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        torch.nn.utils.get_total_norm([p.grad for p in optimizer.param_groups[0]["params"]])


def _outside(model: Model, callbacks: list[Callback], steps: int) -> float:
    model.outside = []
    rows = torch.randn(steps + 2, 4, model.net[0].in_features)
    Trainer(
        accelerator=harness.DEVICE.type,
        devices=1,
        max_epochs=1,
        callbacks=callbacks,
        logger=DummyLogger(),
        log_every_n_steps=EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, torch.utils.data.DataLoader(rows, None))
    return statistics.mean(model.outside[2:])


def _added(model: Model, steps: int, **sides: Any) -> dict[str, float]:
    sides["bare"] = list
    rounds = [{k: _outside(model, build(), steps) for k, build in sides.items()} for _ in range(9)]
    return {k: statistics.median(each[k] - each["bare"] for each in rounds) for k in sides}


def comparisons() -> Iterator[Comparison]:
    def stock(norm: type[Callback]) -> Any:
        return lambda: [norm(), LearningRateMonitor("step"), ThroughputMonitor(len)]

    sides = {"ours": lambda: [HealthMonitor()], "norm": lambda: [BareNorm()]}
    for layers in (2, 150):
        times = _added(
            Model(layers, 32), STEPS, **sides, usual=stock(UsualNorm), tuned=stock(TunedNorm)
        )
        workload, ours = f"health, {2 * layers} parameter tensors", times["ours"]
        yield Comparison(workload, ours, times["usual"], "Lightning's tools, as usual", 3)
        yield Comparison(workload, ours, times["tuned"], "Lightning's tools, hand-tuned", 3)
        yield Comparison(workload, ours, times["norm"], "torch's total norm alone", 0.5)
    times = _added(Model(24, 1024), EVERY, **sides)
    workload = "health, 25 million parameters"
    yield Comparison(workload, times["ours"], times["norm"], "torch's total norm alone", 1 / 1.2)
