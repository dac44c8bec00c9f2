"""Batches large enough to be summed in float32, read on trust, or spread over copies."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import special, stats
from sklearn import metrics as sk

from lightmeter import metrics as m
from lightmeter.metrics import Running
from lightmeter.metrics.kernels import sums
from lightmeter.metrics.statistics import Mean

ROWS = 70_001  # too many to wait in the backlog
SHAPES = {
    "normal": lambda random: random.normal(size=ROWS),
    "two values": lambda random: (random.random(ROWS) < 0.1) * 1.37,
    "bytes": lambda random: random.integers(256, size=ROWS) / 255,
    "sorted": lambda random: np.linspace(0, 1, ROWS),
    "heavy tails": lambda random: random.standard_cauchy(ROWS),
    "an outlier first": lambda random: np.append(1e4, random.normal(size=ROWS - 1)),
}


def streamed(metric, *batch, **extras):
    (running := Running(metric)).update(*batch, **extras)
    return running.average


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(SHAPES)),
    st.sampled_from([0, 0.3, -40, 1e5]),
    st.sampled_from([1, 1e-28, 1e-19, 1e18, 1e28]),
    st.sampled_from(["noise", "bias", "little"]),
    st.booleans(),
)
def test_regression_is_precise_at_any_offset_and_scale(shape, offset, scale, error, is_masked):
    random = np.random.default_rng(0)
    targets = SHAPES[shape](random) + offset
    errors = {"noise": SHAPES[shape](random), "bias": 0.7, "little": random.normal(0, 0.02, ROWS)}
    x, y = (np.float32(each * scale) for each in (targets + errors[error], targets))
    mask = random.random(ROWS) < 0.7 if is_masked else None
    a, b = (np.float64(each if mask is None else each[mask]) for each in (x, y))
    for metric, expected, least in [
        (m.MSE(), sk.mean_squared_error(b, a), 0),
        (m.MAE(), sk.mean_absolute_error(b, a), 0),
        (m.R2Score(), sk.r2_score(b, a), 1e-6),
        (m.ExplainedVariance(), sk.explained_variance_score(b, a), 1e-6),
        (m.PearsonCorrCoef(), stats.pearsonr(a, b)[0], 1e-6),
    ]:
        assert streamed(metric, x, y, mask=mask) == approx(expected, rel=1e-6, abs=least), metric


@pytest.mark.parametrize("values", [(7.24, 5.79), (1.37, 1.1), (3.3, 3.9)])
def test_columns_of_one_table_are_as_precise_as_copies(values):
    x, y = np.float32(np.resize([-1, 1], (1 << 17, 1)) * values).T
    expected = sk.r2_score(np.float64(y), np.float64(x))
    assert streamed(m.R2Score(), x, y) == approx(expected, abs=1e-6)


def test_a_light_task_keeps_its_digits_after_a_heavy_one(backend):
    random = np.random.default_rng(0)
    scores, weight = random.random((2, 3000, 2))
    labels = random.random(scores.shape) < scores
    running = Running(m.BinaryAUPRC(tasks=2))
    running.update(scores, labels, sample_weight=weight * [1e15, 1])
    expected = sk.average_precision_score(labels[:, 1], scores[:, 1], sample_weight=weight[:, 1])
    assert running.scores()[()].by_task["1"] == approx(expected, rel=1e-9)


@pytest.mark.parametrize("mask", [None, torch.arange(ROWS) % 3 > 0], ids=["plain", "masked"])
def test_a_constant_has_no_spread_at_all(mask):
    constant, noise = torch.full((ROWS,), 0.1), torch.randn(ROWS)
    assert math.isnan(streamed(m.PearsonCorrCoef(), constant, noise, mask=mask))
    assert streamed(m.R2Score(), noise, constant, mask=mask) == 0
    assert streamed(m.R2Score(), constant, constant, mask=mask) == 1
    assert streamed(m.MSE(), noise, noise, mask=mask) == 0


@pytest.mark.parametrize("cls", [m.MSE, m.MAE, m.MAPE, m.R2Score, m.PearsonCorrCoef, m.BoundedMSE])
def test_one_odd_value_far_into_a_batch_is_found(cls):
    def with_last(values, last):
        return torch.cat([values, torch.tensor([last])])

    x, y = torch.rand(2, ROWS) + 1
    missing = streamed(cls(), with_last(x, math.nan), with_last(y, math.nan))
    assert missing == approx(streamed(cls(), x, y), abs=1e-6)
    with pytest.raises(ValueError, match="1 targets are infinite"):
        streamed(cls(), with_last(x, 1), with_last(y, -math.inf))
    tasks = [torch.stack([with_last(v, 1), with_last(v, n)], 1) for v, n in ((x, math.nan), (y, 1))]
    assert math.isnan(streamed(cls(tasks=2), *tasks))  # The broken task is not left out.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-120, 5), (3000, 30), (0, 200)])
def test_cross_entropy_is_precise_however_wrong_the_model_is(offset, scale, dtype, backend):
    logits, labels = (torch.randn(3000, 40) * scale + offset).to(dtype), torch.randint(39, (3000,))
    logits[:, -1] = -math.inf
    chances = special.log_softmax(logits.double().numpy(), 1)[np.arange(3000), labels]
    metric = m.CategoricalCrossEntropy(from_logits=True)
    assert streamed(metric, logits, labels) == approx(-chances.mean(), rel=1e-6)
    logits[-1, labels[-1] + 1] = math.nan
    assert math.isnan(streamed(metric, logits, labels))
    labels[-1] = -1
    assert streamed(metric, logits, labels) == approx(-chances[:-1].mean(), rel=1e-6)


@pytest.mark.parametrize("peak", [9.3, 17])
def test_perplexity_keeps_the_small_terms_of_a_vocabulary_when_no_error_averages_out(peak, backend):
    logits = torch.zeros(50_257).index_fill(0, torch.tensor(0), peak)
    expected = 1 / special.softmax(logits.double().numpy())[0]
    found = streamed(m.Perplexity(from_logits=True), logits.expand(8, -1), torch.zeros(8).long())
    assert found == approx(expected, rel=1e-6)


@pytest.mark.parametrize("at_once", [1, 6000, 9000])  # one lane, two, and all
@pytest.mark.parametrize("levels", [7, 1 << 20])
def test_weighted_areas_of_tasks_with_ties_gaps_and_a_batch_without_weights(
    levels, at_once, monkeypatch
):
    monkeypatch.setattr("lightmeter.metrics.kernels.curves._SORTED_AT_ONCE", at_once)
    random = np.random.default_rng(levels)
    labels = random.integers(-1, 2, (3000, 3))
    scores = np.float32((random.normal(size=labels.shape) + labels) * levels).round() / 4
    weight = random.random(labels.shape) * (random.random(labels.shape) < 0.9)
    weight[2000:] = 1
    running = Running(m.MetricStack(m.BinaryAUROC(tasks=3), m.BinaryAUPRC(tasks=3)))
    running.update(scores[:2000], labels[:2000], sample_weight=weight[:2000])
    running.update(scores[2000:], labels[2000:])
    for name, oracle in ("roc", sk.roc_auc_score), ("prc", sk.average_precision_score):
        columns = zip(labels.T, scores.T, weight.T, labels.T >= 0, strict=True)
        expected = [oracle(y[at], x[at], sample_weight=w[at]) for y, x, w, at in columns]
        assert [*running.scores()[name,].by_task.values()] == approx(expected, rel=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
def test_few_classes_of_many_cells(weighted, backend):
    scores, labels = torch.randn(ROWS, 5), torch.randint(-1, 4, (ROWS,))
    weight, kept = torch.rand(ROWS) if weighted else torch.ones(ROWS), labels >= 0
    y, x = labels[kept], scores.argmax(1)[kept]
    for metric, oracle in (
        (m.CategoricalF1(), sk.f1_score),
        (m.CategoricalJaccard(), sk.jaccard_score),
    ):
        found = streamed(metric, scores, labels, sample_weight=weight if weighted else None)
        assert found == approx(oracle(y, x, average="macro", sample_weight=weight[kept]))


@pytest.mark.parametrize("length", [ROWS, 1 << 18, 3 * 100_002])
@pytest.mark.parametrize("size", [1, 2, 441, 50_000])
def test_a_devices_sums_by_index_and_counts_are_numpys(length, size):
    index, weights = torch.randint(size, (length,)), torch.rand(length, dtype=torch.float64)
    for each in None, weights, weights > 0.001:
        expected = np.bincount(index, each, size)
        np.testing.assert_allclose(sums.sums_by_index(index, size, each), expected)
    assert sums.count(weights > 0.001) == np.count_nonzero(weights > 0.001)


@pytest.mark.parametrize("rows", [1 << 14, ROWS])
def test_r2_of_two_values_whose_roundings_all_lean_one_way(rows):
    for slope, share in zip(np.linspace(0.3, 2.5, 45), [0.1, 0.5, 0.37] * 15, strict=True):
        y = np.float32(np.arange(rows) < share * rows)
        x = np.float32(y * slope)
        expected = sk.r2_score(np.float64(y), np.float64(x))
        assert streamed(m.R2Score(), x, y) == approx(expected, rel=1e-6, abs=1e-6)


def test_r2_at_the_end_of_float32():
    y = torch.where(torch.arange(ROWS) % 10 > 0, 3e38, -3e38)
    assert streamed(m.R2Score(), y * 0.9, y) == approx(sk.r2_score(y.double(), y.double() * 0.9))


def test_a_users_mean_of_terms_that_cancel():
    class Bias(m.regression.RegressionMetric):
        def statistic(self):
            return Mean(self.reader, lambda cells: cells.difference)

    x = torch.linspace(-1e4, 1e4, ROWS) + 0.01
    assert streamed(Bias(), x, torch.zeros(ROWS)) == approx(x.double().mean().item(), abs=1e-9)


def test_the_group_of_a_row_without_a_target_does_not_matter():
    y, groups = torch.ones(1000), torch.zeros(1000)
    y[900], groups[900] = math.nan, -100
    (running := Running(m.MSE(), groups=2)).update(torch.zeros(1000), y, groups=groups)
    assert running.average == 1


@pytest.mark.parametrize("side", [16, 512])
def test_flags_whose_true_is_255_as_in_an_image_of_one_bit(side, backend):
    clean = torch.rand(2, side, side) < 0.4
    flags, scores = (clean.to(torch.uint8) * 255).view(torch.bool), torch.rand(2, side, side)
    for metric in m.BinaryDice(), m.BinaryF1(), m.BinaryCrossEntropy(from_logits=True):
        assert metric(scores, flags) == metric(scores, clean)
    for metric in m.MSE(), m.PSNR(data_range=1):
        assert metric(scores, clean.byte(), mask=flags) == metric(scores, clean.byte(), mask=clean)
