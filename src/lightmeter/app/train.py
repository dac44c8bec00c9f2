"""Builds everything from the config, then fits and tests."""

import difflib
import inspect
from typing import Any

from hydra.utils import instantiate
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from lightmeter import naming
from lightmeter.app import summary, terminal
from lightmeter.callbacks import BestMetrics, HealthMonitor
from lightmeter.callbacks.best import best_metrics_in
from lightmeter.callbacks.recorder.recorder import refuse_sweep_under_ddp

_KEYS = (
    "experiment_name",
    "seed",
    "ckpt_path",
    "test",
    "health",
    "model",
    "data",
    "trainer",
    "callbacks",
    "logger",
)


def train(config: DictConfig) -> float | None:
    """Fit, test the best checkpoint and print the results. Return the best score."""
    if config.model._target_ is None:
        raise SystemExit(
            "Choose what to train: an example (experiment=digits), or your own LightningModule "
            "(model._target_=my_package.Model). See `lightmeter train --help`."
        )
    _refuse_near_misses(config)
    terminal.quieten(is_example=str(config.data._target_).startswith("lightmeter.examples."))
    wants_test = naming.flag("test", config.test)
    seed_everything(config.seed, workers=True, verbose=False)
    model: LightningModule = instantiate(config.model, _convert_="all")
    data = instantiate(config.data, _convert_="all") if config.data._target_ else None
    callbacks = _each(config.get("callbacks"))
    is_listed = any(isinstance(each, HealthMonitor) for each in callbacks)
    callbacks += [HealthMonitor()] if naming.flag("health", config.health) and not is_listed else []
    has_bar = any(isinstance(each, ProgressBar) for each in callbacks)
    if config.trainer.get("enable_progress_bar", True) and not has_bar:
        callbacks.append(terminal.Bar())
    best = best_metrics_in(callbacks)
    saves = config.trainer.get("enable_checkpointing", True)
    keeper = _keep_best_weights(best, callbacks) if best and saves else None
    trainer: Trainer = instantiate(config.trainer, _partial_=True, _convert_="all")(
        callbacks=callbacks, logger=_each(config.get("logger")) or False
    )
    refuse_sweep_under_ddp(trainer)
    trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path)
    values = dict(trainer.callback_metrics)
    has_test_data = any(is_overridden("test_dataloader", each) for each in (model, data))
    if wants_test and has_test_data and is_overridden("test_step", model):
        weights = keeper.best_model_path if keeper else None
        trainer.test(model, datamodule=data, ckpt_path=weights or None, verbose=False)
        values.update(trainer.callback_metrics)
    if trainer.is_global_zero:
        summary.show(trainer, {key: float(value) for key, value in values.items()})
    return best.score if best else None


def _refuse_near_misses(config: DictConfig) -> None:
    """A config may hold keys of its own, but not one that looks like a slip for ours."""
    for key in map(str, config):
        if key not in _KEYS and difflib.get_close_matches(key.lower(), _KEYS, cutoff=0.8):
            naming.refuse_unknown("lightmeter train", [key], _KEYS)
    if config.trainer._target_ == "lightning.pytorch.Trainer":
        known = ["_target_", *inspect.signature(Trainer).parameters]
        naming.refuse_unknown("Trainer", map(str, config.trainer), known)


def _keep_best_weights(best: BestMetrics, callbacks: list[Any]) -> ModelCheckpoint:
    """The checkpoint callback that ranks as `best` does. One is added if there is none."""
    savers = [each for each in callbacks if isinstance(each, ModelCheckpoint)]
    keeper = next((each for each in savers if each.monitor == best.monitor), None)
    if keeper is None:
        keeper = ModelCheckpoint(
            filename="best", monitor=best.monitor, mode=best.mode_among(callbacks)
        )
        callbacks.insert(0, keeper)  # Spawned ranks report back only the first one's path.
        if not savers:
            callbacks.append(ModelCheckpoint(filename="last"))
    return keeper


def _each(group: DictConfig | None) -> list[Any]:
    """The objects of a mapping of names to `_target_` entries; a null entry is switched off."""
    for name, entry in (group or {}).items():
        if entry and "_target_" not in entry:
            raise ValueError(
                f"The config has options for {name!r}, but no preset that gives it a `_target_`. "
                f"Choose that preset too, or set {name!r} to null."
            )
    return [instantiate(entry, _convert_="all") for entry in (group or {}).values() if entry]
