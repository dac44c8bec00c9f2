"""Hands values to Lightning's callbacks, progress bar and loggers, except the module's own keys."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor


class Publisher:
    """`shown` has the patterns of the keys for the progress bar."""

    def __init__(self, shown: Sequence[str] = ()) -> None:
        self.theirs: set[str] = set()  # keys that the module logs itself
        self.latest: dict[str, float] = {}
        self._shown = tuple(shown)
        self._posted: dict[str, Tensor] = {}

    def post(self, trainer: Trainer, values: Mapping[str, float]) -> dict[str, float]:
        """Put values where callbacks and the progress bar read them; return those that are ours."""
        values = self.ours(trainer, values)
        posted = as_tensors(values)
        self._posted.update(posted)
        self.latest.update(values)
        trainer.callback_metrics.update(posted)
        if shown := _matching(self._shown, tuple(values)):
            trainer.progress_bar_metrics.update({key: values[key] for key in shown})
        return values

    def ours(self, trainer: Trainer, values: Mapping[str, float]) -> dict[str, float]:
        """The values whose keys the module has not logged. It remembers those that it has."""
        read, logged, found = trainer.callback_metrics, trainer.logged_metrics, {}
        for key, value in values.items():
            if key in logged or (key in read and read[key] is not self._posted.get(key)):
                self.theirs.add(key)
                self.latest.pop(key, None)
            elif key not in self.theirs:
                found[key] = value
        return found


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
