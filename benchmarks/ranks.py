"""The end-of-epoch sync of 50 metrics, on two gloo ranks."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Comparison, race
from benchmarks.metrics import FOUR, batches
from benchmarks.peers import Problem
from lightmeter.metrics import MultiHeadMetric, Running


def _rank(rank: int, store: str, results: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    five, heads = Problem("multiclass", (*FOUR, "mcc"), 10), [f"head{at}" for at in range(10)]
    ((x, y),) = batches("multiclass", 1, 64, 10)
    ours = Running(MultiHeadMetric(**{head: five.ours() for head in heads}))
    ours.update(dict.fromkeys(heads, x), dict.fromkeys(heads, y))
    theirs = [five.torchmetrics(x.device) for _ in heads]
    for collection in theirs:
        collection.update(x, y)
        for metric in collection.values(copy_state=False):
            metric.compute_with_cache = False
    runners = {
        "ours": lambda: ours.synced().average,
        "theirs": lambda: [c.compute() for c in theirs],
    }
    times = race(runners, rounds=15)
    if rank == 0:
        results.put(times)
    dist.destroy_process_group()


def comparisons() -> Iterator[Comparison]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/store", results), nprocs=2)
    times = results.get()
    yield Comparison(
        "syncing 50 metrics on 2 ranks", times["ours"], times["theirs"], "torchmetrics", 10
    )
