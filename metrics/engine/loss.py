"""The mean of the losses that came with some batches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays

_AT_ONCE = 256


class MeanLoss(NamedTuple):
    """A weighted mean. Losses on an accelerator wait there, to be summed many at a time."""

    total: Any = 0.0
    weight: Any = 0.0
    batches: int = 0
    waiting: tuple[tuple[Tensor, Any], ...] = ()

    def updated(self, loss: Any, weight: Any) -> "MeanLoss":
        """With another loss, whose tensor the caller may reuse."""
        if type(loss) is not Tensor or loss.ndim:
            loss = arrays.as_tensor(loss)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)).mean()
        if type(weight) is not int:
            weight = arrays.as_tensor(weight).sum()
        total, so_far, batches, waiting = self
        if not (loss.is_cpu and arrays.NUMPY_ON_CPU):
            found = MeanLoss(
                total, so_far, batches + 1, (*waiting, (loss.detach().clone(), weight))
            )
            return found.reduced() if len(waiting) >= _AT_ONCE else found
        if weight := float(weight):  # The mean of no rows is NaN, and counts for nothing.
            total = total + loss.tolist() * weight
        return MeanLoss(total, so_far + weight, batches + 1, waiting)

    def reduced(self) -> "MeanLoss":
        """With the losses that waited summed."""
        losses, weights = zip(*self.waiting, strict=True)
        values = arrays.as_tensor(arrays.real(torch.stack(losses)))
        counts: Any = weights
        if Tensor in map(type, weights):
            counts = torch.stack([arrays.as_tensor(each, values.device) for each in weights])
        counts = arrays.as_tensor(counts, values.device)
        total = self.total + (values.where(counts != 0, 0) * counts).sum()
        return MeanLoss(total, self.weight + arrays.real(counts).sum(), self.batches)
