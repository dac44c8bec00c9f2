"""How many rows a batch has, when a step's targets do not say."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightmeter.callbacks.lightning import rows_in

Place: TypeAlias = tuple[tuple[Any, ...], int]  # the keys that lead to a part, and an axis of it
_ARRAYS = Tensor, np.ndarray
_PARTS = 256  # that are looked at


class RowCounter:
    """Counts one loader's rows.

    Lightning takes the first tensor's length, which may be of atoms, samples or channels. So a
    batch that is as large as the loader's `batch_size` is used to find the part that has the rows.
    """

    def __init__(self, loader: Any) -> None:
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self._size = size if isinstance(size, int) else None
        self._place: Place | None = None

    def __call__(self, batch: Any) -> int | None:
        """The rows of a batch; None if nothing in it has a length."""
        if self._place is None and self._size:
            self._place = _place_of(self._size, batch)
            self._size = self._size if self._place else None
        if self._place is not None and (found := _length_at(self._place, batch)):
            return found
        lengths = {_length(part) for part in _parts(batch).values()} - {None}
        if len(lengths) == 1:
            return lengths.pop()
        return rows_in(batch) or _length(batch)


def _place_of(size: int, batch: Any) -> Place | None:
    """The outermost part that is so long. A batch's own length may be its number of columns."""
    first, *inner = islice(_outermost_first(batch), _PARTS)
    parts = [*inner, first] if size == rows_in(batch) else [first, *inner]
    for axis in (0, 1):
        for keys, part in parts:
            if _length(part, axis) == size:
                return keys, axis
    return None


def _outermost_first(batch: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    waiting: deque[tuple[tuple[Any, ...], Any]] = deque([((), batch)])
    while waiting:
        keys, value = waiting.popleft()
        yield keys, value
        waiting += (((*keys, key), part) for key, part in islice(_parts(value).items(), _PARTS))


def _length_at(place: Place, value: Any) -> int | None:
    for key in place[0]:
        value = _parts(value).get(key)
    return _length(value, place[1])


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    return {} if isinstance(value, _ARRAYS) else getattr(value, "__dict__", {})


def _length(value: Any, axis: int = 0) -> int | None:
    if isinstance(value, _ARRAYS):
        return int(value.shape[axis]) if value.ndim > axis else None
    if axis or isinstance(value, str | bytes | Mapping | Iterator):
        return None
    if isinstance(value, list | tuple) and len({*map(_kind, value[:8])}) > 1:
        return None  # Its items are columns.
    return getattr(value, "num_graphs", None) or sized_len(value)  # PyG's length is of its keys.


def _kind(item: Any) -> tuple[Any, ...]:
    return (item.dtype, item.ndim) if isinstance(item, _ARRAYS) else (type(item),)
