"""Retrieval, against every order of the ties, scikit-learn and ranx."""

import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running
from lightmeter.metrics.engine import backlog
from lightmeter.metrics.kernels import rankings
from tests.metrics.oracles import assert_same, of_query

SIX = m.NDCG, m.MeanReciprocalRank, m.RecallAtK, m.PrecisionAtK, m.AveragePrecisionAtK, m.HitRate


def six(k=None, **options):
    return MetricStack(*(cls(k, **options) for cls in SIX))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 10**6), k=st.sampled_from([None, 1, 2, 3, 9]))
def test_padded_lists_with_ties_give_the_mean_over_all_orders(backend, monkeypatch, seed, k):
    rng, running, rows = np.random.default_rng(seed), Running(six(k)), []
    monkeypatch.setitem(backlog._BLOCK, True, int(rng.choice([30, 10**6])))
    for width in rng.integers(2, 7, 2):
        scores = rng.choice([-math.inf, -2, -1, 0, 3, math.inf], (4, width))
        gains = rng.choice([0, 0, 1, 3], (4, width)).astype(rng.choice(["?", "u1", "i8", "f4"]))
        mask, weight = rng.random((4, width)) < 0.8, rng.integers(1, 4, 4)
        own = zip(scores, gains * 1.0, mask, weight, strict=True)
        rows += [((*s[kept],), (*g[kept],), w) for s, g, kept, w in own if g[kept].any()]
        if gains.dtype.kind in "if" and rng.random() < 0.5:
            gains[~mask], gains[0, 0] = -1 if gains.dtype.kind == "i" else math.nan, gains[0, 0]
            mask = mask | (gains != gains) | (gains == -1)
        scores[~mask] = math.nan
        running.update(scores, gains, mask, weight)
    weights = [w for *_, w in rows]
    want = [[of_query(cls, s, g, k) for s, g, _ in rows] for cls in SIX]
    assert_same(running.compute(), np.average(want, 1, weights) if rows else [math.nan] * 6)


@pytest.mark.parametrize("k", [None, 1, 10])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.long])
def test_long_lists_give_scikit_learns_ndcg_ties_and_all(backend, k, dtype):
    generator = torch.Generator().manual_seed(0)
    gains = torch.randint(4, (7, 3001), generator=generator) * (torch.arange(3001) % 3 == 0)
    scores = (torch.randn(gains.shape, generator=generator) * 2 + gains).to(dtype)
    scores[0, -1] = 100  # among the few that are left over when a row is folded
    assert_same(m.NDCG(k)(scores, gains), sk.ndcg_score(gains, scores.double(), k=k))


def test_without_ties_all_six_are_ranxs(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling would take a minute.
    monkeypatch.setenv("IR_DATASETS_HOME", ".")
    ranx = pytest.importorskip("ranx")
    rng = np.random.default_rng(0)
    scores, gains = rng.normal(size=(30, 40)), np.zeros((30, 40), int)
    for row in gains:  # Up to k are relevant: ranx's average precision divides by all of them.
        row[rng.choice(40, rng.integers(1, 6), replace=False)] = rng.integers(1, 4)
    run = {
        f"q{q}": {f"d{d}": s for d, s in enumerate(row)} for q, row in enumerate(scores.tolist())
    }
    qrels = {
        f"q{q}": {f"d{d}": int(row[d]) for d in row.nonzero()[0]} for q, row in enumerate(gains)
    }
    for k, suffix in ((5, "@5"), (None, "")):
        names = [n + suffix for n in ("ndcg", "mrr", "recall", "precision", "map", "hit_rate")]
        assert_same(six(k)(scores, gains), ranx.evaluate(ranx.Qrels(qrels), ranx.Run(run), names))


def test_a_constant_model_scores_the_same_wherever_the_relevant_candidate_stands(backend):
    found = [six(5)(torch.zeros(1, 1000), [at]) for at in (0, 999)]
    assert found[0] == found[1]
    assert found[0].hit_rate == approx(0.005)
    assert found[0].mrr == approx(sum(1 / place for place in range(1, 6)) / 1000)


def test_an_index_equals_its_row_of_gains_also_at_each_position_of_a_sequence(backend):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(4, 6, 30, generator=generator).round()
    index = torch.randint(1, 30, (4, 6), generator=generator) * (torch.arange(6) > 1)
    gains = torch.nn.functional.one_hot(index[:, 2:], 30).flatten(0, 1)
    want = six(5)(scores[:, 2:].flatten(0, 1), gains)
    assert_same(six(5, mask_target=0)(scores, index), want)
    assert_same(six(5)(scores[:, 2:].reshape(-1, 30, 1), gains), want)
    assert_same(six(5)(scores[:, 2:].reshape(-1, 30), index[:, 2:].reshape(-1, 1) * 1.0), want)


def test_all_depths_and_groups_share_one_search(monkeypatch):
    depths, search = [], rankings.top_k
    monkeypatch.setattr(rankings, "top_k", lambda x, k: depths.append(k) or search(x, k))
    stack = m.stack_of(["hit_rate@1", "ndcg", "Recall@20", "mrr"], "retrieval")
    running, scores = Running(stack, groups=2), torch.randn(8, 100)
    running.update(scores, torch.arange(8), groups=torch.arange(8) % 2)
    assert list(running.average) == ["hit_rate_at_1", "ndcg", "recall_at_20", "mrr"]
    assert depths == [21]
    assert running.average["ndcg"] == approx(m.NDCG(10)(scores, torch.arange(8)).item())


def test_the_support_is_the_queries_that_have_something_relevant():
    running = Running(m.NDCG())
    running.update([[2.0, 1.0], [2.0, 1.0], [1.0, 2.0]], [[1, 0], [0, 0], [0, 2]])
    assert (running.scores()[()].value, running.scores()[()].support) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1, 0.2], [0, 1]), "queries by candidates"),
        (([[0.1, 0.2, 0.3]], [[0, 2]]), "1 for each relevant candidate"),
        (([[0.1, 0.2]], [2]), "not the index of a candidate"),
        (([[0.1, 0.2]], [[1, -2]]), "negative or infinite"),
        (([[0.1, 0.2]], [[1, math.inf]]), "negative or infinite"),
        (([[0.1, 0.2]], [[1, 0]], [[0, -math.inf]]), "mask == 0"),
        (([[0.1, 0.2]], [[1, 0]], [[1, 1, 1]]), "mask has shape"),
        (([[0.1, 0.2]], [[1, 0]], None, [[1, 2]]), "one per query"),
    ],
)
def test_misuse_names_its_cure(backend, arguments, message):
    with pytest.raises(ValueError, match=message):
        m.NDCG()(*arguments)


@pytest.mark.parametrize(
    ("gains", "message"), [([[1, -1]] * 8, "targets > 0"), ([[1]] * 8, "one candidate")]
)
def test_data_in_which_no_order_could_be_wrong_is_doubted(backend, gains, message):
    running = Running(m.NDCG())
    running.update(np.ones_like(gains, float), gains)
    with pytest.raises(ValueError, match=message):
        running.snapshot().check_doubts(refused_from=8)
    running.update([[1.0, 2.0]], [[0, 1]])
    running.snapshot().check_doubts(refused_from=8)


def test_the_kinds_k_gives_way_to_none_and_to_a_name():
    stack = m.stack_of(["ndcg", "recall_at_20", "hit_rate@3"], "retrieval", {"k": None})
    assert {name: each.k for name, each in stack.items()} == {
        "ndcg": None,
        "recall_at_20": 20,
        "hit_rate_at_3": 3,
    }
    with pytest.raises(ValueError, match="top_k_accuracy"):
        m.stack_of("accuracy@5", "multiclass")


def test_padding_comes_after_the_lowest_scores_and_per_sample_changes_nothing(backend):
    scores = torch.tensor([[0, -math.inf, torch.finfo().min]])
    for metric in (m.MeanReciprocalRank(), m.MeanReciprocalRank(per_sample=True)):
        assert [metric(scores, [at], [[0, 1, 1]]) for at in (1, 2)] == [0.5, 1]
