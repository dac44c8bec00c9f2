"""Projects that already exist, taking up lightmeter."""

import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from pytest import approx

from lightmeter.loggers import TensorBoardLogger
from tests import commands
from tests.callbacks.toys import Echo, loader, monitor, rows, truth
from tests.loggers.support import curve, history, runs_in

DATA = rows(30)
TEMPLATE_APP = """
import hydra
from lightning.pytorch import Trainer
from tests.callbacks.test_paths import DATA, Closed, loader

@hydra.main("configs", "train", version_base="1.3")
def main(cfg):
    def each(group):
        return [hydra.utils.instantiate(c) for c in group.values() if "_target_" in c]

    trainer = Trainer(max_epochs=1, callbacks=each(cfg.callbacks), logger=each(cfg.logger))
    trainer.fit(Closed(), loader(DATA), loader(DATA))

main()
"""


def test_a_hydra_app_with_its_own_groups_and_a_model_that_cannot_be_edited(store, client):
    files = {
        "train.py": TEMPLATE_APP,
        "configs/train.yaml": "defaults: [_self_, callbacks: default, logger: null]\r\n",
        "configs/callbacks/default.yaml": "summary: {_target_: not.There}",
        "configs/callbacks/multiclass.yaml": "mine: {_target_: not.There}",
        "configs/logger/mlflow.yaml": "mlflow: {_target_: not.There}",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    change = ["callbacks=lightmeter/multiclass", "logger=lightmeter/both"]
    change += ["callbacks.metrics.preds=module.net", "callbacks.metrics.targets=batch.1"]
    commands.run_warm("train.py", *change, MLFLOW_TRACKING_URI=store)
    (run,) = runs_in(client, "lightning_logs")
    for name in ("loss", "f1"):
        want = [(3, approx(truth(*DATA)[name]))]
        assert history(client, run.info.run_id, f"val/{name}") == want
        assert curve("logs/tensorboard/lightning_logs/version_0", f"train/{name}") == want


class WithData(Echo):
    def __init__(self):
        super().__init__()

    train_dataloader = val_dataloader = lambda self: loader(DATA)


def test_lightning_cli(monkeypatch):
    Path("config.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  logger:
    class_path: lightmeter.loggers.TensorBoardLogger
    init_args: {save_dir: board}
  callbacks:
    - class_path: lightmeter.callbacks.MetricMonitor
      init_args:
        kind: MultiClass
        classes: [a, b, c]
        all_keys: true
        metrics:
          - accuracy
          - class_path: lightmeter.metrics.CategoricalF1
            init_args: {eps: 1e-12, average: Macro}
    - class_path: lightmeter.callbacks.BestMetrics
      init_args: {monitor: val/accuracy}
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    values = LightningCLI(WithData).trainer.callback_metrics
    assert values["best/val/categorical_f1"] == approx(truth(*DATA)["f1"])
    assert curve("board/lightning_logs/version_0", "val/categorical_f1_by_class/b")


def test_code_that_imports_pytorch_lightning():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        change, step, configure_optimizers = None, Echo.step, Echo.configure_optimizers

        def training_step(self, batch, batch_idx):
            return self.step(batch, batch_idx)

    def fit(epochs, mode, **options):
        keep = pytorch_lightning.callbacks.ModelCheckpoint(monitor="train/f1", mode=mode)
        stop = pytorch_lightning.callbacks.EarlyStopping("train/loss")
        run = pytorch_lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            callbacks=[monitor(), keep, stop],
            logger=TensorBoardLogger("board"),
        )
        run.fit(Old(), loader(DATA), **options)
        return keep.best_model_path

    fit(2, "max", ckpt_path=fit(1, "max"))
    f1 = approx(truth(*DATA)["f1"])
    assert curve("board/lightning_logs/version_0", "train/f1") == [(3, f1), (7, f1)]
    with pytest.raises(ValueError, match="Set mode='max'"):
        fit(1, "min")
