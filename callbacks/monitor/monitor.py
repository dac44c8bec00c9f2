"""The callback that measures every stage."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks import steps
from lightmeter.callbacks.base import LightCallback
from lightmeter.callbacks.monitor import choices, evaluation, padding, pairings
from lightmeter.callbacks.monitor.evaluation import Evaluation
from lightmeter.callbacks.monitor.gauge import Gauge
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.listener import callbacks_of, listeners
from lightmeter.callbacks.monitor.meters import Ranks
from lightmeter.callbacks.monitor.publisher import AfterHook, Publisher
from lightmeter.callbacks.monitor.training import Training
from lightmeter.callbacks.monitor.units import Units
from lightmeter.callbacks.run_keeper import keep_runs
from lightmeter.loggers.endings import is_sigterm
from lightmeter.metrics import UnmatchedStateWarning

STATE_VERSION = 1


class MetricMonitor(LightCallback):
    """Measures what each step returns, and logs exact step and epoch values.

    Args:
        metrics: A list of metrics or registry names, or a mapping of them by key.
        heads: Instead of `metrics`, such a list for each head.
        kind: What short names like "f1" mean, and the default metrics; one, or one per head.
        options: Options for the metrics chosen by name; under a head's name, for that head's.
        preds: Where the predictions are: a key of the step's output, or a path from `outputs`,
            `batch` or `module`. With heads, one path to a mapping or a path per head.
        targets: Likewise.
        extras: Paths of keywords that the step does not return under their own name, such as
            `mask`, `loss` or `batch_size`.
        classes: Names for the values by class; with heads, by head.
        groups: Names for the integer ids that the step returns as `groups`.
        target_mean: What was subtracted to standardise the targets.
        target_scale: What they were then divided by.
        scaled_stages: The stages whose steps return standardised values.
        shift: How many positions ahead each prediction looks: 1 for the next token.
        intervals: A level such as 0.95, for confidence intervals on test values.
        stages: The stages to measure.
        prefix: What every key starts with. Monitors of one trainer need different ones.
        prog_bar: Keys or patterns to show on the progress bar; True for all.
        x_axis: "step", or "epoch" to put epoch values at the epoch's number.
        drop_padding: Whether to take the rows that a distributed sampler repeats out of
            evaluation batches.
    """

    def __init__(
        self,
        metrics: Any = None,
        heads: Mapping[str, Any] | None = None,
        *,
        kind: str | Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        preds: str | Mapping[str, str] = "preds",
        targets: str | Mapping[str, str] = "targets",
        extras: Mapping[str, Any] | None = None,
        classes: Any = None,
        groups: int | Sequence[str] | None = None,
        target_mean: Any = None,
        target_scale: Any = None,
        scaled_stages: str | Sequence[str] = choices.STAGES,
        shift: int = 0,
        intervals: float | None = None,
        stages: str | Sequence[str] = choices.STAGES,
        prefix: str = "",
        prog_bar: bool | str | Sequence[str] = ("train/loss_step", "val/loss"),
        x_axis: str = "step",
        drop_padding: bool = True,
    ) -> None:
        prefix = str(prefix or "")
        prefix += "/" if prefix[-1:].isalnum() else ""
        stacks = choices.stacks(metrics, heads, kind, options)
        paths = {"preds": preds, "targets": targets, **(extras or {})}
        names = choices.class_names(classes, list(stacks))
        self.gauge = Gauge(stacks, groups, names, prefix, paths, int(shift))
        scaled_stages = choices.stages("scaled_stages", scaled_stages)
        if target_mean is not None or target_scale is not None:
            units = Units(target_mean, target_scale, self.gauge.members)
            self.gauge.units = dict.fromkeys(scaled_stages, units)
        self.stages = choices.stages("stages", stages)
        level = 0.95 if intervals is True else intervals
        self.intervals = naming.number("intervals", level, 0.5, 0.999) if level else None
        self.by_epoch = naming.one_of("x_axis", x_axis, ("step", "epoch")) == "epoch"
        self.drop_padding = naming.flag("drop_padding", drop_padding)
        self._shown = choices.shown(prog_bar, self.gauge)
        self._state_key = self._generate_state_key(prefix=prefix)
        self._ranks = Ranks()
        self._is_fitting = True
        self._can_meet = True  # whether all ranks will come to the next checkpoint
        self._is_starting = True  # whether no batch has been trained since `setup`
        self._evaluation: Evaluation | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.results: dict[str, list[Results]] = {}  # each stage's latest, one per dataloader
        self.publisher = Publisher(self._shown)
        self._training = Training(self.gauge, self.publisher, self.by_epoch)
        self._is_judged = True  # whether an epoch has ended since the latest values came

    @property
    def state_key(self) -> str:
        """Lightning reads this before every hook, so it is made once."""
        return self._state_key

    # Setting up

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check the callbacks that read our keys, before anything is trained."""
        self._is_fitting = stage == TrainerFn.FITTING
        if self._is_fitting:
            if not trainer.global_step:  # Otherwise the same trainer goes on.
                self._start_afresh()
            pairings.check_modes(trainer, self.gauge.look_up)
            pairings.check_timing(trainer, self.gauge.look_up, "val")
        self._ranks = self._training.ranks = Ranks.of(trainer)
        self._can_meet = self._is_starting = True
        if self.drop_padding:
            padding.start_unpadding(trainer)
        keep_runs(trainer)
        self._choose_hooks(callbacks_of(trainer))

    def _choose_hooks(self, callbacks: list[Callback]) -> None:
        for hook in ("on_train_batch_start", "on_before_backward", "on_after_backward"):
            vars(self).pop(hook, None)
        self._training.divisor = None
        if not self.gauge.reader.reads_submodules:
            self.skip_hooks(MetricMonitor, "on_train_batch_start", "on_after_backward")
            # Only a callback that ends the batch before we do can change the divisor under us.
            earlier = (type(each).on_train_batch_end for each in callbacks[: callbacks.index(self)])
            if all(hook.__qualname__ == "Callback.on_train_batch_end" for hook in earlier):
                self.skip_hooks(MetricMonitor, "on_before_backward")

    def _begin(self, trainer: Trainer, stage: str) -> None:
        self.gauge.reader.attach(trainer.lightning_module)
        if stage in self.gauge.units and stage in self.stages:
            self.gauge.units[stage].look_up(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the module and the strategy as they were."""
        self.gauge.reader.detach()
        AfterHook.cancel_all(pl_module)
        padding.stop_unpadding(trainer)
        self._evaluation = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Other ranks may not have failed, so a checkpoint from here must not wait for them."""
        self._can_meet = self._ranks.shard is None or is_sigterm(exception)
        self._training.write_epochs(trainer)
        self.teardown(trainer, pl_module, "")

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After a restart, put back the values that callbacks may read before new ones come."""
        self._begin(trainer, "train")
        pairings.check_modes(trainer, self.gauge.look_up)  # Schedulers exist only by now.
        steps.restart_validation(trainer)
        self.publisher.post(trainer, dict(self.publisher.latest))

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Only what submodules return from here on belongs to the step."""
        self.gauge.reader.forget()

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        """Note what the loss was divided by. Activation checkpointing runs submodules again now."""
        self._training.divisor = trainer.accumulate_grad_batches
        for tap in self.gauge.reader.taps:
            tap.listening = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Listen to submodules again."""
        for tap in self.gauge.reader.taps:
            tap.listening = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Take in the batch, and log what is due."""
        if self._is_starting:
            self._after_first_batch(trainer)
        if "train" in self.stages:
            batch_idx, is_logged, is_last = steps.position(trainer)
            self._training.take(trainer, pl_module, outputs, batch, batch_idx)
            if is_logged:
                self._training.log_window(trainer)
            if is_last:
                self._close_training(trainer, steps.logger_step(trainer), is_over=True)
        self.gauge.reader.forget()

    def _after_first_batch(self, trainer: Trainer) -> None:
        self._is_starting = False
        self._training.write_epochs(trainer)
        # A training key may be the module's own, and fresh at every step. That shows only now.
        self.publisher.notice(trainer, pairings.watched_keys(trainer))
        theirs, look_up = self.publisher.theirs, self.gauge.look_up
        pairings.check_timing(trainer, lambda k: None if k in theirs else look_up(k), "train")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close an epoch that was stopped before its last batch."""
        self._close_training(trainer, max(steps.logger_step(trainer) - 1, 0), is_over=False)
        if self._is_starting and self._is_judged:
            pairings.excuse_repeated_check(trainer, self.publisher.latest)
        self._is_judged = True
        AfterHook(pl_module, "on_train_epoch_end", lambda: self._training.write_epochs(trainer))

    def _close_training(self, trainer: Trainer, step: int, is_over: bool) -> None:
        if results := self._training.close_epoch(trainer, step, is_over):
            self._remember(trainer, [results])
            self._announce(trainer, [results])

    # Validation and testing

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start a pass."""
        stage = "test" if trainer.testing else "val"
        self._begin(trainer, stage)
        if stage in self.stages:
            extra = [m for each in listeners(trainer) for m in each.extra_members(self, stage)]
            level = self.intervals if stage == "test" else None
            self._evaluation = Evaluation(trainer, self.gauge, stage, extra, level)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        """Take in the batch."""
        if self._evaluation is not None:
            self._evaluation.take(outputs, batch, batch_idx, dataloader_idx)
        self.gauge.reader.forget()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Publish the pass."""
        current, self._evaluation = self._evaluation, None
        if current is None:
            return
        if not (results := current.close(trainer, self._ranks, current.stage in self.results)):
            return
        # In `fit` the publisher remembers; `validate` and `test` leave no trace on it.
        poster = self.publisher if trainer.state.fn == TrainerFn.FITTING else Publisher(self._shown)
        for each in results:
            poster.post(trainer, each.headlines)
        self._remember(trainer, results)

        def finish() -> None:
            self._announce(trainer, results)
            evaluation.write(trainer, poster, results, self.by_epoch)

        hook = "on_test_epoch_end" if current.stage == "test" else "on_validation_epoch_end"
        AfterHook(pl_module, hook, finish)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _remember(self, trainer: Trainer, results: list[Results]) -> None:
        for each in results:
            each.epoch = trainer.current_epoch
        self.results[results[0].stage], self._is_judged = results, False

    def _announce(self, trainer: Trainer, results: list[Results]) -> None:
        for listener in listeners(trainer):
            listener.on_results(trainer, self, results)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Every rank's share of the training state. Lightning calls this on all ranks."""
        if self._can_meet:
            self._training.meters.collect(self._ranks)
        return {
            "version": STATE_VERSION,
            "training": self._training.state_dict(),
            "latest": dict(self.publisher.latest),
            "is_judged": self._is_judged,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint, on any number of ranks."""
        self.check_version(state_dict, STATE_VERSION)
        with warnings.catch_warnings():
            if not self._is_fitting:  # Only training goes on from these states.
                warnings.simplefilter("ignore", UnmatchedStateWarning)
            self._training.load_state_dict(state_dict["training"])
        self.publisher.latest = dict(state_dict["latest"])
        self._is_judged = state_dict["is_judged"]


def monitors_of(trainer: Trainer) -> list[MetricMonitor]:
    """The trainer's monitors."""
    return [each for each in callbacks_of(trainer) if isinstance(each, MetricMonitor)]
