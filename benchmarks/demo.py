"""What the best epoch, intervals, the tuner, the report and the recorder add to the digits demo."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import race

MONITOR_ONLY = [
    "callbacks=lightmeter/multihead",
    "~callbacks.best",
    "callbacks.metrics.intervals=0",
]


def demo(*overrides: str) -> None:
    command = [
        Path(sys.executable).with_name("lightmeter"),
        "train",
        "experiment=digits",
        *overrides,
    ]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def added_seconds() -> tuple[float, float]:
    """The whole command with the monitor alone, and what everything else adds to it."""
    times = race({"plain": lambda: demo(*MONITOR_ONLY), "everything": demo}, rounds=2)
    return times["plain"], times["everything"] - times["plain"]
