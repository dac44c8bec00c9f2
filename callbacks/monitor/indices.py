"""Which rows of its data set a loader's batch holds."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lightmeter.metrics.maths import HostArray

# Persistent workers go on reading the recorder that they were started with.
_RECORDERS: "weakref.WeakKeyDictionary[Any, Recorder]" = weakref.WeakKeyDictionary()


class Recorder:
    """Stands in for a batch sampler, and remembers its batches: a shuffle cannot be run again."""

    def __init__(self, batches: Any) -> None:
        vars(self).update(recorded=batches, dealt={})

    def __iter__(self) -> Iterator[Any]:
        self.dealt.clear()
        return (self.dealt.setdefault(at, batch) for at, batch in enumerate(self.recorded))

    def __len__(self) -> int:
        return len(self.recorded)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.recorded, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.recorded, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recorded.__reduce_ex__(protocol)

    __class__ = property(lambda self: type(self.recorded))


class Recording:
    """The loaders that have a `Recorder` for now."""

    def __init__(self) -> None:
        self._loaders: list[weakref.ref[Any]] = []

    def start(self, loader: Any) -> None:
        """Have the indices of a loader's batches recorded, unless they follow from their number."""
        batches = _batch_sampler(loader)
        if batches is None or type(batches) is Recorder or _is_in_order(batches):
            return
        if loader not in _RECORDERS or _RECORDERS[loader].recorded is not batches:
            _RECORDERS[loader] = Recorder(batches)
        vars(loader)["batch_sampler"] = _RECORDERS[loader]
        self._loaders.append(weakref.ref(loader))

    def stop(self) -> None:
        """Leave the loaders as they were."""
        while self._loaders:
            if (loader := self._loaders.pop()()) is not None:
                vars(loader)["batch_sampler"] = _RECORDERS[loader].recorded

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, ()


class Indices:
    """The indices of one loader's batches, in one pass."""

    def __init__(self, loader: Any) -> None:
        self._batches = _batch_sampler(loader)
        self._rows = len(loader.dataset) if _is_in_order(self._batches) else None
        sampler = getattr(self._batches, "sampler", None)
        self.is_unshared = type(sampler) in (SequentialSampler, RandomSampler)  # between ranks

    def of(self, batch_idx: int) -> HostArray | None:
        """Those of a batch, if they are known."""
        if self._rows is not None:
            size = self._batches.batch_size
            return np.arange(batch_idx * size, min((batch_idx + 1) * size, self._rows))
        if type(self._batches) is not Recorder:
            return None
        self._batches.dealt.pop(batch_idx - 1, None)
        indices = self._batches.dealt.get(batch_idx)
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        if isinstance(indices, list | tuple | range) and all(map(is_index, indices)):
            return np.array(list(map(int, indices)), np.int64)
        return None


def is_index(value: Any) -> bool:
    """Whether it can be one row's number."""
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _batch_sampler(loader: Any) -> Any:
    """None unless the loader gives one batch for each of its batch sampler's, in their order."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or isinstance(loader.dataset, IterableDataset):
        return None
    return loader.batch_sampler if loader.in_order or not loader.num_workers else None


def _is_in_order(batches: Any) -> bool:
    return type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler
