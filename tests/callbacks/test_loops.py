"""The same exact values in every shape of training loop."""

import itertools

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.tuner import Tuner
from pytest import approx
from torch._dynamo.testing import CompileCounter

from lightmeter.callbacks import MetricMonitor
from tests.callbacks.toys import Echo, loader, logged, monitor, rows, trainer, truth

TRAIN, VAL = rows(80), rows(21, seed=1)


def first(count):
    return truth(TRAIN[0][:count], TRAIN[1][:count])


def test_accumulation_that_changes_mid_run():
    schedule = GradientAccumulationScheduler({0: 1, 1: 4})
    run = trainer(monitor(), schedule, max_epochs=2, log_every_n_steps=1)
    run.fit(Echo(), loader(TRAIN))
    assert run.logger.steps("train/loss_step") == list(range(13))
    assert logged(run.logger, "train", at=10, suffix="_step") == approx(first(32))
    assert logged(run.logger, "train", at=0) == approx(first(80)) == logged(run.logger, "train")


@pytest.mark.parametrize("order", [1, -1])
def test_accumulation_that_a_callback_changes_between_batches(order):
    class Change(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.accumulate_grad_batches = 3 - trainer.accumulate_grad_batches

    run = trainer(*[Change(), monitor()][::order])
    run.fit(Echo(), loader(TRAIN))
    assert logged(run.logger, "train") == approx(first(80))


def test_manual_optimisation_with_two_optimisers():
    class Manual(Echo):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            outputs = self.step(batch, batch_idx)
            self.manual_backward(outputs["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
            self.log("mine", 1.0)
            return outputs

        def configure_optimizers(self):
            return [Echo.configure_optimizers(self), Echo.configure_optimizers(self)]

    run = trainer(monitor(), log_every_n_steps=5)
    run.fit(Manual(), loader(TRAIN))
    assert run.logger.steps("train/f1_step") == run.logger.steps("mine") == [4, 9]
    assert logged(run.logger, "train") == approx(first(80))


def test_steps_that_return_none_are_left_out():
    run = trainer(monitor(), log_every_n_steps=1)
    run.fit(Echo(lambda model, outputs, _, at: outputs if at < 6 else None), loader(TRAIN))
    assert logged(run.logger, "train") == approx(first(48))
    assert run.logger.steps("train/loss_step") == list(range(6))


def test_a_sanity_check_or_a_last_epoch_of_skipped_steps_is_no_error():
    run = trainer(monitor(), max_steps=11, max_epochs=2, num_sanity_val_steps=1)
    with pytest.warns(UserWarning, match="returned None"):
        run.fit(
            Echo(lambda model, outputs, _, at: outputs if at else None), loader(TRAIN), loader(VAL)
        )
    assert (run.logger.values("train/support"), run.logger.values("val/support")) == ([72], [13])


def test_a_step_that_takes_two_batches():
    class Greedy(Echo):
        def training_step(self, dataloader_iter):
            (one, *_), (two, *_) = next(dataloader_iter), next(dataloader_iter)
            return self.step([torch.cat(pair) for pair in zip(one, two, strict=True)], 0)

    run = trainer(monitor(), max_epochs=2)
    run.fit(Greedy(), loader(TRAIN))
    assert (
        logged(run.logger, "train", at=0) == approx(first(80)) == logged(run.logger, "train", at=1)
    )


@pytest.mark.parametrize(
    ("options", "train_steps", "train_rows", "val_steps", "val_rows"),
    [
        ({"val_check_interval": 4}, [9], 80, [3, 7], 21),
        ({"check_val_every_n_epoch": 2, "max_epochs": 3}, [9, 19, 29], 80, [19], 21),
        ({"max_steps": 13, "max_epochs": 5}, [9, 12], 24, [9], 21),
        ({"overfit_batches": 2}, [1], 16, [1], 16),
        ({"limit_train_batches": 0.5, "limit_val_batches": 1}, [4], 40, [4], 8),
    ],
)
def test_trainer_limits(options, train_steps, train_rows, val_steps, val_rows):
    run = trainer(monitor(), **options)
    run.fit(Echo(), loader(TRAIN), loader(VAL))
    assert (run.logger.steps("train/f1"), run.logger.steps("val/f1")) == (train_steps, val_steps)
    assert logged(run.logger, "train") == approx(first(train_rows))
    assert logged(run.logger, "val") == approx(truth(VAL[0][:val_rows], VAL[1][:val_rows]))


def test_an_endless_iterable():
    run = trainer(monitor(), max_steps=25, val_check_interval=10, log_every_n_steps=10)
    run.fit(Echo(), itertools.cycle(loader(TRAIN)), loader(VAL))
    assert logged(run.logger, "train", suffix="_step") == approx(first(80))
    assert run.logger.values("train/support") == [200]
    assert run.logger.steps("val/f1") == [9, 19]


def test_fast_dev_run():
    run = trainer(monitor(), fast_dev_run=True)
    run.fit(Echo(), loader(TRAIN), loader(VAL))
    assert run.callback_metrics["train/loss"] == approx(first(8)["loss"])


def test_the_learning_rate_finder_leaves_no_trace():
    run, model = trainer(monitor(), log_every_n_steps=5), Echo()
    model.lr = 0.1
    Tuner(run).lr_find(model, loader(VAL), num_training=12, update_attr=False)
    run.fit(model, loader(TRAIN))
    assert run.logger.values("train/support") == [80]
    assert logged(run.logger, "train", at=0, suffix="_step") == approx(first(40))


def test_a_monitor_after_validation_sees_this_epochs_training_value():
    def worsening(model, outputs, *_):
        return outputs | {"loss": outputs["loss"] * 0 + model.current_epoch}

    keep = ModelCheckpoint(monitor="train/loss", save_top_k=2)
    run = trainer(keep, monitor(), max_epochs=4, check_val_every_n_epoch=2)
    run.fit(Echo(worsening), loader(TRAIN), loader(VAL))
    assert sorted(keep.best_k_models.values()) == [1, 3]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precision_and_deterministic_mode(precision):
    logits = (TRAIN[0] * 8 + 100).round()  # exact in every type, and saturated by a softmax
    run = trainer(monitor(), precision=precision, deterministic=True)
    try:
        run.fit(Echo(), loader((logits, TRAIN[1])))
    finally:
        torch.use_deterministic_algorithms(False)
    assert logged(run.logger, "train") == approx(truth(logits, TRAIN[1]), rel=1e-5)


def test_fp16_autocast_does_not_reach_the_metrics():
    run = trainer(MetricMonitor("cross_entropy", kind="multiclass", options={"from_logits": True}))
    with torch.autocast("cpu", torch.float16):
        (result,) = run.validate(Echo(), loader((TRAIN[0].half(), TRAIN[1])))
    assert result["val/cross_entropy"] == approx(truth(TRAIN[0].half(), TRAIN[1])["loss"])


@pytest.mark.parametrize("paths", [{}, {"preds": "module.net"}, {"preds": "module.net[:, :3]"}])
def test_compiling_adds_no_graph(paths):
    class Compiled(Echo):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Hardtanh(-99, 99)

        def training_step(self, batch, batch_idx):
            return self.step((self.net(batch[0]), batch[1]), 0)

    frames = []
    for callbacks in ([], [monitor(**paths)]):
        torch.compiler.reset()
        counter, run = CompileCounter(), trainer(*callbacks, max_epochs=2, log_every_n_steps=3)
        run.fit(torch.compile(Compiled(), backend=counter), loader(TRAIN))
        frames.append(counter.frame_count)
    assert frames[0] == frames[1] > 0
    assert logged(run.logger, "train") == approx(first(80))


@pytest.mark.parametrize(
    ("watcher", "options", "message"),
    [
        (lambda: ModelCheckpoint(monitor="val/accuracy"), {}, "Set mode='max'"),
        (
            lambda: ModelCheckpoint(monitor="val/loss", save_top_k=2),
            {"max_steps": 15},
            "With max_steps",
        ),
        (lambda: ModelCheckpoint(monitor="train/loss_step"), {}, "a multiple of log_every_n_steps"),
        (lambda: EarlyStopping("train/loss", mode="max"), {}, "Set mode='min'"),
        (
            lambda: ModelCheckpoint(monitor="val/loss", every_n_train_steps=5),
            {"val_check_interval": 5},
            "Remove its every_n_train_steps",
        ),
        (
            lambda: ModelCheckpoint(monitor="val/loss", save_on_train_epoch_end=True),
            {"check_val_every_n_epoch": 2},
            "Set save_on_train_epoch_end=False",
        ),
        (
            lambda: EarlyStopping("val/loss", check_on_train_epoch_end=True),
            {"check_val_every_n_epoch": 2},
            "Set check_on_train_epoch_end=False",
        ),
        (
            lambda: EarlyStopping("train/loss"),
            {"val_check_interval": 5},
            "Set check_on_train_epoch_end=True",
        ),
        (
            lambda: ModelCheckpoint(monitor="train/loss_step", every_n_train_steps=7),
            {"log_every_n_steps": 5},
            "a multiple of log_every_n_steps",
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_pairing_that_would_keep_the_wrong_weights_is_refused(watcher, options, message, order):
    run = trainer(*[watcher(), monitor()][::order], **options)
    with pytest.raises(ValueError, match=message):
        run.fit(Echo(), loader(TRAIN), loader(VAL))
    assert run.global_step <= 1


def test_validating_every_n_steps_keeps_the_best_steps_weights():
    def best_at_20(model, outputs, *_):
        return outputs | {"loss": outputs["loss"] * 0 + abs(model.global_step - 20)}

    keep = ModelCheckpoint(monitor="val/loss")
    run = trainer(keep, monitor(), max_epochs=3, val_check_interval=5)
    run.fit(Echo(best_at_20), loader(TRAIN), loader(VAL))
    assert torch.load(keep.best_model_path)["global_step"] == 20
