"""AUROC and AUPRC go on in bins when their scores are too many to keep."""

import io

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running, Snapshot, cost
from lightmeter.metrics.engine import head

AREAS = {"roc": sk.roc_auc_score, "prc": sk.average_precision_score}
SCALES = {
    "logits": lambda z: z,
    "probabilities": torch.sigmoid,
    "confident": lambda z: torch.sigmoid(3 * z + 4),
    "untrained": lambda z: 0.5 + z * 1e-4,
    "far from 0": lambda z: z - 1e3,
    "float64": lambda z: z.double() * 1e-20,
}


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.rand(count, generator=generator) < 0.2
    return torch.randn(count, generator=generator) + 1.5 * labels, labels


def limited(*metrics, limit=0, groups=None, **named):
    return Snapshot.empty(MetricStack(*metrics, **named).members(), groups, limit=limit)


def fed(snapshot, size, x, y, **extras):
    for start in range(0, len(x), size):
        part = slice(start, start + size)
        snapshot = snapshot.updated(x[part], y[part], {k: v[part] for k, v in extras.items()})
    return snapshot


@pytest.fixture
def few_bins(monkeypatch):
    monkeypatch.setattr(head, "BINS", 200)


@pytest.mark.parametrize("scale", SCALES)
def test_ordinary_scores_are_within_a_part_in_a_hundred_thousand(scale):
    z, y = rows(1_200_000)
    x = SCALES[scale](z)
    for (name,), score in fed(limited("roc", "prc"), 500_000, x, y).scores().items():
        error = abs(score.value - AREAS[name](y, x))
        assert error <= min(1e-5, score.error_bound + 1e-12)


@settings(max_examples=60)
@given(
    pool=st.lists(st.floats(allow_nan=False, width=32), min_size=1, max_size=30),
    spread=st.sampled_from([0, 1e-6, 1]),
    in_numpy=st.booleans(),
    seed=st.integers(0, 9),
)
def test_the_bound_holds_for_any_floats(pool, spread, in_numpy, seed):
    rng = np.random.default_rng(seed)
    x = (rng.choice(pool, (400, 2)) + spread * rng.normal(size=(400, 2))).astype(np.float32)
    y, weight = rng.integers(-1, 2, (400, 2)), rng.integers(0, 3, 400) / 2
    stack = {
        "roc": m.BinaryAUROC(tasks=2, task_weights=[1, 3]),
        "prc": m.BinaryAUPRC(tasks=2),
        "trapezoid": m.BinaryAUPRC(tasks=2, method="trapezoid"),
    }
    want = MetricStack(**stack)(x.astype(float), y, sample_weight=weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "BINS", 16)
        patch.setattr("lightmeter.metrics.kernels.arrays.NUMPY_ON_CPU", in_numpy)
        snapshot = limited(**stack).updated(x, y, {"sample_weight": weight})
        for (name,), score in snapshot.scores().items():
            assert abs(score.value - want[name]) <= score.error_bound + 1e-12


def test_the_value_does_not_depend_on_batches_merges_or_checkpoints(backend, few_bins):
    (x, y), empty, file = rows(6000), limited("roc", "prc", limit=10_000), io.BytesIO()
    want = {name: score.value for name, score in fed(empty, 6000, x, y).scores().items()}
    torch.save(fed(empty, 700, x[:4000], y[:4000]).reduced().state_dict(), file)
    file.seek(0)
    first = empty.loaded(torch.load(file, weights_only=True))
    small, large = fed(empty, 50, x[4000:], y[4000:]), fed(empty, 2500, x[:4000], y[:4000])
    halves = fed(empty, 3000, x[:3000], y[:3000]), fed(empty, 3000, x[3000:], y[3000:])
    for found in (
        fed(first, 9, x[4000:], y[4000:]),
        small.merge(large),
        large.merge(small),
        halves[0].reduced().merge(halves[1].reduced()),
    ):
        assert {name: s.value for name, s in found.scores().items()} == approx(want, abs=1e-12)


def test_classes_and_groups_keep_their_own_bins(backend):
    generator = torch.Generator().manual_seed(0)
    y, group = torch.randint(3, (2, 3000), generator=generator)
    x = torch.randn(3000, 3, generator=generator) + torch.eye(3)[y]
    metric = m.CategoricalAUROC(from_logits=True)
    (score,) = fed(limited(metric, groups=3), 1000, x, y, groups=group).scores().values()
    p = x.double().softmax(1)
    assert score.by_class == approx([sk.roc_auc_score(y == c, p[:, c]) for c in range(3)], abs=1e-6)
    want = [sk.roc_auc_score(y[group == g], p[group == g], multi_class="ovr") for g in range(3)]
    assert list(score.by_group.values()) == approx(want, abs=1e-6)
    assert score.error_bound < 1e-6


def test_scores_are_exact_up_to_the_limit():
    (x, y), empty = rows(1001), limited("roc", limit=5000)
    assert fed(empty, 100, x[:1000], y[:1000]).scores()["roc",].error_bound is None
    assert fed(empty, 100, x, y).scores()["roc",].error_bound is not None


def test_past_the_cap_areas_and_their_intervals_go_on(monkeypatch):
    (x, y), found = rows(500), []
    for cap in (1000, 100):
        monkeypatch.setattr(head, "MAX_KEPT_SCORES", cap)
        monkeypatch.setattr(head, "BINS", 4000)
        running, bootstrap = Running(m.BinaryAUROC()), m.Bootstrap(m.BinaryAUROC())
        for each in (running, bootstrap):
            each.update(x, y)
        monkeypatch.setattr("lightmeter.metrics.bootstrap.REPLICATES", 50)
        found.append([running.average, *bootstrap.intervals()[()]])
        assert (running.scores()[()].error_bound is None) == (cap == 1000)
    assert found[1] == approx(found[0])


@pytest.mark.parametrize("metric", ["spearman", cost.empc_score, cost.empb_score], ids=str)
def test_past_the_cap_other_metrics_stop_and_lose_nothing(metric, monkeypatch):
    monkeypatch.setattr(head, "MAX_KEPT_SCORES", 100)
    running, (x, y) = Running(MetricStack("roc", metric)), rows(60)
    extras = {} if isinstance(metric, str) else {"clv": 200}
    running(x, y, **extras)
    before = running.average
    with pytest.raises(ValueError, match="More than 100 scores would be kept"):
        running(x, y, **extras)
    assert running.average == before
