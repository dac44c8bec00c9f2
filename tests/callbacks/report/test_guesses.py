"""The constant guess, against scikit-learn's dummies and against trying constants."""

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from pytest import approx
from sklearn.dummy import DummyClassifier, DummyRegressor

from lightmeter.app import summary
from lightmeter.callbacks import BestMetrics, MetricMonitor, MetricReport
from lightmeter.metrics import BoundedMAE, BoundedRMSE
from tests.callbacks import toys
from tests.callbacks.report import support
from tests.callbacks.report.support import found, guesses, named

LOGITS = {"from_logits": True}


def test_binary_guesses_are_the_best_dummy():
    logits, y = support.binary_rows(300)
    weight = torch.rand(300, dtype=torch.float64)
    names = ["accuracy", "precision", "f1", "auroc", "prc", "cross_entropy", "brier_score"]
    monitor = MetricMonitor(names, kind="binary", options=LOGITS)
    got = guesses(found(monitor, preds=logits, targets=y, sample_weight=weight))
    y, weight = y.numpy(), weight.numpy()
    dummy, weighted = DummyClassifier().fit(y, y, weight), {"sample_weight": weight}
    prior, ones = dummy.predict_proba(y)[:, 1], np.ones(300)
    assert list(got.values()) == approx(
        [
            sk.accuracy_score(y, dummy.predict(y), **weighted),
            sk.precision_score(y, ones, **weighted),
            sk.f1_score(y, ones, **weighted),
            0.5,
            sk.average_precision_score(y, prior, **weighted),
            sk.log_loss(y, prior, **weighted),
            sk.brier_score_loss(y, prior, **weighted),
        ]
    )


def test_each_task_gets_its_own_constant():
    y = torch.tensor([[1, 0]] * 9 + [[0, 1]])
    options = {"tasks": 2, "task_weights": [1, 3]}
    y[0, 1] = 1
    monitor = MetricMonitor(["accuracy"], kind="binary", options=options)
    got = guesses(found(monitor, preds=torch.rand(10, 2), targets=y))
    assert got == approx({"accuracy": (0.9 + 3 * 0.8) / 4})


def test_multiclass_guesses_are_the_best_dummy():
    logits, labels = support.class_rows(400, 5)
    labels[:40] = -1
    names = ["accuracy", "f1", "cross_entropy", {"top_k_accuracy": {"k": 2}}]
    monitor = MetricMonitor(names, kind="multiclass", options=LOGITS)
    got = guesses(found(monitor, preds=logits, targets=labels))
    y = labels[40:]
    dummy = DummyClassifier().fit(y, y)
    assert list(got.values()) == approx(
        [
            sk.accuracy_score(y, dummy.predict(y)),
            sk.f1_score(y, dummy.predict(y), average="macro"),
            sk.log_loss(y, dummy.predict_proba(y)),
            sk.top_k_accuracy_score(y, dummy.predict_proba(y), k=2),
        ]
    )


@pytest.mark.parametrize("count", [301, 40_000])
def test_regression_guesses_are_exact_or_say_that_they_are_not(count):
    y = torch.randn(count, generator=torch.Generator().manual_seed(0)).double().exp().sort()[0]
    monitor = MetricMonitor(["rmse", "mae", "r2", "pearson"])
    lines = named(found(monitor, 10_000, preds=y + 0.1, targets=y)["lines"])
    mean, median = (DummyRegressor(strategy=s).fit(y, y).predict(y) for s in ("mean", "median"))
    assert lines["rmse"]["guess"] == approx(sk.root_mean_squared_error(y, mean))
    assert lines["r2"]["guess"] == approx(0, abs=1e-12)
    is_sampled = count > 8192
    expected = sk.mean_absolute_error(y, median)
    assert lines["mae"]["guess"] == approx(expected, rel=0.05 if is_sampled else 1e-9)
    assert [line["is_estimate"] for line in lines.values()] == [False, is_sampled, False, False]
    assert list(lines.values())[3]["guess"] is None


def test_no_constant_beats_the_guess_for_censored_targets():
    y = torch.linspace(0, 2, 101).double() ** 2
    above, metrics = y < 1, [BoundedRMSE(), BoundedMAE()]
    got = guesses(found(MetricMonitor(metrics), preds=y, targets=y, gt_mask=above))
    for metric in metrics:
        tried = [metric(0 * y + c, y, gt_mask=above).item() for c in np.linspace(0, 4, 201)]
        assert min(tried) - 1e-3 < got[metric.alias] <= min(tried) + 1e-9


def test_the_cost_of_a_guess_counts_each_rows_own_costs():
    logits, y = support.binary_rows(200)
    harm = torch.rand(200).double() * 3
    options = LOGITS | {"matrix": {"fp_cost": 1, "fn_cost": "harm"}}
    findings = found(
        MetricMonitor(kind="cost", options=options), preds=logits, targets=y, harm=harm
    )

    def cost(acted):
        return torch.where(acted, 1.0 - y, harm * y).mean().item()

    assert guesses(findings)["cost"] == approx(min(cost(y > 1), cost(y < 2)))
    assert guesses(findings)["savings"] == approx(0, abs=1e-12)
    cuts, costs = support.charts(findings)["cost"]["data"][0]
    assert costs == approx([cost(logits.double().sigmoid() >= cut) for cut in cuts])


def test_the_accuracy_trap_is_named_in_the_report_and_the_closing_table(capsys):
    y = (torch.arange(1000) < 10).long()
    scores = torch.zeros(1000)
    scores[8:12] = 1  # two hits and two false alarms: as accurate as flagging nobody
    monitor = MetricMonitor(["accuracy", "recall", "f1"], kind="binary", intervals=0.95)
    trainer, report = support.run(monitor, support.batches(100, preds=scores, targets=y))
    verdicts = [line["verdict"] for line in report.findings("test")[0]["lines"]]
    assert verdicts == ["no better", "unbeatable", "not clearly better"]
    summary.show(trainer)
    printed = capsys.readouterr().out
    with open(report.path, encoding="utf-8") as page:
        for text in (printed, page.read()):
            assert "The model does no better than a constant guess at accuracy." in text
            assert "8 of 10 positives missed" in text
            assert "95% interval" in text
    assert "! 0.9900" in printed


def test_the_closing_table_shows_the_best_epoch_in_80_columns(capsys):
    def worsen(module, outputs, batch, batch_idx):
        return outputs | {
            "loss": outputs["loss"] * 0 + [2000.0, 1000.0, 3000.0][module.current_epoch % 3]
        }

    monitor = MetricMonitor({"[bold]" + "long" * 20: "categorical_accuracy"}, intervals=0.95)
    trainer = toys.trainer(monitor, BestMetrics(), MetricReport(max_figures=0), max_epochs=3)
    data, model = toys.loader(toys.rows(40)), toys.Echo(worsen)
    trainer.fit(model, data, data)
    trainer.test(model, data, verbose=False)
    summary.show(trainer)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    assert ["loss", "1000.0000", "1000.0000", "2000.0000"] in map(str.split, printed.splitlines())
    assert "epoch 1, the best by val/loss" in printed
    assert "[bold]" in printed
    assert printed.splitlines()[-1].startswith("Report:       reports/")
