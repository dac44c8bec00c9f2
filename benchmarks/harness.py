"""Side-by-side timing: a ratio is only trusted when both sides ran in the same minute."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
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
    target: str
    is_met: bool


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
