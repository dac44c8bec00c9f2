"""`TensorBoardLogger`, read back with TensorBoard's own loader."""

import math
import tempfile
import threading
import uuid
from datetime import date
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.core.saving import load_hparams_from_yaml
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from lightmeter.loggers import TensorBoardLogger, files
from tests.loggers.support import Counter, accumulator, curve, eventually, line, trainer

TAGS = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)


@settings(max_examples=30)
@given(st.lists(st.dictionaries(TAGS, st.floats(width=32), min_size=1), max_size=4))
def test_any_point_is_readable_before_any_flush(steps):
    logger = TensorBoardLogger(tempfile.mkdtemp(dir="."))
    for step, values in enumerate(steps):
        logger.log_metrics(values, step)
    for key in {key for values in steps for key in values}:
        expected = [(step, values[key]) for step, values in enumerate(steps) if key in values]
        np.testing.assert_array_equal(curve(logger.log_dir, key), expected)
    logger.finalize("success")


def test_tensors_dicts_and_huge_values():
    logger = TensorBoardLogger(prefix="a")
    logger.log_metrics({"t": torch.tensor([2]), "huge": 1e300, "pair": {"x": 1.0}}, 3.0)
    logger.finalize("success")
    assert curve(logger.log_dir, "a-t") == [(3, 2)]
    assert curve(logger.log_dir, "a-huge") == [(3, math.inf)]
    assert curve(f"{logger.log_dir}/a-pair_x", "a-pair") == [(3, 1)]


def test_experiment_and_graph_share_the_event_file():
    class Drawing(Counter):
        def forward(self, inputs):
            return inputs * self.weight

        def on_train_epoch_end(self):
            self.logger.experiment.add_histogram("weight", self.weight, self.global_step)

    model, logger = (
        Drawing(),
        TensorBoardLogger(name=None, version="v", sub_dir="s", log_graph=True),
    )
    model.example_input_array = torch.ones(1)
    fit = trainer(logger)
    fit.fit(model)
    assert fit.log_dir == logger.experiment.log_dir == str(Path("logs/v/s").resolve())
    assert len(list(Path(logger.log_dir).glob("events.*"))) == 1
    assert [event.step for event in accumulator(logger.log_dir).Tensors("weight")] == [5, 10]
    assert accumulator(logger.log_dir).Graph().node


def test_hyperparameters_are_merged_and_need_no_placeholder():
    logger = TensorBoardLogger()
    logger.log_hyperparams({"lr": 0.1})
    logger.log_hyperparams({"net": {"act": "relu"}})
    trainer(logger).fit(Counter())
    events = accumulator(logger.log_dir)
    (content,) = events.PluginTagToContent("hparams").values()
    shown = parse_session_start_info_plugin_data(content).hparams
    assert (shown["lr"].number_value, shown["net/act"].string_value) == (0.1, "relu")
    assert "hp_metric" not in events.Tags()["tensors"]
    saved = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert saved == {"lr": 0.1, "net": {"act": "relu"}}


def test_placeholder_on_request():
    logger = TensorBoardLogger(default_hp_metric=True)
    logger.log_hyperparams({"lr": 0.1})
    logger.finalize("success")
    assert curve(logger.log_dir, "hp_metric") == [(0, -1)]


def test_named_version_is_added_to_and_purged_only_on_request():
    for steps, options in [([0, 1], {}), ([2, 3], {}), ([3], {"purge_step": 3})]:
        logger = TensorBoardLogger(version=7, **options)
        for step in steps:
            logger.log_metrics({"value": step}, step)
        logger.finalize("success")
    assert curve("logs/lightning_logs/version_7") == line(range(4))


class Bucket(MemoryFileSystem):
    """Like gcsfs, it cannot append, and its errors are no `OSError`."""

    protocol = "bucket"
    writers: ClassVar = []
    failures = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            self.writers.append(threading.current_thread())
            if len(self.writers) <= self.failures:
                raise RuntimeError("503")
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture
def bucket(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "writers", [])
    return f"bucket://{uuid.uuid4().hex}"


@pytest.mark.parametrize("failures", [0, 2])
def test_remote_storage_is_written_by_time_off_the_training_thread(failures, bucket, monkeypatch):
    monkeypatch.setattr(Bucket, "failures", failures)
    logger = TensorBoardLogger(bucket, flush_secs=0.2)
    for step in range(100):
        logger.log_metrics({"value": step}, step)
        logger.save()
    eventually(lambda: len(Bucket.writers) > failures)
    logger.log_hyperparams({"lr": 0.1})
    logger.log_metrics({"value": 100}, 100)
    logger.finalize("success")
    assert threading.current_thread() not in Bucket.writers
    assert len(Bucket.writers) < 20
    Bucket().get(logger.log_dir, "copy", recursive=True)
    assert curve("copy") == line(range(101))
    assert Path("copy/hparams.yaml").read_text() == "lr: 0.1\n"


def test_long_remote_log_goes_on_in_further_files(bucket, monkeypatch):
    monkeypatch.setattr(files, "_REMOTE_FILE_BYTES", 2000)
    logger = TensorBoardLogger(bucket, flush_secs=0.01)
    for step in range(600):
        logger.log_metrics({"value": step}, step)
    logger.finalize("success")
    Bucket().get(logger.log_dir, "copy", recursive=True)
    assert curve("copy") == line(range(600))
    assert max(file.stat().st_size for file in Path("copy").iterdir()) < 2100


def test_testing_an_earlier_checkpoint_hides_no_later_value():
    trainer(TensorBoardLogger()).fit(Counter())
    for step in (10, 5):
        trainer(TensorBoardLogger()).test(Counter(), ckpt_path=f"ckpt/step={step}.ckpt")
    folders = sorted(Path("logs/lightning_logs").iterdir())
    assert [curve(folder, "test/score") for folder in folders] == [[(10, 0.5)], [(5, 0.5)]]


def test_hparams_file_gives_the_same_values_back_or_none():
    hparams = {"id2label": {0: "cat", 1: "dog"}, "size": (3, 3), "lr": 1e-5, "name": "1e-5"}
    hparams |= {"act": torch.nn.ReLU, "edges": {("a", "b"): {1, 2}}, "day": date(2020, 1, 2)}
    logger = TensorBoardLogger()
    logger.log_hyperparams(hparams)
    logger.finalize("success")
    path = f"{logger.log_dir}/hparams.yaml"
    assert [*load_hparams_from_yaml(path, use_omegaconf=False).items()] == [*hparams.items()]

    logger.log_hyperparams({"weights": torch.ones(2)})
    logger.finalize("success")
    with pytest.raises(yaml.YAMLError, match="not-saved/Tensor"):
        load_hparams_from_yaml(path)
