"""How time and memory grow with the job."""

import compileall
import statistics
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Figure, race
from benchmarks.metrics import batches
from lightmeter import metrics
from lightmeter.metrics import (
    BinaryAUROC,
    BinaryF1,
    Bootstrap,
    CategoricalF1,
    MultiHeadMetric,
    Running,
)


def _pass(metric: Any, inputs: Any, targets: Any, steps: int) -> Callable[[], object]:
    def run() -> object:
        running = Running(metric)
        for _ in range(steps):
            running.update(inputs, targets)
        return running.average

    return run


def _job(steps: int = 10, rows: int = 64, classes: int = 0, heads: int = 0, tasks: int = 0) -> Any:
    ((x, y),) = batches("multiclass" if classes else "binary", 1, rows * (tasks or 1), classes)
    if heads:
        names = [f"head{at}" for at in range(heads)]
        metric = MultiHeadMetric(**dict.fromkeys(names, BinaryF1()))
        return _pass(metric, dict.fromkeys(names, x), dict.fromkeys(names, y), steps)
    if tasks:
        return _pass(BinaryF1(tasks=tasks), x.view(rows, tasks), y.view(rows, tasks), steps)
    return _pass(CategoricalF1() if classes else BinaryF1(), x, y, steps)


def _ranking(rows: int) -> Callable[[], object]:
    return _pass(BinaryAUROC(), *batches("binary", 1, rows)[0], 1)


def _intervals(rows: int) -> Callable[[], object]:
    bootstrap = Bootstrap(BinaryAUROC())
    bootstrap.update(*batches("binary", 1, rows)[0])
    return bootstrap.intervals


def _peak(job: Callable[[], object]) -> float:
    """The most that Python and NumPy held, in MB."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def figures() -> Iterator[Figure]:
    for name, size in {
        "steps": 10_000,
        "rows": 4_000_000,  # Fewer would fit in the cache, and ten times as many not.
        "classes": 20_000,
        "heads": 20,
        "tasks": 500,
    }.items():
        small, large = race({n: _job(**{name: size * int(n)}) for n in ("1", "10")}, 3).values()
        yield Figure(
            f"time at 10 times {size:,} {name}",
            f"{large / small:.1f}x",
            "10x, within noise",
            large < 13 * small,
        )
    small, large = race({"1": _ranking(500_000), "10": _ranking(5_000_000)}, 3).values()
    yield Figure(
        "time at 10 times 500,000 ranked scores",
        f"{large / small:.1f}x",
        "11.8x, within noise",
        large < 15 * small,
    )

    few, many = _peak(_job(steps=10_000)), _peak(_job(steps=1_000_000))
    yield Figure(
        "memory at a million steps",
        f"{many:.1f} MB",
        f"as at 10,000: {few:.1f} MB",
        many < few + 0.5,
    )
    wide, long = _peak(_job(classes=200_000)), _peak(_job(rows=20_000_000, steps=1))
    yield Figure("memory at 200,000 classes", f"{wide:.0f} MB", "linear: under 50 MB", wide < 50)
    yield Figure("memory for one batch of 240 MB", f"{long:.1f} MB", "no copy", long < 24)

    few, many = race({n: _intervals(int(n)) for n in ("200000", "1000000")}, 1).values()
    yield Figure(
        "intervals of AUROC at 5 times 200,000 rows",
        f"{many / few:.1f}x, {many:.1f} s",
        "5x, within noise",
        many < 7 * few,
    )

    compileall.compile_dir(Path(metrics.__file__).parent, quiet=1)  # as installing does
    code = "import time, torch; t = time.time(); import lightmeter.metrics; print(time.time() - t)"
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)
    )
    yield Figure(
        "importing lightmeter.metrics after torch",
        f"{seconds:.3f} s",
        "under 0.1 s",
        seconds < 0.1,
    )
