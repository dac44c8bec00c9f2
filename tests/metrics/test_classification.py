import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

from lightmeter import metrics as m
from lightmeter import naming
from lightmeter.metrics import MetricStack, Running
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.argmax import best_class
from tests.metrics.oracles import BUILT_IN, answer, assert_same, build, sample


def test_the_screening_example():
    sick = torch.arange(100) < 10
    flagged = (torch.arange(100) >= 8) & (torch.arange(100) < 12)
    stack = MetricStack(m.ConfusionCounts(), "accuracy", m.BinaryPrecision(), m.BinaryRecall())
    got = stack(flagged, sick).item()
    assert got.pop("confusion_counts") == {"tp": 2, "fp": 2, "fn": 8, "tn": 88}
    assert list(got.values()) == pytest.approx([0.9, 0.5, 0.2])


def test_a_logit_is_never_taken_for_a_probability():
    running = Running(MetricStack(m.BinaryAUROC(), m.BinaryRecall(from_logits=True)))
    running.update(tensor([0.9]), tensor([0]))
    running.update(tensor([1.5]), tensor([1]))
    assert running.average["roc"] == 1
    assert m.BinaryRecall(from_logits=True)(tensor([0.3]), tensor([1])) == 1


@pytest.mark.parametrize("cls", [c for c in BUILT_IN if "from_logits" in naming.option_names(c)])
def test_logits_give_what_their_probabilities_give(cls, backend):
    logits = torch.randn(sample(cls, (50,))[0].shape, generator=torch.Generator().manual_seed(1))
    y = sample(cls, (50,))[1]
    x = logits.double().softmax(1) if logits.ndim == 2 else logits.double().sigmoid()
    want = answer(cls, x.numpy(), y.numpy(), np.ones(50))
    assert_same(build(cls, from_logits=True)(logits, y), want)


def test_accuracy_is_the_share_correct():
    guesses, labels = torch.zeros(10, dtype=torch.long), tensor([0] * 9 + [1])
    assert m.CategoricalAccuracy(num_classes=2)(guesses, labels) == pytest.approx(0.9)
    assert m.CategoricalBalancedAccuracy(num_classes=2)(guesses, labels) == 0.5


def test_an_ignored_class_is_left_out_of_the_macro_average(backend):
    recall = m.CategoricalRecall(mask_target=0, num_classes=3)
    assert recall(tensor([0, 0, 1, 2, 2]), tensor([0, 1, 1, 2, 2])) == 0.75


def test_absent_classes_are_nan_and_left_out():
    running = Running(m.CategoricalRecall(num_classes=4))
    running.update(tensor([0, 2, 2]), tensor([0, 0, 2]))
    score = running.scores()[()]
    assert score.value == pytest.approx(0.75)
    assert score.by_class == pytest.approx([0.5, math.nan, 1, math.nan], nan_ok=True)


def test_counts_stay_exact_past_float32():
    running = Running(m.ConfusionCounts())
    ones = torch.ones(2**22, dtype=torch.bool)
    for _ in range(4):
        running.update(ones, ones)
    running.update(ones[:1], ones[:1])
    assert running.compute().tp.item() == running.average["tp"] == 16_777_217


@pytest.mark.parametrize("label_shape", [(2, 9, 7), (2, 1, 9, 7)])
def test_segmentation_maps_with_an_ignored_label(backend, label_shape):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(4, (2, 5, 9, 7), generator=generator).float()
    labels = torch.randint(5, (2, 9, 7), generator=generator, dtype=torch.uint8)
    labels[:, :2] = 255
    kept = labels != 255
    want = sk.jaccard_score(labels[kept], scores.argmax(1)[kept], average="macro")
    got = m.CategoricalJaccard(mask_target=255, class_dim=1)(scores, labels.reshape(label_shape))
    assert got == pytest.approx(want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    "shape",
    [(5, 3), (3, 300, 4), (2500, 7), (20_011, 7), (1, 9, 500, 500), (700, 3001), (2, 520, 2048)],
)
@settings(max_examples=6)
@given(data=st.data())
def test_every_search_for_the_best_class_agrees_with_torch(shape, dtype, data):
    axis = data.draw(st.sampled_from(range(len(shape))[::-1]))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2)))
    scores = torch.randint(200, shape, generator=generator).to(dtype)
    if dtype.is_floating_point:
        scores.view(-1)[data.draw(st.integers(0, 14))] = math.nan
    if data.draw(st.booleans(), label="transposed"):
        scores = scores.mT.contiguous().mT
    before = scores.clone()
    best, index = (torch.as_tensor(each).reshape(-1) for each in best_class(scores, axis))
    torch.testing.assert_close(scores, before, equal_nan=True)
    want_best, want_index = (each.reshape(-1) for each in scores.max(axis))
    torch.testing.assert_close(best.float(), want_best.float(), equal_nan=True)
    assert torch.equal(index[~best.isnan()], want_index[~best.isnan()])


def test_state_is_linear_in_the_classes():
    classes = 200_000
    running = Running(m.CategoricalF1(num_classes=classes))
    running.update(torch.arange(classes), torch.arange(classes))
    sizes = []
    arrays.map_arrays(lambda array: sizes.append(array.nbytes), running.state_dict())
    assert sum(sizes) < 25 * classes
    assert running.average == pytest.approx(1)


def test_labels_of_minus_one_and_one_are_pointed_out():
    running = Running(m.BinaryAccuracy())
    running.update(tensor([0.9, 0.9]), tensor([1, -1]))
    with pytest.warns(UserWarning, match="-1 and 1 but no 0"):
        assert running.average == 1
    running.update(tensor([0.9]), tensor([0]))
    with np.testing.assert_no_warnings():
        assert running.average == 0.5


@pytest.mark.parametrize(
    ("metric", "inputs", "targets", "message"),
    [
        (m.BinaryF1(), [[0.1, 0.7, 0.2]], [1], "use a Categorical metric"),
        (m.CategoricalF1(), [[0.1], [0.9]], [0, 1], "use a Binary metric"),
        (m.CategoricalF1(), [[0.1, 0.9]], [[0, 1, 0]], "one-hot or soft"),
        (m.CategoricalF1(), [0, 1], [0, 1], "one-hot rows, pass the argmax.*set num_classes"),
        (m.CategoricalF1(num_classes=3), [[0.1, 0.9]], [1], "num_classes is 3"),
        (m.Perplexity(num_classes=2), [0, 1], [0, 1], "needs a score per class"),
        (m.BinaryF1(tasks=3), [[0.1, 0.9]], [[0, 1]], "tasks is for 3 columns"),
        (m.ConfusionMatrix(num_classes=10_000), [0], [0], "limited to 8192"),
    ],
)
def test_a_wrong_shape_raises_at_once(metric, inputs, targets, message):
    running = Running(metric)
    with pytest.raises(ValueError, match=message):
        running.update(tensor(inputs), tensor(targets))
    assert running.snapshot().is_empty


@pytest.mark.parametrize(
    ("metric", "inputs", "targets", "message"),
    [
        (m.BinaryF1(), [1.5], [1], "set from_logits=True"),
        (m.BinaryF1(), [1.0], [0.3], "neither 0 nor 1"),
        (m.CategoricalAccuracy(), [[0.1, 0.9]], [2], "past the last class"),
        (m.CategoricalF1(), [[0.1, 0.9]], [-100], r"mask_target=\[-1, -100\]"),
        (m.CategoricalF1(num_classes=2), [2], [1], "Check num_classes"),
        (m.SID(), [[-0.1, 0.9]], [[0.5, 0.5]], "spectra are negative"),
        (m.Perplexity(), [[-0.1, 0.9]], [1], "set from_logits=True"),
    ],
)
def test_a_wrong_value_raises_by_the_next_read(backend, metric, inputs, targets, message):
    running = Running(metric)
    running.update(tensor(inputs), tensor(targets))
    for read in (running.compute, running.scores, lambda: running.average):
        with pytest.raises(ValueError, match=message):
            read()
    running.reset()
    assert running.average == 0.0


def test_options_as_people_type_them():
    metric = m.CategoricalF1(eps="1e-3", average="Macro", mask_target=np.array([-1, -100]))
    assert repr(metric) == "CategoricalF1(eps=0.001, dim=0, mask_target=(-1, -100))"
    assert not m.BinaryF1(from_logits="False").from_logits
    assert m.MSE(tasks="tox, sol").task_names == ("tox", "sol")
    with pytest.raises(TypeError, match="Did you mean 'from_logits'"):
        m.BinaryF1(from_logit=True)
    with pytest.raises(TypeError, match="Did you mean 'mask_target'"):
        m.BinaryF1(ignore_index=255)
    with pytest.raises(ValueError, match="Did you mean 'weighted'"):
        m.CategoricalF1(average="weighed")
    with pytest.raises(ValueError, match="threshold must be a number from 0 to 1"):
        m.BinaryF1(threshold=50)
    with pytest.raises(AttributeError, match=r"with_options\(eps="):
        metric.eps = 0
    with pytest.raises(ValueError, match="Put quotes around"):
        m.MSE(tasks=["yes", False])
