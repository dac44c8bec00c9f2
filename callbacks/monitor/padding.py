"""Keeps out of evaluation the rows that a distributed sampler repeats to even out the ranks.

Masking such a row would fix metrics, but not a batch's mean loss, nor rows flattened to tokens.
"""

import copy
import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from typing import Any, cast

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, DistributedSampler


class UnpaddedBatches:
    """A rank's batches without its repeated row.

    All ranks must run as many batches, so a row that is alone stays, in the batch `ignored`.
    """

    def __init__(self, batches: Any, sampler: DistributedSampler[Any]) -> None:
        self.batches = batches
        self.sampler = sampler
        self.ignored: int | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        batches = [list(batch) for batch in self.batches]
        (repeated,) = deque(self.sampler, maxlen=1)
        at = next((at for at in reversed(range(len(batches))) if repeated in batches[at]), None)
        self.ignored = at if at is not None and len(batches[at]) == 1 else None
        if at is not None and self.ignored is None:
            batches[at].remove(repeated)
        return iter(batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


def unpadded(loader: Any) -> Any:
    """The loader, or a copy of it that leaves out this rank's repeated row."""
    sampler, batches = _padded_sampler(loader), getattr(loader, "batch_sampler", None)
    if sampler and batches and not isinstance(batches, UnpaddedBatches):
        loader = copy.copy(loader)
        vars(loader).update(batch_sampler=UnpaddedBatches(batches, sampler), _iterator=None)
    return loader


def is_only_padding(loaders: Sequence[Any], batch_idx: int) -> bool:
    """Whether a batch, of loaders that are read side by side, holds nothing but repeated rows."""
    lone = [_is_lone_repeat(loader, batch_idx) for loader in loaders]
    if not any(lone):
        return False
    ended = [(sized_len(loader) or math.inf) <= batch_idx for loader in loaders]
    if all(map(max, lone, ended)):
        return True
    warnings.warn(
        "A row that the distributed sampler repeats is counted twice: it shares a batch with "
        "another loader's rows. Read the loaders in sequence, or change the batch size.",
        stacklevel=1,
    )
    return False


def _is_lone_repeat(loader: Any, batch_idx: int) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(batches, UnpaddedBatches):
        return batch_idx == batches.ignored
    return batches is None and bool(_padded_sampler(loader)) and batch_idx == len(loader) - 1


def _padded_sampler(loader: Any) -> DistributedSampler[Any] | None:
    """The loader's distributed sampler, if this rank's last row is a repeat."""
    if not isinstance(loader, DataLoader):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler) or len(sampler) != sampler.num_samples:
        return None
    last = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return sampler if last >= len(cast(Sized, sampler.dataset)) else None
