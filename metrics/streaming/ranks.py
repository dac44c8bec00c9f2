"""The one exchange between ranks."""

from typing import Any

import torch.distributed as dist


def exchange(
    own: Any, group: dist.ProcessGroup | None = None, shard: int | None = None
) -> list[Any]:
    """What each rank holds, in the same order on all of them, so that they merge to equal values.

    Ranks that give the same `shard` count once. Without a process group, there is only `own`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank() if shard is None else shard, own), group)
    return list(dict(gathered).values())
