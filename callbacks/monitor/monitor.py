"""The callback that measures every stage."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks import lightning
from lightmeter.callbacks.lightning import AfterHook, LightCallback
from lightmeter.callbacks.monitor import choices, evaluation, padding, pairings
from lightmeter.callbacks.monitor.evaluation import Evaluation
from lightmeter.callbacks.monitor.indices import Recording
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.known import KnownKeys
from lightmeter.callbacks.monitor.listener import listeners
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.callbacks.monitor.spec import specs_of
from lightmeter.callbacks.monitor.steps import HOOKS
from lightmeter.callbacks.monitor.submodules import listening
from lightmeter.callbacks.monitor.training import Training
from lightmeter.callbacks.monitor.units import Units
from lightmeter.callbacks.options import Labels, Scaling, Source, Stage, Unparsed
from lightmeter.callbacks.run_keeper import keep_runs
from lightmeter.loggers.endings import is_sigterm
from lightmeter.metrics import UnmatchedStateWarning
from lightmeter.metrics.kinds import Kind, Metrics
from lightmeter.metrics.ranks import Ranks
from lightmeter.naming import AnySpelling

STATE_VERSION = 2  # Version 1 lacks terms, the last batch's place and the latest values' epoch.


class MetricMonitor(LightCallback):
    """Measures what each step returns, and logs exact step and epoch values.

    A step returns a mapping such as `{"loss": loss, "preds": logits, "targets": labels}`, and the
    monitor logs keys such as `train/loss_step` and `val/f1`. A *stage* is "train", "val" or
    "test". A *head* is one of a model's several named outputs, with metrics of its own. A *term*
    is any other single float that a step returns, such as `kl`, and is averaged as the loss is.
    A *path* is a text that says where a value is, such as "logits" (a key of the step's output),
    "batch.1" or "module.net.fc" (what that submodule returned).

    Args:
        metrics: The metrics, as a list of names, metric objects or functions, or as a mapping of
            them by the name to log. If neither this nor `kind` is given, only the loss and its
            terms are logged.
        heads: For a model with heads, a mapping from each head's name to its metrics. It takes
            the place of `metrics`.
        kind: The kind of problem, which chooses the default metrics and says what a short name
            such as "f1" means. A mapping gives each head its own kind.
        options: Options for the metrics that are chosen by name, such as `{"from_logits": True}`.
            Those under a head's name apply to that head alone.
        preds: Where the predictions are. It is a path, or a function that takes some of
            `outputs`, `batch` and `module`. With heads, give one that leads to a mapping by head,
            or one for each head.
        targets: Where the targets are, in the same forms as `preds`.
        extras: The paths of values that the step does not return under their own name, such as
            `mask`, `ids`, `loss` or `batch_size`. Any other name in it is taken for a term.
        classes: The names of the classes, as a list or as a mapping to or from their numbers.
            With heads, give them by head.
        groups: The names of the integer ids that the step returns as `groups`, or their count.
            The metrics are then also computed for each group.
        target_mean: What was subtracted to standardise the targets, so that the metrics can be
            in the original units. It is a number, one number for each column, or a path such as
            "datamodule.mean". With heads, give it by head.
        target_scale: What the targets were then divided by, in the same forms as `target_mean`.
        scaled_stages: The stages whose steps return standardised values.
        shift: How many positions ahead each prediction looks. Use 1 to score the next token.
        intervals: A confidence level such as 0.95. Test values then get bootstrap intervals.
        stages: The stages in which metrics are measured, which by default are all three. A
            mapping gives each stage its own `metrics` or `heads`, `options`, `preds`, `targets`
            and `extras`.
        prefix: The text that every key starts with. The monitors of one trainer need different
            prefixes.
        prog_bar: The keys, or patterns such as "val/*", to show on the progress bar. True shows
            them all.
        x_axis: Whether epoch values are plotted against the step or the number of the epoch.
        all_keys: Whether to also log the keys that would crowd a dashboard. These are each
            class's values, the best epoch's training values, and a test's threshold if it is the
            same as that epoch's.
        drop_padding: Whether to leave out the rows that a distributed sampler repeats to give
            every process as many, so that evaluation counts each row once.
    """

    state_key = ""  # Lightning reads it before every hook, so it is not a property.

    def __init__(
        self,
        metrics: Unparsed[Metrics | None] = None,
        heads: Mapping[str, Unparsed[Metrics | None]] | None = None,
        *,
        kind: AnySpelling[Kind] | Mapping[str, AnySpelling[Kind]] | None = None,
        options: Mapping[str, Any] | None = None,
        preds: str | Mapping[str, Unparsed[Source]] | Callable[..., Any] = "preds",
        targets: str | Mapping[str, Unparsed[Source]] | Callable[..., Any] = "targets",
        extras: Mapping[str, Unparsed[Source | Mapping[str, Source] | None]] | None = None,
        classes: Unparsed[Labels | Mapping[str, Labels] | None] = None,
        groups: int | Sequence[str] | None = None,
        target_mean: Unparsed[Scaling | None] = None,
        target_scale: Unparsed[Scaling | None] = None,
        scaled_stages: AnySpelling[Stage] | Sequence[AnySpelling[Stage]] = ("train", "val", "test"),
        shift: int = 0,
        intervals: float | None = None,
        stages: AnySpelling[Stage]
        | Sequence[AnySpelling[Stage]]
        | Mapping[str, Unparsed[Mapping[str, Any] | bool | None]]
        | None = None,
        prefix: str = "",
        prog_bar: bool | str | Sequence[str] = ("train/loss_step", "val/loss"),
        x_axis: AnySpelling[Literal["step", "epoch"]] = "step",
        all_keys: bool = False,
        drop_padding: bool = True,
    ) -> None:
        prefix = str(prefix or "")
        prefix += "/" if prefix[-1:].isalnum() else ""
        if float(shift) % 1 or float(shift) < 0:
            raise ValueError(f"shift cannot be {shift!r}. It counts ahead: 1 is the next token.")
        shared = {"preds": preds, "targets": targets, "extras": extras}
        chosen = choices.by_stage(
            stages, shared | {"metrics": metrics, "heads": heads}, kind, options
        )
        members = [member for each in chosen.values() for member in each.members]
        level = 0.95 if intervals is True else intervals
        level = naming.number("intervals", level, 0.5, 0.999) if level else None
        is_scaled = target_mean is not None or target_scale is not None
        if not members and (preds != "preds" or classes or groups or level or is_scaled):
            raise ValueError("These options need metrics. Give some, or a `kind` that has some.")
        by_epoch = naming.one_of("x_axis", x_axis, ("step", "epoch")) == "epoch"
        names, scaled = choices.class_names(classes, members), {}
        in_stages = choices.stages("scaled_stages", scaled_stages)
        if is_scaled:
            scaled = dict.fromkeys(in_stages, Units(target_mean, target_scale, members))
        self.known = KnownKeys(prefix, {stage: each.members for stage, each in chosen.items()})
        self.specs = specs_of(
            chosen,
            self.known,
            groups,
            names,
            int(shift),
            level,
            by_epoch,
            naming.flag("all_keys", all_keys),
            scaled,
        )
        self.drop_padding = naming.flag("drop_padding", drop_padding)
        self.state_key = f"{type(self).__qualname__}{ {'prefix': prefix}!r}"
        self._shown = choices.shown(prog_bar, prefix)
        self._submodules = {HOOKS[s]: spec.paths.into_module for s, spec in self.specs.items()}
        if not self._submodules["training_step"]:
            self.skip_hooks(MetricMonitor, "on_before_backward", "on_after_backward")
        self._is_fitting, self._is_attached = True, False
        self._can_meet = True  # whether all ranks will come to the next checkpoint
        self._is_starting = True  # whether no batch has been trained since `setup`
        self._evaluation: Evaluation | None = None
        self._recording = Recording()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.results: dict[str, list[Results]] = {}  # each stage's latest, one per dataloader
        self.publisher = Publisher(self._shown)
        self._training = Training(self.specs["train"], self.publisher)
        self._is_judged = True  # whether an epoch has ended since the latest values came

    # Setting up

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check the callbacks that read our keys, before anything is trained."""
        self._is_fitting = stage == TrainerFn.FITTING
        if self._is_fitting:
            if not trainer.global_step:  # Otherwise the same trainer goes on.
                self._start_afresh()
            self._check_pairings(trainer)
        self._training.ranks = _ranks_of(trainer)
        self._can_meet = self._is_starting = True
        lightning.wrap_evaluation_loaders(trainer, functools.partial(self._recorded, trainer))
        if self.drop_padding and trainer.world_size > 1:
            unpadded = functools.partial(padding.unpadded, self._training.ranks)
            lightning.wrap_evaluation_loaders(trainer, unpadded)
        lightning.wrap_steps(trainer, functools.partial(self._run_step, trainer))
        keep_runs(trainer)

    def _recorded(self, trainer: Trainer, loader: Any) -> Any:
        stage = "test" if trainer.testing else "val"
        is_resampled = stage == "test" and self.specs[stage].intervals
        names_rows = is_resampled or any(each.names_rows(stage) for each in listeners(trainer))
        if self.specs[stage].members and names_rows:
            self._recording.start(loader)
        return loader

    def _check_pairings(self, trainer: Trainer, loaders: Collection[str] = ()) -> None:
        """A key with a loader's name in it can be told from the module's only once it is known."""
        look_up = functools.partial(
            self.known.look_up, loaders=loaders, theirs=self.publisher.theirs
        )
        pairings.check_modes(trainer, look_up)
        pairings.check_timing(trainer, look_up, "val")

    def _begin(self, trainer: Trainer, stage: str) -> None:
        if not self._is_attached:
            self._is_attached = True
            for path in chain(*self._submodules.values()):
                path.attach(trainer.lightning_module)
        if units := self.specs[stage].units:
            units.look_up(trainer)

    def _run_step(self, trainer: Trainer, name: str, step: Any, *args: Any, **kwargs: Any) -> Any:
        if paths := self._submodules[name]:
            step = functools.partial(listening, paths, step)
        outputs = step(*args, **kwargs)
        if name == "training_step":
            self._training.divisor = trainer.accumulate_grad_batches
            self._training.stepped = trainer, outputs, args[0]
        return outputs

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the module, the loaders and the strategy as they were."""
        for path in chain(*self._submodules.values()):
            path.detach()
        AfterHook.cancel_all(pl_module)
        self._recording.stop()
        lightning.unwrap(trainer.strategy)
        self._evaluation, self._training.stepped, self._is_attached = None, None, False

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Other ranks may not have failed, so a checkpoint from here must not wait for them."""
        self._can_meet = is_sigterm(exception)
        self._training.write_epochs(trainer)
        self.teardown(trainer, pl_module, "")

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After a restart, put back the values that callbacks may read before new ones come."""
        self._begin(trainer, "train")
        self._check_pairings(trainer)  # Schedulers exist only by now.
        lightning.restart_validation(trainer)
        self.publisher.post(trainer, dict(self.publisher.latest))
        self._close_training(trainer, is_resumed=True)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        """Within a step that optimises by hand, activation checkpointing runs submodules again."""
        for path in self._submodules["training_step"]:
            path.is_listening = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Listen to submodules again."""
        for path in self._submodules["training_step"]:
            path.is_listening = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Take in the batch, and log what is due."""
        at = self._training.take(trainer, outputs, batch)
        if self._is_starting:
            self._after_first_batch(trainer)
        if at.is_logged:
            self._training.log_window(trainer)
        if at.is_last:
            self._close_training(trainer)

    def _log_last_window(self, trainer: Trainer) -> None:
        """Lightning logs a step at which any callback has asked to stop, even one after us."""
        step, self._training.unlogged = self._training.unlogged, None
        is_due = step is not None and lightning.logging_interval(trainer)
        if is_due and trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False):
            self._training.log_window(trainer)

    def _after_first_batch(self, trainer: Trainer) -> None:
        self._is_starting = False
        self._training.write_epochs(trainer)
        # A training key may be the module's own, and fresh at every step. That shows only now.
        self.publisher.notice(trainer, pairings.watched_keys(trainer))
        self._training.note_terms()
        theirs, look_up = self.publisher.theirs, self.known.look_up
        pairings.check_timing(trainer, lambda k: None if k in theirs else look_up(k), "train")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close an epoch that was stopped before its last batch."""
        self._log_last_window(trainer)
        self._close_training(trainer)
        if self._is_starting and self._is_judged:
            lightning.excuse_repeated_check(trainer, self.publisher.latest)
        self._is_judged = True
        AfterHook(pl_module, "on_train_epoch_end", lambda: self._training.write_epochs(trainer))

    def _close_training(self, trainer: Trainer, is_resumed: bool = False) -> None:
        if results := self._training.close_epoch(trainer, is_resumed):
            self._remember([results])
            self._announce(trainer, [results])

    # Validation and testing

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start a pass."""
        stage = "test" if trainer.testing else "val"
        self._begin(trainer, stage)
        if self._is_fitting:
            self._log_last_window(trainer)
            self._check_pairings(trainer, evaluation.named_loaders(trainer, stage).keys())
        self._evaluation = Evaluation(trainer, self.specs[stage], self._training.ranks)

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

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Publish the pass."""
        current, self._evaluation = self._evaluation, None
        if current is None:
            return
        if not (results := current.close(trainer, current.stage in self.results)):
            return
        # In `fit` the publisher remembers; `validate` and `test` leave no trace on it.
        poster = self.publisher if trainer.state.fn == TrainerFn.FITTING else self.publisher.blank()
        for each in results:
            each.epoch = trainer.current_epoch
            poster.post(trainer, each.headlines)
        self._remember(results)

        def finish() -> None:
            results[0].modules_own = lightning.logged_by_module(trainer)
            self._announce(trainer, results)
            evaluation.write(trainer, poster, results, current.spec.by_epoch)

        hook = "on_test_epoch_end" if current.stage == "test" else "on_validation_epoch_end"
        AfterHook(pl_module, hook, finish)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _remember(self, results: list[Results]) -> None:
        if results[0].stage not in self.results:
            self.known.warn_of_unknown(self._shown, results)
        self.results[results[0].stage], self._is_judged = results, False

    def _announce(self, trainer: Trainer, results: list[Results]) -> None:
        for listener in listeners(trainer):
            listener.on_results(trainer, self.specs[results[0].stage], results)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The training state of all ranks, on each of which Lightning calls this."""
        can_meet = lightning.can_meet(self._training.ranks, self._can_meet)
        return {
            "version": STATE_VERSION,
            "training": self._training.state_dict(can_meet),
            "latest": dict(self.publisher.latest),
            "trained": [
                [each.epoch, dict(each.headlines)] for each in self.results.get("train", ())
            ],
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
        for epoch, headlines in state_dict.get("trained", ()) if self._is_fitting else ():
            stem, empty = self.specs["train"].stem, self.specs["train"].empty
            self.results["train"] = [Results("train", stem, empty, {}, "0", epoch, dict(headlines))]


def monitors_in(callbacks: Iterable[Any], asker: Callback | None = None) -> list[MetricMonitor]:
    """The monitors among these callbacks; a `ValueError` if an `asker` has none to listen to."""
    if not (found := [each for each in callbacks if isinstance(each, MetricMonitor)]) and asker:
        raise ValueError(
            f"{type(asker).__name__} needs a MetricMonitor among the callbacks. Add one."
        )
    return found


def _ranks_of(trainer: Trainer) -> Ranks:
    if trainer.world_size > 1 and not dist.is_initialized():
        raise RuntimeError(
            f"MetricMonitor combines ranks through torch.distributed, which "
            f"{type(trainer.strategy).__name__} has not started. Use one device, or ddp."
        )
    return lightning.ranks_of(trainer)
