"""Calls that look right and would give a plausible wrong value; and their cures."""

import functools

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torchmetrics
from pytest import approx
from torch.nn import functional

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running, cost
from tests.metrics.catalogue import REGISTERED, Case
from tests.metrics.oracles import BUILT_IN, assert_same

IMAGES = torch.arange(4 * 16.0).reshape(4, 4, 4)


@pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)
def test_only_one_obvious_option_may_be_given_without_its_name(cls):
    if name := next((n for n in ("k", "beta", "quantiles") if n in cls.option_fields), None):
        assert repr(cls(1)) == repr(cls(**{name: 1})) != repr(cls(0.25 if name != "k" else 2))
    with pytest.raises(TypeError, match=r"cannot tell what 10 is for\. Give its options by name"):
        cls(*[1] * bool(name), 10)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("cls", [c for c in REGISTERED if not c.is_count], ids=lambda c: c.__name__)
def test_scaling_all_weights_changes_no_value(cls, scale):
    case = Case(cls, {})
    batch = case.batch(40)
    batch["sample_weight"] = batch["sample_weight"] * 0.7310585  # AUEPC counts whole ones as rows.
    stack = MetricStack(it=case.metric())
    scaled = batch | {"sample_weight": batch["sample_weight"] * (scale + 0.1 * (scale > 1))}
    assert_same(stack(**scaled), stack(**batch))


def test_a_recall_of_nothing_is_zero_under_tiny_weights():
    assert m.BinaryRecall()([0.1, 0.2], [1, 1], sample_weight=1e-9) == 0


def test_the_advice_for_one_hot_rows_gives_the_right_value():
    guesses, labels = torch.randint(4, (2, 40), generator=torch.Generator().manual_seed(0))
    x, y = functional.one_hot(guesses), functional.one_hot(labels)
    with pytest.raises(ValueError, match="one-hot rows, pass the argmax of both, with num_classes"):
        m.CategoricalF1()(x, y)
    got = m.CategoricalF1(num_classes=4)(x.argmax(1), y.argmax(1))
    assert got == approx(sk.f1_score(labels, guesses, average="macro"))


def test_the_advice_for_two_logits_gives_the_right_cost():
    logits, metric = torch.tensor([[3.0, 1.0], [0.0, 2.0]]), cost.CostMetric({"fn_cost": 1})
    with pytest.raises(ValueError, match=r"of logits, y_score\[:, 1\] - y_score\[:, 0\]"):
        metric.with_options(from_logits=True)([1, 1], logits)
    got = metric.with_options(from_logits=True)([1, 1], logits[:, 1] - logits[:, 0])
    assert got == approx(metric([1, 1], logits.softmax(1)[:, 1]))


def per_image(inputs, targets):
    return (inputs - targets).flatten(1).amax(1).mean()


def test_a_mask_of_rows_keeps_a_functions_other_axes():
    running = Running(per_image)
    running.update(IMAGES, IMAGES * 0, mask=torch.tensor([1, 0, 1, 0])[:, None, None])
    assert running.average == (15 + 47) / 2


@pytest.mark.parametrize(
    "member",
    [
        per_image,
        torchmetrics.CosineSimilarity(),
        torch.nn.KLDivLoss(reduction="batchmean"),
        torch.nn.MultiLabelSoftMarginLoss(),
        torch.nn.BCEWithLogitsLoss(pos_weight=torch.ones(4)),
        torchmetrics.classification.BinaryAccuracy(multidim_average="samplewise"),
    ],
)
def test_a_mask_of_cells_is_refused_where_flattening_may_matter(member):
    with pytest.raises(ValueError, match="a mask of cells would flatten"):
        Running(member).update(IMAGES, IMAGES, mask=IMAGES > 9)


@pytest.mark.parametrize(
    "member",
    [
        torch.nn.L1Loss(),
        functional.l1_loss,
        functools.partial(functional.l1_loss, reduction="sum"),
        torchmetrics.MeanAbsoluteError(),
    ],
)
def test_a_mask_of_cells_flattens_for_losses_that_pool_them(member):
    got = MetricStack(it=member)(IMAGES, IMAGES * 0, mask=IMAGES < 3).it
    assert got == (3 if isinstance(member, functools.partial) else 1)


def streamed(member, size, *columns, **keywords):
    running = Running(member)
    for start in range(0, len(columns[0]), size):
        part = slice(start, start + size)
        running.update(*(c[part] for c in columns), **{k: v[part] for k, v in keywords.items()})
    return running.average


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_function_with_its_own_mask_or_weights_counts_for_the_rows_that_it_used(backend, size):
    x, mask = torch.tensor([1.0, 9.0, 9.0, 9.0, 4.0]), torch.tensor([1, 0, 0, 0, 1])
    weight = torch.tensor([2.0, 0.0, 0.0, 1.0, 1.0])

    def weighted(inputs, targets, sample_weight, mask=1):
        return (inputs * sample_weight * mask).sum() / (sample_weight * mask).sum()

    for masked in (lambda x, y, mask: x[mask.bool()].mean(), lambda x, y, mask: x * mask):
        assert streamed(masked, size, x, x, mask=mask) == approx(2.5)
    assert streamed(weighted, size, x, x, sample_weight=weight) == approx(15 / 4)
    assert streamed(weighted, size, x, x, sample_weight=weight, mask=mask) == approx(2)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "member",
    [torch.nn.L1Loss(reduction="sum"), functools.partial(functional.l1_loss, reduction="sum")],
)
def test_a_summed_loss_is_per_row_with_or_without_a_mask_of_cells(backend, member, size):
    assert streamed(member, size, IMAGES, IMAGES * 0) == approx(IMAGES.sum() / 4)
    mask = (IMAGES % 2 == 0) & (IMAGES < 48)
    assert streamed(member, size, IMAGES, IMAGES * 0, mask=mask) == approx(IMAGES[mask].sum() / 3)


def test_a_mask_for_torchs_cross_entropy_finds_the_classes():
    logits, labels = IMAGES[:, :3].sin(), IMAGES[:, 0].long() % 3
    want = functional.cross_entropy(logits, labels.where(mask := labels > 0, -100))
    for scores in (logits, logits.movedim(1, -1)):
        got = streamed(torch.nn.CrossEntropyLoss(), 3, scores, labels, mask=mask)
        assert got == approx(want.item())
    with pytest.raises(ValueError, match="may cover the classes"):
        streamed(torch.nn.CrossEntropyLoss(), 3, IMAGES, labels, mask=mask)


def test_a_mask_for_torchs_cross_entropy_of_soft_targets():
    logits, targets, mask = IMAGES[:, :3].sin(), IMAGES[:, :3].cos().softmax(1), IMAGES[:, 0] > 9
    want = functional.cross_entropy(logits, targets, reduction="none")[mask].mean().item()
    assert streamed(torch.nn.CrossEntropyLoss(), 3, logits, targets, mask=mask) == approx(want)
    with pytest.raises(ValueError, match="may cover the classes"):
        streamed(torch.nn.CrossEntropyLoss(), 3, logits, targets, mask=targets > 0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torchs_cross_entropy_counts_for_the_labels_that_it_does_not_ignore(backend, reduction):
    logits, labels = IMAGES.sin(), (IMAGES[:, 0].long() % 3).where(IMAGES[:, 0] > 17, -100)
    got = streamed(torch.nn.CrossEntropyLoss(reduction=reduction), 1, logits, labels)
    assert got == approx(functional.cross_entropy(logits, labels).item())


def test_a_loss_does_not_broadcast_an_axis_of_1():
    assert streamed(torch.nn.MSELoss(), 4, IMAGES[:, 0, :1], IMAGES[:, 0, 0]) == 0


@pytest.mark.parametrize("keyword", ["mask", "sample_weight"])
def test_a_function_is_spared_a_batch_in_which_nothing_counts(keyword):
    x, y = torch.tensor([1, 0, 1]), torch.ones(3, dtype=torch.long)

    def accuracy(x, y, sample_weight=None):
        return np.average(x == y, weights=sample_weight) + 0 * x.max()

    assert streamed(accuracy, 2, x, y, **{keyword: torch.tensor([1, 1, 0])}) == 0.5


def test_values_by_row_that_may_or_may_not_be_weighted_are_refused():
    x = torch.ones(3)
    with pytest.raises(ValueError, match="Return their weighted mean"):
        streamed(lambda x, y, sample_weight: x * sample_weight, 3, x, x, sample_weight=x)


def test_a_function_that_takes_the_truth_first_is_given_it_first():
    guesses, labels = torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 0, 0])
    assert streamed(sk.recall_score, 4, guesses, labels) == 1


def test_a_mask_of_rows_drops_texts():
    said, meant = ["a b", "x", "c d"], ["a b", "y", "c e"]
    assert streamed(torchmetrics.text.WordErrorRate(), 2, said, meant, mask=[1, 0, 1]) == 0.25


def test_a_mask_that_is_added_to_scores_is_refused_and_the_cure_works(backend):
    x, mask = torch.tensor([1.0, 5.0]), torch.tensor([0, -1e9])
    with pytest.raises(ValueError, match="pass `mask == 0`"):
        streamed(m.MAE(), 2, x, x * 0, mask=mask)
    assert streamed(m.MAE(), 2, x, x * 0, mask=mask == 0) == 1


@pytest.mark.parametrize(
    "reduce", [lambda x: x.mean((1, 2)), lambda x: x, torch.flatten, torch.mean]
)
def test_a_value_per_row_or_cell_is_averaged(reduce):
    running = Running(lambda inputs, targets: reduce(inputs))
    running.update(IMAGES[:3], IMAGES[:3])
    running(IMAGES[3:], IMAGES[3:])
    assert running.average == IMAGES.mean()


def test_any_other_vector_is_refused_unless_the_call_is_direct():
    def by_column(inputs, targets):
        return inputs.mean((0, 1))

    running = Running(by_column)
    for feed in (running, running.update):
        with pytest.raises(ValueError, match=r"shape \(4,\).*not one per row or per cell.*a dict"):
            feed(IMAGES[:3], IMAGES[:3])
    assert MetricStack(by_column)(IMAGES[:3], IMAGES[:3]).by_column.tolist() == [22, 23, 24, 25]
