"""The simplest code for each case where we miss a target. It has no checks, masks or state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor


def copied(x: Tensor, y: Tensor) -> object:
    """The caller may reuse its tensors, so this is the least that an update can do."""
    return x.numpy(force=True).tobytes(), y.numpy(force=True).tobytes()


def squared_error(x: Tensor, y: Tensor) -> Tensor:
    return ((error := x - y) * error).mean()


def psnr(x: Tensor, y: Tensor) -> Tensor:
    return -10 * ((error := x - y) * error).flatten(1).mean(1).log10().mean()


def four_errors(x: Tensor, y: Tensor) -> list[Tensor]:
    """A dot product is quicker than a product's sum, but loses digits on values that repeat."""
    error = x - y
    sums = [x.sum(), y.sum(), error.abs().sum()]
    return sums + [(a * b).sum() for a, b in ((error, error), (x, x), (y, y), (x, y))]


def cross_entropy(x: Tensor, y: Tensor) -> Tensor:
    return (x - x.gather(1, y[:, None])).exp_().sum(1).log().mean()


def binary_counts(x: Tensor, y: Tensor) -> list[int]:
    yes, positive = x.numpy() > 0.5, y.bool().numpy()
    return [np.count_nonzero(flags) for flags in (yes & positive, yes, positive)]


def binary_flags(x: Tensor, y: Tensor) -> list[Tensor]:
    """Likewise, on any device. Bytes are added first, since a sum copies flags to int64."""
    yes, positive = x > 0.5, y.bool()
    flags = yes & positive, yes, positive
    return [each.view(128, -1).sum(0, dtype=torch.uint8).sum() for each in flags]


def best_class(x: Tensor, y: Tensor) -> object:
    return x.numpy().argmax(1), y.numpy().copy()


def _curve(scores: Any, labels: Any) -> tuple[Any, Any]:
    """The true and false positives at each positive. No score may be negative or tie."""
    keys = ~(scores.view(f"u{scores.itemsize}") << 1 | (labels == 0))
    keys.sort()
    (at,) = (keys.astype(np.uint8) & 1).view(bool).nonzero()
    tp = np.arange(1.0, len(at) + 1)
    return tp, at + 1 - tp


def areas(batches: Sequence[tuple[Tensor, ...]]) -> tuple[float, float]:
    """AUROC and average precision."""
    scores = np.concatenate([x.numpy() for x, _ in batches])
    tp, fp = _curve(scores, np.concatenate([y.bool().numpy() for _, y in batches]))
    return 1 - fp.mean() / (len(scores) - len(tp)), (tp / (tp + fp)).mean()


def hull(labels: Any, scores: Any) -> Any:
    """The corners of the ROC curve's hull, which a profit has yet to be integrated over."""
    return isotonic_regression(np.diff(_curve(scores, labels)[1], prepend=0))["blocks"]


def weighted_auroc(batches: Sequence[tuple[Tensor, ...]]) -> float:
    """The mean over tasks, which are columns. A key ends in its row, to find the weight."""
    scores, labels, weights = (
        torch.cat(each).T.contiguous() for each in zip(*batches, strict=True)
    )
    keys = scores.numpy().view(np.int32).astype(np.int64) << 32 | np.arange(scores.shape[1])
    keys.sort()
    signed = (weights * (2 * labels - 1)).gather(1, torch.from_numpy(keys & 0xFFFFFFFF))
    positive, below = signed.clamp(min=0), -signed.clamp(max=0).cumsum(1)
    return float(((positive * below).sum(1) / positive.sum(1) / below[:, -1]).mean())


def weighted_loss_and_accuracy(batches: Sequence[tuple[Tensor, ...]]) -> float:
    """The sum of their means over tasks."""
    total = weight = 0
    for x, y, own in batches:
        chance = (x + y - 1).abs()
        total, weight = (
            total + (((chance > 0.5).float() - chance.log()) * own).sum(0),
            weight + own.sum(0),
        )
    return float((total / weight).mean())
