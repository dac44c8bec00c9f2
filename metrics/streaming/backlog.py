"""Small batches, copied aside to be reduced many at a time.

A small batch costs dispatch, not arithmetic: copying it is cheaper than any pass over it.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightmeter.metrics.reading.batch import Batch

_BYTES_PER_TENSOR = 512  # the Python object and its allocation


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
        self.copies: list[Tensor] = []  # each batch's inputs, targets and `names` in turn

    def append(self, batch: Batch) -> None:
        """Copy the batch, whose tensors the caller may go on to reuse."""
        self.copies += (_copy(batch.inputs), _copy(batch.targets))
        for name in self.names:
            self.copies.append(_copy(batch.extras[name]))

    def joined(self) -> Batch:
        """All that waits, as one batch."""
        width = 2 + len(self.names)
        inputs, targets, *extras = (_join(self.copies[at::width]) for at in range(width))
        named = dict(zip(self.names, extras, strict=True))
        return Batch(inputs, targets, {**self.constants, **named})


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

    def admit(self, batch: Batch, divisible: bool) -> Slot:
        """Remember the signature of a checked batch."""
        values = (batch.inputs, batch.targets, *batch.extras.values())
        size = sum(v.nbytes + _BYTES_PER_TENSOR for v in values if isinstance(v, Tensor))
        budget = CPU_BUDGET if batch.inputs.is_cpu else ACCELERATOR_BUDGET
        if len(self.slots) >= 1024:  # Shapes or constants that never repeat.
            self.slots = {}
            self._queues = {kind: queue for kind, queue in self._queues.items() if queue.copies}
        queue = None
        if divisible and size <= budget.batch:
            queue = self._queues.setdefault(signature(batch, first_axis=1), Queue(batch))
        slot = self.slots[signature(batch)] = Slot(queue, size, budget.waiting, divisible)
        return slot

    def drain(self, consume: Callable[[Batch], None]) -> None:
        """Hand over each queue as one batch. A queue is kept if `consume` raises."""
        for queue in self._waiting():
            consume(queue.joined())
            queue.copies.clear()
        self.size = 0

    def clear(self) -> None:
        """Forget what waits."""
        for queue in self._waiting():
            queue.copies.clear()
        self.size = 0

    def _waiting(self) -> Iterator[Queue]:
        return (queue for queue in self._queues.values() if queue.copies)


def signature(batch: Batch, first_axis: int = 0) -> Hashable:
    """Everything about a batch of tensors but its values, and its axes before `first_axis`."""
    inputs, targets = batch.inputs, batch.targets
    found: tuple[Any, ...] = (
        *(inputs.shape[first_axis:] if first_axis else inputs.shape, inputs.dtype, inputs.device),
        *(
            targets.shape[first_axis:] if first_axis else targets.shape,
            targets.dtype,
            targets.device,
        ),
    )
    for name, value in batch.extras.items():
        if isinstance(value, Tensor):
            found += (name, value.shape[first_axis:], value.dtype, value.device)
        else:
            found += (name, value)
    return found


def _copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _join(copies: list[Tensor]) -> Tensor:
    return copies[0] if len(copies) == 1 else torch.cat(copies)
