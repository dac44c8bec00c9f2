"""A GPU for machines that have none: `meta` tensors that have values, and obey CUDA's rules.

Each `meta` storage has a twin on the CPU, where the operators really run. `test_rules.py` checks
the rules against a real device wherever there is one.
"""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
DEVICE, CPU = torch.device("meta"), torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FILLING = {aten.fill_, aten.masked_fill, aten.masked_fill_}
READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
NOT_DETERMINISTIC = {
    aten.histc,
    aten.kthvalue,
    aten.median.dim,
    aten.nanmedian.dim,
    aten.nll_loss2d_forward,
    aten.put,
    aten.put_,
}


class Constructors(TorchFunctionMode):
    """`torch.tensor(..., device="meta")` would drop its values unseen. CUDA copies them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            goal = kwargs.get("device") or getattr(args[0], "device", CPU)
            if torch.device(goal) == DEVICE and not isinstance(args[-1], Tensor):
                return func(*args, **kwargs | {"device": CPU}).to(DEVICE)
        return func(*args, **kwargs)


class SimulatedGPU(TorchDispatchMode):
    """Raises for mixed devices, for what deterministic mode refuses, and unless `may_wait`."""

    may_wait = True

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with Constructors(), cls() as mode:
            yield mode

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _mapped((tensors := []).append, (args, kwargs))
        goal = kwargs.get("device") or (args[0].device if func is aten.copy_.default else None)
        if goal != DEVICE and not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):
            with self:  # Inference mode hands these over whole, and they hide what they do.
                return func._op_dk(COMPOSITE, *args, **kwargs)
        self.check(func, args, kwargs, tensors, goal)
        twins = [(_twin(tensor), tensor) for tensor in tensors if tensor.is_meta]
        by_original = {id(original): twin for twin, original in twins}
        args, kwargs = _mapped(lambda t: by_original.get(id(t), t), (args, kwargs))
        result = func(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))
        if goal == CPU:
            return result
        return _mapped(lambda tensor: _on_device(tensor, twins), result)

    def check(self, func, args, kwargs, tensors, goal):
        packet, on_host = func.overloadpacket, [each for each in tensors if each.is_cpu]
        if packet in COPIES:
            is_blocking = not kwargs.get("non_blocking", len(args) > 2 and args[2])
            waits = goal == CPU or bool(on_host and is_blocking)
        elif packet in INDEXING:
            indices = [index for index in args[1] if index is not None]
            waits = any(index.is_cpu or index.dtype == torch.bool for index in indices)
            on_host = [each for each in on_host if all(each is not index for index in indices)]
        else:
            waits = bool(READING.intersection(func.tags))
        takes_numbers = torch.Tag.pointwise in func.tags or packet in FILLING | INDEXING
        if packet not in COPIES and any(each.ndim or not takes_numbers for each in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}.")
        if waits and not self.may_wait:
            raise RuntimeError(f"{func} is a synchronizing operation.")
        is_refused = bool({func, packet} & NOT_DETERMINISTIC)
        is_refused |= "prod" in (each for each in args if isinstance(each, str))
        is_refused |= packet is aten.bincount and len(tensors) > 1
        if is_refused and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{func} does not have a deterministic implementation.")


def _mapped(function, value):
    """Over the tensors in an operator's arguments or results. torch's own way is far slower."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return {k: _mapped(function, v) for k, v in value.items()} if type(value) is dict else value


def _twin(tensor):
    return _view(tensor.untyped_storage().twin, tensor)


def _on_device(result, twins):
    for twin, original in twins:
        if result is twin:
            return original
        if result.untyped_storage() is twin.untyped_storage():
            return _view(original.untyped_storage(), result)
    storage = torch.UntypedStorage(result.untyped_storage().nbytes(), device=DEVICE)
    storage.twin = result.untyped_storage()
    return _view(storage, result)


def _view(storage, like):
    with torch.inference_mode(like.is_inference()):
        empty = torch.empty(0, dtype=like.dtype, device=storage.device)
        return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
