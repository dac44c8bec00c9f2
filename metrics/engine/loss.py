"""The mean of the losses that came with some batches."""

from collections.abc import Callable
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
    waiting: tuple[tuple[Tensor, Any, Any], ...] = ()

    def updated(self, loss: Any, weight: Any, has_cells: Callable[[], Any]) -> "MeanLoss":
        """With another loss, whose tensor the caller may reuse.

        It is left out if it is NaN and its batch has no cell that counts, as a mean over none is.
        """
        if type(loss) is not Tensor or loss.ndim:
            loss = arrays.as_tensor(loss)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)).mean()
        if type(weight) is not int:
            weight = arrays.as_tensor(weight).sum()
        total, so_far, batches, waiting = self
        if not (loss.is_cpu and arrays.NUMPY_ON_CPU):
            own = loss.detach().clone(), weight, has_cells()
            found = MeanLoss(total, so_far, batches + 1, (*waiting, own))
            return found.reduced() if len(waiting) >= _AT_ONCE else found
        if (weight := float(weight)) and ((value := loss.tolist()) == value or has_cells()):
            total, so_far = total + value * weight, so_far + weight
        return MeanLoss(total, so_far, batches + 1, waiting)

    def reduced(self) -> "MeanLoss":
        """With the losses that waited summed."""
        losses, *columns = zip(*self.waiting, strict=True)
        values = arrays.as_tensor(arrays.real(torch.stack(losses)))
        weights, has_cells = (_stacked(column, values.device) for column in columns)
        counts = weights * (has_cells | (values == values))
        total = self.total + (values.where(counts != 0, 0) * counts).sum()
        return MeanLoss(total, self.weight + arrays.real(counts).sum(), self.batches)


def _stacked(values: Any, device: torch.device) -> Tensor:
    if Tensor in map(type, values):
        values = torch.stack([arrays.as_tensor(each, device) for each in values])
    return arrays.as_tensor(values, device)
