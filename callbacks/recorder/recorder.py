"""The callback that records how a run was made."""

import os
import re
import signal
import textwrap
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from omegaconf import OmegaConf

from lightmeter import naming
from lightmeter.callbacks import lightning
from lightmeter.callbacks.best import every_best_metrics_in
from lightmeter.callbacks.lightning import LightCallback, callbacks_of
from lightmeter.callbacks.monitor.evaluation import named_loaders
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.callbacks.options import Unparsed
from lightmeter.callbacks.recorder import hydra_job, provenance
from lightmeter.callbacks.recorder.sweep import Sweep, current_sweep
from lightmeter.callbacks.run_keeper import keep_runs
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.inputs import flatten
from lightmeter.loggers.mlflow.sweeps.ranking import REPEATS, Trial
from lightmeter.loggers.run_folder import RunFolder

_WIRING = ("callbacks/", "logger/")  # The config has these, and as params they would bury the rest.


class RunRecorder(LightCallback):
    """Names a run, and records its config, code version and hardware.

    It also groups the runs of a sweep under one parent run in MLflow. A *sweep* is a Hydra
    multirun, or a loop of your own that gives each recorder the same `parent`. A *setting* is a
    choice of hyperparameters, which a sweep may run several times.

    Args:
        config: The config to record, or the path of its YAML file. In a Hydra app, the default
            is the job's config. Secrets are removed from it.
        parent: The name of a parent run. All runs of this program that give the same name are
            grouped under it.
        repeats: The config keys in which runs may differ and still count as one setting. The
            scores of such runs are averaged when the settings are ranked.
    """

    def __init__(
        self,
        config: Unparsed[Mapping[str, Any] | str | os.PathLike[str] | None] = None,
        *,
        parent: str | None = None,
        repeats: str | Sequence[str] | None = REPEATS,
    ) -> None:
        loaded = (
            OmegaConf.load(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
        )
        self.repeats = naming.labels("repeats", repeats) if repeats else ()
        self.job = hydra_job.current_job(loaded)  # Now: spawned ranks know nothing of Hydra.
        self.sweep = current_sweep(None if parent is None else str(parent), self.job.overrides)
        self._recorded: list[Any] = []  # the loggers' runs, when it last recorded

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Name the run, and stop a sweep that cannot work."""
        refuse_sweep_under_ddp(trainer)
        if keeper := keep_runs(trainer):
            keeper.name_runs(trainer, self._name(trainer))
            keeper.is_in_sweep = self.sweep is not None
        journals = (e.journal_dir for e in trainer.loggers if isinstance(e, MLflowLogger))
        is_new_fit = stage == "fit" and not (self._recorded or trainer.global_step)
        if self.sweep and is_new_fit and any(RunFolder(each).is_finished() for each in journals):
            warnings.warn(
                "This logger has a finished run already, so the parent counts both trainings as "
                "one run. Make a new logger for each fold or seed.",
                stacklevel=1,
            )

    def _name(self, trainer: Trainer) -> str:
        if self.sweep is None:
            return time.strftime("%Y-%m-%d_%H-%M-%S")
        owners = filter(None, (trainer.lightning_module, getattr(trainer, "datamodule", None)))
        own = {str(k): v for each in owners for k, v in each.hparams.items()}
        return self.sweep.run_name(flatten(self.job.config) | own, self.repeats)

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Record, once for each run. One that fails before it trains is recorded too."""
        if not trainer.is_global_zero:
            return
        runs = [(each.save_dir, each.name, each.version) for each in trainer.loggers]
        if runs == self._recorded:
            return
        self._recorded, name, job = runs, "config", self.job
        is_visit = bool(trainer.ckpt_path) and trainer.state.fn != "fit"
        if trainer.ckpt_path:  # The run may have a config already, which must stay.
            doing = "evaluated" if is_visit else "resumed"
            name = f"config-{doing}-at-step-{lightning.logger_step(trainer)}"
        facts = provenance.code_version(job.folder) | provenance.environment(trainer)
        if job.overrides:
            facts["overrides"] = " ".join(job.overrides)
        text = yaml.safe_dump(job.config, allow_unicode=True, sort_keys=False)
        params = self._params()
        for logger in trainer.loggers:
            if isinstance(logger, MLflowLogger):
                if job.config:
                    logger.log_file(text, f"{name}.yaml")
                if not is_visit:
                    logger.log_hyperparams(params)
                    logger.set_tags(facts)
                if self.sweep and not is_visit:
                    self._join(self.sweep, logger, trainer)
            elif isinstance(logger, TensorBoardLogger):
                # Indented, so that TensorBoard's Markdown shows it as it is.
                whole = yaml.safe_dump(facts, allow_unicode=True) + "\n" + text
                logger.experiment.add_text(name, textwrap.indent(whole, "    "), 0)
                if not is_visit:
                    self._to_tensorboard(logger, params, trainer)
            elif not is_visit:
                logger.log_hyperparams(params)

    on_validation_start = on_test_start = on_exception = on_train_start

    def _params(self) -> dict[str, Any]:
        """Less the wiring, unless it was overridden, or a loop may be varying it."""
        typed = (text.lstrip("+").partition("=")[0] for text in self.job.overrides)
        chosen = tuple(f"{key.replace('.', '/')}/" for key in typed if "." in key)
        chosen += ("callbacks/",) if self.sweep and self.sweep.varied is None else ()
        return {
            key: value
            for key, value in flatten(self.job.config).items()
            if value is not None and (not key.startswith(_WIRING) or f"{key}/".startswith(chosen))
        }

    def _join(self, sweep: Sweep, logger: MLflowLogger, trainer: Trainer) -> None:
        launch, (key, mode) = sweep.launch, _judge(trainer)
        jobs = launch.jobs if launch.roll else 0
        trial = Trial(key, mode, self.repeats, sweep.varied, sweep.job, jobs)
        roll = Path(launch.roll) if launch.roll else None
        logger.join_parent(launch.key, sweep.name, launch.began, trial, roll)

    def _to_tensorboard(
        self, logger: TensorBoardLogger, params: dict[str, Any], trainer: Trainer
    ) -> None:
        logger.log_hyperparams(params)
        stems = ["train", *_stems(trainer)]
        charts = {
            monitor.known.prefix + name: [
                "Multiline",
                [re.escape(f"{monitor.known.prefix}{stem}/{name}") + "$" for stem in stems],
            ]
            for monitor in monitors_in(callbacks_of(trainer))
            for name in monitor.known.names
        }
        if charts:
            logger.experiment.add_custom_scalars({"train and val": charts})


def refuse_sweep_under_ddp(trainer: Trainer) -> None:
    """Stop the whole command, if Lightning starts its ranks by repeating a sweep's."""
    launcher: Any = trainer.strategy.launcher
    if not (
        hydra_job.is_in_sweep()
        and trainer.world_size > 1
        and hasattr(launcher, "cluster_environment")
    ):
        return
    if launcher.procs or not launcher.cluster_environment.creates_processes_externally:
        launcher.kill(signal.SIGTERM)
        raise SystemExit(
            "A sweep cannot use this strategy: it starts each rank by repeating the command line, "
            "and so the whole sweep. Use strategy=ddp_spawn, or one command per job."
        )


def _stems(trainer: Trainer) -> list[str]:
    names = named_loaders(trainer, "val")
    return [f"val/{name}" for name in names] if len(names) > 1 else ["val"]


def _judge(trainer: Trainer) -> tuple[str, str]:
    """The key by which runs are compared, and its mode: what chooses an epoch chooses a setting."""
    callbacks: list[Any] = callbacks_of(trainer)
    for each in every_best_metrics_in(callbacks):
        with suppress(ValueError):  # It has said so itself, and the run is failing.
            return f"best/{each.monitor}", each.mode_among(callbacks)
    prefix = "".join(each.known.prefix for each in monitors_in(callbacks)[:1])
    return lightning.validation_key(trainer) or (f"{prefix}val/loss", "min")
