"""A monitor's work during training."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightmeter.callbacks import steps
from lightmeter.callbacks.monitor import keys, publisher
from lightmeter.callbacks.monitor.gauge import Gauge
from lightmeter.callbacks.monitor.meters import Ranks, TrainingMeters
from lightmeter.callbacks.monitor.publisher import Publisher


class Training:
    """Logs step values at Lightning's logging points, and epoch values on the last batch.

    Any later, and callbacks that act after validation would read the epoch before.
    """

    def __init__(self, gauge: Gauge, poster: Publisher, by_epoch: bool) -> None:
        self.gauge = gauge
        self.publisher = poster
        self.by_epoch = by_epoch
        self.ranks = Ranks()
        self.meters = TrainingMeters(gauge.empty)
        self.divisor: int | None = None  # of the loss, if the trainer's may have changed since
        # Until an epoch has ended, it is not known which epoch keys the module logs itself.
        self._knows_their_keys = False
        self._unwritten: list[tuple[dict[str, float], int]] = []
        self._is_published = True

    def take(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Take in a batch."""
        meters, gauge = self.meters, self.gauge
        meters.begin_batch(batch_idx, self.ranks)
        self._is_published = False
        skipped = outputs is None or (type(outputs) is dict and not outputs)
        if skipped and (module.automatic_optimization or gauge.reader.paths_into_outputs):
            return
        step = gauge.read("train", outputs, batch)
        divisor = self.divisor or trainer.accumulate_grad_batches
        if divisor != 1 and module.automatic_optimization and step.loss is outputs["loss"]:
            step.loss = step.loss * divisor  # Lightning has divided it for accumulation.
        meters.live.update(step)

    def log_window(self, trainer: Trainer) -> None:
        """Log the step values: those of the batches since the last such point."""
        meters = self.meters
        meters.collect(self.ranks)
        values = keys.step_values(meters.window, self.gauge.prefix + "train/")
        meters.window.reset()
        publisher.write(trainer, self.publisher.post(trainer, values), steps.logger_step(trainer))

    def close_epoch(self, trainer: Trainer, step: int, is_over: bool) -> keys.Results | None:
        """Publish the epoch, once. Unless it `is_over`, a resumed run may add to it."""
        if self._is_published:
            return None
        self._is_published = True
        meters = self.meters
        meters.collect(self.ranks)
        epoch, is_whole = meters.epoch, meters.is_whole
        if is_over:
            meters.end_epoch()
        if not is_whole:
            warnings.warn(
                f"Epoch {trainer.current_epoch} has no training values: the checkpoint did not "
                "hold the state of its earlier batches.",
                stacklevel=1,
            )
            return None
        if epoch.is_empty:
            if any(key.startswith(self.gauge.prefix + "train/") for key in self.publisher.latest):
                return None  # Earlier batches had something, so these were merely skipped.
            raise self.gauge.nothing_returned("train")
        results = self.gauge.results(epoch, "train")
        values = self.publisher.post(trainer, results.headlines) | results.breakdowns
        if not self.by_epoch and not self.gauge.prefix:
            publisher.write(
                trainer, self.publisher.ours(trainer, {"epoch": trainer.current_epoch}), step
            )
        self._unwritten.append((values, trainer.current_epoch if self.by_epoch else step))
        if self._knows_their_keys:
            self.write_epochs(trainer)
        return results

    def write_epochs(self, trainer: Trainer) -> None:
        """Give the loggers the epoch values that were held back."""
        for values, step in self._unwritten:
            publisher.write(trainer, self.publisher.ours(trainer, values), step)
            self._knows_their_keys = True
        self._unwritten = []

    def state_dict(self) -> dict[str, Any]:
        """The state, as plain data."""
        return {
            **self.meters.state_dict(),
            "unwritten": list(self._unwritten),
            "is_published": self._is_published,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state."""
        self.meters.load_state_dict(state)
        self._unwritten = list(state["unwritten"])
        self._is_published = state["is_published"]
