"""Refuses checkpointing, early stopping and schedules that would misread a monitor's key."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightmeter.callbacks.lightning import (
    logging_interval,
    model_checkpoints,
    schedule_of,
    validation_interval,
)
from lightmeter.callbacks.monitor.known import Meaning
from lightmeter.metrics import Direction


def check_modes(trainer: Trainer, look_up: Callable[[str], Meaning | None]) -> None:
    """Raise if anything would look for the worst value of a key."""
    watchers: list[tuple[Any, str | None]] = [(each, each.monitor) for each in _watchers(trainer)]
    watchers += [
        (c.scheduler, c.monitor) for c in trainer.lr_scheduler_configs if c.reduce_on_plateau
    ]
    for watcher, name in watchers:
        key = look_up(name) if name else None
        if (
            key
            and key.direction
            and getattr(watcher, "mode", None) not in (None, key.direction.value)
        ):
            better = "higher" if key.direction is Direction.MAXIMIZE else "lower"
            raise ValueError(
                f"{type(watcher).__name__} has mode={watcher.mode!r}, but {better} is better for "
                f"{name!r}. Set mode={key.direction.value!r}."
            )


def check_timing(trainer: Trainer, look_up: Callable[[str], Meaning | None], stage: str) -> None:
    """Raise if weights would be judged by a value of `stage` that was computed for older ones."""
    for watcher in _watchers(trainer):
        key = look_up(watcher.monitor) if watcher.monitor else None
        if key and key.stage == stage and (cure := _cure_for_staleness(trainer, watcher, key)):
            raise ValueError(
                f"{type(watcher).__name__} would judge the weights by an earlier value of "
                f"{watcher.monitor!r}, since it acts when there is no new one. {cure}"
            )


def watched_keys(trainer: Trainer) -> list[str]:
    """The keys that checkpointing and early stopping read."""
    return [watcher.monitor for watcher in _watchers(trainer) if watcher.monitor]


def _watchers(trainer: Trainer) -> list[ModelCheckpoint | EarlyStopping]:
    return [*trainer.early_stopping_callbacks, *model_checkpoints(trainer)]


def _cure_for_staleness(trainer: Trainer, watcher: Any, key: Meaning) -> str | None:
    at_epoch_end, epochs, steps, is_timed = schedule_of(watcher)
    option = "check_on_train_epoch_end"
    if watcher not in trainer.early_stopping_callbacks:
        option = "save_on_train_epoch_end"
        if watcher.save_top_k in (0, -1):  # Nothing is ranked.
            return None
        if key.is_step:
            spacing = max(logging_interval(trainer), 1)
            in_step = spacing == 1 or (steps and steps % spacing == 0)
            return None if in_step else "Make every_n_train_steps a multiple of log_every_n_steps."
        cut_short = trainer.max_steps != -1 and watcher.save_top_k > 1  # The best is never beaten.
        if cut_short and key.stage == "val" and not steps and at_epoch_end is not False:
            return f"With max_steps, set {option}=False."
        if steps or is_timed:
            return (
                "Remove its every_n_train_steps or train_time_interval. To rank every N steps, "
                "use Trainer(val_check_interval=N) and a validation key: it then saves after "
                "each validation."
            )
    interval, every = validation_interval(trainer), trainer.check_val_every_n_epoch
    if key.stage == "val" and at_epoch_end:
        ends_with_validation = every and epochs % every == 0 and interval == 1
        return None if ends_with_validation else f"Set {option}=False."
    if key.stage == "train" and not key.is_step and not at_epoch_end and interval != 1:
        return f"Set {option}=True."
    return None
