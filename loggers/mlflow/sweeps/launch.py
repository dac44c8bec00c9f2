"""What only the process that starts a Hydra sweep knows: what varies, and when it is over."""

import atexit
import json
import math
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from lightmeter.loggers.mlflow.records import now
from lightmeter.loggers.mlflow.sweeps import roll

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
        return cls(key, now(), fixed, jobs)

    @classmethod
    def announced(cls, hydra: Any) -> "Launch | None":
        """The one that `SweepAnnouncer` put into a job's Hydra config."""
        text = hydra.job.env_set.get(_VARIABLE)
        return cls(*json.loads(bytes.fromhex(text))) if text else None

    def as_override(self) -> str:
        """What announces it. In hex, so that Hydra's grammar has nothing to read into it."""
        return f"++hydra.job.env_set.{_VARIABLE}='{json.dumps(self).encode().hex()}'"

    def ending_at_exit(self, folder: str) -> "Launch":
        """The same, with a roll in this folder."""
        path = os.path.abspath(os.path.join(folder, f".lightmeter-{uuid.uuid4().hex}"))
        atexit.register((launch := self._replace(roll=path)).end)
        return launch

    def end(self) -> None:
        """Tell the parent that no more runs will come. Only the first call does anything."""
        if self.roll:
            roll.close(Path(self.roll), self.jobs)
