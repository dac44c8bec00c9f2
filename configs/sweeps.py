"""What only the process that starts a Hydra sweep knows: what varies, and when it is over."""

import atexit
import functools
import json
import math
import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

_VARIABLE = "LIGHTMETER_SWEEP"


class Launch(NamedTuple):
    """What all jobs of a sweep, or all runs of a loop, share."""

    key: str
    began: int  # in Unix milliseconds
    fixed: list[str]  # the keys of the overrides that no job varies
    jobs: int = 0  # how many there will be, if that is known
    roll: str | None = None  # the folder that lists the runs, if the end will be told

    @classmethod
    def of(cls, key: str, sweeper: Any = None, overrides: Iterable[str] = ()) -> "Launch":
        """From the sweeper's config and the overrides as they were typed."""
        sweeper = OmegaConf.to_container(sweeper) if sweeper else {}
        listed = [f"{name}={value}" for name, value in (sweeper.get("params") or {}).items()]
        parser, typed = OverridesParser.create(), {}
        for text in (*listed, *overrides):
            with suppress(HydraException):
                override = parser.parse_override(text)
                typed[override.get_key_element().lstrip("+")] = override
        swept = [each for each in typed.values() if each.is_sweep_override()]
        jobs = 0
        if "BasicSweeper" in sweeper.get("_target_", ""):
            with suppress(HydraException):  # Only Hydra knows what a glob matches.
                jobs = math.prod(len(list(each.sweep_string_iterator())) for each in swept)
        elif "Grid" not in str(sweeper.get("sampler")) and type(sweeper.get("n_trials")) is int:
            jobs = sweeper["n_trials"]
        fixed = [name for name, each in typed.items() if not each.is_sweep_override()]
        return cls(key, time.time_ns() // 1_000_000, fixed, jobs)

    @classmethod
    def announced(cls, hydra: Any) -> "Launch | None":
        """The one that `SweepAnnouncer` put into a job's Hydra config."""
        text = hydra.job.env_set.get(_VARIABLE)
        return cls(*json.loads(bytes.fromhex(text))) if text else None

    def ending_at_exit(self, folder: str) -> "Launch":
        """The same, with a roll in this folder."""
        from lightmeter.loggers.mlflow.sweeps import roll  # first: its sender must exit after us

        path = os.path.abspath(os.path.join(folder, f".lightmeter-{uuid.uuid4().hex}"))
        atexit.register(roll.close, Path(path), self.jobs)
        return self._replace(roll=path)


class SweepAnnouncer(Callback):
    """A Hydra callback. Hydra tells none of a sweep that ends in an error, so the exit does."""

    def __init__(self) -> None:
        self._close: Any = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Describe the sweep in an override, since every launcher hands those to its jobs."""
        from lightmeter.loggers.mlflow import uris
        from lightmeter.loggers.mlflow.sweeps import roll

        with suppress(Exception):  # Only the jobs have a logger, and this process needs its store.
            uris.resolve(config.logger.mlflow.tracking_uri, Path.cwd())
        hydra = config.hydra
        typed: Any = OmegaConf.to_container(hydra.overrides.task)
        launch = Launch.of(uuid.uuid4().hex, hydra.sweeper, typed).ending_at_exit(hydra.sweep.dir)
        text = json.dumps(launch).encode().hex()
        hydra.overrides.hydra.append(f"++hydra.job.env_set.{_VARIABLE}='{text}'")
        self._close = functools.partial(roll.close, Path(str(launch.roll)), launch.jobs)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Do not wait for the exit: the program may go on to read the results."""
        self._close()
