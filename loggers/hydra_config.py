"""Hydra's configs as plain data, in which a value from an environment variable is `$NAME`."""

import re
from collections.abc import Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from lightmeter.loggers import variables
from lightmeter.loggers.plain import plain, with_types

_OWN_RESOLVER = "lightmeter.env"


def job_config() -> DictConfig:
    """The config that the running job was given; an empty one outside Hydra."""
    if not HydraConfig.initialized():
        return DictConfig({})
    whole: Any = OmegaConf.to_container(HydraConfig.get()._get_root())  # type: ignore[attr-defined]
    return DictConfig({key: value for key, value in whole.items() if key != "hydra"})


def resolved(config: Any) -> Any:
    """The config without its interpolations. Any variable may be a secret, whatever its name."""
    if not isinstance(config, DictConfig):
        return config

    # By a resolver of our own, since the user's `oc.env` must stay in place.
    OmegaConf.register_new_resolver(_OWN_RESOLVER, _placeholder, replace=True)
    written = _with_resolver(OmegaConf.to_container(config), "oc.env", _OWN_RESOLVER)
    return _with_resolver(plain(with_types(OmegaConf.create(written))), _OWN_RESOLVER, "oc.env")


def with_job_values(params: Any) -> Any:
    """Hyperparameters, where what was copied unresolved from the job's config has its value."""
    if not (HydraConfig.initialized() and isinstance(params, dict)):
        return params
    config = job_config()
    return _with_values(params, OmegaConf.to_container(config), resolved(config))


def _with_values(given: Any, written: Any, values: Any) -> Any:
    if type(given) is dict and isinstance(written, dict) and isinstance(values, Mapping):
        return {k: _with_values(v, written.get(k), values.get(str(k))) for k, v in given.items()}
    if type(given) is list and isinstance(written, list) and len(given) == len(written):
        return list(map(_with_values, given, written, values))
    return values if isinstance(given, str) and "${" in given and given == written else given


def _placeholder(name: str, *default: Any) -> Any:
    return oc.env(name, *default) if variables.value_of(name) is None else f"${name}"


def _with_resolver(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_resolver(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_resolver(item, old, new) for item in value]
    pattern = rf"(?<=\$\{{)\s*{re.escape(old)}(?=\s*:)"
    return re.sub(pattern, new, value) if isinstance(value, str) else value
