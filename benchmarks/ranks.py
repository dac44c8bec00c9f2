"""What a logging point costs on several gloo ranks: all states are merged, and read."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Comparison, race
from benchmarks.metrics import FOUR, batches
from benchmarks.peers import Problem
from lightmeter.metrics import MultiHeadMetric, Running

CLASSES = 128_000


def _many_metrics() -> tuple[Running, list[Any]]:
    five, heads = Problem("multiclass", (*FOUR, "mcc"), 10), [f"head{at}" for at in range(10)]
    ((x, y),) = batches("multiclass", 1, 64, 10)
    ours = Running(MultiHeadMetric(**{head: five.ours() for head in heads}))
    ours.update(dict.fromkeys(heads, x), dict.fromkeys(heads, y))
    theirs = [five.torchmetrics(x.device) for _ in heads]
    for collection in theirs:
        collection.update(x, y)
    return ours, [each for collection in theirs for each in collection.values(copy_state=False)]


def _many_classes() -> tuple[Running, list[Any]]:
    """torchmetrics is given its counts, since to update them it would take 131 GB."""
    four = Problem("multiclass", FOUR, CLASSES)
    (ours := Running(four.ours())).update(*batches("multiclass", 1, 64, CLASSES)[0])
    theirs = list(four.torchmetrics(torch.device("cpu")).values(copy_state=False))
    for metric in theirs:
        metric.tp += 1
    return ours, theirs


def _rank(rank: int, size: int, store: str, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for workload, (ours, theirs), target in [
        ("syncing 50 metrics", _many_metrics(), 10),
        (f"syncing 4 metrics of {CLASSES:,} classes", _many_classes(), 2),
    ]:
        for metric in theirs:
            metric.compute_with_cache = False
        runners = {
            "ours": lambda ours=ours: ours.synced().average,
            "theirs": lambda theirs=theirs: [metric.compute() for metric in theirs],
        }
        times = race(runners, rounds=9).values()
        if rank == 0:
            results.put(Comparison(f"{workload} on {size} ranks", *times, "torchmetrics", target))
    dist.destroy_process_group()


def comparisons() -> Iterator[Comparison]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    for size in 2, 4:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (size, f"{folder}/store", results), nprocs=size)
        while not results.empty():
            yield results.get()
