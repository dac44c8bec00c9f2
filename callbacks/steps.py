"""Where a run stands, on the axis that Lightning gives its loggers."""

from lightning.pytorch import Trainer


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning would attach to a `self.log` value right now.

    `global_step` will not do: it counts every optimiser's steps, and is one ahead at batch end.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped
