"""How fast Python can be where we miss a target: bare code in our place, against the same peers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from benchmarks import bare, metrics, rows
from benchmarks.harness import Comparison
from benchmarks.metrics import ERRORS, FOUR, LARGE, against_fastest, batches
from benchmarks.peers import Problem


class Case(NamedTuple):
    """Our runner and the peers', and the bare code for the same batches."""

    workload: str
    runners: dict[str, Callable[[], object]]
    bare: Callable[[], object]
    batches: int
    target: float


def _fed(code: Callable[..., object], data: list[Any]) -> tuple[Callable[[], object], int]:
    return lambda: list(itertools.starmap(code, data)), len(data)


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    errors, mse = Problem("regression", ERRORS), Problem("regression", ("mse",))
    binary, f1 = Problem("binary", FOUR), Problem("binary", ("f1",))
    few, many = Problem("multiclass", FOUR, 12), Problem("multiclass", FOUR, 1000)
    for workload, code, problem, count, size, target in [
        ("4 multiclass metrics, 56 x 12", bare.copied, few, 1000, 56, 8),
        ("4 binary metrics, 56", bare.copied, binary, 1000, 56, 30),
        ("4 regression metrics, 56", bare.copied, errors, 1000, 56, 20),
        ("4 multiclass metrics, 288 x 1000", bare.best_class, many, 100, 288, 10),
        ("4 regression metrics, 1.1 million", bare.four_errors, errors, 10, LARGE, 2),
        ("4 binary metrics, 1.1 million", bare.binary_counts, binary, 10, LARGE, 12),
        ("streamed MSE, 11,000", bare.squared_error, mse, 32, 11_000, 1),
        ("streamed MSE, 900,000", bare.squared_error, mse, 4, 900_000, 1),
    ]:
        data = batches(problem.family, count, size, problem.classes)
        yield Case(workload, problem.streams(data), *_fed(code, data), target)
    for name, code, problem in ("MSE", bare.squared_error, mse), ("F1", bare.binary_counts, f1):
        data = batches(problem.family, 1, 11_000) * 8
        yield Case(f"direct {name}, 11,000", problem.calls(*data[0], 8), *_fed(code, data), 0.8)

    data = batches("binary", 25, 88_000)
    runners = Problem("binary", ("auroc", "auprc")).streams(data)
    yield Case("AUROC and AUPRC, 2.2 million", runners, functools.partial(bare.areas, data), 25, 20)
    for size, classes in metrics.LOGITS:
        data, workload = metrics.logits(size, classes), f"cross-entropy, {size:,} x {classes}"
        yield Case(workload, metrics.losses(data), *_fed(bare.cross_entropy, data), 1)
    data = rows.images()
    yield Case("PSNR, 16 x 3 x 128 x 128", rows.psnr(data), *_fed(bare.psnr, data), 1)


def comparisons() -> Iterator[Comparison]:
    for case in cases():
        runners = case.runners | {"ours": case.bare}
        yield against_fastest(f"limit: {case.workload}", runners, case.target)
