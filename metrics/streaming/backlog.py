"""Small batches, copied aside to be reduced many at a time.

A small batch costs dispatch, not arithmetic: copying it is cheaper than any pass over it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from lightmeter.metrics.reading.batch import Batch, signature
from lightmeter.metrics.streaming.queues import BestClassQueue, Queue

_BYTES_PER_COPY = 256  # its Python object and allocation


class Budget(NamedTuple):
    """What may wait, per head."""

    batch: int  # the bytes of the largest batch that is copied
    waiting: int  # the bytes of all copies
    classes: int  # the fewest for which a larger batch is worth keeping as its best classes


CPU_BUDGET = Budget(1 << 18, 1 << 21, 64)
ACCELERATOR_BUDGET = Budget(1 << 20, 1 << 24, 2)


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
        self.size = 0  # in bytes. It may count a batch that another head then refused.
        self._queues: dict[Hashable, Queue] = {}

    def admit(self, batch: Batch, row_axes: int, class_axis: int | None) -> Slot:
        """Remember the signature of a checked batch. With `class_axis`, its scores may be left."""
        inputs, cells, tensors = batch.inputs, batch.targets.numel(), batch.tensors
        size = sum(tensor.nbytes + _BYTES_PER_COPY for tensor in tensors)
        budget = CPU_BUDGET if inputs.is_cpu else ACCELERATOR_BUDGET
        is_wide = inputs.numel() >= budget.classes * cells
        if class_axis is not None and is_wide and size > budget.batch:
            size += 16 * cells - inputs.nbytes
        else:
            class_axis = None
        if len(self.slots) >= 1024:  # Shapes or constants that never repeat.
            self.slots = {}
            self._queues = {kind: queue for kind, queue in self._queues.items() if queue.copies}
        exact, queue = signature(inputs, batch.targets, batch.extras), None
        if row_axes and size <= budget.batch and all(tensor.numel() for tensor in tensors):
            rest = (each[row_axes:] if isinstance(each, torch.Size) else each for each in exact)
            if (queue := self._queues.get(kind := (class_axis, row_axes, *rest))) is None:
                queue = self._queues[kind] = (
                    Queue(batch, row_axes)
                    if class_axis is None
                    else BestClassQueue(batch, row_axes, class_axis)
                )
        slot = self.slots[exact] = Slot(queue, size, budget.waiting, row_axes > 0)
        return slot

    def waiting(self) -> list[Queue]:
        """The queues that hold a batch."""
        return [queue for queue in self._queues.values() if queue.copies]

    def clear(self) -> None:
        """Forget what waits."""
        for queue in self._queues.values():
            queue.copies.clear()
        self.size = 0
