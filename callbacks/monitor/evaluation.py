"""A monitor's work during one pass of validation or testing."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter.callbacks import steps
from lightmeter.callbacks.monitor import padding, publisher
from lightmeter.callbacks.monitor.gauge import Gauge
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.meters import Meter, Ranks
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.metrics import Bootstrap
from lightmeter.metrics.core.head import Member, Path


class Evaluation:
    """A meter per dataloader. Ranks meet once, at the end, so their shares may differ in length."""

    def __init__(
        self,
        trainer: Trainer,
        gauge: Gauge,
        stage: str,
        extra: Sequence[Member],
        level: float | None,
    ) -> None:
        self.gauge = gauge
        self.level = level  # of confidence intervals
        self.stage = stage
        self.loaders = named_loaders(trainer, stage)
        empty = gauge.meter(extra)
        self.meters = [empty.fresh() for _ in self.loaders]
        self._bootstraps = [
            Bootstrap(empty.metrics.fn, rank=trainer.global_rank) for _ in self.loaders if level
        ]
        self._in_order = list(self.loaders.values())
        self._doubts: list[tuple[Any, str]] | None = None  # about the first batch
        self._is_shared = trainer.world_size > 1
        self._is_one_stream = len(self.loaders) == 1

    def take(self, outputs: Any, batch: Any, batch_idx: int, loader: int | None) -> None:
        """Take in a batch. `loader` is None when there is one, or they are read side by side."""
        self._is_one_stream |= loader is None
        if outputs is None and self.gauge.reader.paths_into_outputs:
            return
        if self._is_shared and padding.is_only_padding(self._read_with(loader), batch_idx):
            return
        step = self.gauge.read(self.stage, outputs, batch)
        self.meters[loader or 0].update(step)
        if self._doubts is None:
            self._doubts = list(self.gauge.doubts(step))
        if self._bootstraps and step.preds is not None and step.targets is not None:
            self._bootstraps[loader or 0].update(step.preds, step.targets, **step.extras)

    def _read_with(self, loader: int | None) -> list[Any]:
        return self._in_order if loader is None else [self._in_order[loader]]

    def close(self, trainer: Trainer, ranks: Ranks, had_results: bool) -> list[Results]:
        """The results of all ranks. A sanity check has none, but its wrong values raise."""
        meters = ranks.gather(self.meters)
        for applies, message in self._doubts or ():
            if applies:
                warnings.warn(message, stacklevel=1)
        if not had_results and all(meter.is_empty for meter in meters):
            if not trainer.sanity_checking:
                raise self.gauge.nothing_returned(self.stage)
            warnings.warn(str(self.gauge.nothing_returned(self.stage)), stacklevel=1)
        if trainer.sanity_checking:
            for meter in meters:
                meter.metrics.values()
            return []
        intervals = self._intervals(ranks) or [{}] * len(meters)
        return [
            replace(
                self.gauge.results(meter, self.stage, None if self._is_one_stream else name, own),
                loader=name,
            )
            for name, meter, own in zip(self.loaders, meters, intervals, strict=True)
            if not meter.is_empty
        ]

    def _intervals(self, ranks: Ranks) -> list[dict[Path, tuple[float, float]]]:
        if not self.level:
            return []
        everyones = ranks.gather([Meter(bootstrap.running) for bootstrap in self._bootstraps])
        for bootstrap, meter in zip(self._bootstraps, everyones, strict=True):
            bootstrap.running = meter.metrics
        return [bootstrap.intervals(self.level) for bootstrap in self._bootstraps]


def write(trainer: Trainer, poster: Publisher, results: list[Results], by_epoch: bool) -> None:
    """Give the loggers the values of a pass, once the module has logged its own."""
    headlines = poster.ours(trainer, {k: v for each in results for k, v in each.headlines.items()})
    values = poster.ours(trainer, {k: v for each in results for k, v in each.breakdowns.items()})
    step = trainer.current_epoch if by_epoch else steps.logger_step(trainer)
    if trainer.state.fn == TrainerFn.FITTING:
        values = headlines | values
    else:  # A value called "step" tells Lightning where to put the others.
        publisher.log_as_result(
            trainer.lightning_module, headlines | ({"step": step} if by_epoch else {})
        )
    publisher.write(trainer, values, step)


def named_loaders(trainer: Trainer, stage: str) -> dict[str, Any]:
    """The dataloaders of "val" or "test", each under its key or else its position."""
    loaders = trainer.test_dataloaders if stage == "test" else trainer.val_dataloaders
    counts = trainer.num_test_batches if stage == "test" else trainer.num_val_batches
    return dict(_named(loaders, len(counts)))


def _named(loaders: Any, count: int, stem: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(loaders, Mapping | list | tuple) or (count == 1 and len(loaders) != 1):
        yield stem or "0", loaders
        return
    for name, loader in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
        own = f"{stem}/{name}" if stem else str(name)
        if len(loaders) == count or not isinstance(loader, Mapping | list | tuple):
            yield own, loader
        else:
            yield from _named(loader, 0, own)
