"""The sweep or loop that a run belongs to, and what the run is called in it."""

import functools
import hashlib
import multiprocessing
import os
import re
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lightmeter.callbacks.recorder.hydra_job import is_in_sweep
from lightmeter.loggers.mlflow.sweeps.launch import Launch
from lightmeter.loggers.mlflow.sweeps.ranking import is_repeat

_LONGEST_VALUE = 100
_launches: dict[str, Launch] = {}  # by key: those of this process
_named: Counter[str] = Counter()  # how many runs each loop has had


@dataclass
class Sweep:
    """A sweep, as one of its jobs sees it."""

    launch: Launch
    name: str
    varied: dict[str, str] | None = None  # this job's own overrides; None in a loop
    job: int | None = None

    def run_name(self, params: Mapping[str, Any], repeats: Collection[str]) -> str:
        """What varied. A loop knows only its seed or fold, or else the run's number."""
        if self.varied is not None:
            return " ".join(f"{k}={_short(v)}" for k, v in self.varied.items()) or f"job {self.job}"
        _named[self.launch.key] += 1
        own = {re.split("[./]", k)[-1]: v for k, v in params.items() if is_repeat(k, repeats)}
        numbers = " ".join(f"{key}={value}" for key, value in own.items())
        return f"{self.name} {numbers or _named[self.launch.key]}"


def current_sweep(parent: str | None, overrides: Sequence[str]) -> Sweep | None:
    """Hydra's sweep, else this process's loop that is called `parent`, else None."""
    if not is_in_sweep():
        return Sweep(_ours(Launch.of(f"{_process()} {parent}")), parent) if parent else None
    hydra: Any = HydraConfig.get()
    launch = Launch.announced(hydra) or _unannounced(hydra)
    pairs = (text.lstrip("+").partition("=")[::2] for text in overrides)
    varied = {key: _bounded(value) for key, value in pairs if key not in launch.fixed}
    name = parent or ("sweep of " + ", ".join(varied) if varied else "sweep")
    return Sweep(launch, name, varied, hydra.job.num)


def _unannounced(hydra: Any) -> Launch:
    """Without the recorder's preset. Only the basic sweeper writes down what was typed."""
    saved = Path(hydra.runtime.cwd, hydra.sweep.dir, "multirun.yaml")
    is_here = "BasicLauncher" in hydra.launcher["_target_"]
    if "BasicSweeper" in hydra.sweeper["_target_"] and saved.exists():
        typed: Any = OmegaConf.to_container(OmegaConf.load(saved).hydra.overrides.task)
        launch = Launch.of(f"{saved} {saved.stat().st_mtime_ns}", hydra.sweeper, typed)
    else:
        starter = _process() if is_here or multiprocessing.parent_process() else ""
        launch = Launch.of(f"{saved} {starter}", hydra.sweeper, sys.argv[1:])
    return _ours(launch) if is_here else launch


def _ours(launch: Launch) -> Launch:
    """The first of its key. It ends with this process, unless that is one of several workers."""
    if launch.key not in _launches:
        is_worker = multiprocessing.parent_process() is not None
        _launches[launch.key] = (
            launch if is_worker else launch.ending_at_exit(tempfile.gettempdir())
        )
    return _launches[launch.key]


@functools.cache
def _process() -> str:
    """What tells this program, with its workers, from any other run of it."""
    main = multiprocessing.parent_process()
    process = psutil.Process(main.pid if main else os.getpid())
    return f"{socket.gethostname()} {process.pid} {process.create_time()}"


def _bounded(value: str) -> str:
    """A tag must hold all that varied."""
    digest = hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
    return value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 11]}...{digest}"


def _short(value: str) -> str:
    """A sampler draws numbers of 17 digits."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{10,}(e[+-]?\d+)?", value) else value
