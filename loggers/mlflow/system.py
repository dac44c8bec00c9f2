"""MLflow's system metrics. Its collectors run in a process of their own, which prints samples."""

import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from lightmeter import naming
from lightmeter.loggers.mlflow.process import command_for
from lightmeter.loggers.mlflow.progress import REPLY_MARK, replies_in

_SWITCH = "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"
_COLLECTORS = "CPU", "Disk", "Network", "GPU", "ROCM"


class Sampling(NamedTuple):
    """How often to sample, how many samples make a point, and what its keys start with."""

    seconds: float
    samples: int
    prefix: str

    @classmethod
    def chosen(cls) -> "Sampling":
        """As MLflow's variables say."""

        def number(name: str, default: int, least: float) -> float:
            name = f"MLFLOW_SYSTEM_METRICS_{name}"
            return naming.number(name, os.environ.get(name) or default, least, 1e6)

        node = os.environ.get("MLFLOW_SYSTEM_METRICS_NODE_ID")
        every = number("SAMPLING_INTERVAL", 10, 0.01), int(number("SAMPLES_BEFORE_LOGGING", 1, 1))
        return cls(*every, f"system/{node}/" if node else "system/")


def sampling(option: bool | None) -> Sampling | None:
    """None unless the logger's option, or else MLflow's variable, asks for system metrics."""
    if option is None:
        option = os.environ.get(_SWITCH, "").lower() in ("true", "1")
    return Sampling.chosen() if naming.flag("log_system_metrics", option) else None


class Collector:
    """Gives each point to `write`, on a thread, until it is stopped."""

    def __init__(self, write: Callable[[dict[str, float]], None]) -> None:
        self._process = subprocess.Popen(
            command_for(__name__),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={"MLFLOW_DISABLE_TELEMETRY": "true", **os.environ, "PYTHONWARNINGS": "ignore"},
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        self._thread = threading.Thread(target=self._listen, args=[write], daemon=True)
        self._thread.start()

    def _listen(self, write: Callable[[dict[str, float]], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for point in replies_in(output):
                write(point)

    def stop(self) -> None:
        """No point is written after this."""
        self._process.kill()
        self._process.wait()
        self._thread.join(timeout=1)


def main() -> None:
    """Print a line for each point, for as long as the trainer lives."""
    trainer, (seconds, samples, _) = os.getppid(), Sampling.chosen()
    logging.disable()
    collectors = []
    for name in _COLLECTORS:
        with suppress(Exception):  # There may be no such GPU, or no library for it.
            module = import_module(f"mlflow.system_metrics.metrics.{name.lower()}_monitor")
            collector = getattr(module, f"{name}Monitor")()
            collector.collect_metrics()  # The CPU's load is measured from one call to the next.
            collectors.append(collector)
    while True:
        for collector in collectors:
            collector.clear_metrics()
        for _sample in range(samples):
            time.sleep(seconds)
            if os.getppid() != trainer:  # Its forked data loaders may still hold the pipe.
                return
            for collector in collectors:
                collector.collect_metrics()
        point = {k: v for each in collectors for k, v in each.aggregate_metrics().items()}
        try:
            os.write(1, REPLY_MARK + json.dumps(point).encode() + b"\n")
        except OSError:
            return
