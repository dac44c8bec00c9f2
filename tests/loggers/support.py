"""A model that logs its step, ways to run it, and readers for both trackers."""

import os
import subprocess
import sys
import time

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightmeter.callbacks.run_keeper import RunKeeper
from tests import warm
from tests.commands import PYTHONPATH


class Counter(LightningModule):
    """Logs `value = global_step + offset`, in epochs of 5 steps, and may fail at a step."""

    def __init__(self, offset=0.0, fail_at=None, error=RuntimeError, workers=0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.offset, self.fail_at, self.error, self.workers = offset, fail_at, error, workers

    def training_step(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            self.fail()
        self.log("value", self.global_step + self.offset)
        return self.weight.sum()

    def fail(self):
        raise self.error

    def validation_step(self, batch, batch_idx):
        self.log("val/score", float(self.current_epoch), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.log("test/score", 0.5, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        forking = "fork" if self.workers else None  # Such workers inherit the logger's files.
        return DataLoader(range(5), num_workers=self.workers, multiprocessing_context=forking)

    def val_dataloader(self):
        return DataLoader(range(2))

    test_dataloader = val_dataloader


def trainer(loggers, epochs=2, callbacks=None, **options):
    """By default, keeps a checkpoint `ckpt/step=N.ckpt` of every epoch."""
    if callbacks is None:
        callbacks = [RunKeeper(), ModelCheckpoint("ckpt", "{step}", save_top_k=-1)]
    return Trainer(
        logger=loggers,
        callbacks=callbacks,
        max_epochs=epochs,
        accelerator="cpu",
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def start_script(code, anew=False, **options):
    """Python in a process of its own, which can import these tests.

    It has torch and Lightning loaded already, unless it starts `anew`.
    """
    env = os.environ | {"PYTHONPATH": PYTHONPATH} | options.pop("env", {})
    if not anew:
        return warm.Process(["-c", code], env, **options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=env, **pipes, **options)


def senders_of(pid):
    children = [child for child in psutil.Process(pid).children() if is_alive(child)]
    return [child for child in children if "lightmeter.loggers.mlflow.sender" in child.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def runs_in(client, experiment):
    """Oldest first."""
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id])[::-1] if found else []


def history(client, run_id, key="value"):
    """The (step, value) pairs in MLflow."""
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))


def accumulator(log_dir):
    """The reader that TensorBoard itself uses."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(log_dir), size_guidance={"tensors": 0}).Reload()


def curve(log_dir, key="value"):
    """The (step, value) pairs in TensorBoard."""
    points = accumulator(log_dir).Tensors(key)
    return [(point.step, point.tensor_proto.float_val[0]) for point in points]


def line(steps, offset=0):
    """What `Counter` logs."""
    return [(step, step + offset) for step in steps]
