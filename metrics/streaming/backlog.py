"""Small batches, copied aside to be reduced many at a time.

A small batch costs dispatch, not arithmetic: copying it is cheaper than any pass over it.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.reading.argmax import best_class
from lightmeter.metrics.reading.batch import Batch, signature

_INDEX = "the best class"  # No keyword has a space in it.
_BYTES_PER_COPY = 256  # its Python object and allocation


class Budget(NamedTuple):
    """In bytes, per head: the largest batch that is copied, and how much may wait."""

    batch: int
    waiting: int


CPU_BUDGET = Budget(1 << 18, 1 << 21)
ACCELERATOR_BUDGET = Budget(1 << 20, 1 << 24)


class Queue:
    """Copies of batches that differ only in their rows."""

    def __init__(self, batch: Batch) -> None:
        self.names = [name for name, value in batch.extras.items() if isinstance(value, Tensor)]
        self.constants = {k: v for k, v in batch.extras.items() if k not in self.names}
        tensors = [batch.inputs, batch.targets, *(batch.extras[name] for name in self.names)]
        self.device = batch.inputs.device
        # Bytes are quicker to keep than a tensor is, but NumPy has no quick half precision.
        self._forms = None
        if all(arrays.uses_numpy(t) and t.dtype not in arrays.HALF_PRECISION for t in tensors):
            self._forms = [(arrays.as_numpy(t).dtype, (-1, *t.shape[1:])) for t in tensors]
        self.copies: list[Any] = []  # each batch's inputs, targets and `names` in turn

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        """Copy a batch, whose tensors the caller may go on to reuse."""
        tensors = [inputs, targets]
        if extras:
            tensors += map(extras.__getitem__, self.names)
        for tensor in tensors:
            self.copies.append(
                tensor.numpy(force=True).tobytes() if self._forms else tensor.detach().clone()
            )

    def joined(self) -> Batch:
        """All that waits, as one batch."""
        columns, width = [], 2 + len(self.names)
        for at in range(width):
            copies = self.copies[at::width]
            if self._forms:
                dtype, shape = self._forms[at]
                columns.append(np.frombuffer(bytearray().join(copies), dtype).reshape(shape))
            else:
                columns.append(torch.cat(copies) if len(copies) > 1 else copies[0])
        named = zip(self.names, columns[2:], strict=True)
        return Batch(columns[0], columns[1], self.constants | dict(named))


class BestClassQueue(Queue):
    """For statistics that read no scores: keeps each cell's best class and its score, not all."""

    def __init__(self, batch: Batch, axis: int) -> None:
        self._axis, self._row, self._dtype = axis, batch.inputs.shape[1:], batch.inputs.dtype
        flat = batch.inputs.new_empty(1, dtype=torch.promote_types(self._dtype, torch.float32))
        self._kept_dtype = flat.dtype
        super().__init__(Batch(flat, batch.targets, {**batch.extras, _INDEX: flat.long()}))

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        best, index = map(arrays.as_tensor, best_class(inputs, self._axis))
        best = best.to(self._kept_dtype) if best.dtype != self._kept_dtype else best
        super().append(best.flatten(), targets, {**extras, _INDEX: index.flatten()})

    def joined(self) -> Batch:
        batch = super().joined()
        batch.memo[self._axis] = batch.inputs, batch.extras.pop(_INDEX)
        form = torch.empty((), dtype=self._dtype, device=self.device)
        batch.inputs = form.expand(len(batch.targets), *self._row)
        return batch


class Slot(NamedTuple):
    """What to do with batches of one signature, which have passed the checks of shape."""

    queue: Queue | None  # None: reduce it at once
    size: int
    budget: int
    divisible: bool


class Backlog:
    """The queues of one head."""

    def __init__(self) -> None:
        self.slots: dict[Hashable, Slot] = {}
        self.size = 0
        self._queues: dict[Hashable, Queue] = {}

    def admit(self, batch: Batch, divisible: bool, class_axis: int | None) -> Slot:
        """Remember the signature of a checked batch. With `class_axis`, its scores may be left."""
        values = (batch.inputs, batch.targets, *batch.extras.values())
        tensors = [value for value in values if isinstance(value, Tensor)]
        size = sum(tensor.nbytes + _BYTES_PER_COPY for tensor in tensors)
        budget = CPU_BUDGET if batch.inputs.is_cpu else ACCELERATOR_BUDGET
        if class_axis is not None and size > budget.batch:
            size += 16 * batch.targets.numel() - batch.inputs.nbytes
        else:
            class_axis = None
        if len(self.slots) >= 1024:  # Shapes or constants that never repeat.
            self.slots = {}
            self._queues = {kind: queue for kind, queue in self._queues.items() if queue.copies}
        exact, queue = signature(batch.inputs, batch.targets, batch.extras), None
        if divisible and size <= budget.batch and all(t.numel() for t in tensors):
            kind = (
                class_axis,
                *(each[1:] if isinstance(each, torch.Size) else each for each in exact),
            )
            if kind not in self._queues:
                self._queues[kind] = (
                    Queue(batch) if class_axis is None else BestClassQueue(batch, class_axis)
                )
            queue = self._queues[kind]
        slot = self.slots[exact] = Slot(queue, size, budget.waiting, divisible)
        return slot

    def waiting(self) -> list[Queue]:
        """The queues that hold a batch."""
        return [queue for queue in self._queues.values() if queue.copies]

    def clear(self) -> None:
        """Forget what waits."""
        for queue in self._queues.values():
            queue.copies.clear()
        self.size = 0
