"""What holds for every metric. A newly registered one fails here until it has an oracle."""

import io
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightmeter import metrics as m
from lightmeter import naming
from lightmeter.metrics import Running
from lightmeter.metrics.engine import backlog
from lightmeter.metrics.kernels import arrays, sums
from tests.metrics.oracles import BUILT_IN, answer, assert_same, build, is_spectral, numbers, sample

pytestmark = pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)


def over_tasks(cls, x, y, w, task_weights):
    answers = [answer(cls, x[:, t], y[:, t], w[:, t]) for t in range(y.shape[1])]
    table = np.array([numbers(each) for each in answers])
    if cls.is_count:
        return table.sum(0)
    weights = np.array(task_weights) * ~np.isnan(table[:, 0])
    return np.average(np.nan_to_num(table[:, 0]), weights=weights) if weights.any() else math.nan


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_split_merged_in_any_order_equals_one_call_and_the_oracle(cls, backend, data):
    rows, seed = data.draw(st.integers(1, 40)), data.draw(st.integers(0, 999))
    task_weights = [1.0, 2.5, 0.5] if not is_spectral(cls) and data.draw(st.booleans()) else None
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    shape, rng = (rows, 3) if task_weights else (rows,), np.random.default_rng(seed)
    x, y = sample(cls, shape, seed, dtype)
    extras, weight, group = {}, np.ones(shape), rng.integers(0, 2, rows)
    if data.draw(st.booleans(), label="weighted"):
        weight = rng.integers(0, 5, shape) / 2
        extras["sample_weight"] = torch.tensor(weight)
    clean = x.double().numpy().copy()
    if data.draw(st.booleans(), label="masked"):
        extras["mask"] = torch.tensor(rng.random(shape) < 0.7)
        weight = weight * extras["mask"].numpy()
        x[~extras["mask"]] = data.draw(st.sampled_from([math.nan, math.inf, -7.0]))

    def expected(weight):
        if task_weights:
            return over_tasks(cls, clean, y.numpy(), weight, task_weights)
        return answer(cls, clean, y.numpy(), weight)

    metric = build(cls, tasks=3, task_weights=task_weights) if task_weights else build(cls)
    assert_same(metric(x, y, **extras), expected(weight))

    cuts = sorted(data.draw(st.lists(st.integers(0, rows), max_size=4)))
    shares = [Running(metric, groups=["a", "b"]) for _ in range(2)]
    for part in data.draw(st.permutations(np.split(np.arange(rows), cuts))):
        share = data.draw(st.sampled_from(shares))
        feed = data.draw(st.sampled_from([share.update, share]))
        feed(x[part], y[part], groups=group[part], **{k: v[part] for k, v in extras.items()})
    total = shares[0].merge(shares[1])
    assert_same(total.compute(), expected(weight))
    assert_same(total.average, expected(weight))
    in_b = (group == 1).reshape(-1, *[1] * (len(shape) - 1))
    assert_same(total.scores()[()].by_group["b"], expected(weight * in_b))


def test_a_large_batch_in_pieces_equals_the_oracle(cls, monkeypatch):
    monkeypatch.setitem(backlog._BLOCK, True, 50)
    x, y = sample(cls, (333,))
    weight = np.arange(333) % 3
    got = build(cls)(x, y, sample_weight=weight)
    assert_same(got, answer(cls, x.numpy(), y.numpy(), weight))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("tasks", [None, 3])
def test_the_shortcuts_for_large_arrays_equal_the_oracle(cls, monkeypatch, tasks, masked):
    monkeypatch.setattr(arrays, "LARGE", 100)
    monkeypatch.setattr(sums, "BLAS_THREADS", 100)
    tasks = None if is_spectral(cls) else tasks
    shape = (4200, tasks) if tasks else (4200,)
    (x, y), weight, extras = sample(cls, shape), np.ones(shape), {}
    clean = x.numpy().copy()
    if masked:
        extras["mask"] = torch.tensor(np.random.default_rng(0).random(shape) < 0.7)
        extras["mask"][:5] = False
        x[~extras["mask"]], weight = math.nan, extras["mask"].numpy() * 1.0
    if tasks:
        want = over_tasks(cls, clean, y.numpy(), weight, [1] * tasks)
    else:
        want = answer(cls, clean, y.numpy(), weight)
    assert_same(build(cls, tasks=tasks)(x, y, **extras), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sequences_of_uneven_length_equal_their_cells(cls, backend, dtype):
    running, parts = Running(build(cls, tasks="pooled")), []
    for length in (5, 1, 3, 5):
        x, y = sample(cls, (4, length), length, dtype)
        mask = torch.arange(y.numel()).view(y.shape) % 3 > 0
        running.update(x.transpose(0, 1).contiguous().transpose(0, 1), y, mask=mask)
        parts.append([each.flatten(0, 1) for each in (x, y, mask)])
    assert_same(running.average, build(cls)(*map(torch.cat, zip(*parts, strict=True))))


def test_a_nan_prediction_makes_it_nan_even_in_one_task(cls, backend):
    x, y = sample(cls, (20,) if is_spectral(cls) else (20, 2))
    x[3, 1] = math.nan
    metric = build(cls) if is_spectral(cls) else build(cls, tasks=2)
    assert np.isnan(numbers(metric(x, y))).all()


def test_an_overflow_in_one_task_is_never_left_out_of_the_mean(cls, backend):
    options = {"from_logits": True} if "from_logits" in naming.option_names(cls) else {}
    x, y = sample(cls, (20,) if is_spectral(cls) else (20, 2))
    x[3, 1] = math.inf
    running = Running(build(cls, tasks=y.shape[1], **options))
    running.update(x, y)
    score = running.scores()[()]
    assert np.isnan(numbers(score.by_task)).any() == np.isnan(numbers(score.value)).any()


def test_a_negative_weight_raises_by_the_next_read(cls, backend):
    running = Running(build(cls))
    running.update(*sample(cls, (3,)), sample_weight=torch.tensor([1.0, -1.0, 1.0]))
    with pytest.raises(ValueError, match="weights are negative"):
        running.compute()


def test_the_caller_may_reuse_its_tensors(cls, backend):
    x, y = sample(cls, (30,))
    weight = torch.ones(30, dtype=torch.float64)
    want, queued, at_once = build(cls)(x, y), Running(build(cls)), Running(build(cls))
    queued.update(x, y, sample_weight=weight)
    at_once(x, y, sample_weight=weight)
    x.zero_(), y.zero_(), weight.zero_()
    assert_same(queued.average, want)
    assert_same(at_once.average, want)


def test_state_survives_a_safe_load_and_pickling(cls, backend):
    x, y = sample(cls, (40,))
    first, second, file = Running(build(cls)), Running(build(cls)), io.BytesIO()
    with torch.inference_mode():
        first.update(x[:25], y[:25])
        torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    for running in (first, pickle.loads(pickle.dumps(second))):
        running.update(x[25:], y[25:])
        assert_same(running.average, build(cls)(x, y))


def test_a_host_state_goes_on_in_tensors(cls, monkeypatch):
    x, y = sample(cls, (40,))
    running = Running(build(cls))
    running.update(x[:25], y[:25])
    state, wants = running.state_dict(), [build(cls)(x[:25], y[:25]), build(cls)(x, y)]
    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", False)
    running = Running(build(cls))
    running.load_state_dict(state)
    assert_same(running.compute(), wants[0])
    running.update(x[25:], y[25:])
    assert_same(running.compute(), wants[1])


def test_without_float64_it_is_within_a_part_in_ten_thousand(cls, monkeypatch):
    x, y = sample(cls, (4000,))
    weight = torch.arange(4000) % 3
    want = build(cls)(x, y, sample_weight=weight)
    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", False)
    monkeypatch.setattr(arrays, "NO_FLOAT64_DEVICES", {"cpu"})
    running, types = Running(build(cls)), set()
    for part in torch.arange(4000).split(100):
        running(x[part], y[part].float(), sample_weight=weight[part])
    arrays.map_arrays(lambda tensor: types.add(tensor.dtype), running.state_dict())
    assert torch.float64 not in types
    assert_same(running.average, want, tolerance=1e-4)


def test_as_a_loss_it_has_the_metrics_value_and_a_true_gradient(cls):
    if not cls.differentiable:
        with pytest.raises(TypeError, match="no gradient"):
            build(cls).as_loss()
        return
    x, y = sample(cls, (8,), dtype=torch.float64)
    x = x * 0.9 + 0.0123  # off the kinks of |x - y|
    loss, mask = build(cls).as_loss(), torch.arange(8) != 2
    x[2] = math.nan
    sign = -1 if cls.direction is m.Direction.MAXIMIZE else 1
    assert_same(loss(x, y, mask), sign * build(cls)(x, y, mask))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.autograd.gradcheck(lambda x: loss(x, y, mask), x.requires_grad_())
    nothing = loss(x, y, torch.zeros(8, dtype=torch.bool))
    assert nothing == 0
    assert not torch.autograd.grad(nothing, x)[0].any()
    assert loss(x[:1], y[:1]).isfinite()  # Correlations are undefined here.
    assert loss(x, y).isnan()
