"""The monitor's keys and values, in a real Trainer."""

import copy
import math

import pytest
import sklearn.metrics as sk
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from pytest import approx
from torchmetrics.classification import MulticlassF1Score

from lightmeter import metrics as m
from lightmeter.callbacks import MetricMonitor
from lightmeter.metrics.kernels import arrays
from tests.callbacks.toys import Echo, loader, logged, monitor, rows, trainer, truth

TRAIN, VAL = rows(50), rows(21, seed=1)


@pytest.mark.parametrize("in_numpy", [True, False])
def test_step_and_epoch_values_line_up_with_self_log(in_numpy, monkeypatch):
    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", in_numpy)

    def also_log(model, outputs, *_):
        model.log("mine" if model.training else "my_val", 1.0)
        return outputs

    fit = trainer(monitor(), max_epochs=2, log_every_n_steps=3, num_sanity_val_steps=2)
    fit.fit(Echo(also_log), loader(TRAIN), loader(VAL))
    log = fit.logger
    assert log.steps("train/f1_step") == log.steps("mine") == [2, 5, 8, 11]
    assert log.steps("train/f1") == log.steps("val/f1") == log.steps("my_val") == [6, 13]
    assert logged(log, "train") == approx(truth(*TRAIN))
    assert logged(log, "val") == approx(truth(*VAL))
    across_epochs = [*range(48, 50), *range(16)]
    window = truth(TRAIN[0][across_epochs], TRAIN[1][across_epochs])
    assert logged(log, "train", at=2, suffix="_step") == approx(window)
    assert log.values("val/support") == [21, 21]


def test_validate_fit_and_test_in_any_order_return_and_log_once():
    run, model = trainer(monitor(all_keys=True)), Echo()
    for _ in range(2):
        assert run.test(model, loader(VAL), verbose=False) == [
            approx({f"test/{name}": value for name, value in truth(*VAL).items()})
        ]
        assert run.validate(model, loader(TRAIN), verbose=False)[0]["val/f1"] == approx(
            truth(*TRAIN)["f1"]
        )
        run.fit(model, loader(TRAIN))
    assert len(run.logger.points["test/f1"]) == len(run.logger.points["val/f1_by_class/0"]) == 2
    assert not vars(model).keys() & {"on_test_epoch_end", "on_train_epoch_end"}


@pytest.mark.parametrize("names", [["0", "1"], ["clean", "noisy"]])
def test_each_dataloader_has_its_own_values(names):
    labels = torch.arange(6) % 3
    loaders = [loader((torch.eye(3)[(labels + off) % 3], labels)) for off in (0, 1)]
    run = trainer(monitor())
    run.validate(Echo(), loaders if names[0] == "0" else dict(zip(names, loaders, strict=True)))
    assert [run.logger.values(f"val/{name}/accuracy") for name in names] == [[1], [0]]
    assert "val/accuracy" not in run.logger.points


def test_dataloaders_read_side_by_side_are_one_stream():
    class Paired(Echo):
        def validation_step(self, batch, batch_idx):
            return self.step(batch["a"], batch_idx)

    both = CombinedLoader({"a": loader(VAL), "b": loader(VAL)}, "min_size")
    assert trainer(monitor()).validate(Paired(), both)[0]["val/f1"] == approx(truth(*VAL)["f1"])


def test_heads_masks_groups_tasks_and_class_names():
    def two_heads(model, outputs, batch, batch_idx):
        logits, labels, group = batch
        real = torch.column_stack([labels, torch.full_like(labels, math.nan, dtype=torch.float)])
        return {
            "preds": {"kind": logits, "size": logits[:, :2]},
            "targets": {"kind": labels, "size": real},
            "mask": {"size": labels > 0},
            "groups": group,
        }

    logits, labels = VAL
    group = torch.arange(21) % 2
    watch = MetricMonitor(
        heads={"kind": [m.CategoricalF1()], "size": {"error": m.MAE(tasks=["a", "b"])}},
        classes={"kind": ["кот", "dog", "01"]},
        all_keys=True,
        groups=["north", "south"],
    )
    run = trainer(watch)
    (result,) = run.test(Echo(two_heads), loader((*VAL, group)))
    last = {key: points[-1][1] for key, points in run.logger.points.items()}
    assert list(result) == ["test/kind/categorical_f1", "test/size/error"]
    by_class = sk.f1_score(labels, logits.argmax(1), average=None)
    assert last["test/kind/categorical_f1_by_class/кот"] == approx(by_class[0])
    by_group = [truth(logits[group == g], labels[group == g])["f1"] for g in (0, 1)]
    assert last["test/kind/categorical_f1_by_group/south"] == approx(by_group[1])
    assert last["test/kind/categorical_f1_worst_group"] == approx(min(by_group))
    assert last["test/kind/support_by_group/south"] == 10
    error = (logits[:, 0] - labels)[labels > 0].abs().mean().item()
    assert last["test/size/error"] == approx(error) == last["test/size/error_by_task/a"]
    assert math.isnan(last["test/size/error_by_task/b"])
    assert (last["test/size/error_scored_tasks"], last["test/size/support_by_task/b"]) == (1, 0)


@pytest.mark.parametrize("in_numpy", [True, False])
def test_the_loss_is_weighted_by_the_batch_size_that_the_step_returns(in_numpy, monkeypatch):
    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", in_numpy)

    def tokens(model, outputs, batch, batch_idx):
        loss, count = [(3.0, 1), (6.0, torch.tensor(3)), (math.nan, 0)][batch_idx]
        return outputs | {"loss": torch.tensor(loss), "batch_size": count}

    assert trainer(monitor()).validate(Echo(tokens), loader(VAL))[0]["val/loss"] == 21 / 4


@pytest.mark.parametrize("mean", [[10.0, 0.0], "module.mean"])
def test_values_are_in_the_targets_own_units(mean):
    model = Echo(lambda model, outputs, batch, _: {"preds": batch[2] + 0.1, "targets": batch[2]})
    model.mean = torch.tensor([10.0, 0.0])
    options = {"target_mean": mean, "target_scale": [50, 2], "scaled_stages": "Validation"}
    run = trainer(MetricMonitor([m.MAE(tasks=2), m.MAPE(tasks=2)], **options))
    data = loader((*VAL, torch.ones(21, 2)))
    run.validate(model, data)
    assert run.logger.values("val/mae_by_task/0") == approx([5])
    assert run.logger.values("val/mape_by_task/0") == approx([5 / 60])
    assert run.test(model, data)[0]["test/mae"] == approx(0.1)


def test_a_torchmetrics_object_has_its_own_state_per_stage():
    run = trainer(MetricMonitor({"f1": MulticlassF1Score(3)}), max_epochs=2, log_every_n_steps=2)
    run.fit(Echo(), loader(TRAIN), loader(VAL))
    assert run.logger.values("train/f1") == approx([truth(*TRAIN)["f1"]] * 2)
    assert run.logger.values("val/f1") == approx([truth(*VAL)["f1"]] * 2)


def test_callbacks_schedulers_and_the_progress_bar_read_the_keys():
    class Plateau(Echo):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val/f1"}]

    stop, keep = (
        EarlyStopping("val/f1", mode="max", patience=2),
        ModelCheckpoint(monitor="train/loss"),
    )
    watch = monitor(prog_bar="val/f*")
    run = trainer(stop, keep, TQDMProgressBar(), watch, max_epochs=9, enable_progress_bar=True)
    run.fit(Plateau(), loader(TRAIN), loader(VAL))
    assert run.current_epoch == 3
    assert keep.best_model_score == approx(truth(*TRAIN)["loss"])
    assert run.optimizers[0].param_groups[0]["lr"] == approx(0.001)
    assert run.progress_bar_metrics == {"val/f1": approx(truth(*VAL)["f1"])}


@pytest.mark.parametrize("where", ["step", "epoch_end"])
def test_a_key_that_the_module_logs_is_the_modules(where):
    class Owner(Echo):
        def own(self, place, stage):
            if place == where:
                self.log(f"{stage}/loss", 42.0, on_step=False, on_epoch=True)

        def step(self, *args):
            self.own(
                "step", "train" if self.training else "test" if self.trainer.testing else "val"
            )
            return super().step(*args)

        def on_train_epoch_end(self):
            self.own("epoch_end", "train")

        def on_validation_epoch_end(self):
            self.own("epoch_end", "val")

        def on_test_epoch_end(self):
            self.own("epoch_end", "test")

    run, model = trainer(monitor(), max_epochs=2), Owner()
    run.fit(model, loader(TRAIN), loader(VAL))
    assert run.callback_metrics["val/loss"] == run.callback_metrics["train/loss"] == 42
    assert run.test(model, loader(VAL))[0]["test/loss"] == 42
    for stage, count in (("train", 2), ("val", 2), ("test", 1)):
        assert run.logger.values(f"{stage}/loss") == [42] * count
        assert len(run.logger.values(f"{stage}/f1")) == count


def test_an_exception_leaves_nothing_on_the_module():
    class Fail(Callback):
        def on_validation_epoch_end(self, trainer, pl_module):
            assert copy.deepcopy(pl_module).on_validation_epoch_end() is None
            raise InterruptedError

    model = Echo()
    with pytest.raises(InterruptedError):
        trainer(monitor(), Fail()).validate(model, loader(TRAIN))
    assert trainer(monitor()).validate(model, loader(VAL))[0]["val/f1"] == approx(truth(*VAL)["f1"])


def test_a_test_value_keeps_every_digit():
    weight = {"sample_weight": 2.0**24 + 1}
    model = Echo(lambda *_: {"preds": torch.ones(1), "targets": torch.ones(1), **weight})
    (result,) = trainer(MetricMonitor("confusion_counts")).test(model, loader(rows(1)))
    assert result["test/confusion_counts/tp"] == 16_777_217


def test_a_head_without_rows_does_not_take_the_losss_weight_away():
    def heads(model, outputs, batch, batch_idx):
        values = {"a": batch[1][: 8 - 8 * batch_idx], "b": batch[1]}
        return {"loss": 1.0 + 2 * batch_idx, "preds": values, "targets": values}

    watch = MetricMonitor(heads={"a": "mae", "b": "mae"})
    assert trainer(watch).validate(Echo(heads), loader(rows(16)))[0]["val/loss"] == 2


def test_two_monitors_and_other_loggers(tmp_path):
    run = trainer(monitor(), monitor(prefix="ema"), logger=CSVLogger(tmp_path))
    run.fit(Echo(), loader(TRAIN), loader(VAL))
    header = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0].split(",")
    assert {"val/f1", "ema/val/f1", "ema/train/loss"} <= set(header)
    bare = trainer(monitor(), logger=False)
    assert bare.test(Echo(), loader(VAL))[0]["test/f1"] == approx(truth(*VAL)["f1"])


def test_epochs_as_the_x_axis():
    run, model = trainer(monitor(x_axis="Epoch"), max_epochs=3, log_every_n_steps=7), Echo()
    run.fit(model, loader(TRAIN), loader(VAL))
    run.test(model, loader(VAL))
    assert run.logger.steps("train/f1") == run.logger.steps("val/f1") == [0, 1, 2]
    assert run.logger.steps("train/f1_step") == [6, 13, 20]
    assert run.logger.steps("test/f1") == run.logger.steps("test/support") == [3]
    assert {type(step) for points in run.logger.points.values() for step, _ in points} == {int}


def test_bad_input_in_the_sanity_check_raises():
    model = Echo(lambda model, outputs, *_: outputs | {"targets": outputs["targets"] + 3})
    run = trainer(monitor(), num_sanity_val_steps=1)
    with pytest.raises(ValueError, match="past the last class"):
        run.fit(model, loader(TRAIN), loader(VAL))
    assert run.global_step == 0


@pytest.mark.parametrize(
    ("watch", "change", "message"),
    [
        (
            monitor(),
            lambda o: {"loss": o["loss"], "logits": o["preds"]},
            r"\['loss', 'logits'\], with no 'preds'",
        ),
        (
            monitor(),
            lambda o: {"loss": o["loss"], "pred": o["preds"], "targets": o["targets"]},
            'Have training_step return {"loss": loss, "preds": ...',
        ),
        (MetricMonitor(heads={"a": "mse"}), lambda o: o, r"heads \['a'\], but is a tensor"),
        (
            MetricMonitor(heads={"a": "mse", "b": "mse"}),
            lambda o: o | {"preds": {"a": None}, "targets": {"a": None, "b": None}},
            r"heads \['a', 'b'\], but is a mapping of \['a'\]",
        ),
    ],
)
def test_a_step_that_lacks_something_fails_on_the_first_batch(watch, change, message):
    run = trainer(watch)
    with pytest.raises(ValueError, match=message):
        run.fit(Echo(lambda model, outputs, *_: change(outputs)), loader(TRAIN))
    assert run.global_step == 1


def test_a_step_that_never_returns_anything_is_an_error_unless_left_out():
    with pytest.raises(ValueError, match="validation_step returned None for every batch"):
        trainer(monitor()).validate(Echo(lambda *_: None), loader(VAL))
    assert trainer(monitor(stages="train")).validate(Echo(lambda *_: None), loader(VAL)) == [{}]


@pytest.mark.parametrize("classes", [{"c": 2, "a": 0, "b": 1}, {2: "c", 0: "a", 1: "b"}, "a, b, c"])
def test_class_names_follow_their_numbers(classes):
    assert monitor(classes=classes).specs["val"].classes == {(): ("a", "b", "c")}


def test_a_near_miss_among_the_outputs_is_pointed_out():
    model = Echo(lambda model, outputs, *_: outputs | {"sample_weights": 1, "images": 2})
    with pytest.warns(UserWarning, match="'sample_weights'.*Did you mean 'sample_weight'"):
        trainer(monitor()).validate(model, loader(VAL))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": ["mse"]}, TypeError, "Did you mean 'metrics'"),
        ({"preds": "logits"}, ValueError, "Give some, or a `kind`"),
        ({"kind": "multi_clas"}, ValueError, "Did you mean 'multiclass'"),
        ({"metrics": "mse", "heads": {"a": "mse"}}, ValueError, "either `metrics` or `heads`"),
        ({"metrics": {"loss": "mse"}}, ValueError, "another name"),
        ({"kind": "binary", "classes": [False, "yes"]}, ValueError, "Put quotes around"),
        ({"kind": "binary", "extras": {"masks": "batch.2"}}, TypeError, "Did you mean 'mask'"),
        ({"kind": "binary", "classes": [1, 2]}, ValueError, "Put quotes around"),
        ({"kind": "binary", "classes": {"a": 1, "b": 2}}, ValueError, "numbers from 0"),
        ({"kind": "multiclass", "options": {"threshold": 0.3}}, ValueError, "None of the chosen"),
        ({"kind": "multiclass", "metrics": "acc"}, KeyError, "Did you mean.*'accuracy'"),
        ({"kind": "binary", "prog_bar": "accuracy"}, ValueError, "keys start with train/"),
        ({"kind": "binary", "scaled_stages": "trian"}, ValueError, "Did you mean 'train'"),
        ({"kind": "multiclass", "target_mean": 3}, ValueError, "scores labels"),
        ({"kind": {"a": "binary"}, "classes": {"b": 2}}, TypeError, "no option 'b'"),
    ],
)
def test_wrong_options_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        MetricMonitor(**options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("regression", {"mask_target": -999}),
        ({"a": "binary", "b": "regression"}, {"b": {"mask_target": [-1]}}),
    ],
)
def test_a_marker_that_regression_would_score_is_refused(kind, options):
    with pytest.raises(ValueError, match="make missing targets NaN"):
        MetricMonitor(kind=kind, options=options)
    shared = MetricMonitor(kind={"a": "binary", "b": "regression"}, options={"mask_target": 255})
    assert shared.specs["val"].metrics_of(("a",))[0].reader.mask_target == (255,)
