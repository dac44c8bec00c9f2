"""The norms of many tensors, left on their device, and each one's part in the norm of all ranks."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightmeter.metrics.maths import as_tensor, to_host

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}


class Norms:
    """Takes the norms of some parameters, or of their gradients, in a few fused calls.

    They come in the `order` of the parameters' places. Over all ranks, the sum of their squares
    times `shares` counts each entry of a parameter once, whether that is sharded or replicated.
    """

    def __init__(self, parameters: Sequence[Tensor], tensors: Sequence[Tensor], model: Any) -> None:
        alike: dict[Any, list[int]] = {}
        for at, tensor in enumerate(tensors):
            alike.setdefault((tensor.device, tensor.dtype), []).append(at)
        self._alike = list(alike.values())
        self.order = [at for own in self._alike for at in own]
        self._special = [at for at, each in enumerate(tensors) if _is_special(each)]
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self.shares = np.array([_shards(parameters[at], model) / ranks for at in self.order])

    def of(self, tensors: Sequence[Tensor], device: torch.device, *more: Tensor) -> Tensor:
        """A vector of the norms and then `more` numbers. Nothing waits for the device."""
        tensors = list(tensors)
        for at in self._special:
            tensors[at] = _own_entries(tensors[at])
        found: list[Tensor] = []
        for places in self._alike:
            own = tensors if len(self._alike) == 1 else [tensors[at] for at in places]
            norms = torch._foreach_norm(own, dtype=_WIDER.get(own[0].dtype))
            is_there = own[0].device == device
            found += norms if is_there else as_tensor(torch.stack(norms), device).unbind()
        found += [as_tensor(each, device) for each in more]
        return torch.stack(found).detach() if found else torch.empty(0, device=device)


def _is_special(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and tensor.itemsize > 1
    return not is_plain or _is_spread(tensor) or _is_long(tensor)


def _is_long(tensor: Tensor) -> bool:
    """On the CPU, torch adds up float32 squares in one run: 67 million come out 0.5% short."""
    is_single = tensor.is_cpu and tensor.dtype is torch.float32
    return is_single and tensor.ndim > 1 and tensor.numel() > 1 << 18


def squared_weights(module: nn.Module, model: Any, device: torch.device) -> float:
    """This rank's part in the squared norm of all parameters. It waits for the device."""
    weights = [
        each
        for each in module.parameters()
        if not nn.parameter.is_lazy(each) and (each.is_floating_point() or each.is_complex())
    ]
    norms = Norms(weights, weights, model)
    with torch.no_grad():
        squares = np.square(to_host(norms.of(weights, device)), dtype=float) * norms.shares
    is_frozen = np.array([not weights[at].requires_grad for at in norms.order], bool)
    return float(squares[~(is_frozen & np.isinf(squares))].sum())  # as a mask of attention is


def _is_spread(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _own_entries(tensor: Any) -> Tensor:
    """A dense tensor with the norm of this rank's part."""
    if _is_spread(tensor):
        if any(each.is_partial() for each in tensor.placements):  # Ranks hold terms of a sum.
            whole = torch.distributed.tensor.Replicate()
            placements = [whole if each.is_partial() else each for each in tensor.placements]
            tensor = tensor.redistribute(placements=placements)
        tensor = tensor.to_local()
    if tensor.layout is not torch.strided:
        tensor = _summed(tensor) if tensor.is_sparse else tensor.values()
    if tensor.itemsize == 1:  # torch has no norm of fp8.
        tensor = tensor.float().norm()
    found: Tensor = tensor.norm(dim=[*range(1, tensor.ndim)]) if _is_long(tensor) else tensor
    return found


def _summed(sparse: Tensor) -> Tensor:
    """Its values, with those of one index added up. `coalesce` would wait for the device."""
    values, (place, *others) = sparse._values(), sparse._indices()
    for index, size in zip(others, sparse.shape[1:], strict=False):
        place = place * size + index
    place, order = place.sort()
    run = (place.diff(prepend=place[:1]) != 0).cumsum(0)
    return torch.zeros_like(values).index_add_(0, run, values[order])


def _shards(parameter: Any, model: Any) -> int:
    """Into how many different parts the ranks have split a parameter."""
    if _is_spread(parameter):
        sizes = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
        return int(np.prod([size for each, size in sizes if not each.is_replicate()]))
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, fsdp.FullyShardedDataParallel):
        return 1
    is_flat = isinstance(parameter, fsdp.FlatParameter) or hasattr(parameter, "_fsdp_flattened")
    is_whole = model.sharding_strategy is fsdp.ShardingStrategy.NO_SHARD
    return int(model.process_group.size()) if is_flat and not is_whole else 1
