"""`TensorBoardLogger`, read back with TensorBoard's own loader."""

import math
import tempfile
import threading
from pathlib import Path

import fsspec
import numpy as np
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from lightmeter.loggers import TensorBoardLogger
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


def test_remote_storage_is_written_by_time_off_the_training_thread():
    writers = []

    class Remote(MemoryFileSystem):
        protocol = "remote"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("remote://"))

        def _open(self, path, mode="rb", **options):
            if mode == "ab":
                writers.append(threading.current_thread())
            return super()._open(path, mode, **options)

    fsspec.register_implementation("remote", Remote, clobber=True)
    logger = TensorBoardLogger("remote://bucket", flush_secs=0.2)
    for step in range(100):
        logger.log_metrics({"value": step}, step)
        logger.save()
    eventually(lambda: writers)
    assert threading.current_thread() not in writers
    logger.log_metrics({"value": 100}, 100)
    logger.finalize("success")
    Remote().get(logger.log_dir, "copy", recursive=True)
    assert curve("copy") == line(range(101))
    assert len(writers) < 20
