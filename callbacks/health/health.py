"""The callback that watches gradients, learning rates, speed and memory."""

import functools
import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from lightmeter.callbacks import lightning
from lightmeter.callbacks.health import gauges, gradients
from lightmeter.callbacks.health.clock import Clock, Times
from lightmeter.callbacks.health.gradients import Gradients, Measured, Reading, Step, Witness
from lightmeter.callbacks.health.norms import squared_weights
from lightmeter.callbacks.health.record import Record
from lightmeter.callbacks.lightning import LightCallback
from lightmeter.callbacks.monitor import publisher
from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.run_keeper import keep_runs
from lightmeter.loggers.endings import is_sigterm
from lightmeter.metrics.ranks import Ranks

log = logging.getLogger(__name__)

STATE_VERSION = 1
TAG = "lightmeter.nonfinite_at_step"
_MOST_UNREAD = 4096  # batches, where logging points are further apart


def _uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """A step that optimises by hand runs hooks, and may be compiled. They would be traced too."""

    @functools.wraps(hook)
    def run(*args: Any) -> None:
        (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(*args)  # type: ignore[no-untyped-call]

    return run


class _Share(NamedTuple):
    """What a rank knows at a logging point."""

    reading: Reading
    times: Times
    weights: float  # their part in the squared norm
    megabytes: float

    def merge(self, other: "_Share") -> "_Share":
        both = self.reading.merge(other.reading), self.times.merge(other.times)
        return _Share(*both, self.weights + other.weights, max(self.megabytes, other.megabytes))


class HealthMonitor(LightCallback):
    """Logs gradient norms, learning rates, speed and memory under `health/`.

    It also says when training has gone wrong, as when the gradients stop being finite or some
    parameters never get one. It needs no `MetricMonitor`, has no options, and never stops a run.
    """

    state_key = "HealthMonitor"  # Lightning reads it before every hook, so it is not a property.

    def __init__(self) -> None:
        # The record, and the steps that it lacks. They are replaced together.
        self._now: tuple[Record, list[Step]] = Record(), []
        self._ranks, self._can_meet, self._is_fitting = Ranks(), True, True
        self._module: int | None = None  # the id of the one that the record is of
        self._let_go()

    def _let_go(self) -> None:
        self._gradients, self._clock = Gradients(), Clock(bool)
        self._forget_backward()
        self._rates: dict[int, list[Any]] = {}
        self._count: RowCounter | None = None
        self._unread = 0

    def _forget_backward(self) -> None:
        self._loss: Tensor | None = None  # summed, since the last optimiser step
        self._measured: Measured | None = None
        self._witness: Witness | None = None  # of its gradients, in a step that optimises by hand
        self._stepped = False  # whether an optimiser has used it

    @property
    def record(self) -> Record:
        """All that is known as of the last logging point, or of the end of training."""
        return self._now[0]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A new `fit` starts with a clean record, unless its checkpoint brings one."""
        self._is_fitting = stage == TrainerFn.FITTING
        if self._is_fitting and not (trainer.global_step and self._module == id(pl_module)):
            self._now, self._module = (Record(), []), id(pl_module)
        self._ranks, self._can_meet = lightning.ranks_of(trainer), True
        lightning.hand_back(trainer, self, "_now")
        keep_runs(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the clock."""
        self._let_go()
        self._now = self.record._replace(times=tuple(Times())), []  # The loader may be another.
        self._clock = Clock(functools.partial(gauges.is_idle, trainer.strategy.root_device))
        self._sees_gradients = not isinstance(trainer.strategy, DeepSpeedStrategy)
        lightning.watch_fetches(trainer, self._clock.asking, self._clock.answered)
        lightning.watch_backward(trainer, functools.partial(self._after_backward, trainer))
        self._post(trainer, {"nonfinite_steps": self.record.nonfinite_steps})

    # A step

    @_uncompiled
    def _after_backward(self, trainer: Any, loss: Any) -> None:
        """Measure now, before any hook or a step that optimises by hand can clip."""
        if self not in lightning.callbacks_of(trainer):  # A tuner has taken over.
            self._clock.pause()
            return
        if self._stepped and trainer.lightning_module.automatic_optimization:
            return  # L-BFGS is trying further points.
        if self._stepped:
            self._forget_backward()
        loss = (loss.to_local() if hasattr(loss, "placements") else loss).detach()
        loss = loss.float().sum() if loss.ndim else loss  # A scaler leaves it finite if it was.
        self._loss = loss if self._loss is None else self._loss.float() + loss
        if self._sees_gradients and not lightning.is_accumulating(trainer):
            self._measured = self._gradients.measure(trainer, self._loss, _scaler(trainer))
            if not trainer.lightning_module.automatic_optimization:
                self._witness = Witness(self._measured.layout.parameters)

    @_uncompiled
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Keep what was measured, for this optimiser."""
        at = next((at for at, each in enumerate(trainer.optimizers) if each is optimizer), None)
        if at is None or (self._stepped and pl_module.automatic_optimization):
            return
        measured = self._measured
        is_stale = measured is None or (self._witness and not self._witness.knows(optimizer))
        # Some backward pass did not come through Lightning. Then a scaler would not know of it.
        if is_stale and self._sees_gradients and not _scaler(trainer):
            measured = self._gradients.measure(trainer, self._loss)
        if measured:
            self._now[1].append(Step(lightning.logger_step(trainer), at, measured))
        self._rates[at] = gauges.rates_of(optimizer)
        self._stepped = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Count the batch, and log what is due."""
        if self._stepped:
            self._forget_backward()
        elif not pl_module.automatic_optimization:  # The step may have thrown its batch away.
            self._loss = None
        if self._count is None:
            self._count = RowCounter(trainer.train_dataloader)
        rows = self._count(batch) if self._ranks.shard == self._ranks.rank else 0
        at = lightning.position(trainer, accumulation := trainer.accumulate_grad_batches)
        self._clock.tick(rows or 0, at.is_last or not (at.number + 1) % accumulation)
        self._unread += 1
        if at.is_logged:
            self._log(trainer, at.step)
        elif self._unread >= _MOST_UNREAD:
            self._catch_up(trainer, self._ranks.folded(gradients.read(self._now[1]), Reading.merge))

    # What is left out of the time

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop the clock."""
        self._clock.pause()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop the clock. The next epoch may have another loader."""
        self._clock.pause()
        self._count = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any
    ) -> None:
        """Stop the clock."""
        self._clock.pause()

    # Logging

    def _log(self, trainer: Trainer, step: int) -> None:
        device, reading = trainer.strategy.root_device, gradients.read(self._now[1])
        weights = -math.inf
        with suppress(NotImplementedError):  # Quantised weights may have no norm.
            if self._sees_gradients:
                weights = squared_weights(trainer.lightning_module, trainer.strategy.model, device)
        self._clock.tick()  # The host may have run ahead of the device.
        own = _Share(reading, self._clock.times, weights, gauges.peak_megabytes(device))
        reading, times, weights, megabytes = self._ranks.folded(own, _Share.merge)
        self._catch_up(trainer, reading, times)
        values = self.record.values() | gauges.learning_rates(trainer.optimizers, self._rates)
        if weights != -math.inf:
            values["weight_norm"] = weights**0.5
        if times.steps:
            values["step_s"] = times.seconds / times.steps
            values["data_wait"] = times.waited / times.seconds
        if times.rows:
            values["rows_per_s"] = times.rows / times.seconds
        values["memory_mb"] = megabytes
        self._now = self.record.logged(step, values), []
        publisher.write(trainer, self._post(trainer, values), step)

    def _catch_up(self, trainer: Trainer, reading: Reading, times: Times | None = None) -> None:
        """Move all ranks' steps into the record, and speak of the first that was not finite."""
        record = self.record.with_steps(reading)
        if times is not None:
            record = record._replace(times=tuple(Times(*record.times).plus(times)))
            self._clock.times = Times()
        is_news = record.alarm and not record.is_announced
        self._now, self._unread = (record._replace(is_announced=bool(record.alarm)), []), 0
        if is_news and trainer.is_global_zero:
            log.warning("%s Training goes on.", record.alarm)
            for logger in trainer.loggers:
                if getattr(logger, "tracker", None) == "mlflow":
                    logger.set_tags({TAG: record.first_step})  # type: ignore[attr-defined]

    @staticmethod
    def _post(trainer: Trainer, values: dict[str, float]) -> dict[str, float]:
        values = {f"health/{key}": value for key, value in values.items()}
        trainer.callback_metrics.update(publisher.as_tensors(values))
        return values

    # The end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the last steps, and name the faults that are clear."""
        own = _Share(gradients.read(self._now[1]), self._clock.times, 0, 0)
        reading, times, *_ = self._ranks.folded(own, _Share.merge)
        self._catch_up(trainer, reading, times)
        still = sorted(gradients.trainable_in(pl_module).intersection(self.record.trainable))
        self._now = self.record._replace(trainable=still), []
        self._post(trainer, {"nonfinite_steps": self.record.nonfinite_steps})
        for sentence in self.record.diagnoses() if trainer.is_global_zero else ():
            log.warning(sentence)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the trainer as it was, and hold no tensor."""
        lightning.stop_watching(trainer)
        self._now = self.record, []
        self._let_go()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """A NaN may be what raised. Other ranks may not have failed, so only this one is read."""
        self._can_meet = is_sigterm(exception)
        with suppress(RuntimeError):  # The device may be broken.
            if self._ranks.size == 1:
                self._catch_up(trainer, gradients.read(self._now[1]))
        self.teardown(trainer, pl_module, "")

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The record, with the steps since the last logging point. Every rank must call this."""
        record, steps = self._now
        if lightning.can_meet(self._ranks, self._can_meet):
            reading = self._ranks.folded(gradients.read(list(steps)), Reading.merge)
            record = record.with_steps(reading)
        return {"version": STATE_VERSION, "record": json.dumps(record._asdict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint. Testing an earlier one keeps what the whole fit found."""
        self.check_version(state_dict, STATE_VERSION)
        if self._is_fitting or not self.record.history:
            self._now = Record(**json.loads(state_dict["record"])), []


def _scaler(trainer: Trainer) -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
