"""Hands values to Lightning's callbacks, progress bar and loggers, except the module's own keys."""

from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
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
        """The values whose keys the module has not logged."""
        self.notice(trainer, values)
        return {key: value for key, value in values.items() if key not in self.theirs}

    def notice(self, trainer: Trainer, keys: Collection[str]) -> None:
        """Remember which of these keys hold a value that is not from here."""
        read, logged = trainer.callback_metrics, trainer.logged_metrics
        for key in keys:
            if key in logged or (key in read and read[key] is not self._posted.get(key)):
                self.theirs.add(key)
                self.latest.pop(key, None)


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


def log_as_result(module: LightningModule, values: Mapping[str, float]) -> None:
    """Log through the module: `validate` and `test` return nothing else."""
    for key, value in as_tensors(values).items():
        # The values are global already. These two flags together start no collective, and spare
        # the warning that one is missing.
        module.log(key, value, batch_size=1, sync_dist=True, rank_zero_only=True)


class AfterHook:
    """Runs `action` once, after a hook of the module: callbacks go first, but it may log a key."""

    def __init__(self, module: LightningModule, hook: str, action: Callable[[], None]) -> None:
        self._module, self._hook, self._action = module, hook, action
        self._replaced = vars(module).get(hook)
        vars(module)[hook] = self

    def __call__(self) -> None:
        self._remove()
        getattr(self._module, self._hook)()
        self._action()

    def _remove(self) -> None:
        del vars(self._module)[self._hook]
        if self._replaced is not None:
            vars(self._module)[self._hook] = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made in the meantime gets the plain hook."""
        return getattr, (self._module, self._hook)

    @classmethod
    def cancel_all(cls, module: LightningModule) -> None:
        """Take off those that an exception kept from running."""
        while waiting := [each for each in vars(module).values() if isinstance(each, cls)]:
            waiting[0]._remove()
