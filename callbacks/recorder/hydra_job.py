"""What Hydra knows of the running job, as plain data without secrets."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from lightmeter.loggers import redact


@dataclass
class Sweep:
    """The sweep that a job belongs to."""

    key: str  # the same in all of its jobs
    name: str
    varied: list[str]  # this job's overrides that differ among them


@dataclass
class Job:
    """A job's config, the overrides that led to it, and where it was started."""

    config: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    folder: str = field(default_factory=os.getcwd)
    sweep: Sweep | None = None


def is_in_sweep() -> bool:
    """Whether this is a job of a Hydra multirun."""
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def current_job(config: Any = None) -> Job:
    """The running job. Without a `config`, it is the one that Hydra saved for the job."""
    if not HydraConfig.initialized():
        return Job(redact(_without_environment(config or {})))
    hydra = HydraConfig.get()
    if config is None and hydra.output_subdir is not None:
        config = OmegaConf.load(Path(hydra.runtime.output_dir, hydra.output_subdir, "config.yaml"))
    overrides = list(hydra.overrides.task)
    # Together, so that a secret of the config is also found in an override.
    config, clean = redact([_without_environment(config or {}), overrides])
    if not is_in_sweep():
        return Job(config, clean, hydra.runtime.cwd)
    saved = Path(hydra.runtime.cwd, hydra.sweep.dir, "multirun.yaml")
    return Job(config, clean, hydra.runtime.cwd, _sweep(saved, overrides, clean))


def _sweep(saved: Path, overrides: list[str], clean: list[str]) -> Sweep:
    """A job's sweep, from the file that Hydra writes as it starts one."""
    parse = OverridesParser.create().parse_overrides
    typed = parse(yaml.safe_load(saved.read_bytes())["hydra"]["overrides"]["task"])
    fixed = {each.get_key_element() for each in typed if not each.is_sweep_override()}
    keys = [each.get_key_element() for each in parse(overrides)]
    varied = {
        k.lstrip("+"): v.lstrip("+") for k, v in zip(keys, clean, strict=True) if k not in fixed
    }
    name = "sweep of " + ", ".join(varied) if varied else "sweep"
    return Sweep(f"{saved} {saved.stat().st_mtime_ns}", name, list(varied.values()))


def _without_environment(config: Any) -> Any:
    """The resolved config, where a value from an environment variable is `$NAME`.

    Any of them may be a secret, whatever it is called.
    """
    if not isinstance(config, DictConfig):
        return config

    def placeholder(name: str, *default: Any) -> Any:
        return f"${name}" if name in os.environ else oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", placeholder, replace=True)
    try:  # A copy without the resolvers' caches, which hold real values.
        return _resolved(OmegaConf.create(OmegaConf.to_container(config)))
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def _resolved(node: Any) -> Any:
    """Plain data. An entry that cannot be resolved stays as it was written."""
    if not isinstance(node, DictConfig | ListConfig):
        return node
    written: Any = OmegaConf.to_container(node)
    for key in list(written) if isinstance(written, dict) else range(len(written)):
        with contextlib.suppress(OmegaConfBaseException):
            written[key] = _resolved(node[key])
    return written
