"""The callback that records how a run was made."""

import os
import re
import signal
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from omegaconf import OmegaConf

from lightmeter.callbacks import lightning
from lightmeter.callbacks.best import BestMetrics
from lightmeter.callbacks.lightning import LightCallback, callbacks_of
from lightmeter.callbacks.monitor.evaluation import named_loaders
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.callbacks.recorder import hydra_job, provenance
from lightmeter.callbacks.run_keeper import keep_runs
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.inputs import flatten

_WIRING = ("callbacks/", "logger/")  # of no use as columns of TensorBoard's HParams tab


class RunRecorder(LightCallback):
    """Records the config, overrides, code version and hardware, and groups a sweep's runs.

    In a Hydra app it finds the job's config. Elsewhere, pass one, or its file, as `config`.
    """

    def __init__(self, config: Any = None) -> None:
        if isinstance(config, str | os.PathLike):
            config = OmegaConf.load(os.fspath(config))
        self.job = hydra_job.current_job(config)  # Now: spawned ranks know nothing of Hydra.
        self._is_recorded = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Stop a sweep that cannot work."""
        refuse_sweep_under_ddp(trainer)
        keep_runs(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record, once."""
        if self._is_recorded or trainer.sanity_checking or not trainer.is_global_zero:
            return
        self._is_recorded = True
        name, job = "config", self.job
        if trainer.ckpt_path:  # The run may have a config already, which must stay.
            doing = "resumed" if trainer.training else "evaluated"
            name = f"config-{doing}-at-step-{lightning.logger_step(trainer)}"
        facts = provenance.code_version(job.folder) | provenance.environment(trainer)
        if job.overrides:
            facts["overrides"] = " ".join(job.overrides)
        text = yaml.safe_dump(job.config, allow_unicode=True, sort_keys=False)
        params = {key: value for key, value in flatten(job.config).items() if value is not None}
        is_visit = bool(trainer.ckpt_path) and not trainer.training
        for logger in trainer.loggers:
            if isinstance(logger, MLflowLogger):
                if job.config:
                    logger.log_file(text, f"{name}.yaml")
                if not is_visit:
                    self._to_mlflow(logger, params, facts)
            elif isinstance(logger, TensorBoardLogger):
                # Indented, so that TensorBoard's Markdown shows it as it is.
                whole = yaml.safe_dump(facts, allow_unicode=True) + "\n" + text
                logger.experiment.add_text(name, textwrap.indent(whole, "    "), 0)
                if not is_visit:
                    self._to_tensorboard(logger, params, trainer)
            elif not is_visit:
                logger.log_hyperparams(params)

    on_validation_start = on_test_start = on_train_start

    def _to_mlflow(
        self, logger: MLflowLogger, params: dict[str, Any], facts: dict[str, str]
    ) -> None:
        logger.log_hyperparams(params)
        logger.set_tags(facts)
        if sweep := self.job.sweep:
            logger.join_parent(sweep.key, sweep.name, " ".join(sweep.varied))

    def _to_tensorboard(
        self, logger: TensorBoardLogger, params: dict[str, Any], trainer: Trainer
    ) -> None:
        varied = (
            [text.partition("=")[0] for text in self.job.sweep.varied] if self.job.sweep else []
        )
        swept = tuple(key.replace(".", "/") for key in varied)
        logger.declare_metrics(list(dict.fromkeys(_columns(trainer))))
        # The tab opens on its first few columns: what was swept, or else the model's options.
        first = [key for stem in (*swept, "model/") for key in params if key.startswith(stem)]
        rest = [key for key in params if not key.startswith(_WIRING)]
        keys = [k for k in [*first, *rest] if k.startswith(swept) or not k.endswith("_target_")]
        logger.log_hyperparams({key: params[key] for key in keys})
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


def _columns(trainer: Trainer) -> Iterator[str]:
    """The keys by which runs are compared: the best epoch's if they are kept, and the test's."""
    judged = [f"best/{e.monitor}" for e in callbacks_of(trainer) if isinstance(e, BestMetrics)]
    best = "best/" if judged else ""
    yield from judged  # It may be a term's, which no monitor knows yet.
    for monitor in monitors_in(callbacks_of(trainer)):
        prefix, names = monitor.known.prefix, monitor.known.names
        yield from (f"{best}{prefix}{stem}/{name}" for stem in _stems(trainer) for name in names)
        yield from (f"{prefix}test/{name}" for name in names)
