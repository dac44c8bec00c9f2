"""Which row is which, in a pass over one loader."""

import copy
import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from lightmeter import naming
from lightmeter.callbacks.monitor.paths import describe
from lightmeter.metrics.maths import as_tensor, count_rows
from lightmeter.metrics.snapshot import Name, Snapshot
from lightmeter.metrics.statistics import WorstRows

Source = Literal["ids", "index", "place"]
_NAMES_KEPT = 1 << 18  # Past so many, the device is read to learn which are still needed.


class RecordedBatches:
    """A batch sampler that remembers its latest batches. A shuffle cannot be run again."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self.dealt: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        self.dealt = {}
        return (self.dealt.setdefault(at, batch) for at, batch in enumerate(self.deal()))

    def deal(self) -> Iterator[Any]:
        """One epoch's batches of indices."""
        return (batch for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


def recorded(loader: Any) -> Any:
    """The loader, or a copy of it whose batches' indices can be known."""
    batches = _batch_sampler(loader)
    if batches is None or isinstance(batches, RecordedBatches) or _is_in_order(batches):
        return loader
    loader = copy.copy(loader)
    vars(loader).update(batch_sampler=RecordedBatches(batches), _iterator=None)
    return loader


def _batch_sampler(loader: Any) -> Any:
    """None unless the loader gives one batch for each of its batch sampler's, in their order."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None
    return loader.batch_sampler if loader.in_order or not loader.num_workers else None


def _is_in_order(batches: Any) -> bool:
    return type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler


class Ids(NamedTuple):
    """What a head's rows are called, and the ids of those whose keys are not their ids."""

    source: Source
    names: dict[int, int | str]


class RowKeys:
    """Gives each row an integer that does not depend on its batch, nor if possible on its rank.

    That is its id, if it is an integer. For other ids it is the row's index, or else their hash.
    This rank reads every `shards`-th row of the pass, from row `shard` on.
    """

    def __init__(self, loader: Any, heads: Sequence[Name], shard: int, shards: int) -> None:
        self._batches, self._shard, self._shards = _batch_sampler(loader), shard, shards
        self._rows = len(loader.dataset) if _is_in_order(self._batches) else None
        self._size = getattr(self._batches, "batch_size", 0)
        self._seen = dict.fromkeys(heads, 0)
        self._sources: dict[Name, Source] = {}
        self._named: list[tuple[Name, Tensor, list[Any]]] = []  # a batch's keys and its ids
        self._name_count = 0

    def of(self, targets: Any, ids: Any, batch_idx: int | None) -> Any:
        """The keys of a batch's rows, by head if there are heads."""
        indices, found = None if batch_idx is None else self._indices(batch_idx), {}
        for head in self._seen:
            if not head:
                return self._keys(head, count_rows(targets), ids, indices)
            if (own := targets[head[0]]) is not None:
                given = ids.get(head[0]) if isinstance(ids, Mapping) else ids
                found[head[0]] = self._keys(head, count_rows(own), given, indices)
        return found

    def _indices(self, batch_idx: int) -> Tensor | None:
        if self._rows is not None:
            start = batch_idx * self._size
            return torch.from_numpy(np.arange(start, min(start + self._size, self._rows)))
        if not isinstance(self._batches, RecordedBatches):
            return None
        self._batches.dealt.pop(batch_idx - 1, None)
        indices = np.asarray(self._batches.dealt.get(batch_idx), dtype=object)
        are_numbers = indices.ndim == 1 and all(hasattr(each, "__index__") for each in indices)
        return as_tensor(indices.astype(np.int64)) if are_numbers else None

    def _keys(self, head: Name, rows: int, ids: Any, indices: Tensor | None) -> Tensor:
        start, self._seen[head] = self._seen[head], self._seen[head] + rows
        # Rows that were once flattened or filtered are not the data set's.
        if indices is not None and (indices.shape[0] != rows or self._sources.get(head) == "place"):
            indices = None
        if ids is not None and (ids := _one_per_row(ids, rows)) is not None:
            self._sources[head] = "ids"
            if isinstance(ids, Tensor):
                return ids
            keys = _hashes(ids) if indices is None else indices
            self._named.append((head, keys, ids))
            self._name_count += rows
            return keys
        self._sources[head] = "place" if indices is None else "index"
        if indices is None:
            step = self._shards
            return torch.from_numpy(
                np.arange(start * step, (start + rows) * step, step) + self._shard
            )
        return indices

    def forget(self, snapshot: Snapshot) -> None:
        """Once the ids are many, keep only those of the rows that are worst so far."""
        if self._name_count > _NAMES_KEPT:
            found = {head: ids.names for head, ids in self.ids(snapshot).items() if ids.names}
            self._named = [(k, torch.tensor([*own]), [*own.values()]) for k, own in found.items()]
            self._name_count = 0

    def ids(self, snapshot: Snapshot) -> dict[Name, Ids]:
        """By head, what this rank knows of a snapshot's worst rows."""
        found = {}
        for head, source in self._sources.items():
            names: dict[int, int | str] = {}
            if own := [(keys, ids) for name, keys, ids in self._named if name == head]:
                keys, ids = torch.cat([k for k, _ in own]), [i for _, each in own for i in each]
                worst = [rows["key"] for rows in snapshot.summaries_of(head, WorstRows)]
                for at in np.isin(keys.numpy(), np.concatenate([keys[:0], *worst])).nonzero()[0]:
                    names[int(keys[at])] = ids[at] if type(ids[at]) is int else str(ids[at])
            found[head] = Ids(source, names)
        return found


def merged(by_rank: Sequence[Mapping[Name, Ids]]) -> dict[Name, Ids]:
    """What all ranks know."""
    found: dict[Name, Ids] = {}
    for own in by_rank:
        for head, (source, names) in own.items():
            found[head] = Ids(source, names | found.get(head, Ids(source, {})).names)
    return found


def _one_per_row(ids: Any, rows: int) -> Tensor | list[Any] | None:
    """An array of integers as a tensor, and any other ids as a list."""
    kind = getattr(getattr(ids, "dtype", None), "kind", "i")
    if isinstance(ids, Tensor | np.ndarray):
        ids = ids.reshape(-1)
    if isinstance(ids, Tensor | np.ndarray) and kind == "i":
        tensor = as_tensor(ids)
        own = tensor.tolist() if tensor.is_floating_point() else tensor.long()
    else:
        own = naming.as_list(ids)
    if len(own) == rows:
        return own
    warnings.warn(
        f"`ids` has {len(own)} values, as {describe(ids)}, for a head of {rows} rows. It is "
        "ignored, so the worst rows are numbered. Give one id for each row, or a mapping by head.",
        stacklevel=1,
    )
    return None


def _hashes(ids: Sequence[Any]) -> Tensor:
    texts = (ascii(each).encode() for each in ids)
    digests = b"".join(hashlib.blake2s(text, digest_size=8).digest() for text in texts)
    return as_tensor(np.frombuffer(digests, "<i8"))
