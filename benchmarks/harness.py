"""Side-by-side timing: a ratio is only trusted when both sides ran in the same minute."""

import contextlib
import gc
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

DEVICE = torch.device("cpu")  # where the data is


def wait() -> None:
    """Let the device finish what it was given."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)


@dataclass(frozen=True)
class Comparison:
    """Our time and a peer's for one workload, in seconds."""

    workload: str
    ours: float
    peer: float
    peer_name: str
    target: float

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


class Figure(NamedTuple):
    """A measurement that is no ratio of two times."""

    name: str
    measured: str
    target: str = ""
    is_met: bool = True


@contextlib.contextmanager
def elsewhere(python: str, script: str, *arguments: object) -> Iterator[Callable[[], float]]:
    """A peer in its own environment. For each line that it is sent, it prints a value."""
    command, pipe = [python, "-I", "-c", script, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:

        def run() -> float:
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield run


def race(runners: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Each runner's median seconds over interleaved rounds, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    gc.collect()
    for _ in range(rounds + 1):
        for name, run in runners.items():
            wait()
            start = time.perf_counter()
            run()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
