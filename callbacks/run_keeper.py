"""Ties checkpoints to runs: Lightning saves no logger state, so a callback carries it."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter.callbacks import lightning
from lightmeter.callbacks.lightning import LightCallback, logger_step
from lightmeter.loggers import names
from lightmeter.loggers.resumable import Origin, ResumableLogger

STATE_VERSION = 1


class RunKeeper(LightCallback):
    """Makes training that resumes from a checkpoint continue the same MLflow and TensorBoard run.

    Lightning saves nothing of a logger, so this callback stores the runs' identities in each
    checkpoint. `MetricMonitor` adds one by itself, so list it only if you use lightmeter's loggers
    without a monitor. It has no options.
    """

    def __init__(self) -> None:
        self._call = "fit"
        self._holding = False
        self._step_is_borrowed = False
        self._name: str | None = None
        self.is_in_sweep = False  # `RunRecorder` says so.

    def name_runs(self, trainer: Trainer, name: str) -> None:
        """Give one name to the runs that have not started. For another callback's `setup`."""
        self._name, profiler = name, vars(trainer)["profiler"]
        if trainer.is_global_zero:
            # The profiler chose its folder before any callback had a say.
            follows = (
                profiler.dirpath is not None and profiler.dirpath == trainer.loggers[0].log_dir
            )
            names.name_runs(_loggers(trainer).values(), name)
            profiler.dirpath = trainer.loggers[0].log_dir if follows else profiler.dirpath

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Keep the loggers from opening a run before the checkpoint, if any, is read."""
        self._call, self._holding = TrainerFn(stage).value, True
        self.restore_hook("on_train_batch_start")
        for logger in _loggers(trainer).values():
            logger.hold()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Store the runs' identities, as plain data."""
        # Not among the callbacks' states, which make Lightning warn where no RunKeeper is listed.
        checkpoint["lightmeter_runs"] = {
            "version": STATE_VERSION,
            "step": logger_step(trainer),
            "runs": {name: logger.identity for name, logger in _loggers(trainer).items()},
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Point the loggers, and checkpoints that follow them, at the checkpoint's run."""
        state = checkpoint.get("lightmeter_runs")
        if state is None or not (loggers := _loggers(trainer)):
            return
        self.check_version(state, STATE_VERSION)
        before = lightning.default_checkpoint_dir(trainer)
        for name, logger in loggers.items():
            if name in state["runs"]:
                position = checkpoint["global_step"], self._call, state["step"], self.is_in_sweep
                logger.restore(Origin(state["runs"][name], *position))
        if self._name:
            self.name_runs(trainer, self._name)
        # ModelCheckpoint chose its folder before the run was known. In another folder than
        # the checkpoint's, it would forget its best score.
        before, after = trainer.strategy.broadcast(
            (before, lightning.default_checkpoint_dir(trainer))
        )
        for callback in lightning.model_checkpoints(trainer):
            if callback.dirpath == before:
                callback.dirpath = after
        if self._call != "fit" and (self._step_is_borrowed or logger_step(trainer) == 0):
            self._step_is_borrowed = True
            lightning.set_position(trainer, state["step"], checkpoint["epoch"])

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Open the runs. Only by the first batch has Lightning settled the step it resumes at."""
        if self._holding:
            self._holding = False
            self.skip_hooks(RunKeeper, "on_train_batch_start")
            for logger in _loggers(trainer).values():
                logger.begin(logger_step(trainer), training=self._call == "fit")

    on_validation_start = on_test_start = on_predict_start = on_train_batch_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only a regular end comes here, not an exception or a signal."""
        self.on_test_start(trainer)  # in case no batch opened the runs
        for logger in _loggers(trainer).values():
            logger.finish_training(trainer.global_step)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Put the step back, so that a later `fit` starts from 0."""
        if self._step_is_borrowed:
            self._step_is_borrowed = False
            lightning.set_position(trainer, 0, 0)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Lightning skips `teardown` after an exception."""
        self.teardown(trainer, pl_module, "")


def keep_runs(trainer: Trainer) -> RunKeeper | None:
    """The `RunKeeper`, if a logger needs one. Another callback's `setup` may add it in this way."""
    if not _loggers(trainer):
        return None
    listed = (each for each in lightning.callbacks_of(trainer) if isinstance(each, RunKeeper))
    if (keeper := next(listed, None)) is None:
        lightning.add_callback(trainer, keeper := RunKeeper())
    return keeper


def run_name(trainer: Trainer) -> str | None:
    """What the loggers call the run, if it has a name."""
    return next(filter(None, (each.run_name for each in _loggers(trainer).values())), None)


def _loggers(trainer: Trainer) -> dict[str, ResumableLogger]:
    """The loggers that can resume, by tracker and by position among that tracker's."""
    named: dict[str, ResumableLogger] = {}
    for logger in trainer.loggers:
        if isinstance(logger, ResumableLogger):
            position = sum(other.tracker == logger.tracker for other in named.values())
            named[f"{logger.tracker}/{position}"] = logger
    return named
