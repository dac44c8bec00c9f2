"""Scores of single rows, against scikit-learn row by row, and against MONAI."""

import importlib.util
import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

from lightmeter import metrics as m
from lightmeter.metrics import Bootstrap, Running
from lightmeter.metrics.engine import backlog
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.outcomes import Finding
from lightmeter.metrics.statistics import BinaryCounts
from tests.metrics.oracles import BUILT_IN, answer, assert_same, build, is_spectral, sample

every_metric = pytest.mark.parametrize(
    "cls", [cls for cls in BUILT_IN if not cls.is_count], ids=lambda cls: cls.__name__
)


def mean_of_defined(values, weights):
    values, weights = np.array(values, float), np.array(weights, float)
    kept = ~np.isnan(values) & (weights > 0)
    return np.average(values[kept], weights=weights[kept]) if kept.any() else math.nan


def of_row(cls, x, y, w):
    if issubclass(cls, Finding) and not (y | (x > 0.5 * (not cls.differentiable)))[w > 0].any():
        return math.nan
    return answer(cls, x, y, w)


@every_metric
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_split_equals_the_oracle_row_by_row(cls, backend, monkeypatch, data):
    rng = np.random.default_rng(seed := data.draw(st.integers(0, 999)))
    rows, length, tasks = (
        rng.integers(2, 7),
        rng.integers(1, 7),
        1 + seed % 2 * (not is_spectral(cls)),
    )
    monkeypatch.setitem(backlog._BLOCK, True, int(rng.choice([5, 60, 10**6])))  # Rows get split.
    shape = (rows, length, tasks) if tasks > 1 else (rows, length)
    (x, y), groups = sample(cls, shape, seed), rng.integers(0, 2, rows)
    mask, weight = rng.random(shape) < 0.8, rng.integers(0, 5, shape[: rng.choice([1, 3])]) / 2
    cells = (weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim))) * mask
    lanes = [
        each.reshape(rows, length, tasks, *each.shape[len(shape) :]).swapaxes(1, 2)
        for each in (x.numpy().copy(), y.numpy(), cells)
    ]
    scores = [
        [of_row(cls, *lane) for lane in zip(*row, strict=True)] for row in zip(*lanes, strict=True)
    ]
    weights = lanes[2].sum(2) / np.maximum((lanes[2] > 0).sum(2), 1)

    def expected(is_in):
        by_task = zip(np.transpose(scores), weights.T * is_in, strict=True)
        return mean_of_defined([mean_of_defined(*each) for each in by_task], [1] * tasks)

    x[~mask] = math.nan
    metric = build(cls, per_sample=True, tasks=tasks if tasks > 1 else None)
    assert_same(metric(x, y, mask, weight), expected(1))
    shares = [Running(metric, groups=2) for _ in range(2)]
    for at, part in enumerate(np.split(np.arange(rows), sorted(rng.integers(0, rows, 2)))):
        shares[at % 2].update(x[part], y[part], mask[part], weight[part], groups=groups[part])
    resumed = shares[0].fresh()
    resumed.load_state_dict(shares[0].state_dict())
    score = resumed.merge(shares[1]).scores()[()]
    assert_same(score.value, expected(1))
    assert_same(score.by_group["1"], expected(groups == 1))


@every_metric
def test_a_nan_or_an_overflow_in_one_row_is_never_left_out(cls):
    x, y = sample(cls, (3, 12))
    metric = build(
        cls, per_sample=True, **{"from_logits": True} if hasattr(cls, "from_logits") else {}
    )
    for odd in (math.nan, math.inf):
        x[1, 2] = odd
        is_broken = metric.with_options(per_sample=False, tasks="pooled")(x[1:2], y[1:2]).isnan()
        assert metric(x, y).isnan() == is_broken
        assert is_broken or odd == math.inf


@pytest.mark.parametrize("cls", [c for c in BUILT_IN if c.differentiable], ids=lambda c: c.__name__)
def test_as_a_loss_it_has_a_true_gradient_beside_an_empty_row(cls):
    x, y = sample(cls, (3, 6), dtype=torch.float64)
    x, mask = x * 0.9 + 0.0123, torch.tensor([True, False, True])
    x[1] = math.nan
    metric = build(cls, per_sample=True)
    assert_same(abs(metric.as_loss()(x, y, mask)), abs(metric(x[mask], y[mask])))
    assert torch.autograd.gradcheck(lambda x: metric.as_loss()(x, y, mask), x.requires_grad_())


def masks(shape, seed=0):
    """Logits of four classes, and masks in which some images lack some classes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, shape, generator=generator)
    labels[0], labels[1] = 0, labels[1] % 2
    logits = torch.randn((shape[0], 4, *shape[1:]), generator=generator)
    logits[0, 0] += 100
    return logits.scatter_add(1, labels[:, None], torch.ones_like(logits)), labels


@pytest.mark.parametrize("shape", [(6, 9, 7), (5, 4, 3, 5)], ids=["2-D", "3-D"])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_dice_with_an_ignored_label_and_without_the_background(backend, shape, average):
    logits, labels = masks(shape)
    labels[:, 0], labels[2] = 255, 255
    options = {"class_dim": 1, "mask_target": 255, "exclude_classes": [0], "average": average}
    running, means, by_class = (
        Running(m.CategoricalDice(**options)),
        [],
        np.full((len(labels), 4), np.nan),
    )
    for at, (x, y) in enumerate(zip(logits, labels, strict=True)):
        running.update(x[None], y[None].byte())
        true, predicted = y[y != 255].numpy(), x.argmax(0)[y != 255].numpy()
        if classes := sorted({*true, *predicted} - {0}):
            means.append(
                sk.f1_score(true, predicted, labels=classes, average=average, zero_division=0)
            )
            by_class[at, classes] = sk.f1_score(true, predicted, labels=classes, average=None)
    score = running.scores()[()]
    assert (score.value, score.support) == approx((np.mean(means), len(labels) - 2))
    assert score.by_class == approx([math.nan, *np.nanmean(by_class[:, 1:], 0)], nan_ok=True)


@pytest.mark.skipif(not importlib.util.find_spec("monai"), reason="It needs a newer torch.")
def test_dice_and_psnr_are_monais_where_the_conventions_agree(monkeypatch):
    for name in ("interface", "script"):  # MONAI needs them to load, and Python 3.15 has neither.
        monkeypatch.setattr(torch.jit, name, lambda code: code, raising=False)
    from monai.metrics import DiceMetric, PSNRMetric

    logits, labels = (each[2:] for each in masks((8, 6, 6, 6)))
    theirs = DiceMetric(include_background=False, num_classes=4)
    by_row = theirs(logits.argmax(1, keepdim=True), labels[:, None])
    running = Running(m.CategoricalDice(class_dim=1, exclude_classes=0))
    running.update(logits, labels)
    assert running.average == approx(theirs.aggregate().item())
    assert running.scores()[()].by_class[1:] == approx(by_row.mean(0).tolist())
    binary = DiceMetric()(logits[:, 1:2] > 0, labels[:, None] == 1).mean()
    assert_same(m.BinaryDice(from_logits=True)(logits[:, 1:2], labels == 1), binary)
    noisy = logits + torch.rand_like(logits) * torch.arange(1, 7).view(-1, 1, 1, 1, 1)
    assert_same(m.PSNR(data_range=2)(noisy, logits), PSNRMetric(2)(noisy, logits).mean())


def test_an_empty_mask_is_left_out_only_if_nothing_is_found_in_it():
    truth, found = [[0, 0], [0, 0], [1, 1]], [[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]]
    assert m.BinaryDice()(found, truth) == 0.5
    assert m.BinaryDice()(found[:1], truth[:1]).isnan()
    assert m.BinaryAccuracy(per_sample=True)(found, truth) == approx(2.5 / 3)


def test_a_weight_of_two_repeats_a_row_even_with_smoothing():
    x, y = sample(m.BinaryDice, (3, 5))
    dice, twice = m.BinaryDice(eps=1), [0, 0, 1, 2]
    assert_same(dice(x, y, sample_weight=[[2], [1], [1]]), dice(x[twice], y[twice]))


@pytest.mark.parametrize(
    ("cls", "oracle"),
    [
        (m.CategoricalF1, sk.f1_score),
        (m.CategoricalPrecision, sk.precision_score),
        (m.CategoricalJaccard, sk.jaccard_score),
        (m.CategoricalBalancedAccuracy, sk.recall_score),
    ],
)
def test_excluded_classes_leave_a_pooled_average_but_still_count_against_the_rest(cls, oracle):
    x, y = sample(cls, (200,))
    for average in ("macro", "micro", "weighted") if hasattr(cls, "average") else ["macro"]:
        metric = cls(exclude_classes=[2, 0], **{"average": average} if average != "macro" else {})
        assert_same(metric(x, y), oracle(y, x.argmax(1), labels=[1, 3], average=average))
    assert metric(torch.eye(4)[:1], [0]).isnan()


def test_excluded_classes_leave_an_area():
    x, y = sample(m.CategoricalAUROC, (200,))
    want = np.mean([sk.roc_auc_score(y == c, x[:, c]) for c in (1, 2, 3)])
    assert_same(m.CategoricalAUROC(exclude_classes="0")(x, y), want)


def test_the_state_does_not_grow_with_the_rows():
    running, sizes = Running(m.MetricStack(m.BinaryAUROC(per_sample=True), m.BinaryDice())), set()
    for seed in range(3):
        running.update(*sample(m.BinaryAUROC, (500, 20), seed))
        states = running.state_dict()["heads"][""].values()
        sizes.add(sum(np.asarray(entry).size for state in states for entry in state.values()))
    assert len(sizes) == 1
    assert sizes.pop() < 20


def test_a_state_is_not_given_to_another_formula_of_the_same_counts():
    before = Running(m.BinaryFBeta(2, per_sample=True))
    before.update(*sample(m.BinaryFBeta, (4, 5)))
    for other in (m.BinaryFBeta(3, per_sample=True), m.BinaryFBeta(2), m.BinaryDice()):
        with pytest.raises(ValueError, match="gather different things"):
            Running(other).merge(before)


def test_the_interval_is_that_of_a_mean_of_rows():
    x, y = sample(m.PSNR, (400, 6))
    each = [answer(m.PSNR, a, b, np.ones(6)) for a, b in zip(x.numpy(), y.numpy(), strict=True)]
    bootstrap = Bootstrap(m.PSNR(data_range=8))
    bootstrap.update(x, y)
    half = 1.96 * np.std(each) / 20
    assert bootstrap.intervals()[()] == approx(
        np.mean(each) + np.array([-half, half]), abs=half / 4
    )


def test_a_users_metrics_are_scored_per_sample_with_no_further_code(backend):
    class FalseAlarms(m.BinaryMetric):
        def statistic(self):
            return BinaryCounts(self.reader, 0.5)

        def formula(self, counts):
            return ratio(counts.fp, counts.fp + counts.tn, math.nan).clamp(max=1)

    class Root(m.ElementwiseMetric):
        def unreduced(self, inputs, targets):
            return (inputs - targets).sqrt()

    x, y = torch.tensor([[1.0, 0, 0, 1], [1, 1, 1, 1], [1, 0, 0, 0]]), torch.zeros(3, 4)
    y[1], mask = 1, torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0]])
    stack = m.MetricStack(a=FalseAlarms(per_sample=True), b=Root(per_sample=True))
    assert stack(x, y, mask) == {"a": 0.75, "b": 0.5}
    assert Root(per_sample=True)(x, y * 2).isnan()  # Its NaN is no undefined score.


def test_counts_stay_totals():
    x, y = sample(m.ConfusionCounts, (4, 5))
    assert m.ConfusionCounts(per_sample=True)(x, y) == m.ConfusionCounts()(x, y)


def test_pinball_by_quantile_and_by_horizon(backend):
    x, y = sample(m.PinballLoss, (30, 3))
    y[0, 1] = math.nan
    running = Running(build(m.PinballLoss, tasks=["1h", "2h", "3h"]))
    running.update(x, y)

    def loss(horizon, at, quantile):
        kept = ~y[:, horizon].isnan()
        return sk.mean_pinball_loss(y[kept, horizon], x[kept, horizon, at], alpha=quantile)

    table = np.array([[loss(h, *each) for each in enumerate([0.1, 0.5, 0.75])] for h in range(3)])
    score = running.scores()[()]
    assert score.by_task == approx(dict(zip(["1h", "2h", "3h"], table.mean(1), strict=True)))
    assert score.by_quantile == approx(
        dict(zip(["0.1", "0.5", "0.75"], table.mean(0), strict=True))
    )
    for median in (x[1:, :, 1], x[1:, :, 1:2]):
        assert_same(m.PinballLoss()(median, y[1:]), m.MAE()(median, y[1:]) / 2)


def test_training_on_the_pinball_loss_finds_the_quantiles():
    targets, guess = torch.linspace(0, 1, 101), torch.zeros(3, requires_grad=True)
    loss = m.PinballLoss([0.1, 0.5, 0.9]).as_loss()
    for _ in range(300):
        (slope,) = torch.autograd.grad(loss(guess.expand(101, 3), targets), guess)
        guess = guess - 0.2 * slope
    assert guess.tolist() == approx([0.1, 0.5, 0.9], abs=0.015)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: m.BinaryDice()([0.2, 0.7], [0, 1]), "Do not flatten the rows"),
        (lambda: m.MAE(per_sample=True, tasks=2)(torch.eye(2), torch.eye(2)), "per row and task"),
        (lambda: m.CategoricalDice()(*masks((2, 5, 5))), "class_dim"),
        (lambda: m.CategoricalF1(exclude_classes=255)(torch.eye(3), [0, 1, 2]), "use mask_target"),
        (lambda: m.CategoricalF1(exclude_classes=[0, 1])(torch.eye(2), [0, 1]), "one must be left"),
        (lambda: m.CategoricalF1(exclude_classes=["background"]), "classes' numbers"),
        (
            lambda: m.CategoricalDice(class_dim=1, num_classes=2)(*[torch.eye(2)[None].long()] * 2),
            "as floats",
        ),
        (lambda: m.R2Score(per_sample=True)(*torch.rand(2, 4, 5, 3)), "Set tasks=3"),
        (lambda: m.NDCG()(torch.eye(2), torch.eye(2).to_sparse()), "to_dense"),
        (lambda: m.PSNR(), "255 for bytes"),
        (lambda: m.PSNR(data_range=0), "one number above 0"),
        (lambda: m.PinballLoss([10, 50, 90]), "from 0 to 1"),
        (lambda: m.PinballLoss([0.1, 0.9])(torch.ones(4, 2, 3), torch.ones(4, 3)), "last axis"),
        (lambda: m.MetricRegistry["cost"](per_sample=True), "no option 'per_sample'"),
        (
            lambda: Running(m.BinaryDice(), 2).update(
                torch.eye(2), torch.eye(2), groups=torch.eye(2)
            ),
            "one group for each row",
        ),
    ],
)
def test_misuse_names_its_cure(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


@pytest.mark.parametrize(
    "cls", [m.BinaryAUROC, m.CategoricalDice, m.BoundedMAE, m.PinballLoss, m.NDCG]
)
@pytest.mark.parametrize("rest", [(), (2,)])
@pytest.mark.parametrize("mask", [None, "rows", "cells"])
def test_waiting_sequences_of_uneven_length_equal_those_that_never_wait(cls, backend, rest, mask):
    stack = m.MetricStack(rows=build(cls, per_sample=True), cells=build(cls, per_sample=False))
    waiting, at_once, rng = Running(stack, 2), Running(stack, 2), np.random.default_rng(0)
    for seed, length in enumerate([5, 7, 1, 4, 2, 3, 7, 9]):
        x, y = sample(cls, (3, length, *rest), seed)
        own = {"groups": rng.integers(0, 2, 3), "sample_weight": rng.random((3, length))}
        own |= {"lt_mask": rng.random(y.shape) < 0.5} if cls is m.BoundedMAE else {}
        own |= {"mask": rng.random(y.shape[: 1 if mask == "rows" else None]) < 0.8} if mask else {}
        waiting.update(x, y, **own)
        at_once(x, y, **own)
    for got, want in zip(waiting.scores().values(), at_once.scores().values(), strict=True):
        assert (got.value, got.support) == approx((want.value, want.support))
        assert got.by_group == approx(want.by_group)


def test_a_users_formula_is_known_by_its_settings_and_its_parents_options():
    class Tversky(m.BinaryFBeta):
        def formula(self, counts):
            return counts.tp / (counts.tp + self.share * counts.fp) * self.beta

    def running(share, beta=1):
        metric = Tversky(beta, per_sample=True)
        metric.share = share
        return Running(metric)

    before = running(0.5)
    before.update([[1.0, 1.0, 1.0]], [[1, 0, 0]])
    assert running(0.5).merge(before).average == 0.5
    for other in (running(0.1), running(0.5, 2)):
        with pytest.raises(ValueError, match="Cannot merge"):
            other.merge(before)


def test_one_channel_may_be_named_as_a_task():
    x, y = sample(m.MAE, (3, 6, 1))
    assert_same(m.RMSE(tasks=1, per_sample=True)(x, y), m.RMSE(per_sample=True)(x, y))


def test_a_perfect_image_spoils_no_other_images_gradient():
    images = torch.tensor([[0.0, 0.0], [0.5, 0.5]], requires_grad=True)
    m.PSNR(data_range=1).as_loss()(images, torch.zeros(2, 2)).backward()
    assert images.grad.flatten().tolist() == approx([0, 0, *[5 / math.log(10) / 0.5] * 2])


def test_a_perfect_row_leaves_a_loss_its_second_derivative():
    x, y = torch.tensor([[0.0, 0, 0], [1, 2, 4]]), torch.tensor([[0.0, 0, 0], [1, 3, 2]])
    loss = m.MSE(per_sample=True).as_loss()
    second = torch.autograd.functional.hessian(lambda scale: loss(scale * x, y), torch.tensor(2.0))
    assert_same(second, 2 * x.square().mean())
