"""Prints every ratio beside its target, as Markdown: `python -m benchmarks [part ...]`."""

import argparse
import importlib
import logging
import os
import statistics
import warnings
from collections.abc import Iterable

import torch

from benchmarks import harness
from benchmarks.harness import Comparison

PARTS = (
    "trainer",
    "metrics",
    "single",
    "rows",
    "health",
    "loggers",
    "ranks",
    "cost",
    "tasks",
    "limits",
    "profiles",
    "growth",
    "traffic",
    "jobs",
    "demo",
)
GPU_PARTS = ("metrics", "gpu", "single", "rows", "health", "trainer")


def duration(seconds: float) -> str:
    unit, scale = next(
        each
        for each in (("s", 1), ("ms", 1e3), ("µs", 1e6))
        if seconds * each[1] >= 0.9995 or each[1] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def table(comparisons: Iterable[Comparison]) -> None:
    header("Workload", "Ours", "Peer", "Ratio", "Target")
    for each in comparisons:
        target = f"{each.target:.2g}x" if each.target < 10 else f"{each.target:.0f}x"
        verdict = "" if each.ratio >= each.target else ", **missed**"
        peer = f"{duration(each.peer)} ({each.peer_name})"
        row(each.workload, duration(each.ours), peer, f"{each.ratio:.2f}x", target + verdict)


def single_metrics() -> None:
    """A summary, and then only the misses: there are a hundred rows."""
    found = list(importlib.import_module("benchmarks.metrics").single_metrics())
    header("One metric alone", "Cases", "On target", "Least ratio", "Median ratio")
    for kind, median in ("streamed", 3), ("direct", 1.5):
        own = [each for each in found if each.workload.startswith(kind)]
        ratios, met = [each.ratio for each in own], sum(e.ratio >= e.target for e in own)
        row(
            kind,
            str(len(own)),
            str(met),
            f"{min(ratios):.2f}x",
            f"{statistics.median(ratios):.1f}x, of {median}x",
        )
    table(each for each in found if each.ratio < each.target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}, gpu")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Until it has freed a large block, glibc maps every such block afresh. A training process is
    # past that, and the page faults would hurt the peers most.
    torch.empty(31 << 20, dtype=torch.uint8)
    harness.DEVICE = torch.device(arguments.device)
    on_cpu = harness.DEVICE.type == "cpu"
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, on",
        "the CPU" if on_cpu else torch.cuda.get_device_name(harness.DEVICE),
    )
    for part in arguments.parts or (PARTS if on_cpu else GPU_PARTS):
        if part == "single":
            single_metrics()
        elif part == "demo":
            plain, added = importlib.import_module("benchmarks.demo").added_seconds()
            header("Figure", "Measured", "Target")
            target = "at most 5 s" + ("" if added <= 5 else ", **missed**")
            row("the digits demo with everything on", f"{plain:.1f} s + {added:.1f} s", target)
        elif hasattr(module := importlib.import_module(f"benchmarks.{part}"), "figures"):
            header("Figure", "Measured", "Target")
            for name, value, target, met in module.figures():
                row(name, value, target + ("" if met else ", **missed**"))
        else:
            table(module.comparisons())


if __name__ == "__main__":
    main()
