"""The module as it was in its best epoch, as an MLflow model."""

import logging
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightmeter.callbacks import lightning
from lightmeter.callbacks.best import BestMetrics, best_metrics_in
from lightmeter.callbacks.lightning import AfterHook, LightCallback, callbacks_of
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.loggers import MLflowLogger, redact_text
from lightmeter.loggers.headlines import is_headline, is_of_the_test
from lightmeter.loggers.mlflow import model_file

log = logging.getLogger(__name__)

STATE_VERSION = 1
_SHARDING = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
_INSTEAD = "leave BestModel out, and upload checkpoints with MLflowLogger(log_model=True)."


class BestModel(LightCallback):
    """Logs the module as it was in its best epoch as an MLflow model, when `fit` ends.

    `BestMetrics` says which epoch is best. The model is linked to that epoch's scores, and to
    those of any later test of its weights. The trainer needs a `MetricMonitor` and lightmeter's
    `MLflowLogger`, and the module must be one that can be pickled.

    Args:
        register: A name in MLflow's model registry. If it is given, the model becomes the next
            version under that name.
    """

    def __init__(self, register: str | None = None) -> None:
        self.register = None if register is None else str(register)
        if isinstance(register, bool) or not re.fullmatch("[^/:]*[^/: ] *", str(register)):
            raise ValueError(f"register must be a model's name, without / or :, not {register!r}.")
        self._kept: dict[str, Any] = {}  # the best model's `folder`, `key`, `step` and `score`
        self._needed: str | None = None  # the folder that the latest checkpoint refers to
        self._is_saving = self._has_default_judge = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that there can be a model, before anything is trained."""
        if stage != "fit" or vars(trainer)["fast_dev_run"]:
            return
        if not _loggers(trainer):
            raise ValueError(
                "BestModel needs lightmeter's MLflowLogger among the loggers. Add it, or leave "
                "BestModel out."
            )
        if _is_sharded(trainer):
            splitter = type(trainer.strategy).__name__
            raise ValueError(f"A module that {splitter} has split cannot be pickled. So {_INSTEAD}")
        monitors_in(callbacks_of(trainer), self)  # It raises if there are none.
        if not trainer.global_step:
            self._kept, self._needed = {}, None
        self._has_default_judge = best_metrics_in(callbacks_of(trainer)) is None
        if self._has_default_judge:
            lightning.add_callback(trainer, BestMetrics(*lightning.validation_key(trainer) or ()))
        lightning.hand_back(trainer, self, "_kept")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check what shows only once the module and the loaders are there."""
        if not _loggers(trainer):
            return
        if self._has_default_judge and not trainer.enable_validation:
            raise ValueError(
                "Without validation, BestModel cannot tell which epoch is best. Add a callback "
                'that does, such as BestMetrics("train/loss").'
            )
        try:
            model_file.rehearse(pl_module)
        except Exception as error:
            raise ValueError(
                f"BestModel cannot pickle the module. {_cause(error)} Leave that part out of its "
                f"__getstate__; or {_INSTEAD}"
            ) from error

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the module if it is the best so far."""
        best = best_metrics_in(callbacks_of(trainer))
        if best is None or trainer.state.fn != "fit" or not _loggers(trainer):
            return
        if not trainer.strategy.broadcast(best.score not in (None, self._kept.get("score"))):
            return
        self._is_saving = True
        try:
            weights = lightning.weights_to_save(trainer)
        finally:
            self._is_saving = False
        if trainer.is_global_zero:
            self._keep(trainer, weights, best.score)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Likewise for a training key, which is judged once the module has had its say."""

        def keep() -> None:
            if best := best_metrics_in(callbacks_of(trainer)):
                best.judge(trainer, "train end")
                self.on_validation_end(trainer, pl_module)

        AfterHook(pl_module, "on_train_epoch_end", keep)

    def _keep(self, trainer: Trainer, weights: dict[str, Any], score: float | None) -> None:
        logger, module, earlier = _loggers(trainer)[0], trainer.lightning_module, self._kept
        folder = os.path.join(
            logger.runs_folder, logger.version, f"best-model-{uuid.uuid4().hex[:8]}"
        )
        key = model_file.key_of(module, weights)
        self._kept = {"folder": folder, "key": key, "step": trainer.global_step, "score": score}
        try:
            model_file.save_module(module, weights, Path(folder))
        except Exception as error:  # A full disk must not end the training.
            shutil.rmtree(folder, ignore_errors=True)
            log.error(f"BestModel could not save epoch {trainer.current_epoch}. {_cause(error)}")
        self._discard(earlier.get("folder"))

    def _discard(self, folder: str | None) -> None:
        """Unless it is still needed, or is another run's, from which this one branched."""
        own = self._kept.get("folder")
        is_beside = own and folder and os.path.dirname(folder) == os.path.dirname(own)
        if is_beside and folder not in (own, self._needed):
            shutil.rmtree(str(folder), ignore_errors=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A run that is resumed from this checkpoint will need what is best now."""
        if trainer.is_global_zero and not self._is_saving:
            earlier, self._needed = self._needed, self._kept.get("folder")
            self._discard(earlier)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Link the test's scores to the run's model of these weights, if it has one."""
        tested = (each for each in trainer.callback_metrics.items() if is_of_the_test(each[0]))
        scores = {key: float(value) for key, value in tested if is_headline(key)}
        if trainer.is_global_zero and not _is_sharded(trainer):
            for logger in _loggers(trainer):
                logger.log_model_scores(
                    model_file.key_of(pl_module, {}), trainer.global_step, scores
                )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Log the model. Only a `fit` that ended regularly comes here."""
        best, kept = best_metrics_in(callbacks_of(trainer)), self._kept
        if not (stage == "fit" and trainer.is_global_zero and best and trainer.global_step):
            return
        for logger in _loggers(trainer):
            if best.score is None:
                log.warning(f"BestModel has logged no model: no epoch had a {best.monitor}.")
            elif kept.get("score") != best.score or not os.path.isdir(kept["folder"]):
                log.error(
                    "BestModel has logged no model: the best epoch's was not saved, or was saved "
                    f"before a resume and is not in {kept.get('folder', 'its folder')} any more."
                )
            else:
                own = kept["key"], kept["step"], best.values, Path(kept["folder"])
                logger.log_best_model(*own, self.register)

    def state_dict(self) -> dict[str, Any]:
        """Where the best model waits."""
        return {"version": STATE_VERSION, "kept": dict(self._kept)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint's best model."""
        self.check_version(state_dict, STATE_VERSION)
        self._kept = dict(state_dict["kept"])
        self._needed = self._kept.get("folder")


def _loggers(trainer: Trainer) -> list[MLflowLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, MLflowLogger)]


def _is_sharded(trainer: Trainer) -> bool:
    return any(kind.__name__ in _SHARDING for kind in type(trainer.strategy).__mro__)


def _cause(error: Exception) -> str:
    return redact_text(f"{type(error).__name__}: {str(error).rstrip('.')}.")
