"""What Hydra knows of the running job, as plain data without secrets."""

import os
from dataclasses import dataclass, field
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from lightmeter.loggers import hydra_config, redact


@dataclass
class Job:
    """A job's config, the overrides that led to it, and where it was started."""

    config: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    folder: str = field(default_factory=os.getcwd)


def is_in_sweep() -> bool:
    """Whether this is a job of a Hydra multirun."""
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def current_job(config: Any = None) -> Job:
    """The running job. Without a `config`, it has the one that Hydra gave it."""
    config = hydra_config.resolved(hydra_config.job_config() if config is None else config) or {}
    if not HydraConfig.initialized():
        return Job(redact(config))
    hydra: Any = HydraConfig.get()
    # Together, so that a secret of the config is also found in an override.
    config, overrides = redact([config, OmegaConf.to_container(hydra.overrides.task)])
    return Job(config, overrides, hydra.runtime.cwd)
