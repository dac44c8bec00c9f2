"""The running state of a stage: its metrics and its loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightmeter.callbacks.monitor.step_reader import Step
from lightmeter.metrics import Running, arrays
from lightmeter.metrics.streaming.ranks import exchange

Share: TypeAlias = list[Any]  # a meter's states and its loss's sums, on the host
_LOSSES_AT_ONCE = 1024


class MeanLoss:
    """The weighted mean of steps' losses. Losses on an accelerator wait there to be summed."""

    def __init__(self, sums: Sequence[Any] = (0.0, 0.0, 0)) -> None:
        self._total, self._weight, self.steps = sums
        self._waiting: list[tuple[Tensor, Any]] = []

    def update(self, loss: Any, weight: Any) -> None:
        """Take in a step's loss, whose tensor the caller may reuse."""
        self.steps += 1
        if type(loss) is not Tensor or loss.ndim:
            loss = arrays.at_least_float32(arrays.as_tensor(loss)).mean()
        if type(weight) is not int:
            weight = arrays.as_tensor(weight).sum()
        if not arrays.uses_numpy(loss):
            self._waiting.append((loss.detach().clone(), weight))
            if len(self._waiting) == _LOSSES_AT_ONCE:
                self.sums()
        elif weight := float(weight):  # The mean of no rows is NaN, and counts for nothing.
            self._total += loss.tolist() * weight
            self._weight += weight

    def sums(self) -> list[Any]:
        """The weighted total, the weight and the number of steps."""
        if self._waiting:
            (losses, weights), self._waiting = zip(*self._waiting, strict=True), []
            values = arrays.real(torch.stack(losses))
            counts: Any = weights
            if Tensor in map(type, weights):
                counts = torch.stack([arrays.as_tensor(each, values.device) for each in weights])
            counts = arrays.as_tensor(counts, values.device)
            self._total += (values.where(counts != 0, 0) * counts).sum()
            self._weight += arrays.real(counts).sum()
        return [self._total, self._weight, self.steps]

    def add(self, total: Any, weight: Any, steps: int) -> None:
        """Take in another's `sums`, from the host."""
        self._total += float(total)
        self._weight += float(weight)
        self.steps += steps

    @property
    def is_on_host(self) -> bool:
        """Whether the sums so far are plain numbers."""
        return not isinstance(self._total, Tensor)

    @property
    def value(self) -> float:
        """The mean, once the sums are on the host."""
        return float(self._total / self._weight) if self._weight else math.nan


class Meter:
    """The metrics and the loss of some batches."""

    def __init__(self, metrics: Running) -> None:
        self.metrics = metrics
        self.loss = MeanLoss()

    def update(self, step: Step) -> None:
        """Take in a step."""
        if step.preds is not None and step.targets is not None:
            self.metrics.update(step.preds, step.targets, **step.extras)
        if step.loss is not None:
            self.loss.update(step.loss, step.loss_weight)

    @property
    def is_empty(self) -> bool:
        """Whether it has seen nothing."""
        return not self.loss.steps and self.metrics.is_empty

    def fresh(self) -> "Meter":
        """An empty meter of the same metrics."""
        return Meter(self.metrics.fresh())

    def add(self, share: Share) -> None:
        """Take in what another has seen."""
        self.metrics.add(share[0])
        self.loss.add(*share[1])

    def reset(self) -> None:
        """Forget everything."""
        self.metrics.reset()
        self.loss = MeanLoss()

    def state_dict(self) -> dict[str, Any]:
        """The state, as plain data."""
        return {"metrics": self.metrics.state_dict(), "loss": self.loss.sums()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state."""
        self.metrics.load_state_dict(state["metrics"])
        self.loss = MeanLoss(state["loss"])


def shares_of(meters: Sequence[Meter]) -> list[Share]:
    """What each meter has seen, in one read from the device."""
    shares, is_on_host = [], True
    for meter in meters:
        shares.append([meter.metrics.states(), meter.loss.sums()])
        is_on_host &= meter.metrics.is_on_host and meter.loss.is_on_host
    return shares if is_on_host else arrays.to_host(shares)


@dataclass(frozen=True)
class Ranks:
    """Who shares the data. Ranks of one `shard` see the same rows, as in tensor parallelism."""

    shard: int | None = None  # None: there is one process

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        """The trainer's."""
        if trainer.world_size == 1:
            return cls()
        if not dist.is_initialized():
            raise RuntimeError(
                f"MetricMonitor combines ranks through torch.distributed, which "
                f"{type(trainer.strategy).__name__} has not started. Use one device, or ddp."
            )
        return cls((trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank))

    def gather(self, meters: Sequence[Meter]) -> list[Meter]:
        """Copies on the host that hold every rank's rows: one read, and one exchange."""
        own, copies = shares_of(meters), [meter.fresh() for meter in meters]
        for shares in [own] if self.shard is None else exchange(own, shard=self.shard):
            for copy, share in zip(copies, shares, strict=True):
                copy.add(share)
        return copies


class TrainingMeters:
    """Batches go to `live`, on their device, and from there once to both `window` and `epoch`.

    Those two hold the rows of all ranks, so any number of ranks can resume from them.
    """

    def __init__(self, empty: Meter) -> None:
        self.live, self.window, self.epoch = empty.fresh(), empty.fresh(), empty.fresh()
        self.next_batch = 0
        self.is_whole = True  # whether `epoch` has seen every batch so far
        self.has_news = False  # the same on all ranks, unlike whether `live` is empty

    def begin_batch(self, batch_idx: int, ranks: Ranks) -> None:
        """Follow the batch numbers, since a resumed run may skip any epoch hook."""
        if batch_idx != self.next_batch:
            self.collect(ranks)
            self.end_epoch()
            self.is_whole = batch_idx == 0
        self.next_batch, self.has_news = batch_idx + 1, True

    def collect(self, ranks: Ranks) -> None:
        """Move every rank's live rows on. All ranks must call this."""
        if self.has_news:
            (news,) = shares_of([self.live] if ranks.shard is None else ranks.gather([self.live]))
            self.live.reset()
            self.has_news = False
            self.epoch.add(news)
            self.window.add(news)

    def end_epoch(self) -> None:
        """Start the next epoch's state."""
        self.epoch, self.next_batch, self.is_whole = self.epoch.fresh(), 0, True

    def state_dict(self) -> dict[str, Any]:
        """The collected state, as plain data."""
        return {
            "window": self.window.state_dict(),
            "epoch": self.epoch.state_dict(),
            "next_batch": self.next_batch,
            "is_whole": self.is_whole and not self.has_news,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state."""
        self.live.reset()
        self.window.load_state_dict(state["window"])
        self.epoch.load_state_dict(state["epoch"])
        self.next_batch, self.is_whole = state["next_batch"], state["is_whole"]
        self.has_news = False
