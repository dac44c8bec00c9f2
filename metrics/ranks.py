"""Merging snapshots, and other values, over the ranks of a process group."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lightmeter.metrics.snapshot import Snapshot

Value = TypeVar("Value")


class Ranks(NamedTuple):
    """The processes that share the data. By default, there is one."""

    size: int = 1
    rank: int = 0
    shard: int = 0  # the lowest rank that is given the same rows as this one
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None = None, shard: int | None = None) -> "Ranks":
        """Those of a group. Ranks that see the same rows give the same `shard`, and count once."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        ranks = cls(dist.get_world_size(group), rank := dist.get_rank(group), rank, group)
        if shard is None:
            return ranks
        return ranks._replace(shard=ranks.gathered(shard).index(shard))

    def gathered(self, own: Any) -> list[Any]:
        """Something small from each rank."""
        found = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(found, own, self.group)
        return found

    def merged(self, snapshots: Sequence[Snapshot]) -> list[Snapshot]:
        """Each snapshot with every rank's rows, on the host and equal on all ranks."""
        own: Any = []
        try:
            for snapshot in snapshots:
                own.append(snapshot.to(None) if self.shard == self.rank else snapshot.emptied())
        except ValueError as error:  # It is passed on, since the others would wait for ever.
            own = error
        if self.size > 1:
            sent = self.folded(_packed(own), functools.partial(_merged, snapshots))
            own = _unpacked(sent, snapshots)
        if isinstance(own, ValueError):
            raise own
        return list(own)

    def folded(self, own: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Every rank's value, merged up a binary tree and then broadcast.

        So a rank receives and merges at most two others' values, however many ranks there are.
        """
        box = [own]
        for child in (2 * self.rank + 1, 2 * self.rank + 2):
            if child < self.size:
                dist.recv_object_list(box, self._in_world(child), self.group)
                box = [own := merge(own, box[0])]
        if self.rank:
            dist.send_object_list(box, self._in_world((self.rank - 1) // 2), self.group)
        if self.size > 1:
            dist.broadcast_object_list(box, self._in_world(0), self.group)
        return box[0]

    def _in_world(self, rank: int) -> int:
        return rank if self.group is None else dist.get_global_rank(self.group, rank)


def _packed(snapshots: Any) -> Any:
    """A plan is not sent: every rank has its own, and it may hold what cannot be pickled."""
    return snapshots if isinstance(snapshots, ValueError) else [each[1:] for each in snapshots]


def _unpacked(sent: Any, like: Sequence[Snapshot]) -> Any:
    if isinstance(sent, ValueError):
        return sent
    return [Snapshot(own.plan, *rest) for own, rest in zip(like, sent, strict=True)]


def _merged(like: Sequence[Snapshot], ours: Any, theirs: Any) -> Any:
    if errors := [each for each in (ours, theirs) if isinstance(each, ValueError)]:
        return errors[0]
    try:
        pairs = zip(_unpacked(ours, like), _unpacked(theirs, like), strict=True)
        return _packed([first.merge(second) for first, second in pairs])
    except ValueError as error:
        return error
