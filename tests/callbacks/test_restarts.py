"""A resumed run reports what an uninterrupted one does."""

import math
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import MetricMonitor
from lightmeter.metrics import UnmatchedStateWarning
from tests.callbacks.toys import Echo, Resumable, loader, logged, monitor, rows, trainer, truth

TRAIN, VAL = rows(80), rows(80, seed=1)


class Crash(Exception):
    pass


class SaveAndCrash(Checkpoint):
    def __init__(self, hook, calls, path="stop.ckpt"):
        self.calls, self.path = calls, path
        setattr(self, hook, self.count)

    def count(self, trainer, *_, **__):
        self.calls -= 1
        if not self.calls:
            trainer.save_checkpoint(self.path)
            raise Crash


def crash(hook, calls, *callbacks, model=None, train=None, val=None, path="stop.ckpt", **options):
    run = trainer(*callbacks, SaveAndCrash(hook, calls, path), enable_checkpointing=True, **options)
    with pytest.raises(Crash):
        run.fit(model or Echo(), train or Resumable(TRAIN, 8), val)
    return run


@settings(max_examples=25)
@given(
    batch_size=st.integers(3, 13),
    accumulation=st.integers(1, 3),
    every=st.integers(1, 4),
    seed=st.integers(0, 99),
    data=st.data(),
)
def test_any_stop_gives_the_uninterrupted_values(batch_size, accumulation, every, seed, data):
    logits, labels = rows(60, seed)
    mask = torch.rand(60, generator=torch.Generator().manual_seed(seed)) < 0.7
    batches = math.ceil(60 / batch_size)
    stop = accumulation * data.draw(st.integers(1, (batches - 1) // accumulation))
    model = Echo(lambda model, outputs, batch, _: outputs | {"mask": batch[2]})
    options = {"accumulate_grad_batches": accumulation, "log_every_n_steps": every, "max_epochs": 2}

    def train():
        return Resumable((logits, labels, mask), batch_size)

    whole, after = trainer(monitor(), **options), trainer(monitor(), **options)
    whole.fit(model, train())
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/stop.ckpt"
        before = crash(
            "on_train_batch_end", stop, monitor(), model=model, train=train(), path=path, **options
        )
        after.fit(model, train(), ckpt_path=path)
    want = truth(logits[mask], labels[mask]) | {"loss": truth(logits, labels)["loss"]}
    assert logged(after.logger, "train", at=0) == approx(want) == logged(after.logger, "train")
    for key in ("train/f1_step", "train/loss_step", "train/f1"):
        assert before.logger.steps(key) + after.logger.steps(key) == whole.logger.steps(key)
        values = before.logger.values(key) + after.logger.values(key)
        assert values == approx(whole.logger.values(key), nan_ok=True)


def test_max_steps_then_more():
    keep = ModelCheckpoint(every_n_train_steps=4)
    trainer(monitor(), keep, max_steps=4).fit(Echo(), Resumable(TRAIN, 8))
    run = trainer(monitor())
    run.fit(Echo(), Resumable(TRAIN, 8), ckpt_path=keep.best_model_path)
    assert logged(run.logger, "train") == approx(truth(*TRAIN))


@pytest.mark.parametrize("epochs_done", [1, 2])
def test_a_stop_on_the_last_batch_neither_loses_nor_carries_over_an_epoch(epochs_done):
    before = crash("on_train_batch_end", 10 * epochs_done, monitor(), max_epochs=3)
    saved = torch.load("stop.ckpt")["callbacks"][monitor().state_key]
    assert saved["training"]["epoch"]["metrics"]["heads"] == {"": {}}
    after = trainer(monitor(), max_epochs=3)
    after.fit(Echo(), Resumable(TRAIN, 8), ckpt_path="stop.ckpt")
    assert set(before.logger.steps("train/f1") + after.logger.steps("train/f1")) == {9, 19, 29}
    assert set(after.logger.values("train/support")) == {80}


@pytest.mark.parametrize(
    ("hook", "calls"),
    [
        ("on_validation_batch_start", 8),
        ("on_validation_batch_end", 8),
        ("on_validation_end", 1),
        ("on_train_batch_end", 7),
    ],
)
def test_validation_after_a_restart_is_a_whole_pass(hook, calls):
    options = {"val_check_interval": 5, "max_epochs": 2}
    crash(hook, calls, monitor(), val=loader(VAL), **options)
    run = trainer(monitor(), **options)
    run.fit(Echo(), Resumable(TRAIN, 8), loader(VAL), ckpt_path="stop.ckpt")
    assert set(run.logger.values("val/support")) == {80}
    assert run.logger.values("train/support") == [80, 80]


@pytest.mark.parametrize("limit", [{"max_epochs": 20}, {"max_steps": 200, "max_epochs": -1}])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end"])
def test_early_stopping_keeps_its_patience(hook, limit):
    class CountValidations(Callback):
        count = 0

        def on_validation_end(self, *_):
            self.count += 1

    counter = CountValidations()

    def callbacks():
        return counter, EarlyStopping("val/loss", patience=4), monitor()

    crash(hook, 2, *callbacks(), train=loader(TRAIN), val=loader(VAL), **limit)
    trainer(*callbacks(), **limit).fit(Echo(), loader(TRAIN), loader(VAL), ckpt_path="stop.ckpt")
    assert counter.count == 5


def test_a_checkpoint_from_before_a_metric_was_added_or_removed():
    crash("on_train_batch_end", 4, monitor())
    run = trainer(MetricMonitor(["recall", "auroc"], kind="multiclass"), max_epochs=2)
    with pytest.warns(UnmatchedStateWarning, match="belong to 'auroc'.*gather hits"):
        run.fit(Echo(), Resumable(TRAIN, 8), ckpt_path="stop.ckpt")
    recall, auroc = run.logger.values("train/recall"), run.logger.values("train/auroc")
    assert recall[0] == recall[1]
    assert math.isnan(auroc[0])
    assert auroc[1] > 0.5


@pytest.mark.filterwarnings("error::lightmeter.metrics.UnmatchedStateWarning")
def test_testing_a_checkpoint_with_other_metrics_needs_no_warning():
    crash("on_train_batch_end", 4, monitor())
    run = trainer(MetricMonitor(["auroc"], kind="multiclass"))
    (result,) = run.test(Echo(), loader(VAL), ckpt_path="stop.ckpt", verbose=False)
    assert result["test/auroc"] > 0.5


def test_half_an_epoch_is_not_passed_off_as_a_whole_one():
    crash("on_train_batch_end", 4)
    run = trainer(monitor(), max_epochs=2)
    with pytest.warns(UserWarning, match="Epoch 0 has no training values"):
        run.fit(Echo(), Resumable(TRAIN, 8), ckpt_path="stop.ckpt")
    assert run.logger.points["train/support"] == [(19, 80)]
