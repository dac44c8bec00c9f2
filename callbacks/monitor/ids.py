"""What each row is called, in a pass over one loader."""

import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightmeter.callbacks.monitor.indices import Indices
from lightmeter.metrics.maths import HostArray, as_tensor, count_rows
from lightmeter.metrics.snapshot import Name, Snapshot
from lightmeter.metrics.statistics import WorstRows

Source = Literal["number", "text", "index", "place"]  # The first two are the step's own `ids`.
_NAMES_KEPT = 1 << 18  # Past so many, the device is read to learn which are still needed.
_STRAY = 1 << 62  # added to the place of a row that lacks the kind of id which the first had


class Ids(NamedTuple):
    """The ids of a head's worst rows by their keys, and of what kind they are."""

    source: Source
    names: dict[int, int | str]


class RowIds:
    """Gives each row an integer that it has in any run, whatever the batches and ranks.

    That comes of its id, or else of its index in the data set, or else of its place. This rank
    reads shard number `shard`, of so many `shards`.
    """

    def __init__(self, loader: Any, heads: Sequence[Name], shard: int, shards: int) -> None:
        self._indices, self._shard, self._shards = Indices(loader), shard, shards
        self._seen = dict.fromkeys(heads, 0)

    def of(self, targets: Any, ids: Any, batch_idx: int | None) -> Any:
        """Those of a batch's rows, by head if there are heads."""
        indices, found = None if batch_idx is None else self._indices.of(batch_idx), {}
        for head in self._seen:
            if not head:
                return self._of_head(head, count_rows(targets), ids, indices)
            if (own := targets[head[0]]) is not None:
                given = ids.get(head[0]) if isinstance(ids, Mapping) else ids
                found[head[0]] = self._of_head(head, count_rows(own), given, indices)
        return found

    def _of_head(self, head: Name, rows: int, ids: Any, indices: HostArray | None) -> Tensor:
        start, self._seen[head] = self._seen[head], self._seen[head] + rows
        indices = indices if indices is not None and len(indices) == rows else None
        ids = None if ids is None else _one_per_row(ids, rows)
        return self._keys(head, range(start, start + rows), ids, indices)

    def _keys(self, head: Name, places: range, ids: Any, indices: HostArray | None) -> Tensor:
        if ids is not None:
            return ids if isinstance(ids, Tensor) else torch.from_numpy(_hashes(ids))
        if indices is None:
            return torch.from_numpy(self._spread(np.arange(places.start, places.stop)))
        return torch.from_numpy(self._spread(indices) if self._indices.is_unshared else indices)

    def _spread(self, numbers: HostArray) -> HostArray:
        """Ranks may use the same numbers for other rows."""
        return numbers if self._shards == 1 else numbers * self._shards + self._shard


class RowKeys(RowIds):
    """Gives each row an integer that leads back to its name, and whose order depends on no batch.

    An id that is an integer is its own key. Any other row's comes of its index, or else of its
    id's hash or its place.
    """

    def __init__(self, loader: Any, heads: Sequence[Name], shard: int, shards: int) -> None:
        super().__init__(loader, heads, shard, shards)
        self._sources: dict[Name, Source] = {}
        self._texts: list[tuple[Name, HostArray, Sequence[Any]]] = []  # a batch's keys and its ids
        self._text_count = 0

    def _keys(self, head: Name, places: range, ids: Any, indices: HostArray | None) -> Tensor:
        own: Source = "place" if indices is None else "index"
        if ids is not None:
            own = "number" if isinstance(ids, Tensor) else "text"
        source = self._sources.setdefault(head, own) if places else own
        if own == source == "number":
            return as_tensor(ids)
        if ids is not None and source in ("number", "text"):
            keys = _hashes(ids) if indices is None else self._spread(indices) - _STRAY
            self._texts.append((head, keys, ids))
            self._text_count += len(places)
        elif indices is not None and source == "index":
            keys = self._spread(indices)
        else:
            keys = self._spread(np.arange(places.start, places.stop)) + _STRAY * (source != "place")
        return torch.from_numpy(keys)

    def forget(self, snapshot: Snapshot) -> None:
        """Once the texts are many, keep only those of the rows that are worst so far."""
        if self._text_count > _NAMES_KEPT:
            found = {head: self._texts_of(head, _worst(snapshot, head)) for head in self._sources}
            self._texts = [(k, np.array([*own], int), [*own.values()]) for k, own in found.items()]
            self._text_count = 0

    def _texts_of(self, head: Name, wanted: Sequence[int]) -> dict[int, Any]:
        own = [(keys, ids) for name, keys, ids in self._texts if name == head]
        keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in own)])
        ids = [one for _, each in own for one in each]
        return {int(keys[at]): ids[at] for at in np.isin(keys, wanted).nonzero()[0]}

    def ids(self, snapshot: Snapshot) -> dict[Name, Ids]:
        """By head, what this rank knows of a snapshot's worst rows. Integer ids need no name."""
        found = {}
        for head, source in self._sources.items():
            keys, names = _worst(snapshot, head), dict[int, int | str]()
            for key in keys:
                index, shard = divmod(key, self._shards)
                if source != "place" and 0 <= key - _STRAY < self._seen[head] * self._shards:
                    names[key] = f"place {key - _STRAY}"
                elif source == "index" and self._shards > 1 and key < _STRAY:
                    names[key] = f"{index} of rank {shard}" if self._indices.is_unshared else index
            names |= {key: _text(own) for key, own in self._texts_of(head, keys).items()}
            found[head] = Ids(source, names)
        return found


def merged(by_rank: Sequence[Mapping[Name, Ids]]) -> dict[Name, Ids]:
    """What all ranks know."""
    found: dict[Name, Ids] = {}
    for own in by_rank:
        for head, ids in own.items():
            found.setdefault(head, ids).names.update(ids.names)
    return found


def _worst(snapshot: Snapshot, head: Name) -> list[int]:
    return [key for rows in snapshot.summaries_of(head, WorstRows) for key in rows["key"].tolist()]


def _one_per_row(ids: Any, rows: int) -> Tensor | Sequence[Any] | None:
    """Integers as a tensor, and other ids as a list. Anything else may be a step's token ids."""
    is_dense = not isinstance(ids, Tensor) or (ids.layout is torch.strided and not ids.is_nested)
    if is_dense and getattr(ids, "shape", None) in ((rows,), (rows, 1), () if rows == 1 else 0):
        if isinstance(ids, Tensor) and not ids.is_floating_point():
            return ids.reshape(-1).long()
        ids = (ids if isinstance(ids, Tensor) else np.asarray(ids)).reshape(-1).tolist()
    ids = [ids] if isinstance(ids, str | int) else ids
    if isinstance(ids, list | tuple) and len(ids) == rows and (not rows or _is_single(ids[0])):
        with suppress(TypeError, ValueError, RuntimeError):  # Some may be text, or too large.
            if rows and type(ids[0]) is Tensor and not ids[0].is_floating_point():
                return torch.stack([each.reshape(()) for each in ids]).long()
            if all(isinstance(each, int | np.integer) for each in ids):
                return torch.tensor(ids, dtype=torch.long)
        return list(ids)
    warnings.warn(
        "The step's `ids` are not one integer or text for each row of the targets, so the report "
        "numbers the worst rows instead. If an id has several parts, join them into one text; if "
        "heads differ in their rows, give a mapping by head; if they are token ids, rename them.",
        stacklevel=1,
    )
    return None


def _is_single(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return all(size == 1 for size in value.shape)
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, Tensor | np.ndarray) else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)


def _hashes(ids: Sequence[Any]) -> HostArray:
    """Below 0, where no place or index is."""
    texts = (ascii(_text(each)).encode() for each in ids)
    digests = b"".join(hashlib.blake2s(text, digest_size=8).digest() for text in texts)
    return np.asarray(np.frombuffer(digests, "<i8") | -(1 << 63))
