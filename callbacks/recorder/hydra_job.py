"""What Hydra knows of the running job, as plain data without secrets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from lightmeter.loggers import redact, variables
from lightmeter.loggers.plain import plain, with_types

_OWN_RESOLVER = "lightmeter.env"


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

    # By a resolver of our own, since the user's `oc.env` must stay in place.
    OmegaConf.register_new_resolver(_OWN_RESOLVER, _placeholder, replace=True)
    written = _with_resolver(OmegaConf.to_container(config), "oc.env", _OWN_RESOLVER)
    return _with_resolver(plain(with_types(OmegaConf.create(written))), _OWN_RESOLVER, "oc.env")


def _placeholder(name: str, *default: Any) -> Any:
    return oc.env(name, *default) if variables.value_of(name) is None else f"${name}"


def _with_resolver(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_resolver(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_resolver(item, old, new) for item in value]
    pattern = rf"(?<=\$\{{)\s*{re.escape(old)}(?=\s*:)"
    return re.sub(pattern, new, value) if isinstance(value, str) else value
