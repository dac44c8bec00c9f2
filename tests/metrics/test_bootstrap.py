import numpy as np
import pytest
import torch

from lightmeter import metrics as m
from lightmeter.metrics import Bootstrap, MetricStack, MultiHeadMetric, Running
from lightmeter.metrics.cost import CostMetric
from tests.metrics.oracles import BUILT_IN, assert_same, build, is_spectral, sample

MATRIX = {"fp_cost": 1, "fn_cost": 5}
METRICS = [
    *(build(c) if is_spectral(c) else build(c, tasks=2) for c in BUILT_IN if not c.is_count),
    m.BinaryAUROC(bins=8, tasks=2),
    *(CostMetric(MATRIX, s, tasks=2) for s in ("savings", "max_profit", "empirical_max_profit")),
]


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.alias)
def test_a_replicate_is_the_metric_under_its_weights(metric):
    x, y = sample(type(metric), (60,) if is_spectral(type(metric)) else (60, 2))
    rng = np.random.default_rng(0)
    group, own, weights = (
        np.arange(60) % 5,
        rng.integers(1, 3, 60),
        rng.integers(0, 3, (3, 5)) * 1.0,
    )
    running = Running(metric, groups=5)
    running.update(x, y, groups=group, sample_weight=own)
    got = running.snapshot().resampler(())(weights)[()]
    assert_same(got, [Running(metric)(x, y, sample_weight=own * row[group]) for row in weights])


@pytest.mark.parametrize("replicates", [1, 4])
@pytest.mark.parametrize("labels", [[0, 1, -1], [0], [1], [-1]])
def test_one_sort_serves_every_replicate_of_a_curve(labels, replicates):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 900, 3000).astype(np.float32), rng.choice(labels, 3000)
    group, weights = np.arange(3000) % 5, rng.integers(0, 3, (replicates, 5)) * 1.0
    for metric in (m.BinaryAUROC(), m.BinaryAUPRC(), m.BinaryAUPRC(method="trapezoid")):
        running = Running(metric, groups=5)
        running.update(x, y, groups=group)
        got = running.snapshot().resampler(())(weights)[()]
        repeated = (np.repeat(np.arange(3000), row[group].astype(int)) for row in weights)
        assert_same(got, [metric(x[rows], y[rows]) for rows in repeated])


def test_intervals_are_seeded_and_do_not_depend_on_the_batch_size(backend):
    x, y = sample(m.BinaryF1, (300,))
    heads = MultiHeadMetric(a=MetricStack("f1", "roc", "confusion_counts"), b=torch.nn.L1Loss())

    def intervals(size, seed):
        bootstrap = Bootstrap(heads, seed)
        for xs, ys in zip(x.split(size), y.split(size), strict=True):
            bootstrap.update({"a": xs}, {"a": ys}, mask=None)
        return bootstrap.intervals()

    assert list(intervals(300, 0)) == [("a", "f1"), ("a", "roc")]
    assert intervals(300, 0) == intervals(7, 0) != intervals(300, 1)


def test_the_tokens_of_a_row_are_resampled_together():
    hits = (torch.arange(200) % 2).float()[:, None]
    widths = []
    for tokens in (1, 50):
        bootstrap = Bootstrap(m.BinaryAccuracy())
        bootstrap.update(hits.expand(200, tokens), torch.ones(200, tokens))
        widths.append(np.ptp(bootstrap.intervals()[()]))
    assert widths[0] == pytest.approx(widths[1]) == pytest.approx(0.14, abs=0.02)


def test_95_percent_intervals_cover_93_to_97_percent_of_the_time():
    rng, covered = np.random.default_rng(0), []
    for seed in range(600):
        y = rng.normal(size=400)
        bootstrap = Bootstrap(MetricStack("mae", "pearson"), seed)
        bootstrap.update(y + rng.normal(size=400), y)
        truths = zip(bootstrap.intervals().values(), [(2 / np.pi) ** 0.5, 0.5**0.5], strict=True)
        covered.append([low <= truth <= high for (low, high), truth in truths])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_a_state_too_large_to_copy_is_refused():
    with pytest.raises(ValueError, match="categorical_f1 has 150001"):
        Bootstrap(m.CategoricalF1(num_classes=50_000)).update(torch.arange(3), torch.arange(3))
