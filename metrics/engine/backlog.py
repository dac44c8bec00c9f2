"""Small batches, copied aside to be reduced many at a time.

A small batch costs dispatch, not arithmetic: copying it is cheaper than any pass over it.
"""

import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.argmax import best_class

# These are by whether the batch is on the CPU.
_LARGEST = {True: 1 << 18, False: 1 << 23}  # bytes of a batch that is copied
_WAITING = {True: 1 << 21, False: 1 << 25}  # bytes of all of a head's copies
_WHOLE = {True: 1 << 18, False: 1 << 20}  # bytes from which it may wait as its best classes
_WIDE = {True: 64, False: 2}  # classes from which it does
_BLOCK = {True: 1 << 19, False: 1 << 21}  # cells that are read at once
FETCHED = 1 << 19  # bytes of a backlog that the host reduces sooner than a device gets its orders
_BYTES_PER_COPY = 256  # its Python object and allocation

# Its bytes in all, the backlog before its latest form, that form, the list of that form's copies,
# and their number. Later backlogs share the list. They only append to it, so none ever changes.
Backlog: TypeAlias = tuple[int, "Backlog | None", "Form", list[Any], int]


class Form:
    """All that follows from a batch's shapes, dtypes and constants, decided once for all like it.

    `readers` has the batch's layouts. It may be joined to others along its first `row_axes` axes.
    Its statistics work on `width` numbers per cell, may need no scores but the best, and may have a
    state for each class.
    """

    def __init__(
        self,
        batch: Batch,
        readers: dict[Layout, list[Reader]],
        row_axes: int,
        width: int,
        reads_scores: bool,
        by_class: bool,
    ) -> None:
        inputs, cells, layout = batch.inputs, batch.targets.numel(), next(iter(readers))
        self.readers, classes = readers, max(each.classes for each in readers)
        self.classes = classes if by_class else 0  # that every batch must have
        self.device = arrays.home(inputs.device)
        # On the CPU, temporaries should stay in the cache, which classes would crowd.
        self.block = max(_BLOCK[inputs.is_cpu] // max(width, 2 if classes else 1), 1)
        if not batch.extras and inputs.itemsize <= 4:  # Its cells take half the memory.
            self.block *= 2
        self._names = [name for name, value in batch.extras.items() if isinstance(value, Tensor)]
        self._constants = {k: v for k, v in batch.extras.items() if k not in self._names}
        tensors = [inputs, batch.targets, *map(batch.extras.__getitem__, self._names)]
        self._shapes = [(-1, *tensor.shape[row_axes:]) for tensor in tensors]
        self._row_axes, self._dtype = row_axes, inputs.dtype
        self.size, self.budget = 0, _WAITING[inputs.is_cpu]  # A size of 0 does not wait.
        size = sum(tensor.nbytes + _BYTES_PER_COPY for tensor in tensors)
        is_wide = size > _WHOLE[inputs.is_cpu] and inputs.numel() >= _WIDE[inputs.is_cpu] * cells
        self._best_along = layout.class_axis if is_wide and not reads_scores else None
        if self._best_along is not None:
            size += 16 * cells - inputs.nbytes
            best = inputs.new_empty(1, dtype=torch.promote_types(inputs.dtype, torch.float32))
            tensors = [best, *tensors[1:], best.long()]
        is_small = size <= _LARGEST[inputs.is_cpu] and all(tensor.numel() for tensor in tensors)
        if row_axes and is_small and len(readers) == 1:
            self.size = size
        # Bytes are quicker to keep than a tensor is, but NumPy has no quick half precision.
        self._dtypes = None
        if not any(arrays.home(t.device) or t.dtype in arrays.HALF_PRECISION for t in tensors):
            self._dtypes = list(map(arrays.numpy_name, tensors))
        kinds = [(tensor.dtype, tensor.device) for tensor in (inputs, *tensors)]
        self.kinds = repr((kinds, self._names, self._constants))
        # Forms with equal keys differ only in how many rows they have.
        self.key = sys.intern(repr((row_axes, self._best_along, self._shapes, self.kinds)))

    def added(self, backlog: Backlog | None, x: Tensor, y: Tensor, extras: Any) -> Backlog:
        """The backlog with a copy of a batch, whose tensors the caller may go on to reuse."""
        size, earlier, form, copies, length = backlog or (0, None, self, [], 0)
        if form.key != self.key or length != len(copies):
            earlier, copies = backlog, []
        tensors = (x, y, *map(extras.__getitem__, self._names)) if extras else (x, y)
        if self._best_along is not None:
            copies += self._with_best_class(tensors)
        elif self._dtypes:
            for tensor in tensors:
                copies.append(tensor.numpy(force=True).tobytes())
        else:
            copies += [tensor.detach().clone() for tensor in tensors]
        return size + self.size, earlier, self, copies, len(copies)

    def _with_best_class(self, tensors: tuple[Tensor, ...]) -> list[Any]:
        assert self._best_along is not None
        best, index = best_class(tensors[0], self._best_along)
        if self._dtypes:
            return [arrays.as_numpy(each).tobytes() for each in (best, *tensors[1:], index)]
        copies = [tensor.detach().clone() for tensor in tensors[1:]]
        return [arrays.as_tensor(best), *copies, arrays.as_tensor(index)]

    def join(
        self, copies: list[Any], device: torch.device | None
    ) -> tuple[Batch, dict[Layout, list[Reader]]]:
        """The copies of batches of this form's key as one batch, and its readers by layout.

        It is on the `device`, if one is given.
        """
        ((layout, readers),), columns = self.readers.items(), []
        shapes = self._shapes if self._best_along is None else [(-1,), *self._shapes[1:], (-1,)]
        for at, shape in enumerate(shapes):
            column = copies[at :: len(shapes)]
            if self._dtypes:
                joined: Any = np.frombuffer(bytearray().join(column), self._dtypes[at]).reshape(
                    shape
                )
            else:
                parts = [
                    copy if copy.ndim == len(shape) else copy.reshape(shape) for copy in column
                ]
                joined = torch.cat(parts) if len(parts) > 1 else parts[0]
                joined = arrays.as_tensor(joined, device)
            columns.append(joined)
        extras = self._constants | dict(zip(self._names, columns[2:], strict=False))
        batch, rows = Batch(columns[0], columns[1], extras), len(columns[1])
        axis = layout.class_axis and layout.class_axis - self._row_axes + 1
        if self._best_along is not None:
            batch.memo[axis] = columns[0], columns[-1]
            scores = arrays.as_tensor(columns[0]).new_empty((), dtype=self._dtype)
            batch.inputs = scores.expand(rows, *self._shapes[0][1:])
        shape = rows, *layout.shape[self._row_axes :]
        return batch, {Layout(shape, layout.classes, axis, *layout[3:]): readers}


def batches_of(backlog: Backlog | None) -> Iterable[tuple[Form, list[Any]]]:
    """For each key among a backlog's forms, one of those forms and all their copies, in order."""
    chain = []
    found: dict[str, tuple[Form, list[Any]]] = {}
    while backlog:
        _, backlog, form, copies, length = backlog
        chain.append((form, copies[:length]))
    for form, copies in reversed(chain):
        found.setdefault(form.key, (form, []))[1].extend(copies)
    return found.values()
