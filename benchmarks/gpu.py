"""What matters only on a GPU: batches that fill it, skewed labels, and deterministic mode."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import harness
from benchmarks.harness import Comparison
from benchmarks.metrics import ERRORS, FOUR, against_fastest, batches
from benchmarks.peers import Problem
from lightmeter.metrics import Perplexity, Running

STEPS = 10


def comparisons() -> Iterator[Comparison]:
    torch.manual_seed(0)
    yield from _large()
    yield from _skewed()


def _large() -> Iterator[Comparison]:
    device = harness.DEVICE

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device)

    def labels(classes: int, *shape: int) -> torch.Tensor:
        return torch.randint(classes, shape, device=device)

    maps = Problem("multiclass", ("iou", "accuracy"), 21, class_dim=1)
    binary, errors = Problem("binary", FOUR), Problem("regression", ERRORS)
    pixels = 16 * 512 * 512
    for workload, problem, x, y in [
        ("IoU and accuracy, 16 x 21 x 512 x 512", maps, noise(16, 21, 512, 512), None),
        ("4 binary metrics, 16 x 512 x 512", binary, noise(pixels).sigmoid(), labels(2, pixels)),
        ("4 regression metrics, 16 x 3 x 512 x 512", errors, noise(3 * pixels), noise(3 * pixels)),
    ]:
        y = labels(21, 16, 512, 512) if y is None else y
        yield against_fastest(workload, problem.streams([(x, y)] * STEPS), 2, rounds=3)
        yield _against_one_read("the same", problem.ours(), x, y)

    logits, tokens = noise(8192, 50257).bfloat16(), labels(50257, 8192)
    best_class = Problem("multiclass", ("accuracy", "f1"), 50257).ours()
    yield _against_one_read("accuracy and F1, 8192 x 50257 in bf16", best_class, logits, tokens)
    yield _against_one_read("perplexity of those", Perplexity(from_logits=True), logits, tokens)


def _against_one_read(workload: str, metric: Any, x: torch.Tensor, y: torch.Tensor) -> Comparison:
    def ours() -> object:
        running = Running(metric)
        for _ in range(STEPS):
            running.update(x, y)
        return running.average

    runners = {"ours": ours, "one read": lambda: [(x.amax(), y.amax()) for _ in range(STEPS)]}
    return against_fastest(workload, runners, 1 / 1.5, rounds=3)


def _skewed() -> Iterator[Comparison]:
    """Nine rows in ten have one class, so that their counts contend for one address."""
    for classes, rows, names in (
        (10_000, 4096, ("precision", "f1")),
        (21, 1 << 20, ("iou", "accuracy")),
    ):
        ((x, y),) = batches("multiclass", 1, rows, classes)
        is_common = torch.rand(rows, device=harness.DEVICE) < 0.9
        x[:, 0] += is_common
        runners = Problem("multiclass", names, classes).streams([(x, y * ~is_common)] * STEPS)
        workload = f"{len(names)} metrics, {rows:,} x {classes:,}, skewed"
        yield against_fastest(workload, runners, 2, rounds=3)

        def deterministic(ours: Any = runners["ours"]) -> None:
            torch.use_deterministic_algorithms(True)
            ours()
            torch.use_deterministic_algorithms(False)

        runners = {"ours": deterministic, "ours, not deterministic": runners["ours"]}
        yield against_fastest("the same, deterministic", runners, 1 / 2, rounds=3)
