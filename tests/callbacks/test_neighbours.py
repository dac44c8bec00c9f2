"""Beside the module's own keys, and beside other callbacks in any order."""

import itertools
import math
from datetime import timedelta

import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback, callbacks
from pytest import approx

from lightmeter.app import summary
from lightmeter.callbacks import BestMetrics, MetricMonitor, ThresholdTuner
from lightmeter.metrics.kernels import arrays
from tests.callbacks.toys import Echo, loader, logged, monitor, rows, trainer, truth

DATA = rows(56)
RIGHT = truth(*DATA)


class Meddles(Callback):
    """Changes the accumulation, runs the model and saves it, as each batch ends."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        model.net(batch[0])
        trainer.save_checkpoint("any.ckpt")
        trainer.accumulate_grad_batches = 1 + batch_idx % 3
        trainer.should_stop = trainer.current_epoch == 2 and batch_idx == 3


class Normalises(Echo):
    def __init__(self):
        super().__init__()
        self.norm, self.net = torch.nn.BatchNorm1d(3), torch.nn.Identity()

    def step(self, batch, batch_idx):
        self.norm(batch[0])
        self.log("theirs", 1.0)
        outputs = super().step((self.net(batch[0]), batch[1]), batch_idx)
        return {"loss": outputs["loss"], "preds": batch[0][:, 0], "targets": batch[1] == 0}


def test_the_order_of_callbacks_changes_no_point():
    makers = [
        lambda: MetricMonitor(["f1"], kind="binary", options={"from_logits": True}),
        lambda: monitor(prefix="path", preds="module.net", targets="batch.1"),
        lambda: BestMetrics("path/val/f1"),
        Meddles,
    ]
    found = []
    for at, order in enumerate(itertools.permutations(makers)):
        listed = [make() for make in order]
        others = (
            ThresholdTuner(),
            callbacks.EarlyStopping("val/loss"),
            callbacks.LearningRateMonitor(),
        )
        for number, other in enumerate(others):
            listed.insert((at + number) % len(listed), other)
        (run := trainer(*listed, max_epochs=5, log_every_n_steps=3)).fit(
            Normalises(), loader(DATA), loader(DATA)
        )
        found.append(run.logger.points)
    assert found == [found[0]] * 24
    assert logged(run.logger, "path/train", at=1) == approx(RIGHT)
    assert run.logger.steps("train/loss_step")[-1] == run.logger.steps("train/loss")[-1]


@pytest.mark.parametrize("order", [1, -1])
def test_the_loss_in_the_batch_norm_epoch_of_weight_averaging(order):
    listed = [
        monitor(preds="batch.0", targets="batch.1"),
        callbacks.StochasticWeightAveraging(0.1, 1),
    ]
    (run := trainer(*listed[::order], max_epochs=2, accumulate_grad_batches=2)).fit(
        Normalises(), loader(DATA)
    )
    assert run.logger.values("train/loss") == approx([RIGHT["loss"]] * 3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("validation", [None, loader(DATA)])
def test_the_step_at_which_a_run_is_stopped_is_logged(order, validation):
    class Stops(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 5

    run = trainer(
        *[Stops(), monitor(preds="batch.0", targets="batch.1")][::order], log_every_n_steps=3
    )
    run.fit(Normalises(), loader(DATA), validation)
    assert run.logger.steps("train/f1_step") == run.logger.steps("theirs")[:2] == [2, 4]
    assert logged(run.logger, "train", suffix="_step") == approx(
        truth(DATA[0][24:40], DATA[1][24:40])
    )


def test_without_predictions_a_loss_counts_for_the_batchs_rows():
    def step(model, outputs, batch, batch_idx):
        return {"loss": [1.0, 100.0][batch_idx], "preds": None, "targets": None}

    assert trainer(monitor()).test(Echo(step), loader(rows(33), 32))[0]["test/loss"] == 4


@pytest.mark.parametrize("in_numpy", [True, False])
@pytest.mark.parametrize(
    "drop",
    [
        lambda y, off: {"targets": y.masked_fill(off, -100)},
        lambda y, off: {"targets": y, "mask": ~off},
        lambda y, off: {
            "targets": y.masked_fill(off & (y == 0), -100),
            "sample_weight": ~off | (y == 0),
        },
        lambda y, off: {"targets": y},
    ],
    ids=["ignored", "masked", "both", "neither"],
)
def test_a_nan_loss_is_left_out_only_if_its_batch_is_wholly_masked(
    drop, in_numpy, monkeypatch, request
):
    def step(model, outputs, batch, batch_idx):
        off = torch.full((8,), batch_idx == 6)
        loss = outputs["loss"] * (math.nan if batch_idx == 6 else 1)
        return outputs | {"loss": loss} | drop(batch[1], off)

    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", in_numpy)
    (result,) = trainer(monitor(options={"mask_target": -100})).test(Echo(step), loader(DATA))
    want = math.nan if "neither" in request.node.name else truth(DATA[0][:48], DATA[1][:48])["loss"]
    assert result["test/loss"] == approx(want, nan_ok=True)


class Template(Echo):
    """Logs its own loss and F1 in every stage, and does best in the third of four epochs."""

    def step(self, batch, batch_idx):
        stage = "train" if self.training else "test" if self.trainer.testing else "val"
        for name, value in ("loss", abs(self.current_epoch - 2)), ("f1", 60 + self.current_epoch):
            self.log(f"{stage}/{name}", float(value), on_step=False, on_epoch=True)
        return super().step(batch, batch_idx)


def test_our_value_of_a_key_that_the_module_logs_moves_aside_with_its_family(recwarn, capsys):
    run = trainer(monitor(intervals=0.9, all_keys=True), BestMetrics(), max_epochs=4)
    run.fit(model := Template(), loader(DATA), loader(DATA))
    fitted, logger = dict(run.callback_metrics), run.logger
    (result,) = run.test(model, loader(DATA), verbose=False)
    assert (result["test/f1"], result["lightmeter/test/f1"]) == approx((64, RIGHT["f1"]))
    for stage in ("train", "val"):
        assert logger.values(f"{stage}/f1") == [60, 61, 62, 63]
        assert logger.values(f"lightmeter/{stage}/f1") == approx([RIGHT["f1"]] * 4)
        assert len(logger.values(f"lightmeter/{stage}/f1_by_class/0")) == 4
        assert logger.values(f"best/{stage}/loss") == [2, 1, 0]
        assert logger.values(f"best/{stage}/f1") == [60, 61, 62]
        assert logger.values(f"best/lightmeter/{stage}/f1") == approx([RIGHT["f1"]])
        assert fitted[f"lightmeter/{stage}/f1"] == approx(RIGHT["f1"])
    assert {"lightmeter/test/f1_ci_low", "test/accuracy_ci_low"} <= logger.points.keys()
    strays = ("test/f1_", "val/f1_", "train/f1_by", "lightmeter/val/loss", "lightmeter/val/acc")
    assert not [key for key in logger.points if key.startswith(strays)]
    assert sum("logs" in str(w.message) and "itself" in str(w.message) for w in recwarn) == 1
    summary.show(run, fitted)
    printed = {
        line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()
    }
    assert " to " in printed["lightmeter/f1"]
    assert " to " not in printed["f1"]


def test_a_best_in_the_middle_of_an_epoch_gets_that_epochs_training_values():
    def step(model, outputs, *_):
        return outputs | {
            "loss": outputs["loss"] * 0
            + (model.current_epoch if model.training else abs(model.global_step - 10))
        }

    run = trainer(best := BestMetrics(), monitor(all_keys=True), max_epochs=3, val_check_interval=3)
    run.fit(Echo(step), loader(DATA), loader(DATA))
    assert (best.values["best/epoch"], run.logger.values("best/train/loss")) == (1, [0, 1])


class Detection(torchmetrics.Metric):
    """Gives what `MeanAveragePrecision` does."""

    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("rows", torch.tensor(0), "sum")

    def update(self, preds, targets):
        self.rows += len(preds)

    def compute(self):
        by_class = {"map_per_class": torch.tensor([0.25, 0.75]), "classes": torch.tensor([1, 3])}
        return {"map": self.rows / 112, "mar_100_per_class": torch.tensor(-1.0), **by_class}


@pytest.mark.parametrize(("classes", "names"), [(None, "13"), (list("abcd"), "bd")])
def test_the_keys_of_a_member_that_gives_a_dict(classes, names):
    def watch():
        return MetricMonitor({"det": Detection()}, classes=classes)

    with pytest.raises(ValueError, match="Set mode='max'"):
        trainer(watch(), callbacks.ModelCheckpoint(monitor="val/det/map")).fit(
            Echo(), loader(DATA), loader(DATA)
        )
    (run := trainer(watch(), best := BestMetrics("val/det/map"))).fit(
        Echo(), loader(DATA), loader(DATA)
    )
    found = {k: v[0][1] for k, v in run.logger.points.items() if k.startswith("val/det/")}
    by_class = {f"val/det/map_per_class/{n}": v for n, v in zip(names, (0.25, 0.75), strict=True)}
    assert (found, best.score) == ({"val/det/map": 0.5, **by_class}, 0.5)


class Attacked(Echo):
    def on_validation_epoch_end(self):
        self.log("val/attacker/accuracy", abs(self.current_epoch - 1.0))


def test_a_key_of_the_modules_is_not_taken_for_a_loaders():
    keep = callbacks.ModelCheckpoint(monitor="val/attacker/accuracy", mode="min")
    best = BestMetrics("val/attacker/accuracy", "min")
    trainer(monitor(), keep, best, max_epochs=3).fit(Attacked(), loader(DATA), loader(DATA))
    assert (keep.best_model_score, best.values["best/epoch"]) == (0, 1)
    with pytest.raises(ValueError, match="the module's own, set mode"):
        trainer(monitor(), BestMetrics("val/attacker/accuracy")).fit(
            Attacked(), loader(DATA), loader(DATA)
        )


@pytest.mark.parametrize("make", [callbacks.EarlyStopping, BestMetrics])
def test_a_key_of_a_loaders_is_still_guarded(make):
    loaders = {"clean": loader(DATA), "noisy": loader(DATA)}
    run = trainer(monitor(), make("val/noisy/f1", mode="min"), num_sanity_val_steps=1)
    with pytest.raises(ValueError, match=r"Set mode='max'|best at its max"):
        run.fit(Echo(), loader(DATA), loaders)
    assert run.global_step == 0


def test_validating_by_the_clock():
    try:
        run = trainer(
            monitor(),
            keep := callbacks.ModelCheckpoint(monitor="val/loss"),
            val_check_interval=timedelta(0),
        )
    except TypeError:
        pytest.skip("This Lightning takes no time as an interval.")
    run.fit(Echo(), loader(DATA), loader(DATA))
    assert keep.best_model_score == approx(RIGHT["loss"])


@pytest.mark.parametrize("shift", [-1, 0.5])
def test_a_shift_backwards_is_refused(shift):
    with pytest.raises(ValueError, match="counts ahead"):
        monitor(shift=shift)


def test_a_torchmetrics_value_for_each_class_gets_their_names():
    watch = MetricMonitor(
        {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average=None)}, classes="a, b, c"
    )
    (result,) = trainer(watch).test(Echo(), loader(DATA))
    assert sum(result[f"test/f1/{name}"] for name in "abc") / 3 == approx(RIGHT["f1"])
