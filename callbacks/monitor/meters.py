"""The running state of a stage: its metrics and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lightmeter.callbacks.monitor.step_reader import Step
from lightmeter.metrics import Metric, Running, arrays
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.statistics import State, Statistic
from lightmeter.metrics.streaming.running import combined

_LOSSES_AT_ONCE = 1024


class MeanLoss(Statistic):
    """The weighted mean of steps' losses. A "batch" is a list of losses and a list of weights."""

    def from_batch(self, batch: Batch) -> State:
        losses, weights = torch.stack(batch.inputs), batch.targets
        if Tensor in map(type, weights):
            weights = torch.stack([arrays.as_tensor(each, losses.device) for each in weights])
        values, weights = (
            arrays.real(arrays.as_array(arrays.as_tensor(each, losses.device)))
            for each in (losses, weights)
        )
        counted = arrays.library(values).where(weights != 0, values, 0)  # The mean of none is NaN.
        return {"total": (counted * weights).sum(), "weight": weights.sum()}

    def finish(self, state: State) -> Any:
        return state["total"] / state["weight"]


class Loss(Metric):
    """The mean of the steps' losses."""

    def statistic(self) -> Statistic:
        return MeanLoss(None)


class Meter:
    """The metrics and the loss of some batches."""

    def __init__(self, metrics: Running, loss: Running | None = None) -> None:
        self.metrics = metrics
        self._loss = Running(Loss()) if loss is None else loss
        self._losses: list[Tensor] = []
        self._weights: list[Any] = []

    def update(self, step: Step, loss_is_ours: bool = False) -> None:
        """Take in a step. Unless `loss_is_ours`, the caller may reuse the loss's tensor."""
        if step.preds is not None and step.targets is not None:
            self.metrics.update(step.preds, step.targets, **step.extras)
        if (loss := step.loss) is not None:
            self._losses.append(loss if loss_is_ours else _scalar_copy(loss))
            weight = step.loss_weight
            self._weights.append(weight if type(weight) is int else _scalar_copy(weight))
            if len(self._losses) == _LOSSES_AT_ONCE:
                self._fold_losses()

    @property
    def loss(self) -> Running:
        """The weighted mean of the steps' losses."""
        if self._losses:
            self._fold_losses()
        return self._loss

    def _fold_losses(self) -> None:
        self._loss.update(self._losses, self._weights)
        self._losses, self._weights = [], []

    @property
    def is_empty(self) -> bool:
        """Whether it has seen nothing."""
        return self.metrics.is_empty and self.loss.is_empty

    def fresh(self) -> "Meter":
        """An empty meter of the same metrics."""
        return Meter(self.metrics.fresh(), self._loss.fresh())

    def merge(self, other: "Meter") -> None:
        """Take in what another has seen."""
        self.metrics.merge(other.metrics)
        self._loss.merge(other.loss)

    def reset(self) -> None:
        """Forget everything."""
        self.metrics.reset()
        self.loss.reset()

    def state_dict(self) -> dict[str, Any]:
        """The state, as plain data."""
        return {"metrics": self.metrics.state_dict(), "loss": self.loss.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state."""
        self.metrics.load_state_dict(state["metrics"])
        self.loss.load_state_dict(state["loss"])


def _scalar_copy(value: Any) -> Tensor:
    tensor = arrays.as_tensor(value).detach()
    return arrays.at_least_float32(tensor).mean() if tensor.is_floating_point() else tensor.sum()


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

    def combine(self, runnings: Sequence[Running]) -> list[Running]:
        """Copies on the host that hold every rank's rows."""
        return combined(runnings, shard=self.shard, local=self.shard is None)

    def gather(self, meters: Sequence[Meter]) -> list[Meter]:
        """The same for meters, still in one exchange."""
        copies = self.combine([part for meter in meters for part in (meter.metrics, meter.loss)])
        return [Meter(*copies[at : at + 2]) for at in range(0, len(copies), 2)]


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
            (news,) = ranks.gather([self.live])
            self.live.reset()
            self.has_news = False
            self.epoch.merge(news)
            if self.window.is_empty:
                self.window = news
            else:
                self.window.merge(news)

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
