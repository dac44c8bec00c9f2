"""What an update asks of an accelerator, counted on `meta` tensors, which take its path."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import bare
from benchmarks.harness import Figure
from benchmarks.metrics import ERRORS, FOUR, TAGGING, batches, sentences
from benchmarks.peers import Problem
from lightmeter.metrics import Running
from lightmeter.metrics.kinds import stack_of

aten = torch.ops.aten
LOOK_UPS = {aten.index, aten.gather}  # They read only what they return.
PIXELS = 16, 512, 512


class Traffic(TorchDispatchMode):
    """Counts the operators that would run a kernel, and the bytes that they read and write."""

    launches = moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view or "empty" in func.__name__ or "view" in func.__name__:
            return result
        read, written = (_tensors(each) for each in ((args, kwargs), result))
        if func.overloadpacket in LOOK_UPS:
            read[0] = written[0]
        elif func.overloadpacket is aten.sum and read[0].dtype != result.dtype:
            self.moved += 2 * read[0].numel() * result.itemsize  # CUDA casts by a copy.
        self.launches += 1
        self.moved += sum(map(_bytes, read + written))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _bytes(tensor: Tensor) -> int:
    """An axis that is only broadcast is read once."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return torch.Size([size for size, stride in sizes if stride]).numel() * tensor.itemsize


def _traffic(metric: Any, data: list[Any], finish: Callable[[], object]) -> Traffic:
    with Traffic() as traffic:
        for inputs, targets in data:
            metric.update(inputs, targets)
        finish()
    return traffic


def figures() -> Iterator[Figure]:
    yield from _small()
    yield from _large()
    yield from _bare()


def _small() -> Iterator[Figure]:
    for name, problem, data in (
        ("multiclass", Problem("multiclass", FOUR, 10), batches("multiclass", 50, 64, 10)),
        ("binary", Problem("binary", FOUR), batches("binary", 50, 64)),
        ("regression", Problem("regression", ERRORS), batches("regression", 50, 64)),
        ("1000-class", Problem("multiclass", FOUR, 1000), batches("multiclass", 50, 512, 1000)),
        ("tagging", TAGGING, sentences(50)),
    ):
        ours, theirs = Running(problem.ours()), problem.torchmetrics(data[0][0].device)
        on_meta = [(x.to("meta"), y.to("meta")) for x, y in data]
        mine = _traffic(ours, on_meta, ours.state_dict).launches / 50  # with one fold of the 50
        peer = _traffic(theirs, [problem.flat(*batch) for batch in data], list).launches / 50
        workload = f"launches per update, 4 {name} metrics"
        yield Figure(workload, f"{mine:.1f}", f"torchmetrics: {peer:.1f}", mine < peer)


def scores(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _large() -> Iterator[Figure]:
    masks, rows = scores(*PIXELS, dtype=torch.long), scores(8192, dtype=torch.long)
    logits = scores(8192, 50257, dtype=torch.bfloat16)
    for kind, names, x, y in [
        ("multiclass", None, scores(8192, 1000), rows),
        ("multiclass", None, scores(masks.numel(), 10), masks.flatten()),
        ("multiclass", ["perplexity", "accuracy"], logits, rows),
        ("segmentation", None, scores(16, 21, 512, 512), masks),
        ("binary", None, scores(masks.numel()), masks.flatten()),
        ("binary_segmentation", None, scores(*PIXELS), masks),
        ("regression", None, scores(3 * masks.numel()), scores(3 * masks.numel())),
        ("retrieval", None, scores(8192, 8192), rows),
    ]:
        running = Running(stack_of(names, kind, {"from_logits": True} if names else None))
        running.update(x, y)
        running.snapshot()  # The next one is merged, as all but the first are.
        traffic = _traffic(running, [(x, y)], running.snapshot)
        workload = f"{' and '.join(names or [kind])}, {' x '.join(map(str, x.shape))}"
        yield _bytes_moved(f"bytes moved, {workload}", traffic, x, y)


def _bare() -> Iterator[Figure]:
    x, y = scores(1 << 22), scores(1 << 22, dtype=torch.long)
    for name, code, batch in [
        ("4 regression metrics", bare.four_errors, (x, x.clone())),
        ("binary counts", bare.binary_flags, (x, y)),
        ("cross-entropy", bare.cross_entropy, (scores(8192, 50257), y[:8192])),
    ]:
        with Traffic() as traffic:
            code(*batch)
        yield _bytes_moved(f"limit: bytes moved, {name}", traffic, *batch)


def _bytes_moved(name: str, traffic: Traffic, x: Tensor, y: Tensor) -> Figure:
    times = traffic.moved / (x.nbytes + y.nbytes)
    measured = f"{times:.1f}x the batch, in {traffic.launches} launches"
    return Figure(name, measured, "at most 4x", times <= 4)
