import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from torch import tensor

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, MultiHeadMetric, Running, TensorDict


def test_importing_metrics_and_callbacks_stays_light():
    code = """
import sys, lightmeter.metrics
print([n for n in ("lightning", "mlflow", "hydra", "sympy", "scipy") if n in sys.modules])
import lightning.pytorch
before = set(sys.modules)
import lightmeter.callbacks
print([n for n in ("mlflow", "matplotlib") if n in set(sys.modules) - before])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["[]", "[]"]


def test_equal_statistics_are_shared_and_others_never():
    stack = MetricStack("accuracy", "f1", m.BinaryRecall(), strict=m.BinaryAccuracy(threshold=0.9))
    running = Running(stack)
    running.update(tensor([0.95]), tensor([1]))  # Both thresholds agree on the first batch.
    running.update(tensor([0.7]), tensor([1]))
    assert (running.average["accuracy"], running.average["strict"]) == (1, 0.5)
    assert sum("binary_counts" in key for key in running.state_dict()["heads"][""]) == 2


def held_by(feed):
    """The bytes that Python and NumPy hold after a call, and their peak."""
    tracemalloc.start()
    feed()
    found = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return found


def test_memory_does_not_grow_with_the_batches_or_their_shapes():
    running = Running(m.MSE())

    def feed():
        for step in range(5000):
            running.update(torch.ones(1 + step % 1500), torch.zeros(1 + step % 1500))

    assert held_by(feed)[1] < 10e6  # They hold 30 MB.
    assert running.average == 1


def test_batches_of_changing_shape_dtype_and_keywords(backend):
    running = Running(m.MAE())
    running.update(torch.ones(2, 3), torch.zeros(2, 3))
    running.update(torch.full((2, 5), 2.0).half(), torch.zeros(2, 5), sample_weight=0.5)
    running.update(np.full(4, 3.0), [0, 0, 0, math.nan], mask=[1, 1, 0, 1])
    running.update(tensor(4.0), tensor([0]))
    running.update(torch.full((3, 2), 5.0), torch.zeros(3, 2), mask=tensor([[True, False]]))
    assert running.average == pytest.approx((6 + 10 + 6 + 4 + 15) / (6 + 5 + 2 + 1 + 3))
    assert running.compute().dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("shape", "axis"), [((90, 3000), -1), ((3, 500, 20, 9), 1)])
def test_wide_batches_wait_as_their_best_classes(backend, dtype, shape, axis):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(shape, generator=generator).to(dtype)
    labels = scores.argmax(axis) * (
        torch.rand(scores.argmax(axis).shape, generator=generator) < 0.6
    )
    stack = MetricStack(m.CategoricalF1(class_dim=axis), m.CategoricalAccuracy(class_dim=axis))
    running, weight = Running(stack), torch.arange(len(scores))
    for _ in range(2):
        held, _ = held_by(lambda: running.update(scores, labels, sample_weight=weight))
    assert held < scores.nbytes / 10
    torch.testing.assert_close(running.compute(), stack(scores, labels, sample_weight=weight))
    running.update(scores.index_fill(0, tensor([1]), math.nan), labels)
    assert running.compute().categorical_accuracy.isnan()


@pytest.mark.parametrize("classes", [5, 4000])
def test_sequences_of_any_length_are_scored_together(backend, classes):
    generator = torch.Generator().manual_seed(0)
    running, cells = Running(m.CategoricalF1()), []
    for length in range(10, 20):
        scores = torch.randn(2, length, classes, generator=generator)
        labels = scores.argmax(-1) * torch.randint(2, (2, length), generator=generator)
        running.update(scores, labels)
        cells += zip(labels.ravel().tolist(), scores.argmax(-1).ravel().tolist(), strict=True)
    assert running.average == pytest.approx(sk.f1_score(*zip(*cells, strict=True), average="macro"))


@pytest.mark.parametrize(
    "metric", [m.SID(), m.MSE(tasks=3), m.MSE(task_weights=[1, 2, 7]), m.MSE()], ids=repr
)
def test_columns_and_weights_by_row_survive_the_wait(metric):
    x, y = torch.rand(2, 6, 3, generator=torch.Generator().manual_seed(0))
    for extras in ({}, {"sample_weight": torch.arange(6.0)}):
        running = Running(metric)
        for part in (slice(3), slice(3, 6)):
            running.update(x[part], y[part], **{k: v[part] for k, v in extras.items()})
        assert running.average == pytest.approx(metric(x, y, **extras).item())


@pytest.mark.parametrize(("axis", "shape"), [(2, (3, 1, 3)), (-2, (3, 1, 3, 1))])
def test_a_moved_class_axis_survives_the_wait(axis, shape):
    running, labels = Running(m.CategoricalAccuracy(class_dim=axis)), tensor([1, 2, 0])
    running.update(torch.eye(3)[labels].reshape(shape), labels[:, None])
    assert running.average == 1


@pytest.mark.parametrize("metric", [m.Perplexity(), m.CategoricalF1()], ids=repr)
def test_a_large_batch_with_gaps_is_not_copied(metric):
    scores, labels = torch.rand(8, 257, 2000)[:, :-1], torch.zeros(8, 256, dtype=torch.long)
    _, peak = held_by(lambda: Running(metric).update(scores, labels))
    assert peak < scores.nbytes / 1.9


@pytest.mark.parametrize("classes", [10, 3000])
def test_the_default_device_does_not_matter(classes):
    labels = torch.arange(3_000_000 // classes) % classes
    scores = torch.eye(classes)[labels]
    with torch.device("meta"):
        assert m.CategoricalAccuracy()(scores, labels) == 1


def test_classes_on_the_first_axis_are_not_joined_as_rows():
    running, scores = Running(m.CategoricalAccuracy(class_dim=0)), torch.eye(3)
    running.update(scores, tensor([0, 1, 2]))
    running.update(scores, tensor([0, 0, 0]))
    assert running.average == pytest.approx(4 / 6)


def test_a_change_in_the_number_of_classes_raises_at_once():
    running = Running(m.CategoricalF1())
    running.update(torch.eye(3), torch.arange(3))
    with pytest.raises(ValueError, match="scores 4 classes, but earlier ones scored 3"):
        running.update(torch.eye(4), torch.arange(4))
    running.reset()
    running.update(torch.eye(4), torch.arange(4))
    assert running.average == pytest.approx(1)


def test_a_batch_that_one_head_refuses_reaches_none():
    running = Running(MultiHeadMetric(a=m.MAE(), b=m.MAE()))
    ones = torch.ones(2)
    running.update({"a": ones, "b": ones}, {"a": ones, "b": ones})
    with pytest.raises(ValueError, match="Head 'b'"):
        running.update({"a": ones * 9, "b": torch.ones(3)}, {"a": ones, "b": ones})
    assert running.average == {"a": 0, "b": 0}


def test_keywords_by_head_and_heads_without_data():
    running = Running(MultiHeadMetric(a=m.MAE(), b=m.MAE(), c=m.MAE()))
    x, y = tensor([1.0, 3.0]), torch.zeros(2)
    running.update({"a": x, "b": x, "c": None}, dict.fromkeys("abc", y), mask={"a": x < 2})
    assert running.average == pytest.approx({"a": 1, "b": 2, "c": math.nan}, nan_ok=True)


def test_a_keyword_that_nobody_takes_warns_once():
    running = Running(m.MSE())
    with pytest.warns(UserWarning, match="takes 'weights'") as caught:
        running.update(torch.ones(2), torch.ones(2), weights=torch.ones(2))
        running.update(torch.ones(2), torch.ones(2), weights=torch.ones(2))
    assert len(caught) == 1


def test_a_half_precision_loss_does_not_stall():
    running = Running(lambda inputs, targets: inputs.mean())
    for _ in range(1000):
        running.update(torch.ones(3, dtype=torch.bfloat16), torch.ones(3))
    assert running.average == 1


@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize("rows", [1000, 1_000_000])
def test_a_large_mean_does_not_cancel(backend, rows, missing):
    rng = np.random.default_rng(0)
    y = 1e9 + rng.normal(size=rows)
    x, kept = y + rng.normal(size=rows) * 1e-3, rng.random(rows) >= missing
    running = Running(m.R2Score())
    for part in np.split(np.arange(rows), 10):
        running(x[part], np.where(kept, y, math.nan)[part])
    assert 1 - running.average == pytest.approx(1 - sk.r2_score(y[kept], x[kept]), rel=1e-4)


@pytest.mark.parametrize("weight", [None, [0.1, 0.7, 0.3]])
def test_constant_data_is_seen_as_constant(backend, weight):
    running = Running(MetricStack("r2", "pearson", "spearman"))
    for _ in range(3):
        running(np.array([1.0, 2.0, 4.0]), np.full(3, 0.1), sample_weight=weight)
    want = {"r2": 0, "pearson": math.nan, "spearman": math.nan}
    assert running.average == pytest.approx(want, nan_ok=True)


def test_a_metric_added_since_the_state_was_saved_is_nan_until_reset():
    x, y = tensor([1.0, 2.0]), torch.zeros(2)
    before, after = Running(MetricStack("mse", "r2")), Running(MetricStack("rmse", "mae"))
    before.update(x, y)
    with pytest.warns(m.UnmatchedStateWarning, match="belong to 'mae'.*gather moments"):
        after.load_state_dict(before.state_dict())
    after.update(x, y)
    again = after.fresh()
    with pytest.warns(m.UnmatchedStateWarning, match="belong to 'mae'"):
        again.load_state_dict(after.state_dict())
    assert again.average == pytest.approx({"rmse": 2.5**0.5, "mae": math.nan}, nan_ok=True)
    after.reset()
    after.update(x, y)
    assert after.average["mae"] == 1.5


def test_state_from_a_later_release_and_other_metrics_are_refused():
    with pytest.raises(ValueError, match="Upgrade lightmeter"):
        Running(m.MSE()).load_state_dict({"version": 5})
    with pytest.raises(ValueError, match="gather different things"):
        Running(m.MSE()).merge(Running(m.MAE()))


def test_tensor_dict():
    values = TensorDict(a=tensor([1.0, 2.0]), b=TensorDict(c=tensor([3.0, 6.0])))
    assert values[1].item() == {"a": 2, "b": {"c": 6}}
    assert (1 - values[0] / values[1]).item() == {"a": 0.5, "b": {"c": 0.5}}
    assert [values[0].min(), values[0].max(), values[0].sum(), values[0].mean()] == [1, 3, 4, 2]
    assert values.to("meta").b.c.is_meta
    with pytest.raises(KeyError, match="keys differ"):
        values + TensorDict(a=1)
