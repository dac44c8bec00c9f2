"""Builds everything from the config, then fits and tests."""

import os
import sys
from typing import Any

import hydra
from hydra.utils import instantiate
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig, OmegaConf

from lightmeter.app import summary

_NAME_OPTIONS = {"mlflow": "experiment_name", "tensorboard": "name"}


def main() -> None:
    """Run Hydra on the arguments after `train`."""
    command = sys.argv
    sys.path.append(os.getcwd())  # so that `_target_` finds the user's modules

    @hydra.main("pkg://lightmeter.app.configs", "train", version_base="1.3")
    def job(config: DictConfig) -> float | None:
        sys.argv = command  # Lightning starts the other ranks by repeating it.
        return train(config)

    sys.argv = [command[0], *command[2:]]
    job()


def train(config: DictConfig) -> float | None:
    """Fit, test and print the results."""
    if config.model._target_ is None:
        raise SystemExit(
            "Choose what to train: an example (experiment=digits), or your own LightningModule "
            "(model._target_=my_package.Model). See `lightmeter train --help`."
        )
    seed_everything(config.seed, workers=True, verbose=False)
    _name_runs(config)
    model: LightningModule = instantiate(config.model, _convert_="all")
    data = instantiate(config.data, _convert_="all") if config.data._target_ else None
    trainer: Trainer = instantiate(config.trainer, _partial_=True, _convert_="all")(
        callbacks=_each(config.get("callbacks")), logger=_each(config.get("logger")) or False
    )
    trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path)
    values = dict(trainer.callback_metrics)
    if config.test and is_overridden("test_step", model):
        trainer.test(model, datamodule=data, verbose=False)
        values.update(trainer.callback_metrics)
    if trainer.is_global_zero:
        summary.show(trainer, {key: float(value) for key, value in values.items()})
    return None


def _name_runs(config: DictConfig) -> None:
    """Give the experiment's name to those of our loggers that were given none."""
    for logger, option in _NAME_OPTIONS.items():
        if OmegaConf.select(config, f"logger.{logger}.{option}") == "lightning_logs":
            config.logger[logger][option] = config.name


def _each(group: DictConfig | None) -> list[Any]:
    """The objects of a mapping of names to `_target_` entries; a null entry is switched off."""
    return [instantiate(entry, _convert_="all") for entry in (group or {}).values() if entry]
