"""Many weighted binary tasks, beside TorchRec 1.8's fused metrics.

TorchRec needs an old torchmetrics, and so an environment whose Python is named by TORCHREC_PYTHON.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks import bare
from benchmarks.harness import Comparison, elsewhere, race
from lightmeter.metrics import Running
from lightmeter.metrics.kinds import stack_of

TASKS, ROWS, STEPS = 20, 2048, 50
STACKS = {  # and their bare code
    ("auroc",): bare.weighted_auroc,
    ("cross_entropy", "accuracy"): bare.weighted_loss_and_accuracy,
}
PEER = """
import logging, math, sys, warnings
import torch
from torchrec.metrics import accuracy, auc, ne
from torchrec.metrics.metrics_config import RecComputeMode, RecTaskInfo

warnings.simplefilter("ignore")
logging.disable()
torch.empty(31 << 20, dtype=torch.uint8)
data, names = torch.load(sys.argv[1]), sys.argv[2:]
data = [[each.T.contiguous() for each in batch] for batch in data]  # It has a row for each task.
tasks, rows = data[0][0].shape
tasks = [RecTaskInfo(name=f"t{at}") for at in range(tasks)]
KINDS = {
    "auroc": (auc.AUCMetric, {}, "window_auc"),
    "cross_entropy": (ne.NEMetric, {"include_logloss": True}, "lifetime_logloss"),
    "accuracy": (accuracy.AccuracyMetric, {}, "lifetime_accuracy"),
}
for _ in sys.stdin:
    total = 0
    for kind, options, key in map(KINDS.get, names):
        mode, window = RecComputeMode.FUSED_TASKS_COMPUTATION, rows * len(data)
        metric = kind(1, 0, rows, tasks, mode, window, **options)
        for scores, labels, weights in data:
            metric.update(predictions=scores, labels=labels, weights=weights)
        mean = sum(float(v) for k, v in metric.compute().items() if k.endswith(key)) / len(tasks)
        total += mean * math.log(2) if kind is ne.NEMetric else mean  # Its loss is in bits.
    print(total, flush=True)
"""


def weighted_batches() -> list[tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    labels = (torch.rand(STEPS, ROWS, TASKS) < 0.2).float()
    scores, weights = (torch.randn_like(labels) + labels - 1).sigmoid(), torch.rand_like(labels)
    return list(zip(scores, labels, weights, strict=True))


def streamed(names: Sequence[str], data: list[tuple[torch.Tensor, ...]]) -> float:
    running = Running(stack_of(names, "binary", {"tasks": TASKS}))
    for x, y, weight in data:
        running.update(x, y, sample_weight=weight)
    return sum(running.average.values())


def comparisons() -> Iterator[Comparison]:
    if not (python := os.environ.get("TORCHREC_PYTHON")):
        print("Skipping tasks: set TORCHREC_PYTHON to a Python with TorchRec 1.8.", file=sys.stderr)
        return
    with tempfile.NamedTemporaryFile() as file:
        torch.save(data := weighted_batches(), file.name)
        for names, code in STACKS.items():
            ours, limit = functools.partial(streamed, names, data), functools.partial(code, data)
            with elsewhere(python, PEER, file.name, *names) as theirs:
                np.testing.assert_allclose([ours(), limit()], theirs(), rtol=1e-4)
                times = race({"": ours, "limit: ": limit, "peer": theirs})
            workload = f"{' and '.join(names)}, {ROWS:,} x {TASKS} weighted tasks"
            for prefix in "", "limit: ":
                yield Comparison(prefix + workload, times[prefix], times["peer"], "TorchRec", 3)
