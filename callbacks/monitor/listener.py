"""How other callbacks build on a monitor, wherever they stand in the list."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer

from lightmeter.callbacks.base import LightCallback
from lightmeter.callbacks.monitor.gauge import Gauge
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.metrics.core.head import Member

if TYPE_CHECKING:
    from lightmeter.callbacks.monitor.monitor import MetricMonitor


class Listener(LightCallback):
    """A callback that monitors call, on every rank, before anything is checkpointed."""

    def extra_members(self, monitor: "MetricMonitor", stage: str) -> Iterable[Member]:
        """More to gather in the pass of "val" or "test" that is about to start.

        Equal statistics are shared with the monitor's metrics. A `Probe` is never logged.
        """
        return ()

    def on_results(
        self, trainer: Trainer, monitor: "MetricMonitor", results: Sequence[Results]
    ) -> None:
        """An epoch has ended, with one of `results` per dataloader."""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The trainer's callbacks."""
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def listeners(trainer: Trainer) -> list[Listener]:
    """The trainer's listeners."""
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, Listener)]


def monitors_in(asker: Callback, callbacks: Iterable[Any]) -> "list[MetricMonitor]":
    """The monitors among these callbacks; a `ValueError` if `asker` has none to listen to."""
    if found := [
        callback for callback in callbacks if isinstance(vars(callback).get("gauge"), Gauge)
    ]:
        return found
    raise ValueError(f"{type(asker).__name__} needs a MetricMonitor among the callbacks. Add one.")
