"""Stores what this release writes: `python -m tests.stored.record NAME`. It replaces no file."""

import contextlib
import io
import lzma
import os
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch.callbacks import Checkpoint

from lightmeter.loggers import TensorBoardLogger
from lightmeter.metrics import Running
from tests.stored.subjects import SUBJECTS, batch_for, fed, fit, five_callbacks

FOLDER = Path(__file__).resolve().parent


class SaveMidEpoch(Checkpoint):
    def on_validation_end(self, trainer, pl_module):
        if trainer.global_step == 15:
            trainer.save_checkpoint("stop.ckpt")

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["lightmeter_runs"]["runs"]["tensorboard/0"]["root"] = "logs"  # no machine's path


def states():
    """The batch is stored too: NumPy does not promise the same random numbers for ever."""
    found, file = {}, io.BytesIO()
    for name, (build, *_) in SUBJECTS.items():
        batch = batch_for(name, seed=0)
        found[name] = batch, [fed(Running(build(), n), batch).state_dict() for n in (None, 2)]
    torch.save(found, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def checkpoint():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        logger = TensorBoardLogger("logs")
        fit(*five_callbacks(), SaveMidEpoch(), logger=logger, enable_checkpointing=True)
        return Path("stop.ckpt").read_bytes()


if __name__ == "__main__":
    for suffix, content in ((".states.xz", states()), (".ckpt.xz", checkpoint())):
        with lzma.open(FOLDER / (sys.argv[1] + suffix), "xb") as file:
            file.write(content)
