import math
import weakref

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running
from lightmeter.metrics.kernels import arrays, curves, sort_keys
from tests.metrics.oracles import assert_same


def state_bytes(running):
    sizes = []
    arrays.map_arrays(lambda array: sizes.append(array.nbytes), running.state_dict())
    return sum(sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_logits_keep_their_order(dtype):
    logits = tensor([40, 41, 42, 43], dtype=dtype)
    assert m.BinaryAUROC(from_logits=True)(logits, tensor([0, 0, 1, 1])) == 1


def test_confident_softmax_rows_keep_their_order():
    logits = tensor([[0.0, 40], [0, 41], [0, 42], [0, math.inf]])
    assert m.CategoricalAUROC(from_logits=True)(logits, tensor([0, 0, 1, 1])) == 1


@given(data=st.data(), width=st.sampled_from([32, 64]))
def test_packed_keys_agree_with_the_general_sort_on_any_floats(data, width):
    pool = data.draw(st.lists(st.floats(allow_nan=False, width=width), min_size=1, max_size=6))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    x = rng.choice(np.array([*pool, 0.0, -0.0], dtype=f"float{width}"), (12, 3))
    y = rng.integers(-1, 2, (12, 3))
    y[0] = 0
    areas = m.BinaryAUROC(tasks=3), m.BinaryAUPRC(tasks=3)
    stack = MetricStack(*areas, trapezoid=m.BinaryAUPRC(tasks=3, method="trapezoid"))
    assert_same(stack(x, y), stack(x, y, sample_weight=np.full(12, 0.3)))


@pytest.mark.parametrize("tasks", [1, 3])
@given(pool=st.lists(st.floats(allow_nan=False, width=32), min_size=1, max_size=40))
def test_packed_positions_order_any_floats(pool, tasks):
    rng = np.random.default_rng(0)
    x = rng.choice(np.array([*pool, 0.0, -0.0], dtype=np.float32), 2100)
    lane = rng.integers(0, tasks, 2100)
    assert np.array_equal(sort_keys.order(x, lane, tasks), np.lexsort((-x, lane)))


@pytest.mark.parametrize("tiny", [1e-3, 5e-324])
def test_float64_scores_of_both_signs_keep_every_rank(tiny):
    x = np.array([-1e300, -tiny, 0, tiny, 2 * tiny, 1, np.nextafter(1, 2), 1e300])
    y = np.array([0, 1, 0, 1, 0, 0, 1, 1])
    assert m.BinaryAUROC()(x, y) == sk.roc_auc_score(y, np.arange(8))


def test_a_task_without_labels_is_nan_and_left_out():
    running = Running(m.BinaryAUROC(tasks=["a", "b", "c"]))
    labels = tensor([[0, -1, 0], [0, -1, 1], [1, -1, 0], [1, -1, 1]])
    running.update(torch.arange(4.0)[:, None].expand(4, 3), labels)
    score = running.scores()[()]
    assert score.value == 0.875
    assert score.by_task == pytest.approx({"a": 1, "b": math.nan, "c": 0.75}, nan_ok=True)
    assert score.support_by_task == {"a": 4, "b": 0, "c": 4}


def test_areas_share_one_sort(monkeypatch):
    calls, sort = [], curves.curve_of_cells
    monkeypatch.setattr(curves, "curve_of_cells", lambda *args: calls.append(1) or sort(*args))
    MetricStack("roc", "prc")(tensor([0.1, 0.9]), tensor([0, 1]))
    assert len(calls) == 1


def test_kept_scores_take_five_bytes_and_no_graph():
    running, weight = Running(MetricStack("roc", "prc")), torch.ones(1, requires_grad=True)
    for _ in range(1000):
        hidden = torch.rand(64)
        running.update(hidden * weight, torch.arange(64) % 2)
    saved = weakref.ref(hidden)
    del hidden
    assert saved() is None
    assert state_bytes(running) < 5 * 64_000 + 100


def test_bins_give_constant_memory_and_the_stated_error(backend):
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(2, (20_000,), generator=generator)
    logits = torch.randn(20_000, generator=generator) + y
    running = Running(
        MetricStack(*(c(bins=256, from_logits=True) for c in (m.BinaryAUROC, m.BinaryAUPRC)))
    )
    running.update(logits[:100], y[:100])
    size = state_bytes(running)
    running.update(logits[100:], y[100:])
    assert state_bytes(running) == size
    step = (logits.double().sigmoid() * 256).floor().long()
    want = {"roc": sk.roc_auc_score(y, step), "prc": sk.average_precision_score(y, step)}
    assert running.average == pytest.approx(want)
    shares = [step[y == label].bincount(minlength=256) / (y == label).sum() for label in (0, 1)]
    assert abs(want["roc"] - sk.roc_auc_score(y, logits)) <= (shares[0] * shares[1]).sum() / 2


@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_binned_classes_with_tasks_masks_and_weights(backend, average):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(64, (50, 2, 3), generator=generator) / 64
    y = torch.randint(-1, 3, (50, 2), generator=generator)
    weight = torch.rand(50, generator=generator)
    for cls in (m.CategoricalAUROC, m.CategoricalAUPRC):
        exact = cls(tasks=2, average=average)(x, y, sample_weight=weight)
        assert_same(cls(tasks=2, average=average, bins=64)(x, y, sample_weight=weight), exact)


def test_weighted_average_over_classes():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(60, 3, generator=generator).softmax(1), tensor([0] * 40 + [1] * 15 + [2] * 5)
    want = sk.roc_auc_score(y, x, multi_class="ovr", average="weighted")
    assert m.CategoricalAUROC(average="weighted")(x, y) == pytest.approx(want)
