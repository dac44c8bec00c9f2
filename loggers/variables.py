"""The environment variables that configs read with `${oc.env:NAME}`. Any may be a secret."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_READ = re.compile(r"""\$\{\s*oc\.env\s*:\s*\\?['"]?(\w+)""")
_values: dict[str, str] = {}  # by name. They outlive a job, as its modules and loggers may.


def note(names: Iterable[str]) -> None:
    """Have these variables' values hidden from now on, wherever they turn up."""
    for name in names:
        value_of(name)


def note_config(config: Any) -> None:
    """Note those that an OmegaConf config reads."""
    from omegaconf import OmegaConf

    note(_READ.findall(str(OmegaConf.to_container(config))))


def note_hydra_job() -> None:
    """Note those that the running Hydra job's config reads, if there is one."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module and module.HydraConfig.initialized():
        note_config(module.HydraConfig.get()._get_root())


def noted() -> list[str]:
    """Their names, for another process to `note`."""
    return list(_values)


def value_of(name: str) -> str | None:
    """Note a variable, and give its value by whichever `oc.env` resolver is installed."""
    from omegaconf import OmegaConf

    with suppress(Exception):  # It is not set.
        _values[name] = str(OmegaConf.create({"it": f"${{oc.env:{name}}}"}).it)
        return _values[name]
    _values.pop(name, None)
    return None


def values() -> dict[str, str]:
    """By name. A path that exists is no secret."""
    return {name: value for name, value in _values.items() if not os.path.exists(value)}
