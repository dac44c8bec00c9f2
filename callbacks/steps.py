"""What the callbacks ask of a Trainer beyond its plain attributes."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning would attach to a `self.log` value right now.

    `global_step` will not do: it counts every optimiser's steps, and is one ahead at batch end.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logging_interval(trainer: Trainer) -> int:
    """The steps between logging points; 0 if there are none."""
    return 1 if trainer.fast_dev_run else int(trainer.log_every_n_steps)  # type: ignore[attr-defined]


def position(trainer: Trainer) -> tuple[int, bool, bool]:
    """The training batch's number, whether Lightning logs after it, and whether it is the last.

    A step that takes several batches from an iterator counts as one.
    """
    loop = trainer.fit_loop
    progress, every = loop.epoch_loop.batch_progress, logging_interval(trainer)
    count = progress.current.ready
    is_last = progress.is_last_batch or count == loop.max_batches
    is_due = every > 0 and not (logger_step(trainer) + 1) % every
    return count - 1, is_due and (is_last or not count % trainer.accumulate_grad_batches), is_last


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    """The trainer's, known by an attribute: `pytorch_lightning` has a class of its own."""
    callbacks: list[Any] = trainer.checkpoint_callbacks
    return [callback for callback in callbacks if hasattr(callback, "save_top_k")]


def restart_validation(trainer: Trainer) -> None:
    """Make the next validation pass a whole one.

    After a restart Lightning counts the batches of the interrupted pass as done, but reads the
    loader from its start: it would score a few batches and call that the result.
    """
    trainer.fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run()
