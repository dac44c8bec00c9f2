"""Metrics that are not ours, and metrics by name."""

import pytest
import torch
import torchmetrics
from torch import tensor
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy, MulticlassF1Score
from torchmetrics.wrappers import ClasswiseWrapper

from lightmeter import metrics as m
from lightmeter.metrics import MetricRegistry, MetricStack, Running, stack_of
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.registry import Registry
from lightmeter.metrics.statistics import BinaryCounts, Mean
from tests.metrics.oracles import assert_same


class FalsePositiveRate(m.BinaryMetric):
    direction = m.Direction.MINIMIZE

    def statistic(self):
        return BinaryCounts(self.reader, 0.5, self.from_logits)

    def formula(self, counts):
        return ratio(counts.fp, counts.fp + counts.tn)


def test_a_formula_gets_masks_weights_and_tasks(backend):
    x, y = tensor([[0.9, 0.9], [0.1, 0.9], [0.9, 0.1]]), tensor([[0, 0], [0, -1], [1, 0]])
    got = FalsePositiveRate(tasks=2)(x, y, sample_weight=tensor([1, 3, 1]))
    assert got == (1 / 4 + 1 / 2) / 2


@pytest.mark.parametrize("tasks", [None, 1])
def test_a_formula_may_give_a_vector(backend, tasks):
    class Outcomes(FalsePositiveRate):
        is_count = True

        def formula(self, counts):
            return arrays.library(counts.tp).stack(list(counts), -1)

    running = Running(Outcomes(tasks=tasks))
    assert running(tensor([0.9, 0.8, 0.3, 0.6]), tensor([1, 0, 1, 1])).tolist() == [2, 1, 1, 0]
    restored = running.fresh()
    restored.load_state_dict(running.state_dict())
    assert running.average == restored.average == [2, 1, 1, 0]


def test_a_users_mean_keeps_its_rows_and_its_formula_gets_lanes():
    def row_maximum(cells):
        rows = cells.inputs.reshape(-1, cells.layout.columns)
        return (rows * 0 + rows.max(1, keepdims=True)).reshape(-1, 1)

    class RowMaximum(m.RegressionMetric):
        def statistic(self):
            return Mean(self.reader, row_maximum)

        def formula(self, mean):
            return mean[:, None].sum(1)

    running = Running(RowMaximum())
    running.update(tensor([[1.0, 3.0], [2.0, 6.0]]), torch.zeros(2, 2))
    assert running.average == 4.5


def test_a_subclass_with_only_forward_is_a_plain_function():
    class LargestError(m.Metric):
        def forward(self, inputs, targets, **extras):
            return (inputs - targets).abs().max()

    running = Running(MetricStack(LargestError()))
    running.update(tensor([1.0, 4.0, 99.0]), torch.zeros(3), mask=tensor([True, True, False]))
    running.update(tensor([1.0]), torch.zeros(1))
    assert running.average == {"largest_error": (2 * 4 + 1) / 3}
    with pytest.raises(ValueError, match="no `sample_weight` parameter"):
        running.update(tensor([1.0]), torch.zeros(1), sample_weight=tensor([2.0]))


def test_a_users_code_sees_each_batch_as_it_arrives():
    class Scaled(m.ElementwiseMetric):
        factor = 1

        def unreduced(self, inputs, targets, per_task):
            return inputs * per_task * self.factor

    metric = Scaled()
    running = Running(metric)
    running.update(torch.ones(2, 2), torch.ones(2, 2), per_task=tensor([1.0, 3.0]))
    metric.factor = 2
    running.update(torch.ones(2, 2), torch.ones(2, 2), per_task=tensor([1.0, 3.0]))
    assert running.average == 3


def test_unreduced_must_not_reduce():
    class Summed(m.ElementwiseMetric):
        def unreduced(self, inputs, targets, **extras):
            return (inputs - targets).sum()

    with pytest.raises(ValueError, match="one value per target"):
        Summed()(torch.ones(3), torch.ones(3))


def test_two_functions_of_one_name_keep_their_own_state():
    running = Running(MetricStack(a=lambda x, y: x.sum(), b=lambda x, y: y.sum()))
    running.update(torch.ones(1), torch.zeros(1))
    assert running.average == {"a": 1, "b": 0}


class WithoutReductions(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", tensor(0.0))

    def update(self, preds, target):
        self.total += (preds * target).sum()

    def compute(self):
        return self.total


def classes(generator):
    return torch.rand(30, 3, generator=generator), torch.randint(3, (30,), generator=generator)


def reals(generator):
    return torch.rand(30, generator=generator), torch.rand(30, generator=generator)


def binary(generator):
    return torch.rand(30, generator=generator), torch.randint(2, (30,), generator=generator)


def sentences(generator):
    words = [[f"w{n}" for n in row] for row in torch.randint(3, (60, 9), generator=generator)]
    return [" ".join(row) for row in words[:30]], [[" ".join(row)] for row in words[30:]]


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: MulticlassF1Score(3), classes),
        (lambda: ClasswiseWrapper(MulticlassAccuracy(3, average=None)), classes),
        (lambda: torchmetrics.MetricCollection([MulticlassAccuracy(3)]), classes),
        (BinaryAUROC, binary),
        (torchmetrics.PearsonCorrCoef, reals),
        (torchmetrics.NormalizedRootMeanSquaredError, reals),
        (WithoutReductions, reals),
        (torchmetrics.text.BLEUScore, sentences),
    ],
)
def test_a_torchmetrics_object_gives_its_own_epoch_value(backend, make, data):
    x, y = data(torch.Generator().manual_seed(0))
    theirs = make()
    first, second, restored = Running(theirs), Running(theirs), Running(make())
    first.update(x[:7], y[:7])
    second.update(x[7:20], y[7:20])
    second(x[20:], y[20:])
    restored.load_state_dict(first.merge(second).state_dict())
    theirs.update(x, y)  # It was never touched, so this is all it has seen.
    assert_same(restored.average, theirs.compute())
    assert_same(restored.compute(), theirs.compute())


def test_a_distance_between_generated_and_real_images():
    from torchmetrics.image.fid import FrechetInceptionDistance

    features = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3))
    features.num_features = 3
    fake, real = torch.rand(2, 40, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    theirs = FrechetInceptionDistance(features)
    running = Running(theirs)
    running.update(fake[:10] * 3, real[:10])
    running.update(fake[10:] * 3, real[10:])
    theirs.update(fake * 3, real=False)
    theirs.update(real, real=True)
    assert_same(running.average, theirs.compute().detach(), tolerance=1e-5)


def test_the_registry_has_all_of_chemprops_aliases_in_any_spelling():
    aliases = "mse mae rmse bounded-mse bounded-mae bounded-rmse r2 binary-mcc multiclass-mcc roc"
    for alias in [*aliases.split(), "prc", "accuracy", "f1", "sid", "earthmovers"]:
        assert alias in list(MetricRegistry)
        assert MetricStack(alias.upper().replace("-", "_")).keys() == [alias]
    with pytest.raises(KeyError, match="Did you mean 'rmse'"):
        MetricRegistry["rsme"]


def test_registering_your_own():
    registry = Registry()
    registry.register("fpr")(FalsePositiveRate)
    assert list(registry) == ["fpr", "false_positive_rate"]
    assert registry.create("FPR", from_logits=True).alias == "fpr"
    with pytest.raises(ValueError, match="already names FalsePositiveRate"):
        registry.register("FPR")(m.MSE)


def test_a_kind_gives_short_names_their_meaning():
    stack = stack_of("F1, auroc, perplexity", "Multiclass", {"from_logits": True})
    assert stack.keys() == ["f1", "auroc", "perplexity"]
    assert type(stack.f1) is m.CategoricalF1
    assert stack.auroc.from_logits
    assert stack_of({"strict": "f1", "mcc": {"threshold": 0.9}}, "binary").mcc.threshold == 0.9
    with pytest.raises(TypeError, match="Did you mean 'mask_target'"):
        stack_of(kind="binary", options={"mask_targets": -100})


def state_bytes(running):
    return sum(array.nbytes for array in arrays.arrays_in(running.state_dict()))


@pytest.mark.parametrize("data_range", [1.0, (0.1, 0.9)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_torchmetrics_state_that_is_only_a_setting_keeps_no_batch(backend, mode, data_range):
    theirs = torchmetrics.image.PeakSignalNoiseRatio(data_range)
    running = Running(theirs.clone())
    for x, y in torch.rand(20, 2, 4, 3, 16, 16):
        theirs.update(x, y)
        with mode():
            running.update(x, y)
    assert state_bytes(running) < 100
    assert running.average == pytest.approx(theirs.compute().item())


@pytest.mark.parametrize("make", [BinaryAUROC, torchmetrics.PearsonCorrCoef])
def test_a_torchmetrics_object_that_keeps_its_batches_has_a_limit(make, monkeypatch):
    monkeypatch.setattr("lightmeter.metrics.statistics.torchmetrics.MAX_KEPT_BYTES", 1 << 20)
    running, x, y = Running(make()), torch.rand(100_000), torch.arange(100_000) % 2 * 1.0
    y = y.long() if make is BinaryAUROC else y
    running.update(x[:80_000], y[:80_000])
    with pytest.raises(ValueError, match=f"{make.__name__} keeps data of every batch.* 1 MiB"):
        running.update(x, y)
    assert running.average == pytest.approx(make()(x[:80_000], y[:80_000]).item(), abs=1e-6)


class Smoothed(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("rows", tensor(5.0), "sum")
        self.add_state("errors", torch.empty(0), "cat")

    def update(self, inputs, targets):
        self.rows += len(inputs)
        self.errors = torch.cat([self.errors, inputs - targets])

    def compute(self):
        return self.errors.median() / self.rows


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (Smoothed, 2),
        (lambda: torchmetrics.MeanMetric() * 2, 1),
        (lambda: torchmetrics.MaxMetric() - torchmetrics.MinMetric(), 1),
        (lambda: torchmetrics.aggregation.RunningMean(2), 1),
        (lambda: torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(), 2), 2),
    ],
)
def test_wrappers_and_unusual_states_give_torchmetrics_own_value(backend, make, arguments):
    theirs, running = make(), Running(make())
    for rows in (8, 8, 8, 3):
        batch = torch.rand(2, rows) * rows
        theirs.update(*batch[:arguments])
        running(*batch)
    (loaded := Running(make())).load_state_dict(running.state_dict())
    assert [running.average, loaded.average] == pytest.approx([theirs.compute().item()] * 2)


def test_a_torchmetrics_object_that_remembers_epochs_is_refused():
    with pytest.raises(ValueError, match="use BestMetrics"):
        Running(torchmetrics.MinMaxMetric(torchmetrics.MeanSquaredError()))


def test_a_formula_may_give_plain_numbers():
    class Sizes(FalsePositiveRate):
        def formula(self, counts):
            return {"found": float(counts.tp), "one": 1}

    running = Running(Sizes())
    assert running([0.9, 0.8], [1, 1]).item() == running.average == {"found": 2, "one": 1}
