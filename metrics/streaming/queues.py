"""Copies of like batches, and how they are joined into one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.reading.argmax import best_class
from lightmeter.metrics.reading.batch import Batch

_INDEX = "the best class"  # No keyword has a space in it.


class Queue:
    """Copies of batches that differ only in their first `row_axes` axes, which become one."""

    def __init__(self, batch: Batch, row_axes: int) -> None:
        self.device = batch.inputs.device
        self.copies: list[Any] = []  # each batch's inputs, targets and `_names` in turn
        self._names = [name for name, value in batch.extras.items() if isinstance(value, Tensor)]
        self._constants = {k: v for k, v in batch.extras.items() if k not in self._names}
        tensors = batch.tensors
        self._shapes = [(-1, *tensor.shape[row_axes:]) for tensor in tensors]
        # Bytes are quicker to keep than a tensor is, but NumPy has no quick half precision.
        self._dtypes = None
        if all(arrays.uses_numpy(t) and t.dtype not in arrays.HALF_PRECISION for t in tensors):
            self._dtypes = [arrays.as_numpy(tensor).dtype for tensor in tensors]

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        """Copy a batch, whose tensors the caller may go on to reuse."""
        tensors = [inputs, targets]
        if extras:
            tensors += map(extras.__getitem__, self._names)
        for tensor in tensors:
            self.copies.append(
                tensor.numpy(force=True).tobytes() if self._dtypes else tensor.detach().clone()
            )

    def joined(self) -> Batch:
        """All that waits, as one batch."""
        inputs, targets, *extras = map(self._column, range(len(self._shapes)))
        return Batch(inputs, targets, self._constants | dict(zip(self._names, extras, strict=True)))

    def _column(self, at: int) -> Any:
        copies, shape = self.copies[at :: len(self._shapes)], self._shapes[at]
        if self._dtypes:
            return np.frombuffer(bytearray().join(copies), self._dtypes[at]).reshape(shape)
        copies = [copy if copy.ndim == len(shape) else copy.reshape(shape) for copy in copies]
        return torch.cat(copies) if len(copies) > 1 else copies[0]


class BestClassQueue(Queue):
    """For statistics that read no scores: keeps each cell's best class and its score, not all."""

    def __init__(self, batch: Batch, row_axes: int, axis: int) -> None:
        scores = batch.inputs
        self._axis, self._joined_axis = axis, axis - row_axes + 1
        self._row, self._dtype = scores.shape[row_axes:], scores.dtype
        best = scores.new_empty(1, dtype=torch.promote_types(scores.dtype, torch.float32))
        self._best_dtype = best.dtype
        super().__init__(Batch(best, batch.targets, batch.extras | {_INDEX: best.long()}), row_axes)

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        best, index = map(arrays.as_tensor, best_class(inputs, self._axis))
        if self._dtypes:
            super().append(best.to(self._best_dtype), targets, extras | {_INDEX: index})
        else:  # Those two are our own, and a copy would be a launch.
            theirs = targets, *map(extras.__getitem__, self._names[:-1])
            self.copies += best, *(tensor.detach().clone() for tensor in theirs), index

    def joined(self) -> Batch:
        batch = super().joined()
        batch.memo[self._joined_axis] = batch.inputs, batch.extras.pop(_INDEX)
        form = torch.empty((), dtype=self._dtype, device=self.device)
        batch.inputs = form.expand(len(batch.targets), *self._row)
        return batch
