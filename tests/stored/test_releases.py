"""What each release stored still loads, and goes on to the uninterrupted value.

Never write one of these files again. For a new version or a new metric, add one with `record.py`.
"""

import functools
import io
import json
import lzma
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from pytest import approx

from lightmeter.callbacks import HealthMonitor, MetricMonitor
from lightmeter.loggers import TensorBoardLogger
from lightmeter.metrics import Running
from tests.callbacks.health.models import Net, X, Y, by_hand
from tests.callbacks.toys import Echo, Memory, Resumable, loader, rows, trainer
from tests.metrics.oracles import assert_same
from tests.stored.subjects import SUBJECTS, batch_for, fed, fit, five_callbacks, heads

FOLDER, TRAIN = Path(__file__).parent, rows(80)
STATES, CHECKPOINTS = (sorted(FOLDER.glob(f"*.{kind}.xz")) for kind in ("states", "ckpt"))

pytestmark = pytest.mark.filterwarnings("error::lightmeter.metrics.UnmatchedStateWarning")


@functools.cache
def stored(path):
    # The files have torch's older layout, which is smaller, and which `weights_only` now refuses.
    states = torch.load(io.BytesIO(lzma.decompress(path.read_bytes())), weights_only=False)
    torch.save(states, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def values(running):
    scores = running.scores().items()
    return {path: {"all": score.value, **score.by_group} for path, score in scores}


@pytest.mark.parametrize("name", sorted({*SUBJECTS}.union(*map(stored, STATES))))
def test_a_stored_state_goes_on(name):
    found = [stored(path)[name] for path in STATES if name in stored(path)]
    assert found, "Record this new subject."
    build, second = SUBJECTS[name][0], batch_for(name, seed=1)
    for first, states in found:
        for groups, state in zip((None, 2), states, strict=True):
            whole, resumed = Running(build(), groups), Running(build(), groups)
            resumed.load_state_dict(state)
            assert_same(values(resumed), values(fed(whole, first)))
            assert_same(values(fed(resumed, second)), values(fed(whole, second)))


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.name)
def test_a_checkpoint_of_all_five_callbacks_goes_on(path):
    Path("stop.ckpt").write_bytes(lzma.decompress(path.read_bytes()))
    before, after = five_callbacks(), five_callbacks()
    whole = fit(*before).logger.points
    resumed = fit(*after, ckpt_path="stop.ckpt", logger=[Memory(), TensorBoardLogger("logs")])
    points = resumed.logger.points
    assert {"train/real/rmse", "train/is_two/auroc_step", "best/epoch"} <= points.keys()
    # These two did not store the training values of an epoch that was best before its end.
    lacking = "best/train/" if path.name.startswith(("running_2", "running_3")) else ()
    for key in (key for key in whole if not key.startswith(lacking)):
        later = {step: value for step, value in whole[key] if step >= 15}
        assert {step: dict(points[key])[step] for step in later} == approx(later, nan_ok=True), key
    best = {key: value for key, value in before[1].values.items() if not key.startswith(lacking)}
    best.pop("best/val/is_two/tuned/threshold")  # which those releases did not keep
    assert {key: after[1].values[key] for key in best} == approx(best)
    # MLflow shows the highest step, and their best values stand at those of their epochs.
    assert (points["best/epoch"][0][0] >= 15) == (not path.name.startswith("summaries"))
    (got,), (want,) = after[3].findings("fit"), before[3].findings("fit")
    assert got["about"] == want["about"] == "Epoch 0, after 5 steps."


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.name)
def test_a_checkpoint_brings_its_threshold_and_its_step_to_the_test(path):
    Path("stop.ckpt").write_bytes(lzma.decompress(path.read_bytes()))
    uninterrupted = fit(*five_callbacks()).logger.points["val/is_two/tuned/threshold"]
    run = trainer(*five_callbacks(), logger=[Memory(), TensorBoardLogger("logs")])
    run.test(Echo(heads), loader(TRAIN), ckpt_path="stop.ckpt", verbose=False)
    assert run.logger.points["test/is_two/tuned/threshold"] == [approx(uninterrupted[2])]


def stored_monitor():
    """One metric for each family of statistic."""
    names = ["accuracy", "f1", "auroc", "cross_entropy", "ece", "confusion_matrix"]
    return MetricMonitor(
        heads={
            "class": names,
            "is_two": ["f1", "auroc", "soft_binary_recall"],
            "real": ["r2", "spearman", "mae"],
        },
        kind={"class": "multiclass", "is_two": "binary", "real": "regression"},
        options={"from_logits": True},
    )


def three_heads(model, outputs, batch, batch_idx):
    logits, labels = batch
    preds = {"class": logits, "is_two": logits[:, 2], "real": logits[:, 2]}
    return outputs | {
        "preds": preds,
        "targets": {"class": labels, "is_two": labels == 2, "real": labels},
    }


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_still_resumes(version):
    """Each file was saved after 4 batches of this very run."""
    stored = FOLDER / f"version_{version}.ckpt"
    whole, resumed = trainer(stored_monitor()), trainer(stored_monitor())
    whole.fit(Echo(three_heads), Resumable(TRAIN, 8))
    resumed.fit(Echo(three_heads), Resumable(TRAIN, 8), ckpt_path=stored)
    assert len(whole.callback_metrics) == 12
    torch.testing.assert_close(resumed.callback_metrics, whole.callback_metrics)


def test_a_health_monitors_stored_state_goes_on(caplog):
    """It was saved after 6 batches, the last of which had an infinite loss."""
    watcher, state = HealthMonitor(), json.loads((FOLDER / "health_1.json").read_text())
    load = LambdaCallback(on_fit_start=lambda *_: watcher.load_state_dict(state))
    (run := trainer(watcher, load, log_every_n_steps=1)).fit(Net(), loader((X[48:56], Y[48:56])))
    assert run.logger.values("health/nonfinite_steps") == [1]
    both = by_hand(slice(32, 40)), by_hand(slice(48, 56))
    assert run.logger.values("health/grad_norm") == [approx(sum(both) / 2)]
    assert "first non-finite at step 5" in caplog.text
