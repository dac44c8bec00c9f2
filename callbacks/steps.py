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


def is_last_batch(trainer: Trainer, batch_idx: int) -> bool:
    """Whether this training batch ends its epoch's data."""
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def is_logging_point(trainer: Trainer, batch_idx: int) -> bool:
    """Whether Lightning logs step values after this training batch."""
    every = logging_interval(trainer)
    if not every or (logger_step(trainer) + 1) % every:
        return False
    accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches
    return not accumulating or is_last_batch(trainer, batch_idx)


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
