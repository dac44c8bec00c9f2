"""How fast Python can be where we miss a target: bare code, with no checks, masks or state."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import metrics
from benchmarks.harness import Comparison
from benchmarks.metrics import ERRORS, FOUR, LARGE, against_fastest, batches
from benchmarks.peers import Problem


def squared_error(x: Tensor, y: Tensor) -> object:
    return float(((error := x - y) * error).sum())


def four_errors(x: Tensor, y: Tensor) -> object:
    """A dot product is quicker than a product's sum, but loses digits on values that repeat."""
    error = x - y
    sums = [x.sum(), y.sum(), error.abs().sum()]
    sums += [(a * b).sum() for a, b in ((error, error), (x, x), (y, y), (x, y))]
    return list(map(float, sums))


def cross_entropy(x: Tensor, y: Tensor) -> object:
    return float((x - x.gather(1, y[:, None])).exp_().sum(1).log().sum())


def copied(x: Tensor, y: Tensor) -> object:
    """The caller may reuse its tensors, so this is the least that an update can do."""
    return x.numpy(force=True).tobytes(), y.numpy(force=True).tobytes()


def _fed(bare: Callable[..., object], data: list[Any]) -> object:
    return list(itertools.starmap(bare, data))


def comparisons() -> Iterator[Comparison]:
    torch.manual_seed(0)
    for workload, bare, problem, count, rows, target in [
        (
            "4 regression metrics, 1.3 million",
            four_errors,
            Problem("regression", ERRORS),
            10,
            LARGE,
            2,
        ),
        ("MSE, 14,000", squared_error, Problem("regression", ("mse",)), 32, 14_000, 1),
        ("MSE, 700,000", squared_error, Problem("regression", ("mse",)), 4, 700_000, 1),
        (
            "copying for 4 regression metrics, 48",
            copied,
            Problem("regression", ERRORS),
            1000,
            48,
            20,
        ),
        ("copying for 4 binary metrics, 48", copied, Problem("binary", FOUR), 1000, 48, 30),
    ]:
        data = batches(problem.family, count, rows)
        runners = problem.streams(data) | {"ours": functools.partial(_fed, bare, data)}
        yield against_fastest(f"limit: {workload}", runners, target)
    for rows, classes in metrics.LOGITS:
        data = metrics.logits(rows, classes)
        runners = {
            "ours": functools.partial(_fed, cross_entropy, data),
            "torch's loss": functools.partial(metrics.plain_loss, data),
        }
        yield against_fastest(f"limit: cross-entropy, {rows:,} x {classes}", runners, 1)
