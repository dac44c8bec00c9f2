"""Hands values to Lightning's callbacks, progress bar and loggers, beside the module's own."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightmeter.callbacks.monitor.keys import MOVED
from lightmeter.loggers.headlines import headline_of

Value = TypeVar("Value")
_LEFT_TO_THE_MODULE = ("loss", "loss_step", "epoch")


class Publisher:
    """`shown` has the patterns of the keys for the progress bar."""

    def __init__(self, shown: Sequence[str], told: list[str] | None = None) -> None:
        self.theirs: set[str] = set()  # keys that the module logs itself
        self.latest: dict[str, float] = {}
        self._shown, self._told = tuple(shown), [] if told is None else told
        self._posted: dict[str, Tensor] = {}

    def blank(self) -> "Publisher":
        """One that knows no keys, and does not repeat what this one has said."""
        return Publisher(self._shown, self._told)

    def post(self, trainer: Trainer, values: Mapping[str, float]) -> dict[str, float]:
        """Put values where callbacks and the progress bar read them, and return them as `ours`."""
        values = self.ours(trainer, values)
        posted = as_tensors(values)
        self._posted.update(posted)
        self.latest.update(values)
        trainer.callback_metrics.update(posted)
        if shown := _matching(self._shown, tuple(values)):
            trainer.progress_bar_metrics.update({key: values[key] for key in shown})
        return values

    def ours(self, trainer: Trainer, values: Mapping[str, Value]) -> dict[str, Value]:
        """The values under the keys to log: each family moves aside if the module has its key."""
        self.notice(trainer, values)
        if not self.theirs:
            return dict(values)
        found = {}
        for key, value in values.items():
            if key not in self.theirs and headline_of(key) not in self.theirs:
                found[key] = value
            elif key.rpartition("/")[2] not in _LEFT_TO_THE_MODULE:
                found[MOVED + key] = value
                if trainer.is_global_zero and not self._told:
                    self._told.append(key)
                    warnings.warn(
                        f"The module logs {key!r} itself. MetricMonitor's own value of it, and of "
                        f"any other such key, is logged as {MOVED + key!r} instead.",
                        stacklevel=1,
                    )
        return found

    def notice(self, trainer: Trainer, keys: Iterable[str]) -> None:
        """Remember which of these keys hold a value that is not from here."""
        read, logged = trainer.callback_metrics, trainer.logged_metrics
        for key in keys:
            if key in logged or (key in read and read[key] is not self._posted.get(key)):
                self.theirs.add(key)
                if key in self.latest:  # The module has just replaced what was posted.
                    self.post(trainer, {key: self.latest.pop(key)})


@lru_cache(maxsize=64)
def _matching(patterns: tuple[str, ...], keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if any(fnmatchcase(key, pattern) for pattern in patterns)]


def as_tensors(values: Mapping[str, float]) -> dict[str, Tensor]:
    """Values in the form that `trainer.callback_metrics` holds."""
    return {key: torch.from_numpy(np.array(value, np.float64)) for key, value in values.items()}


def write(trainer: Trainer, values: dict[str, float], step: int) -> None:
    """Give values to every logger."""
    if values:
        for logger in trainer.loggers:
            logger.log_metrics(values, step)
