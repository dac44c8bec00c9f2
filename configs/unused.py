"""Says so when an app is given a preset and never builds it."""

import sys
import warnings
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf


class UnusedPreset(Callback):
    """A Hydra callback. Building a monitor imports its module, which nothing else here does."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        """Warn after a job that has trained or evaluated without the monitor in its config."""
        has_run = job_return.status is JobStatus.COMPLETED and "torch" in sys.modules
        is_chosen = OmegaConf.select(config, "callbacks.metrics._target_", default=None)
        if has_run and is_chosen and "lightmeter.callbacks.monitor.monitor" not in sys.modules:
            warnings.warn(
                "A lightmeter preset was chosen, but this app did not build its `callbacks`. So "
                "nothing was measured, and the loggers did not join the checkpoint's run. Give "
                "them to the Trainer: set `trainer.callbacks` to ${oc.dict.values:callbacks}.",
                stacklevel=1,
            )
