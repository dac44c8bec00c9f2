"""The monitor's state: saved at any line, small, and from DTensors."""

import io
import warnings

import pytest
import sklearn.metrics as sk
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

from lightmeter.callbacks import MetricMonitor
from tests.callbacks.toys import Echo, Resumable, loader, logged, monitor, rows, trainer, truth
from tests.interrupting import at_every_line

TRAIN = rows(48)


class Requeue(Callback):
    """As SLURM's requeue does, saves in the midst of a batch's end: here, at each line of it."""

    def __init__(self, batch):
        self.batch, self.saved = batch, {}

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        watch = trainer.callbacks[1]
        if batch_idx == self.batch and not trainer.current_epoch:
            self.tracing = at_every_line(lambda: self.save(trainer, watch))
            self.tracing.__enter__()

    def save(self, trainer, watch):
        if (state := repr(watch.state_dict())) not in self.saved:
            self.saved[state] = f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(self.saved[state])

    def on_train_batch_start(self, *_):
        if tracing := vars(self).pop("tracing", None):
            tracing.__exit__(None, None, None)

    on_train_epoch_end = on_train_batch_start


@pytest.mark.parametrize("batch", [2, 3, 5], ids=["plain", "logging point", "last"])
def test_a_checkpoint_from_any_line_resumes_exactly(batch):
    options = {"log_every_n_steps": 2, "max_epochs": 2}
    whole, requeue = trainer(monitor(), **options), Requeue(batch)
    whole.fit(Echo(), Resumable(TRAIN, 8))
    interrupted = trainer(requeue, monitor(), **options)
    interrupted.fit(Echo(), Resumable(TRAIN, 8))
    assert interrupted.logger.points == whole.logger.points
    assert requeue.saved
    for path in requeue.saved.values():
        run = trainer(monitor(), **options)
        run.fit(Echo(), Resumable(TRAIN, 8), ckpt_path=path)
        assert run.logger.points["train/f1"] == whole.logger.points["train/f1"]
        assert run.logger.values("train/loss") == approx([truth(*TRAIN)["loss"]] * 2)
        steps = run.logger.points["train/f1_step"]
        assert steps == whole.logger.points["train/f1_step"][-len(steps) :]


@pytest.mark.parametrize("every", [2, 50])
def test_masks_without_end_keep_checkpoints_small_and_values_close(every):
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(4, 8, 512, 300, generator=generator) < 0.3
    logits, sizes = torch.randn(masks.shape, generator=generator) + masks, []

    class Measure(ModelCheckpoint):
        def on_train_batch_end(self, trainer, *_):
            torch.save(trainer.callbacks[0].state_dict(), file := io.BytesIO())
            sizes.append(file.tell())

    def segment(model, outputs, batch, batch_idx):
        return outputs | {"preds": logits[batch_idx % 4], "targets": masks[batch_idx % 4]}

    watch = MetricMonitor(kind="binary", options={"from_logits": True})
    run = trainer(watch, Measure(save_top_k=0), log_every_n_steps=every)
    run.fit(Echo(segment), loader(rows(8), 1))
    assert 18e6 < max(sizes) < 32e6
    (value,), (bound,) = (run.logger.values(f"train/auroc{end}") for end in ("", "_error_bound"))
    assert abs(value - sk.roc_auc_score(masks.ravel(), logits.ravel())) < min(bound, 1e-5)
    assert "train/auroc_step_error_bound" not in run.logger.points


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def test_dtensors_work_if_each_rank_has_all_of_them(mesh):
    def spread(placement, cure=lambda tensor: tensor):
        def change(model, outputs, *_):
            loss = distribute_tensor(outputs["loss"].detach(), mesh, [Replicate()])
            preds = distribute_tensor(outputs["preds"], mesh, [placement])
            return outputs | {"loss": loss, "preds": cure(preds)}

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = trainer(monitor(), inference_mode=False)
            run.validate(Echo(change), loader(TRAIN), verbose=False)
        return logged(run.logger, "val")

    assert spread(Replicate()) == approx(truth(*TRAIN))
    with pytest.raises(ValueError, match=r"DTensor of shape \(8, 3\).*full_tensor"):
        spread(Shard(1))
    assert spread(Shard(1), lambda tensor: tensor.full_tensor()) == approx(truth(*TRAIN))
