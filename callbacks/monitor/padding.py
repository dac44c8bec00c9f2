"""Keeps out of evaluation the rows that a sampler repeats to even out the ranks.

Masking such a row would fix metrics, but not a batch's mean loss, nor rows flattened to tokens.
"""

import copy
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from lightmeter.callbacks.monitor.indices import is_index
from lightmeter.metrics.ranks import Ranks

Batches: TypeAlias = list[list[Any]]  # of indices into the data set
_MULTIPLE = 64  # A sampler may pad each rank to whole batches, or to a multiple of up to this.


class UnpaddedBatches:
    """A rank's batches without its repeated rows.

    All ranks must run as many batches. So one that is left empty takes a row from an earlier one,
    or if none has a row to spare, keeps a repeat and is `ignored`.
    """

    def __init__(self, batches: Any, sampler: Any, rows: int, ranks: Ranks) -> None:
        self.batches, self.own_sampler, self.rows, self.ranks = batches, sampler, rows, ranks
        self.ignored: set[int] = set()

    def __iter__(self) -> Iterator[list[Any]]:
        is_standard, is_in_order = (
            _is_standard(self.own_sampler),
            type(self.batches) is BatchSampler,
        )
        if is_standard and not is_in_order:
            with torch.random.fork_rng(devices=[]):  # It must shuffle the same way again.
                repeated = deque(self.own_sampler, maxlen=1)[0]
        padded = [list(batch) for batch in itertools.islice(self.batches, len(self))]
        batches = [list(batch) for batch in padded]
        if not is_standard:
            batches = _without_repeats(batches, self.rows, self.ranks)
        elif not is_in_order:
            next((each for each in batches[::-1] if repeated in each), [repeated]).remove(repeated)
        elif sum(map(len, batches)) == len(self.own_sampler):  # Otherwise, it went with the rest.
            batches[-1].pop()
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
    batches, is_loader = getattr(loader, "batch_sampler", None), isinstance(loader, DataLoader)
    if isinstance(batches, UnpaddedBatches):
        return loader
    sampler: Any = getattr(batches, "sampler", loader.sampler) if is_loader else None
    if _is_standard(sampler):
        may_pad = _ends_in_a_repeat(sampler)
    else:  # Ranks will compare their indices, so all must agree to.
        may_pad = all(ranks.gathered(is_loader and _may_pad(loader, sampler)))
    if not may_pad:
        return loader
    loader = copy.copy(loader)
    if batches is None:  # The data set's items are batches already.
        batches = BatchSampler(sampler, 1, drop_last=False)
        loader.collate_fn = functools.partial(_only, loader.collate_fn)
    own = UnpaddedBatches(batches, sampler, len(loader.dataset), ranks)
    vars(loader).update(batch_sampler=own, _iterator=None)
    return loader


def _may_pad(loader: Any, sampler: Any) -> bool:
    """Its batches are no part of the data if there are far more of them than rows."""
    batches = sampler if loader.batch_sampler is None else loader.batch_sampler
    is_whole = type(sampler) in (SequentialSampler, RandomSampler)
    if is_whole and (batches is sampler or type(batches) is BatchSampler):
        return False
    count, rows = sized_len(batches), sized_len(loader.dataset)
    return count is not None and rows is not None and count <= rows + _MULTIPLE


def _only(convert: Any, items: list[Any]) -> Any:
    return convert(items[0])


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
    return isinstance(batches, UnpaddedBatches) and batch_idx in batches.ignored


def _is_standard(sampler: Any) -> bool:
    """Whether it deals out rows as torch's `DistributedSampler` does, and Lightning's wrapper."""
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__.__module__.startswith(
        ("torch.", "lightning", "pytorch_lightning")
    )


def _ends_in_a_repeat(sampler: Any) -> bool:
    last = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return bool(len(sampler) == sampler.num_samples and last >= len(sampler.dataset))


def _without_repeats(padded: Batches, rows: int, ranks: Ranks) -> Batches:
    """For a sampler of the user's own, which only the other ranks' indices can show to pad."""
    own = [[int(each) if is_index(each) else None for each in batch] for batch in padded]
    by_shard = dict(ranks.gathered((ranks.shard, (rows, own))))
    dealt, me = [each for _, each in by_shard.values()], list(by_shard).index(ranks.shard)
    if {size for size, _ in by_shard.values()} != {rows} or not _pads(dealt, rows):
        dealt, me = [own], 0  # Its data set may be its own.
        if not _pads(dealt, rows):
            return padded
    seen: set[int] = set()
    kept: Batches = []
    for step in itertools.zip_longest(*dealt, fillvalue=None):
        for rank, batch in enumerate(step):
            new = [index for index in dict.fromkeys(batch or ()) if index not in seen]
            seen.update(new)
            if rank == me and batch is not None:
                kept.append(new)
    return kept


def _pads(dealt: Sequence[Batches], rows: int) -> bool:
    """Whether these ranks share out one whole data set, and a few of its rows again."""
    indices = [[index for batch in each for index in batch] for each in dealt]
    counts = Counter(itertools.chain(*indices))
    largest = max((len(batch) for each in dealt for batch in each), default=0)
    # A rank that reads a whole data set has one of its own, unless it fills a batch with it.
    if len(dealt) > 1 and rows > largest and any(len({*each}) == rows for each in indices):
        return False
    is_whole, repeats = len(counts) == rows and None not in counts, counts.total() - rows
    is_meant = len({*counts.values()}) == 1 or repeats >= len(dealt) * max(largest, _MULTIPLE)
    return is_whole and not is_meant
