"""Merging snapshots over the ranks of a process group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from lightmeter.metrics.snapshot import Snapshot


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
        """Each snapshot with every rank's rows, on the host and equal on all ranks.

        They are merged up a binary tree and then broadcast. So a rank receives and merges at most
        two others' states, however many ranks there are.
        """
        found: Any = []
        try:
            for snapshot in snapshots:
                found.append(snapshot.to(None) if self.shard == self.rank else snapshot.emptied())
        except ValueError as error:  # It is passed on, since the others would wait for ever.
            found = error
        for child in (2 * self.rank + 1, 2 * self.rank + 2):
            if child < self.size:
                box: list[Any] = [None]
                dist.recv_object_list(box, self._in_world(child), self.group)
                found = _merged(found, _unpacked(box[0], snapshots))
        if self.size > 1:
            box = [found if isinstance(found, ValueError) else [each[1:] for each in found]]
            if self.rank:
                dist.send_object_list(box, self._in_world((self.rank - 1) // 2), self.group)
            dist.broadcast_object_list(box, self._in_world(0), self.group)
            found = _unpacked(box[0], snapshots)
        if isinstance(found, ValueError):
            raise found
        return list(found)

    def _in_world(self, rank: int) -> int:
        return rank if self.group is None else dist.get_global_rank(self.group, rank)


def _unpacked(sent: Any, like: Sequence[Snapshot]) -> Any:
    """A plan is not sent: every rank has its own, and it may hold what cannot be pickled."""
    if isinstance(sent, ValueError):
        return sent
    return [Snapshot(own.plan, *rest) for own, rest in zip(like, sent, strict=True)]


def _merged(ours: Any, theirs: Any) -> Any:
    if errors := [each for each in (ours, theirs) if isinstance(each, ValueError)]:
        return errors[0]
    try:
        return [first.merge(second) for first, second in zip(ours, theirs, strict=True)]
    except ValueError as error:
        return error
