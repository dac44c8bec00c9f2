import math

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import BestMetrics
from tests.callbacks.toys import Echo, loader, monitor, rows, trainer, truth

DATA = rows(24)


def scripted(losses):
    """A model whose loss in each epoch is given. Its sanity check is perfect."""

    def change(model, outputs, *_):
        loss = 0 if model.trainer.sanity_checking else losses[model.current_epoch]
        return outputs | {"loss": outputs["loss"] * 0 + loss}

    return Echo(change)


@pytest.mark.parametrize("order", [1, -1])
def test_every_value_is_the_best_epochs_and_nan_is_never_best(order):
    callbacks = [BestMetrics(), monitor(), monitor(prefix="ema")][::order]
    run = trainer(*callbacks, max_epochs=4, num_sanity_val_steps=1)
    run.fit(scripted([math.nan, 3, 2, 5]), loader(DATA), loader(DATA))
    assert run.logger.points["best/epoch"] == [(0, 1), (0, 2)]
    assert run.callback_metrics["best/train/loss"] == run.callback_metrics["best/val/loss"] == 2
    assert not [key for key in run.logger.points if key.startswith("best/") and "train/" in key]
    assert run.logger.values("best/ema/val/f1")[-1] == approx(truth(*DATA)["f1"])


def test_the_direction_comes_from_the_metric():
    def worse_later(model, outputs, *_):
        return outputs | {"targets": (outputs["targets"] + model.current_epoch) % 3}

    best = BestMetrics("val/accuracy")
    trainer(best, monitor(), max_epochs=2).fit(Echo(worse_later), loader(DATA), loader(DATA))
    assert (best.values["best/epoch"], best.score) == (0, approx(truth(*DATA)["accuracy"]))


def test_the_best_survives_a_resume():
    keep, model = ModelCheckpoint(), scripted([1, 2, 3])
    trainer(BestMetrics(), monitor(), keep, max_epochs=2).fit(model, loader(DATA), loader(DATA))
    run = trainer(BestMetrics(), monitor(), max_epochs=3)
    run.fit(model, loader(DATA), loader(DATA), ckpt_path=keep.best_model_path)
    assert (run.logger.points["best/epoch"], run.logger.values("best/val/loss")) == ([(0, 0)], [1])


def test_a_training_key_and_a_key_of_the_modules():
    class Own(Echo):
        def on_validation_epoch_end(self):
            self.log("mine", -abs(self.current_epoch - 1.0))

    by_own, by_train = BestMetrics("mine", mode="MAX"), BestMetrics("train/loss")
    trainer(by_own, monitor(), max_epochs=3).fit(Own(), loader(DATA), loader(DATA))
    trainer(by_train, monitor(), max_epochs=3).fit(scripted([2, 1, 3]), loader(DATA))
    assert by_own.values["best/epoch"] == by_train.values["best/epoch"] == 1


@pytest.mark.parametrize(("key", "mode"), [("train/loss", None), ("mine", "min")])
def test_a_training_key_that_the_module_logs(key, mode):
    def own(model, outputs, *_):
        if model.training:
            model.log(key, [5.0, 1, 3, 4][model.current_epoch], on_step=False, on_epoch=True)
        return outputs

    run = trainer(BestMetrics(key, mode), monitor(), max_epochs=4)
    run.fit(Echo(own), loader(DATA), loader(DATA))
    assert run.logger.points[f"best/{key}"] == [(0, 5), (0, 1)]


def test_a_validation_key_without_validation_is_an_error():
    with pytest.raises(ValueError, match="finds no value of 'val/loss'"):
        trainer(BestMetrics(), monitor()).fit(Echo(), loader(DATA))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([BestMetrics()], "needs a MetricMonitor"),
        ([BestMetrics("val/acuracy"), monitor()], "Did you mean 'val/accuracy'"),
        ([BestMetrics("val/f1", mode="min"), monitor()], "best at its max"),
        ([BestMetrics("test/f1"), monitor()], "needs a val or train epoch key"),
        ([BestMetrics("mine", mode="min"), monitor()], "finds no value of 'mine'"),
    ],
)
def test_wrong_set_ups(callbacks, message):
    with pytest.raises(ValueError, match=message):
        trainer(*callbacks).fit(Echo(), loader(DATA), loader(DATA))


def test_values_that_the_module_logs_late_or_by_step_are_the_best_epochs():
    class Late(Echo):
        def training_step(self, batch, batch_idx):
            outputs = self.step(batch, batch_idx)
            self.log("train/loss", float(batch_idx))
            self.log("train/own", self.current_epoch + 0.5, on_step=False, on_epoch=True)
            return outputs

        def on_train_epoch_end(self):
            self.log("val/late", float(self.current_epoch))

    run = trainer(monitor(all_keys=True), BestMetrics(), max_epochs=3)
    run.fit(Late(scripted([3, 1, 2]).change), loader(DATA), loader(DATA))
    assert run.logger.values("best/val/late") == [0, 1]
    assert run.logger.values("best/train/own") == [0.5, 1.5]
    assert run.logger.values("best/train/loss") == [3, 1]
