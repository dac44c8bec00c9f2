"""What the report says in words must be true."""

import re
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightmeter.app import summary as closing
from lightmeter.callbacks import BestMetrics, MetricMonitor, MetricReport, ThresholdTuner
from lightmeter.callbacks.report import drawing, learning, summary
from lightmeter.callbacks.report.charts import chart
from lightmeter.callbacks.report.cutoffs import cut_text
from lightmeter.metrics.cost import CostMetric, MixtureComponent, MixtureMetric
from lightmeter.metrics.statistics.counts import ExactThreshold
from tests.callbacks import toys
from tests.callbacks.report import support
from tests.callbacks.report.support import charts, found, named
from tests.callbacks.test_best import DATA, scripted

LOGITS, MATRIX = {"from_logits": True}, {"fp_cost": 1, "fn_cost": 20}


class Both(support.Given):
    validation_step = support.Given.test_step


def tuned(monitor, tuner, val, test):
    run = toys.trainer(report := MetricReport(max_figures=0), monitor, tuner)
    for stage, (x, y) in (run.validate, val), (run.test, test):
        stage(Both(), support.batches(500, preds=x, targets=y), verbose=False)
    return report.findings("test")[0], Path(report.path).read_text("utf-8")


@given(st.floats(-60, 60, width=32), st.sampled_from([np.float32, np.float64]))
def test_a_printed_cut_off_gives_the_same_decisions(logit, dtype):
    text = cut_text(ExactThreshold.at(logit, True), True, dtype)
    assert dtype(re.search(r"logit ([-\d.]+)", text)[1]) == dtype(logit)
    if not text.startswith("logit"):
        chance = float(text.split()[0])
        assert dtype(np.log(chance / (1 - chance))) == approx(dtype(logit), abs=1e-15)


def test_a_confident_models_cut_off_and_curves():
    logits, y = support.binary_rows(1000, share=0.4)
    logits = logits + 2 * y + 10
    monitor = MetricMonitor(["cost", "recall"], kind="cost", options=LOGITS | {"matrix": MATRIX})
    findings, page = tuned(monitor, ThresholdTuner("cost"), (logits, y), (logits, y))
    missed, chance = re.findall(
        r"(\d+) of \d+ positives missed at the tuned threshold ([\d.]+)", page
    )[0]
    matrix = sk.confusion_matrix(y, logits.double().sigmoid() > float(chance))
    drawn = charts(findings)
    assert (int(missed), drawn["tuned_confusion"]["data"]) == (matrix[1, 0], [matrix.tolist()])
    recall, precision = np.array(drawn["precision_recall"]["data"][0])
    assert precision[recall < 0.7].min() > 0.99
    (cuts, costs), least = drawn["cost"]["data"][0], (matrix[0, 1] + 20 * matrix[1, 0]) / 1000
    assert drawn["cost"]["axes"][0] == "Threshold, as a logit"
    acted = logits.numpy() >= np.c_[cuts]
    assert costs == approx((acted * (1 - y.numpy()) + 20 * ~acted * y.numpy()).mean(1))
    assert min(costs) == approx(least, rel=0.3)
    assert drawn["cost"]["guide_labels"][1] == f"tuned: {least:.3g}"
    assert drawn["cost"]["note"] == "Mean costs: false alarm 1, miss 20."


@pytest.mark.parametrize("shift", [-8, 0, 8])
def test_noise_never_clearly_beats_the_guess_at_any_cut_off(shift):
    noise, y = support.binary_rows(1000, share=0.1)
    noise = noise - 2 * y + shift
    monitor = MetricMonitor(["accuracy", "auroc"], kind="binary", options=LOGITS, intervals=0.95)
    findings, page = tuned(monitor, ThresholdTuner(), (noise, y), (noise + 0.05 * y, y))
    lines = named(findings["lines"])
    assert lines["tuned/accuracy"]["guess"] == approx(1 - y.double().mean().item())
    assert lines["auroc"]["value"] > 0.5
    assert lines["auroc"]["verdict"] == "not clearly better"
    assert "not clearly better than a constant guess at auroc" in page


def test_a_tuned_cut_off_that_did_worse_is_said_to():
    val = torch.tensor([0.1, 0.7, 0.9]), torch.tensor([0, 0, 1])
    test = torch.tensor([0.1, 0.6, 0.9, 0.9]), torch.tensor([0, 1, 1, 1])
    monitor = MetricMonitor(["cost"], kind="cost", options={"matrix": MATRIX})
    _, page = tuned(monitor, ThresholdTuner("cost"), val, test)
    assert "the least cost, and was chosen on 3 validation targets" in page
    assert "it costs 5.0000 a row, against 0.0000 at the default cut-off. It did worse" in page


def test_a_mixture_of_strategies_has_a_report_and_a_closing_table(capsys):
    parts = [MixtureComponent(0.5, CostMetric(MATRIX, each)) for each in ("cost", "min_cost")]
    logits, y = support.binary_rows(100)
    data = support.batches(50, preds=logits.sigmoid(), targets=y)
    run, report = support.run(MetricMonitor({"mixed": MixtureMetric(parts)}), data)
    closing.show(run)
    assert "mixed" in Path(report.path).read_text("utf-8")
    assert "mixed" in capsys.readouterr().out


def test_the_weakest_task_is_judged_free_of_units():
    y = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [1e6, 1, 1e-3]
    )
    preds = y * torch.tensor([0.9, 0.5, -0.5])
    monitor = MetricMonitor(["rmse"], options={"tasks": ["price", "age", "dose"]})
    (head,) = found(monitor, preds=preds, targets=y)["heads"]
    table = named(head["tables"])["by_task"]
    assert table["columns"] == ["task", "support", "skill", "rmse", "constant guess"]
    assert [row[0] for row in table["data"]] == ["dose", "age", "price"]
    assert [row[4] for row in table["data"]] == approx(y.std(0, False).flip(0).tolist())
    assert head["summary"][0].startswith("The weakest task is dose")
    assert head["summary"][1] == "The model is worse than guessing at dose."


def test_the_weakest_class_and_one_that_is_only_guessed():
    y = torch.arange(300) % 3
    preds = torch.where(y == 1, 0, y)
    monitor = MetricMonitor(["f1"], kind="multiclass", classes=["a", "b", "c"])
    (head,) = found(monitor, preds=torch.eye(3)[preds], targets=y)["heads"]
    assert [row[0] for row in head["tables"][0]["data"]] == ["b", "a", "c"]
    assert head["summary"][0] == "The weakest class is b, with an F1 of 0.0000."
    assert head["summary"][1].endswith(": b.")


@pytest.mark.parametrize(
    ("train", "val", "words"),
    [
        (
            [4, 3, 2, 1],
            [4, 2, 3, 4],
            "from 2.0000 in epoch 1 to 4.0000 while the training loss fell",
        ),
        ([4, 3, 5, 6], [4, 2, 3, 4], "did not fall either"),
        ([4, 3, 2, 1], [4, 2, 2.01, 2.02], "no sign of overfitting"),
        ([4, 3, 2, 1], [4, 2, 2.01, 9], "only at the last validation"),
        ([4, 3, 2, 1], [4, 3, 2, np.nan], "may have diverged"),
        ([4, 3, 2, 1], [-99, -100, -99, -98], "a sign of overfitting"),
        ([4, 3, 2, 1], [4, 3, 2, 1], "more training may help"),
    ],
)
def test_signs_of_overfitting(train, val, words):
    lines = {"train": train, "val": val}
    history = {
        "loss": {k: [[at, at + 1, v] for at, v in enumerate(own)] for k, own in lines.items()}
    }
    assert words in learning.overfitting(history, "")


def test_the_learning_curves_survive_a_resume_and_the_summary_reaches_mlflow(make_logger, client):
    def fit(epochs, tags=None, **options):
        callbacks = toys.monitor(), BestMetrics(), MetricReport(max_figures=0), keep
        logger = make_logger(tags=tags)
        run = toys.trainer(*callbacks, max_epochs=epochs, logger=logger)
        run.fit(scripted([3, 1, 2, 4]), toys.loader(DATA), toys.loader(DATA), **options)
        return callbacks[2], client.get_run(logger.run_id)

    keep = ModelCheckpoint("kept")
    _, run = fit(2, {"mlflow.note.content": "Mine."})
    typed = run.data.tags["mlflow.note.content"] + "\nTyped below."
    client.set_tag(run.info.run_id, "mlflow.note.content", typed)
    report, run = fit(4, ckpt_path=keep.best_model_path)
    loss, _ = learning.charts(report._history, None)
    assert (loss["labels"], loss["data"]) == (["train", "val"], [[[0, 1, 2, 3], [3, 1, 2, 4]]] * 2)
    text = run.data.tags["mlflow.note.content"]
    assert text.startswith("Mine.\n\nTyped below.\n\n")
    assert text.count("- This is a run of Echo, started on 20") == 1
    assert "- The best epoch is 1, counted from 0. It has the lowest val/loss: 1.0000." in text
    assert {
        point.step for point in client.get_metric_history(run.info.run_id, "best/val/loss")
    } == {0}
    assert (run.data.metrics["best/val/loss"], run.data.metrics["best/epoch"]) == (1, 1)


@pytest.mark.parametrize("is_new", [False, True], ids=["the same trainer", "a new one"])
def test_testing_an_early_checkpoint_leaves_what_the_whole_fit_found(is_new):
    def make():
        keep = ModelCheckpoint("kept", "{epoch}", save_top_k=-1)
        return toys.trainer(
            toys.monitor(), BestMetrics(), MetricReport(max_figures=0), keep, max_epochs=4
        )

    (run := make()).fit(model := scripted([3, 1, 2, 4, 0]), toys.loader(DATA), toys.loader(DATA))
    (make() if is_new else run).test(model, toys.loader(DATA), "kept/epoch=0.ckpt", verbose=False)
    page = next(Path().rglob("report.html")).read_text("utf-8")
    for words in "best epoch is 1", "in epoch 1 to 4.0000", "Test (the checkpoint epoch=0.ckpt)":
        assert words in page


def test_each_task_is_held_to_its_target_and_one_that_cannot_be_tuned_is_named():
    x, y = torch.tensor([[0.1] * 3, [0.9] * 3] * 5), torch.tensor([[0, 0, 0], [1, 1, 0]] * 5)
    worse = torch.cat([x[:-1], torch.tensor([[0.9, 0.2, 0.9]])])
    monitor = MetricMonitor(["recall"], kind="binary", options={"tasks": ["a", "b", "c"]})
    _, page = tuned(monitor, ThresholdTuner("recall", at_least=0.9), (x, y), (worse, y))
    assert "falls short, with a recall of 0.8000 for b." in page
    assert "stays 0.5 for c: validation had no positives" in page


def test_a_head_of_nan_is_in_the_summary():
    x, y = torch.tensor([np.nan, 1.0]), torch.ones(2)
    findings = found(MetricMonitor(["mae"]), preds=x, targets=y)
    assert summary.of_passes([findings]) == ["1 predictions are NaN."]


def test_names_stay_text_in_the_description():
    assert summary.as_markdown(["<b>*x*</b> [a](http://b)"]).startswith(
        r"- \<b\>\*x\*\</b\> \[a\](http\://b)"
    )


def test_long_names_stay_distinct():
    names = [f"malignant neoplasm of the {n} quadrant of the left breast" for n in range(20)]
    for each in names, [f"{'x' * 30}{name}{'y' * 30}" for name in "abc"] + ["z"]:
        labels = chart("", "", "bars", [], [], dict(enumerate(each)), "")["labels"]
        assert len({*labels}) == len(each)
        assert max(map(len, labels)) < 30


def test_an_axis_keeps_its_label_beside_large_numbers():
    values = [[1_000_000, 1_200_000], [-1_000_010, -1_000_020]]
    figure = drawing._figure(chart("", "", "points", ["x", "y"], [values], {}, ""), [])
    box = figure.axes[0].get_tightbbox()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_a_page_of_losses_alone_has_no_empty_columns():
    _, report = support.run(
        MetricMonitor(), torch.utils.data.DataLoader([torch.tensor(0.25)], None)
    )
    page = Path(report.path).read_text("utf-8")
    assert re.findall(r"<t[hd][^>]*>(?:<b>)?([^<]+)<", page.partition("<thead>")[2]) == [
        *("metric", "value"),
        *("loss", "0.2500"),
    ]
