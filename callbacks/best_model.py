"""The best epoch's weights, as an MLflow model."""

import copy
import functools
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightmeter.callbacks import lightning
from lightmeter.callbacks.best import BestMetrics
from lightmeter.callbacks.lightning import AfterHook, LightCallback, callbacks_of
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.loggers import MLflowLogger, redact_text
from lightmeter.loggers.headlines import is_headline, is_of_the_test
from lightmeter.loggers.mlflow.model_file import save_module

log = logging.getLogger(__name__)

STATE_VERSION = 1
_SHARDING = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class BestModel(LightCallback):
    """Logs the module with its best epoch's weights as an MLflow model, when `fit` ends.

    `BestMetrics` says which epoch is best. The model is linked to that epoch's scores, and to
    those of any later test of its weights.

    Args:
        register: A name in MLflow's model registry, of which the model becomes the next version.
    """

    def __init__(self, register: str | None = None) -> None:
        if isinstance(register, bool) or register == "":
            raise ValueError(
                f"register must be the model's name in the registry, not {register!r}."
            )
        self.register = None if register is None else str(register)
        self._kept: dict[str, Any] = {}  # the best weights' `path`, `step` and `score`
        self._needed: str | None = None  # the file that the latest checkpoint refers to
        self._is_saving = False
        self._tested_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that there can be a model, before anything is trained."""
        self._tested_step = None
        if stage != "fit" or trainer.fast_dev_run:
            return
        if not _loggers(trainer):
            raise ValueError(
                "BestModel needs lightmeter's MLflowLogger among the loggers. Add it, or leave "
                "BestModel out."
            )
        if _SHARDING & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
            raise ValueError(
                f"BestModel cannot save a module that {type(trainer.strategy).__name__} has split. "
                "Leave it out, and upload checkpoints with MLflowLogger(log_model=True)."
            )
        monitors_in(callbacks_of(trainer), self)  # It raises if there are none.
        if not trainer.global_step:
            self._kept, self._needed = {}, None
        if _judge(trainer) is None:
            chosen = [
                (e.monitor, e.mode) for e in lightning.model_checkpoints(trainer) if e.monitor
            ]
            lightning.add_callback(trainer, BestMetrics(*chosen[0]) if chosen else BestMetrics())
        lightning.hand_back(trainer, self, "_kept")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the weights if they are the best."""
        best = _judge(trainer)
        if best is None or trainer.state.fn != "fit" or not _loggers(trainer):
            return
        if trainer.strategy.broadcast(best.score not in (None, self._kept.get("score"))):
            self._keep(trainer, best)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Likewise for a training key, which is judged once the module has had its say."""

        def keep() -> None:
            if best := _judge(trainer):
                best.judge(trainer, "train end")
                self.on_validation_end(trainer, pl_module)

        AfterHook(pl_module, "on_train_epoch_end", keep)

    def _keep(self, trainer: Trainer, best: BestMetrics) -> None:
        """By way of a checkpoint, in which other callbacks may put averaged weights."""
        logger, earlier = _loggers(trainer)[0], self._kept.get("path")
        name = f"best-weights-{trainer.global_step}.pt"
        path = trainer.strategy.broadcast(os.path.join(logger.runs_folder, logger.version, name))
        self._is_saving = True
        try:
            trainer.save_checkpoint(path)
        finally:
            self._is_saving = False
        self._kept = {"path": path, "step": trainer.global_step, "score": best.score}
        self._discard(trainer, earlier)

    def _discard(self, trainer: Trainer, path: str | None) -> None:
        """Unless it is still needed, or is another run's, from which this one branched."""
        own = self._kept.get("path")
        is_spare = path and own and path not in (own, self._needed)
        if is_spare and trainer.is_global_zero and Path(str(path)).parent == Path(str(own)).parent:
            with suppress(OSError):
                os.remove(str(path))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Our own needs only the weights. Any other may be resumed, and then needs ours."""
        if self._is_saving:
            for name in ("optimizer_states", "lr_schedulers", "loops"):
                checkpoint.pop(name, None)
        else:
            earlier, self._needed = self._needed, self._kept.get("path")
            self._discard(trainer, earlier)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A model is known by the step of its weights."""
        self._tested_step = checkpoint.get("global_step")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Link the test's scores to the model, if these were its weights."""
        step = trainer.global_step if self._tested_step is None else self._tested_step
        scores = {k: v for k, v in trainer.callback_metrics.items() if is_of_the_test(k)}
        for logger in _loggers(trainer):
            logger.log_model_scores(
                step, {k: float(v) for k, v in scores.items() if is_headline(k)}
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Log the model. Only a `fit` that ended regularly comes here."""
        best = _judge(trainer)
        if stage != "fit" or not (trainer.is_global_zero and best and _loggers(trainer)):
            return
        if best.score is None:
            log.warning(f"BestModel has logged no model: no epoch had a value of {best.monitor}.")
            return
        path = self._kept.get("path")
        try:
            os.stat(str(path))  # The logger would take this for its own disk's fault.
            for logger in _loggers(trainer):
                save = functools.partial(_save, pl_module, str(path))
                logger.log_best_model(self._kept["step"], save, best.values, self.register)
        except Exception as error:  # The test is yet to come.
            cause = redact_text(f"{type(error).__name__}: {error}")
            cure = (
                "They are of an epoch before the checkpoint that was resumed, and are gone."
                if isinstance(error, FileNotFoundError)
                else "Leave what cannot be pickled out of the module's __getstate__."
            )
            log.error(f"BestModel could not log the weights in {path}. {cause}. {cure}")

    def state_dict(self) -> dict[str, Any]:
        """Where the best weights are."""
        return {"version": STATE_VERSION, "kept": dict(self._kept)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint's best weights."""
        self.check_version(state_dict, STATE_VERSION)
        self._kept = dict(state_dict["kept"])
        self._needed = self._kept.get("path")


def _loggers(trainer: Trainer) -> list[MLflowLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, MLflowLogger)]


def _judge(trainer: Trainer) -> BestMetrics | None:
    return next((each for each in callbacks_of(trainer) if isinstance(each, BestMetrics)), None)


def _save(module: LightningModule, weights: str, folder: Path) -> None:
    """The module has the weights only for this moment. A checkpoint may leave frozen ones out."""
    # The user's own training wrote the file, and it may hold any object.
    checkpoint = torch.load(weights, map_location="cpu", weights_only=False)
    own = copy.deepcopy(module.state_dict())
    with torch.inference_mode(False):
        try:
            module.load_state_dict(checkpoint["state_dict"], strict=False)
            save_module(module, folder)
        finally:
            module.load_state_dict(own, strict=False)
