"""Tells a sweep's jobs what varies, and its parent run when it is over."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lightmeter.loggers.mlflow import uris
from lightmeter.loggers.mlflow.sweeps.launch import Launch


class SweepAnnouncer(Callback):
    """A Hydra callback. Hydra tells none of a sweep that ends in an error, so the exit does."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Describe the sweep in an override, since every launcher hands those to its jobs."""
        with suppress(Exception):  # Only the jobs have a logger, and this process needs its store.
            uris.resolve(config.logger.mlflow.tracking_uri, Path.cwd())
        hydra = config.hydra
        typed: Any = OmegaConf.to_container(hydra.overrides.task)
        launch = Launch.of(uuid.uuid4().hex, hydra.sweeper, typed)
        self._launch = launch.ending_at_exit(hydra.sweep.dir)
        hydra.overrides.hydra.append(self._launch.as_override())

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Do not wait for the exit: the program may go on to read the results."""
        self._launch.end()
