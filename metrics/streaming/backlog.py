"""Small batches, copied aside to be reduced many at a time.

A small batch costs dispatch, not arithmetic: copying it is cheaper than any pass over it.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightmeter.metrics import arrays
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
        self.forms = [(tensor.dtype, tensor.shape[1:]) for tensor in tensors]
        # Bytes are quicker to make than a tensor is, but NumPy has no bfloat16.
        self.as_bytes = all(t.is_cpu and t.numel() and t.dtype != torch.bfloat16 for t in tensors)
        self.copies: list[Any] = []  # each batch's inputs, targets and `names` in turn

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        """Copy a batch, whose tensors the caller may go on to reuse."""
        copies, tensors = self.copies, [inputs, targets]
        if extras:
            tensors += [extras[name] for name in self.names]
        for tensor in tensors:
            if tensor.requires_grad:
                tensor = tensor.detach()
            copies.append(tensor.numpy().tobytes() if self.as_bytes else tensor.clone())

    def joined(self) -> Batch:
        """All that waits, as one batch."""
        inputs, targets, *extras = map(self._column, range(len(self.forms)))
        named = dict(zip(self.names, extras, strict=True))
        return Batch(inputs, targets, {**self.constants, **named})

    def _column(self, at: int) -> Tensor:
        copies, (dtype, row) = self.copies[at :: len(self.forms)], self.forms[at]
        if self.as_bytes:
            return torch.frombuffer(bytearray().join(copies), dtype=dtype).view(-1, *row)
        return torch.cat(copies) if len(copies) > 1 else torch.as_tensor(copies[0])


class BestClassQueue(Queue):
    """For statistics that read no scores: keeps each cell's best class and its score, not all."""

    def __init__(self, batch: Batch, axis: int) -> None:
        self._axis, self._row, self._dtype = axis, batch.inputs.shape[1:], batch.inputs.dtype
        flat = batch.inputs.new_empty(1, dtype=torch.promote_types(self._dtype, torch.float32))
        super().__init__(Batch(flat, batch.targets, {**batch.extras, _INDEX: flat.long()}))

    def append(self, inputs: Tensor, targets: Tensor, extras: dict[str, Any]) -> None:
        best, index = map(arrays.as_tensor, arrays.best_class(inputs, self._axis))
        best = best.to(self.forms[0][0]) if best.dtype != self.forms[0][0] else best
        super().append(best.flatten(), targets, {**extras, _INDEX: index.flatten()})

    def joined(self) -> Batch:
        batch = super().joined()
        batch.memo[self._axis] = batch.inputs, batch.extras.pop(_INDEX)
        shape = len(batch.targets), *self._row
        batch.inputs = batch.inputs.new_empty((), dtype=self._dtype).expand(shape)  # only its form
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
        size = sum(v.nbytes + _BYTES_PER_COPY for v in values if isinstance(v, Tensor))
        budget = CPU_BUDGET if batch.inputs.is_cpu else ACCELERATOR_BUDGET
        if class_axis is not None and size > budget.batch:
            size += 16 * batch.targets.numel() - batch.inputs.nbytes
        else:
            class_axis = None
        if len(self.slots) >= 1024:  # Shapes or constants that never repeat.
            self.slots = {}
            self._queues = {kind: queue for kind, queue in self._queues.items() if queue.copies}
        exact, queue = signature(batch.inputs, batch.targets, batch.extras), None
        if divisible and size <= budget.batch and batch.targets.numel():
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
