"""How fast Python can be where we miss a target: bare code in our place, against the same peers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import bare, metrics, rows
from benchmarks.harness import Comparison
from benchmarks.metrics import ERRORS, FOUR, LARGE, against_fastest, batches
from benchmarks.peers import Problem


def _fed(code: Callable[..., object], data: list[Any]) -> Callable[[], object]:
    return lambda: list(itertools.starmap(code, data))


def comparisons() -> Iterator[Comparison]:
    torch.manual_seed(0)
    errors, mse = Problem("regression", ERRORS), Problem("regression", ("mse",))
    binary, few, many = (
        Problem("binary", FOUR),
        *(Problem("multiclass", FOUR, n) for n in (12, 1000)),
    )
    for workload, code, problem, count, size, target in [
        ("copying for 4 multiclass metrics, 56 x 12", bare.copied, few, 1000, 56, 8),
        ("copying for 4 binary metrics, 56", bare.copied, binary, 1000, 56, 30),
        ("copying for 4 regression metrics, 56", bare.copied, errors, 1000, 56, 20),
        ("best classes for 4 metrics, 288 x 1000", bare.best_class, many, 100, 288, 10),
        ("4 regression metrics, 1.1 million", bare.four_errors, errors, 10, LARGE, 2),
        ("4 binary metrics, 1.1 million", bare.binary_counts, binary, 10, LARGE, 12),
        ("streamed MSE, 11,000", bare.squared_error, mse, 32, 11_000, 1),
        ("streamed MSE, 900,000", bare.squared_error, mse, 4, 900_000, 1),
    ]:
        data = batches(problem.family, count, size, problem.classes)
        runners = problem.streams(data) | {"ours": _fed(code, data)}
        yield against_fastest(f"limit: {workload}", runners, target)
    for name, code, problem in (
        ("MSE", bare.squared_error, mse),
        ("F1", bare.binary_counts, Problem("binary", ("f1",))),
    ):
        data = batches(problem.family, 1, 11_000) * 8
        runners = problem.calls(*data[0], times=8) | {"ours": _fed(code, data)}
        yield against_fastest(f"limit: direct {name}, 11,000", runners, 0.8)

    data = batches("binary", 25, 88_000)
    runners = Problem("binary", ("auroc", "auprc")).streams(data)
    runners["ours"] = functools.partial(bare.areas, data)
    yield against_fastest("limit: AUROC and AUPRC, 2.2 million", runners, 20)
    for size, classes in metrics.LOGITS:
        data = metrics.logits(size, classes)
        runners = {
            "ours": _fed(bare.cross_entropy, data),
            "torch's loss": functools.partial(metrics.plain_loss, data),
        }
        yield against_fastest(f"limit: cross-entropy, {size:,} x {classes}", runners, 1)
    data = rows.images()
    runners = rows.psnr(data) | {"ours": _fed(bare.psnr, data)}
    yield against_fastest("limit: PSNR, 16 x 3 x 128 x 128", runners, 1)
