"""What the charts and tables hold, against scikit-learn, and at sizes that must not hurt."""

import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from pytest import approx
from sklearn.calibration import calibration_curve

from lightmeter.callbacks import MetricMonitor
from tests.callbacks.report import support
from tests.callbacks.report.support import charts, found, guesses, named

LOGITS = {"from_logits": True}


def area_under_steps(recall, precision):
    return float(np.diff(recall) @ precision[1:])


@pytest.mark.parametrize(("metrics", "slack"), [(["f1", "auroc"], 1e-9), (["f1"], 2e-3)])
def test_binary_charts(metrics, slack):
    logits, y = support.binary_rows(200)
    drawn = charts(
        found(MetricMonitor(metrics, kind="binary", options=LOGITS), preds=logits, targets=y)
    )
    logits = logits.double()  # Newer scikit-learn computes in the precision of its inputs.
    assert drawn["confusion"]["data"] == [sk.confusion_matrix(y, logits > 0).tolist()]
    assert sk.auc(*drawn["roc"]["data"][0]) == approx(sk.roc_auc_score(y, logits), abs=slack)
    assert ("rounded" in drawn["roc"]["note"]) == ("auroc" not in metrics)
    expected = sk.average_precision_score(y, logits)
    assert area_under_steps(*drawn["precision_recall"]["data"][0]) == approx(expected, abs=slack)
    true, predicted = calibration_curve(y, logits.sigmoid(), n_bins=10)
    np.testing.assert_allclose(drawn["calibration"]["data"][0], [predicted, true])


@pytest.mark.parametrize("metrics", [["accuracy"], ["accuracy", "auroc", "ece"]])
def test_multiclass_charts_and_table(metrics):
    logits, y = support.class_rows(120, 3)
    options, weight = LOGITS | {"mask_target": -1}, torch.randint(3, (120,))
    monitor = MetricMonitor(metrics, kind="multiclass", options=options, classes=["a", "b", "c"])
    findings = found(monitor, from_logits=True, preds=logits, targets=y, sample_weight=weight)
    drawn, weighted = charts(findings), {"sample_weight": weight}
    assert list(drawn) == ["confusion", "roc", "precision_recall", "calibration"]
    matrix = sk.confusion_matrix(y, logits.argmax(1), **weighted)
    assert drawn["confusion"]["data"] == [matrix.tolist()]
    areas = [sk.roc_auc_score(y == c, logits.softmax(1)[:, c], **weighted) for c in range(3)]
    assert [sk.auc(*line) for line in drawn["roc"]["data"]] == approx(areas)
    table, _ = findings["heads"][0]["tables"]
    *scores, counts = sk.precision_recall_fscore_support(y, logits.argmax(1), **weighted)
    order = np.argsort(scores[2])
    assert [row[0] for row in table["data"]] == ["abc"[at] for at in order]
    np.testing.assert_allclose(
        [row[1:5] for row in table["data"]], np.c_[counts, np.array(scores).T][order]
    )


def test_scores_that_nobody_declared_get_no_curves():
    logits, y = support.class_rows(60, 3)
    findings = found(MetricMonitor(kind="multiclass"), preds=logits, targets=y)
    assert list(charts(findings)) == ["confusion"]


def test_regression_charts_leave_out_missing_targets():
    y = torch.arange(20.0).reshape(10, 2)
    preds = 2 * y
    y[:3, 1] = math.nan
    monitor = MetricMonitor(["rmse"], options={"tasks": ["a", "b"]})
    drawn = charts(found(monitor, 4, preds=preds, targets=y))
    assert drawn["predicted_b"]["labels"] == ["b"]
    assert sorted(zip(*drawn["predicted_b"]["data"][0], strict=True)) == [
        (v, 2 * v) for v in range(7, 20, 2)
    ]
    assert sorted(drawn["residuals_a"]["data"][0][1]) == list(range(-18, 1, 2))


def test_groups_get_a_table_and_the_worst_is_named():
    y, groups = torch.ones(10), (torch.arange(10) < 4).long()
    monitor = MetricMonitor(["accuracy"], kind="binary", groups=["north", "south"])
    findings = found(monitor, preds=(torch.arange(10) > 0).float(), targets=y, groups=groups)
    assert findings["heads"][0]["tables"][0]["data"] == [["south", 4, 0.75], ["north", 6, 1]]
    assert findings["lines"][0]["worst_group"] == "south: 0.7500"


@pytest.mark.parametrize("classes", [1000, 50_257])
def test_many_classes_give_the_most_confused_pairs(classes):
    logits, y = support.class_rows(200, classes, skill=9)
    y[:30], logits[:30, 999], logits[:10, 5] = 7, 50, 60
    monitor = MetricMonitor(["accuracy", "perplexity"], kind="multiclass", options=LOGITS)
    findings = found(monitor, preds=logits, targets=y)
    chart = charts(findings)["confusion"]
    assert (chart["labels"], chart["data"]) == (["7 → 999", "7 → 5"], [[[20, 10]]])
    assert len(findings["heads"][0]["tables"][0]["data"]) == 1000
    shares = y.bincount().double() / 200
    assert guesses(findings)["perplexity"] == approx(torch.special.entr(shares).sum().exp().item())


def test_segmentation_maps_get_an_exact_matrix_and_sampled_curves():
    logits, y = support.class_rows(4 * 128 * 128, 4)
    monitor = MetricMonitor(["iou"], kind="multiclass", options={"class_dim": 1})
    maps = logits.reshape(4, 128, 128, 4).movedim(-1, 1)
    drawn = charts(found(monitor, 2, True, preds=maps, targets=y.reshape(4, 128, 128)))
    assert drawn["confusion"]["data"] == [sk.confusion_matrix(y, logits.argmax(1)).tolist()]
    assert drawn["roc"]["note"] == "A sample of 8,192 targets."
    expected = sk.roc_auc_score(y == 0, logits.softmax(1)[:, 0])
    assert sk.auc(*drawn["roc"]["data"][0]) == approx(expected, abs=0.01)


def test_500_tasks_show_the_weakest():
    logits, y = support.binary_rows(100, 500)
    logits[:, 321] *= -1
    monitor = MetricMonitor(
        heads={"tox": ["binary_f1"], "sol": ["mae"]}, options=LOGITS | {"tasks": 500}
    )
    preds, targets = {"tox": logits, "sol": logits}, {"tox": y, "sol": y.float()}
    findings = found(monitor, preds=preds, targets=targets)
    assert "321" in charts(findings)["roc"]["labels"]
    assert len(charts(findings)["roc"]["data"]) == 5
    assert "predicted_321" in charts(findings, 1)
    assert len(charts(findings, 1)) == 8


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("missing", ["preds", "targets"])
def test_nothing_but_nan_draws_nothing_and_judges_nothing(kind, missing):
    logits, y = support.class_rows(20, 2)
    columns = {"preds": logits if kind == "multiclass" else logits[:, 1], "targets": y.float()}
    columns[missing] = columns[missing] * math.nan
    findings = found(MetricMonitor(kind=kind, options=LOGITS), from_logits=True, **columns)
    assert not charts(findings)
    assert not {line["verdict"] for line in findings["lines"]} - {"", "unbeatable"}
    assert ("20 predictions are NaN." in findings["heads"][0]["notes"]) == (missing == "preds")


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_an_empty_batch_changes_nothing(kind):
    logits, y = support.class_rows(20, 2)
    batch = {"preds": logits if kind == "multiclass" else logits[:, 1], "targets": y}
    empty = {name: column[:0] for name, column in batch.items()}
    data = [torch.utils.data.DataLoader(each, None) for each in ([batch], [empty], [empty, batch])]
    _, report = support.run(MetricMonitor(kind=kind, options=LOGITS), data, from_logits=True)
    plain, nothing, mixed = report.findings("test")
    assert guesses(mixed) == approx(guesses(plain))
    assert list(charts(mixed)) == list(charts(plain))
    assert not charts(nothing)


def test_a_plain_function_is_listed_without_a_guess():
    monitor = MetricMonitor({"gap": torch.nn.L1Loss()})
    (line,) = found(monitor, preds=torch.ones(4), targets=torch.zeros(4))["lines"]
    assert named([line])["gap"]["value"] == 1
    assert line["guess"] is None
