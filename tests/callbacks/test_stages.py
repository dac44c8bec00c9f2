"""Stages that differ, and paths that index, choose a call or run a function."""

import functools

import pytest
import sklearn.metrics as sk
import torch
from hydra.utils import instantiate
from pytest import approx
from torch import nn

from lightmeter.callbacks import MetricMonitor
from tests.callbacks.toys import Echo, loader, logged, monitor, rows, trainer, truth
from tests.commands import ROOT

DATA = LOGITS, LABELS = rows(33)
RIGHT = truth(*DATA)


def test_each_stage_has_its_own_metrics_and_paths():
    def step(model, outputs, *_):
        return {"loss": outputs["loss"], "raw" if model.training else "final": outputs["preds"]}

    stages = {"fit": {"preds": "raw", "metrics": ["accuracy"]}, "Val": None}
    run = trainer(monitor(preds="final", targets="batch.1", stages=stages))
    run.fit(model := Echo(step), loader(DATA), loader(DATA))
    assert run.logger.values("train/accuracy") == approx([RIGHT["accuracy"]])
    assert "train/f1" not in run.logger.points
    assert logged(run.logger, "val") == approx(RIGHT)
    assert run.test(model, loader(DATA)) == [approx({"test/loss": RIGHT["loss"]})]


def test_logits_in_one_stage_and_probabilities_in_another():
    model = Echo(lambda m, o, *_: o if m.training else o | {"preds": o["preds"].softmax(1)})

    def fit(**stages):
        run = trainer(MetricMonitor("cross_entropy", kind="multiclass", stages=stages))
        run.fit(model, loader(DATA), loader(DATA))
        return [run.logger.values(f"{stage}/cross_entropy")[0] for stage in stages]

    with pytest.raises(ValueError, match="in that stage's `options`"):
        fit(train={}, val={})
    assert fit(train={"options": {"from_logits": True}}, val={}) == approx([RIGHT["loss"]] * 2)


def test_a_path_that_was_given_for_training_must_be_there():
    model = Echo(lambda _, outputs, *__: outputs["loss"])
    with pytest.raises(ValueError, match="with no 'rwa'"):
        trainer(monitor(stages={"train": {"preds": "rwa"}})).fit(model, loader(DATA))


@pytest.mark.parametrize(
    ("stages", "error", "message"),
    [
        ({"trian": {}}, ValueError, "Did you mean 'train'"),
        ({"val": {"pred": "a"}}, TypeError, "Did you mean 'preds'"),
        ({"val": ["f1"]}, ValueError, "must be a mapping"),
    ],
)
def test_wrong_stages(stages, error, message):
    with pytest.raises(error, match=message):
        monitor(stages=stages)


def column(outputs, index):
    return outputs["preds"][:, index]


@pytest.mark.parametrize(
    "path",
    [
        "preds[:, 1]",
        "outputs.preds[..., -2]",
        "batch[0][:, 1:2]",
        lambda batch: batch[0][:, 1],
        lambda out, data: data[0][:, 1],
        functools.partial(column, index=1),
    ],
)
def test_a_path_indexes_a_tensor_or_is_a_function(path):
    (result,) = trainer(MetricMonitor("mae", preds=path)).test(Echo(), loader(DATA))
    assert result["test/mae"] == approx(sk.mean_absolute_error(LABELS, LOGITS[:, 1]))


def test_a_function_from_yaml(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    path = {"_target_": "tests.callbacks.test_stages.column", "_partial_": True, "index": 1}
    config = {"_target_": "lightmeter.callbacks.MetricMonitor", "metrics": "mae", "preds": path}
    (result,) = trainer(instantiate(config)).test(Echo(), loader(DATA))
    assert result["test/mae"] == approx(sk.mean_absolute_error(LABELS, LOGITS[:, 1]))


class Siamese(Echo):
    def __init__(self):
        super().__init__()
        self.net = nn.Identity()

    def step(self, batch, batch_idx):
        return sum(self.net(batch[0] + n) for n in range(3)).mean() * self.weight


@pytest.mark.parametrize(("call", "offset"), [("@0", 0), ("@1", 1), ("@-1", 2), ("@-3", 0)])
def test_a_path_chooses_among_calls(call, offset):
    watch = MetricMonitor("mae", preds=f"module.net{call}[:, 0]", targets="batch.0[:, 0]")
    assert trainer(watch).test(Siamese(), loader(DATA))[0]["test/mae"] == approx(offset)


@pytest.mark.parametrize("call", ["", "@3"])
def test_a_call_that_is_not_chosen_or_not_there(call):
    with pytest.raises(ValueError, match=r"ran 3 times.*module.net@0 to module.net@-1"):
        watch = MetricMonitor("mae", preds=f"module.net{call}", targets="batch.0")
        trainer(watch).test(Siamese(), loader(DATA))


def test_an_optimiser_that_repeats_the_step_is_scored_once_as_its_loss_is():
    class Repeats(Echo):
        def __init__(self):
            super().__init__()
            self.net, self.calls = nn.Linear(3, 1), 0

        def step(self, batch, batch_idx):
            self.calls += 1
            return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net.parameters(), max_iter=4)

    run = trainer(MetricMonitor("mse", preds="module.net", targets="batch.1"))
    run.fit(model := Repeats(), loader(DATA, 11))
    assert model.calls > 3
    assert run.logger.values("train/support") == [33]
    assert run.logger.values("train/mse") == approx(run.logger.values("train/loss"))


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_last_row_that_was_squeezed(kind):
    def step(model, outputs, batch, batch_idx):
        preds = batch[0].softmax(1)[:, : 1 if kind == "binary" else 3]
        targets = batch[1] == 0 if kind == "binary" else batch[1]
        return {"preds": preds.squeeze(), "targets": targets[:, None].squeeze()}

    (result,) = trainer(MetricMonitor("accuracy", kind=kind)).test(Echo(step), loader(DATA))
    binary = sk.accuracy_score(LABELS == 0, LOGITS.softmax(1)[:, 0] > 0.5)
    assert result["test/accuracy"] == approx(binary if kind == "binary" else RIGHT["accuracy"])


def test_a_squeezed_first_batch_is_named():
    model = Echo(lambda _, outputs, *__: outputs | {"preds": outputs["preds"].squeeze()})
    with pytest.raises(ValueError, match=r"squeeze\(\)"):
        trainer(MetricMonitor("mae", options={"tasks": 3}, targets="preds")).test(
            model, loader(DATA, 1)
        )


def test_every_presets_name_is_a_kind():
    needs = {
        "multitask": {"options": {"tasks": 2}},
        "cost": {"options": {"matrix": {"fp_cost": 1}}},
        "multihead": {"heads": {"a": "mae"}},
    }
    presets = (ROOT / "configs/callbacks/lightmeter").glob("[a-z]*.yaml")
    names = {path.stem for path in presets} - {
        "best",
        "threshold",
        "report",
        "recorder",
        "health",
        "model",
    }
    found = {name: MetricMonitor(kind=name, **needs.get(name, {})).known.names for name in names}
    assert (found["loss"], found["multitask"]) == (["loss"], ["loss", "rmse", "mae", "r2"])


def test_accuracy_of_class_scores_asks_for_a_kind():
    with pytest.raises(ValueError, match='kind="multiclass"'):
        trainer(MetricMonitor("accuracy")).test(Echo(), loader(DATA))


def test_test_returns_its_intervals():
    (result,) = trainer(monitor(intervals=0.9)).test(Echo(), loader(DATA))
    assert result["test/f1_ci_low"] < result["test/f1"] < result["test/f1_ci_high"]


def test_one_hot_targets_for_a_binary_metric_stop_the_run_and_both_cures_work():
    pair, one_hot = LOGITS[:, :2].softmax(1), torch.eye(2)[LABELS % 2]

    def f1(kind, **paths):
        model = Echo(lambda *_: {"preds": pair, "targets": one_hot})
        run = trainer(MetricMonitor("f1", kind=kind, **paths))
        return run.test(model, loader(DATA, 33))[0]["test/f1"]

    with pytest.raises(ValueError, match="two columns that sum to 1"):
        f1("binary")
    assert f1("binary", targets="targets[:, 1]") == approx(sk.f1_score(LABELS % 2, pair.argmax(1)))
    assert f1("multilabel") == approx(sk.f1_score(one_hot, pair > 0.5, average="micro"))
