"""The constant guess and the figures of heads that score rows or queries."""

from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from pytest import approx

from lightmeter import metrics as m
from lightmeter.callbacks import MetricMonitor
from tests.callbacks.report.support import batches, charts, found, guesses, named, run
from tests.callbacks.toys import Memory

GENERATOR = torch.Generator().manual_seed(0)
MASKS = (torch.rand(24, 5, 5, generator=GENERATOR) ** torch.arange(1, 25)[:, None, None] * 3).long()
LOGITS, WEIGHT = torch.randn(24, 3, 5, 5, generator=GENERATOR), torch.arange(24) % 3


def test_a_segmentations_guess_is_the_best_class_to_paint_everywhere():
    monitor = MetricMonitor(kind="segmentation", options={"exclude_classes": 0})
    got = guesses(found(monitor, 5, preds=LOGITS, targets=MASKS, sample_weight=WEIGHT))
    constants = [torch.eye(3)[at].view(1, 3, 1, 1).expand_as(LOGITS) for at in range(3)]
    for _, (name,), metric in monitor.specs["test"].members:
        scores = [metric(each, MASKS, sample_weight=WEIGHT).item() for each in constants]
        assert got[name] == approx(np.nanmax(scores))


def test_a_binary_masks_guess_is_everything_and_a_users_auroc_is_a_half():
    options = {"from_logits": True, "per_sample": True}
    monitor = MetricMonitor(["dice", "accuracy", "auroc"], kind="binary", options=options)
    got = guesses(found(monitor, 5, preds=LOGITS[:, 0], targets=MASKS > 0))
    dice = np.mean([sk.f1_score(row > 0, np.ones(25)) for row in MASKS.flatten(1)])
    assert got == approx({"dice": dice, "accuracy": np.mean(MASKS.numpy() == 0), "auroc": 0.5})


def test_a_retrievals_guess_is_a_constant_models_score():
    names = ["ndcg", "mrr", "recall", "precision", "map", "hit_rate"]
    monitor = MetricMonitor(names, kind="retrieval", options={"k": 4})
    scores, gains, mask = LOGITS[:, 0].flatten(1), MASKS.flatten(1), LOGITS[:, 1].flatten(1) > 1
    findings = found(monitor, 5, preds=scores, targets=gains, mask=mask)
    want = m.stack_of(names, "retrieval", {"k": 4})(scores * 0, gains, mask)
    assert guesses(findings) == approx({name: value.item() for name, value in want.items()})
    (places, model), (_, constant) = charts(findings)["recall"]["data"]
    for line, own in ((model, scores), (constant, scores * 0)):
        assert line == approx([m.RecallAtK(k)(own, gains, mask).item() for k in places])
    assert places[-1] == mask[(gains * mask).any(1)].sum(1).max()


def test_a_forecasts_guess_is_its_targets_quantiles():
    metric, targets = m.PinballLoss([0.2, 0.9], tasks=3), LOGITS[:, :, 0, 0]
    findings = found(MetricMonitor([metric]), preds=LOGITS[:, :, 1, :2], targets=targets)
    best = np.quantile(targets, [0.2, 0.9], 0, method="inverted_cdf").T
    assert guesses(findings)["pinball_loss"] == approx(metric(np.tile(best, (24, 1, 1)), targets))
    table = named(findings["heads"][0]["tables"])["by_quantile"]
    assert [row[0] for row in table["data"]] == ["0.2", "0.9"]


def test_a_segmentation_shows_its_images_and_its_weakest_classes():
    monitor = MetricMonitor(kind="segmentation", classes=["sky", "road", "car"])
    own = charts(found(monitor, 5, preds=LOGITS, targets=MASKS))
    assert list(own) == ["rows", "classes", "confusion"]
    pairs = zip(MASKS.flatten(1), LOGITS.argmax(1).flatten(1), strict=True)
    counts, _ = np.histogram([sk.f1_score(*each, average="macro") for each in pairs], 20, (0, 1))
    assert own["rows"]["data"][1] == [counts.tolist()]
    assert own["classes"]["labels"] == ["car", "road", "sky"]


@pytest.mark.parametrize(
    ("metric", "preds", "targets", "titles"),
    [
        (m.CategoricalDice(class_dim=1), LOGITS, MASKS, ["Rows by score", "Classes by score"]),
        (m.NDCG(3), LOGITS[:, 0, 0], MASKS[:, 0], ["Queries by score", "Recall at k"]),
        (m.PSNR(data_range=1), MASKS + 1.0, MASKS, ["Rows by score", "Residuals"]),
    ],
)
def test_the_figures_are_drawn(metric, preds, targets, titles):
    _, report = run(
        MetricMonitor([metric]), batches(9, preds=preds, targets=targets), max_figures=3
    )
    page = Path(report.path).read_text("utf-8")
    assert all(f"<b>{title}</b><div><svg" in page for title in titles)


def test_a_forecast_is_logged_by_quantile_and_horizon_in_the_targets_own_units():
    preds, targets, scale = LOGITS[:, :, 1, :3], LOGITS[:, :, 0, 0], torch.tensor([1.0, 10, 100])
    metric = m.PinballLoss([0.1, 0.5, 0.9], tasks=["1h", "2h", "3h"])
    monitor, logger = MetricMonitor({"loss_of": metric}, target_scale=scale), Memory()
    run(monitor, batches(7, preds=preds, targets=targets), logger)
    own = targets * scale, preds[..., 2] * scale
    want = sk.mean_pinball_loss(*own, alpha=0.9)
    assert logger.values("test/loss_of_by_quantile/0.9") == [approx(want)]
    want = m.PinballLoss([0.1, 0.5, 0.9])(preds[:, 1], targets[:, 1]).item() * 10
    assert logger.values("test/loss_of_by_task/2h") == [approx(want)]


def test_the_page_says_how_each_metric_is_averaged_and_judges_no_free_specificity():
    options = {"exclude_classes": 0}
    monitor = MetricMonitor(["dice", "specificity"], kind="segmentation", options=options)
    findings = found(monitor, preds=LOGITS, targets=MASKS)
    assert named(findings["lines"])["specificity"]["verdict"] == "unbeatable"
    (note,) = findings["heads"][0]["notes"]
    assert note == "Scored row by row, and then averaged: dice. Of all cells together: specificity."


def test_an_interval_is_shown_by_its_middle():
    monitor = MetricMonitor([m.PinballLoss([0.95, 0.05])])
    findings = found(monitor, preds=torch.tensor([[3.0, 1.0]]), targets=torch.zeros(1))
    assert named(findings["heads"][0]["tables"])["worst_rows"]["data"][0][2] == approx(2)


def test_one_hot_masks_are_refused_for_a_binary_segmentation():
    masks = torch.stack([MASKS == 0, MASKS > 0], 1)
    with pytest.raises(ValueError, match=r"targets\[:, 1\]"):
        found(MetricMonitor(kind="binary_segmentation"), preds=masks * 1.0, targets=masks)
