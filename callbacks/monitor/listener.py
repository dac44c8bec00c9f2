"""How other callbacks build on a monitor, wherever they stand in the list."""

from collections.abc import Iterable, Sequence

from lightning.pytorch import Trainer

from lightmeter.callbacks.lightning import LightCallback, callbacks_of
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.metrics.snapshot import Member, Name
from lightmeter.metrics.statistics import Statistic


class Listener(LightCallback):
    """A callback that each monitor calls, on every rank, before anything is checkpointed."""

    adds_to_results = False  # Such a listener hears of them before the others do.

    def names_rows(self, stage: str) -> bool:
        """Whether it may ask for `WorstRows` in a stage, and so must know which row is which."""
        return False

    def extra_members(self, spec: Spec) -> Iterable[Member]:
        """More metrics to log, for the pass of "val" or "test" that is about to start."""
        return ()

    def extra_statistics(self, spec: Spec) -> Iterable[tuple[Name, Statistic]]:
        """More to gather in that pass, by head. Equal statistics are gathered once."""
        return ()

    def on_results(self, trainer: Trainer, spec: Spec, results: Sequence[Results]) -> None:
        """An epoch has ended, with one of `results` per dataloader."""


def listeners(trainer: Trainer) -> list[Listener]:
    """The trainer's listeners."""
    found = (callback for callback in callbacks_of(trainer) if isinstance(callback, Listener))
    return sorted(found, key=lambda listener: not listener.adds_to_results)
