"""Soft and one-hot targets, two scores for a binary target, and axes of 1."""

import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.nn import functional

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running
from tests.callbacks.toys import rows

LOGITS, LABELS = rows(60)
ONE_HOT = torch.eye(3)[LABELS]
SOFT = 0.7 * ONE_HOT + 0.3 * ONE_HOT.roll(1, 0)
IS_ONE = LABELS == 1


def streamed(metric, *columns, size=7, **keywords):
    running = Running(metric)
    for start in range(0, len(columns[0]), size):
        part = slice(start, start + size)
        running.update(*(c[part] for c in columns), **{k: v[part] for k, v in keywords.items()})
    return running.average


@pytest.mark.parametrize("class_dim", [-1, 1])
@pytest.mark.parametrize("targets", [SOFT, ONE_HOT, ONE_HOT.long(), ONE_HOT.bool()])
def test_soft_and_one_hot_rows(backend, targets, class_dim):
    options = {"class_dim": class_dim}
    stack = MetricStack(
        entropy=m.CategoricalCrossEntropy(from_logits=True, **options),
        perplexity=m.Perplexity(from_logits=True, **options),
        brier=m.CategoricalBrierScore(from_logits=True, **options),
        f1=m.CategoricalF1(**options),
    )
    got = streamed(stack, *(e.reshape(15, 4, 3).movedim(-1, class_dim) for e in (LOGITS, targets)))
    entropy = functional.cross_entropy(LOGITS.double(), targets.double())
    assert (got["entropy"], got["perplexity"]) == approx((entropy.item(), entropy.exp().item()))
    assert got["brier"] == approx((LOGITS.softmax(1) - targets.double()).square().sum(1).mean())
    assert got["f1"] == approx(sk.f1_score(LABELS, LOGITS.argmax(1), average="macro"))


def test_soft_rows_have_torchs_gradient_and_may_be_masked():
    logits, mask = LOGITS.clone().requires_grad_(), LABELS > 0
    ours = m.CategoricalCrossEntropy(from_logits=True).as_loss()(
        logits, SOFT * mask[:, None], mask=mask
    )
    theirs = functional.cross_entropy(logits[mask], SOFT[mask])
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, theirs)))


def test_rows_that_do_not_sum_to_1_are_an_error(backend):
    with pytest.raises(ValueError, match="multilabel"):
        streamed(m.CategoricalF1(), LOGITS, (LOGITS > 0).float())


@pytest.mark.parametrize("from_logits", [True, False])
def test_two_scores_for_a_binary_target(backend, from_logits):
    pair = LOGITS[:, :2]
    stack = MetricStack(
        f1=m.BinaryF1(from_logits=from_logits),
        auroc=m.BinaryAUROC(from_logits=from_logits),
        entropy=m.BinaryCrossEntropy(from_logits=from_logits),
    )
    got = streamed(stack, pair if from_logits else pair.softmax(1), IS_ONE)
    chance = pair.double().softmax(1)[:, 1]
    assert got["f1"] == approx(sk.f1_score(IS_ONE, chance > 0.5))
    assert got["auroc"] == approx(sk.roc_auc_score(IS_ONE, chance))
    assert got["entropy"] == approx(sk.log_loss(IS_ONE, chance), rel=1e-5)


@pytest.mark.parametrize("options", [{"tasks": 2}, {"multilabel": True}])
def test_two_columns_of_labels_are_never_two_scores(options):
    with pytest.raises(ValueError, match="shape"):
        m.BinaryF1(**options)(LOGITS[:, :2].sigmoid(), IS_ONE)


def test_soft_binary_targets_are_asked_for(backend):
    chance, targets = LOGITS[:, 1].sigmoid(), SOFT[:, 1]
    with pytest.raises(ValueError, match="soft_targets=True"):
        streamed(m.BinaryF1(), chance, targets)
    assert streamed(m.BinaryF1(soft_targets=True), chance, targets) == approx(
        sk.f1_score(IS_ONE, chance > 0.5)
    )
    assert streamed(m.BinaryCrossEntropy(soft_targets=True), chance, targets) == approx(
        functional.binary_cross_entropy(chance, targets).item()
    )


@given(st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=3, max_size=3))
def test_axes_of_1_change_nothing(added):
    def widened(values, axes):
        for axis in axes:
            values = values.unsqueeze(axis)
        return values

    clean = [each.reshape(5, 4, 3) for each in (LOGITS[:, 1].sigmoid(), IS_ONE, LABELS < 2)]
    for metric in (m.BinaryF1(), m.MAE()):
        assert metric(*map(widened, clean, added)) == approx(metric(*clean))


def test_a_segmentation_mask_may_keep_its_channel(backend):
    logits, labels = LOGITS.reshape(5, 3, 4, 3).movedim(-1, 1), LABELS.reshape(5, 1, 3, 4)
    assert streamed(m.CategoricalF1(class_dim=1), logits, labels, size=2) == approx(
        sk.f1_score(LABELS, LOGITS.argmax(1), average="macro")
    )
    with pytest.raises(ValueError, match="use a Binary metric"):
        m.CategoricalF1(class_dim=1)(logits[:, :1], labels[:, 0])
