"""Keeps out of evaluation the rows that a sampler repeats to even out the ranks.

Masking such a row would fix metrics, but not a batch's mean loss, nor rows flattened to tokens.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from lightmeter.metrics.ranks import Ranks

Batches: TypeAlias = list[list[Any]]  # of indices into the data set


class UnpaddedBatches:
    """A rank's batches without its repeated rows.

    All ranks must run as many batches. So one that is left empty takes a row from an earlier one,
    or if none has a row to spare, keeps a repeat and is `ignored`.
    """

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self.batches, self.rows, self.ranks = loader.batch_sampler, len(loader.dataset), ranks
        self.own_sampler = _sampler_of(loader)
        self.ignored: set[int] = set()

    def __iter__(self) -> Iterator[list[Any]]:
        padded = [list(batch) for batch in itertools.islice(self.batches, len(self))]
        if _is_standard(self.own_sampler):
            batches = _without_last(padded, deque(self.own_sampler, maxlen=1)[0])
        else:
            batches = _without_repeats(padded, self.rows, self.ranks)
        self.ignored = set()
        for at in [at for at, batch in enumerate(batches) if padded[at] and not batch]:
            if donor := next((batch for batch in reversed(batches) if len(batch) > 1), None):
                batches[at].append(donor.pop())
            else:
                batches[at] = padded[at][:1]
                self.ignored.add(at)
        yield from batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


def unpadded(ranks: Ranks, loader: Any) -> Any:
    """The loader, or a copy of it that leaves out this rank's repeated rows."""
    batches = getattr(loader, "batch_sampler", None)
    if (
        not isinstance(loader, DataLoader)
        or batches is None
        or isinstance(batches, UnpaddedBatches)
    ):
        return loader
    if _is_standard(sampler := _sampler_of(loader)):
        may_pad = _ends_in_a_repeat(sampler)
    else:  # It is no part of the data if it is longer than all of it.
        count, rows = sized_len(batches), sized_len(loader.dataset)
        is_plain = type(batches) is BatchSampler and type(sampler) in (
            SequentialSampler,
            RandomSampler,
        )
        may_pad = not is_plain and count is not None and rows is not None and count <= rows
    if may_pad:
        loader = copy.copy(loader)
        vars(loader).update(batch_sampler=UnpaddedBatches(loader, ranks), _iterator=None)
    return loader


def is_only_padding(loaders: Sequence[Any], batch_idx: int) -> bool:
    """Whether a batch, of loaders that are read side by side, holds nothing but repeated rows."""
    lone = [_is_lone_repeat(loader, batch_idx) for loader in loaders]
    ended = [any(lone) and (sized_len(loader) or math.inf) <= batch_idx for loader in loaders]
    if any(lone) and not all(map(max, lone, ended)):
        raise ValueError(
            "A row that the distributed sampler repeats would be counted twice: it is alone in its "
            "batch, beside another loader's rows. Use batches of two rows or more, or read the "
            "loaders in sequence."
        )
    return any(lone)


def _is_lone_repeat(loader: Any, batch_idx: int) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(batches, UnpaddedBatches):
        return batch_idx in batches.ignored
    sampler = _sampler_of(loader) if isinstance(loader, DataLoader) and batches is None else None
    return _is_standard(sampler) and _ends_in_a_repeat(sampler) and batch_idx == len(loader) - 1


def _sampler_of(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _is_standard(sampler: Any) -> bool:
    """Whether it deals out rows as torch's `DistributedSampler` does, and Lightning's wrapper."""
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__.__module__.startswith(
        ("torch.", "lightning", "pytorch_lightning")
    )


def _ends_in_a_repeat(sampler: Any) -> bool:
    last = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return bool(len(sampler) == sampler.num_samples and last >= len(sampler.dataset))


def _without_last(padded: Batches, repeated: Any) -> Batches:
    batches = [list(batch) for batch in padded]
    next((batch for batch in reversed(batches) if repeated in batch), [repeated]).remove(repeated)
    return batches


def _without_repeats(padded: Batches, rows: int, ranks: Ranks) -> Batches:
    """For a sampler of the user's own, which only the other ranks' indices can show to pad."""
    own = [
        [index.item() if hasattr(index, "item") else index for index in batch] for batch in padded
    ]
    by_shard = dict(ranks.gathered((ranks.shard, own)))
    dealt, me = list(by_shard.values()), list(by_shard).index(ranks.shard)
    indices = [[index for batch in each for index in batch] for each in dealt]
    if not all(isinstance(index, int) for flat in indices for index in flat):
        return [list(batch) for batch in padded]
    repeats = sum(map(len, indices)) - len({index for flat in indices for index in flat})
    largest = max((len(batch) for each in dealt for batch in each), default=0)
    # A rank that reads a whole data set has one of its own, and many repeats are meant.
    if repeats >= len(dealt) * max(largest, 1) or any(len({*flat}) >= rows > 1 for flat in indices):
        return [list(batch) for batch in padded]
    seen: set[int] = set()
    kept: Batches = []
    for step in itertools.zip_longest(*dealt, fillvalue=None):
        for rank, batch in enumerate(step):
            new = [index for index in dict.fromkeys(batch or ()) if index not in seen]
            seen.update(new)
            if rank == me and batch is not None:
                kept.append(new)
    return kept
