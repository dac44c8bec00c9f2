"""Every registered metric, held to CUDA's rules and to the values of the CPU."""

import io
import math

import pytest
import torch

from lightmeter import metrics as m
from lightmeter.metrics import Bootstrap, Running, Snapshot, cost
from lightmeter.metrics.cost.strategies.empirical import Empirical
from lightmeter.metrics.statistics import Kept
from tests.metrics.catalogue import REGISTERED, Case, cases
from tests.metrics.oracles import assert_same, numbers

every_metric = pytest.mark.parametrize("cls", REGISTERED, ids=lambda cls: cls.__name__)
# Of metrics that gather alike, one will do for what happens before a formula.
GATHERERS = {tuple(Case(cls, {}).metric().overall.statistics()): cls for cls in REGISTERED}
every_statistic = pytest.mark.parametrize("cls", GATHERERS.values(), ids=lambda cls: cls.__name__)
KEEPING = [
    cls
    for cls in REGISTERED
    if any(isinstance(s, Kept) for s in Case(cls, {}).metric().statistics())
]
LARGE = 300_000  # too many rows to be put aside


def on(device, batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def plain(batch):
    return {k: v for k, v in batch.items() if k not in ("mask", "sample_weight")}


def parts(running):
    score = running.scores()[()]
    found = score.value, score.support, score.by_class, score.by_task or [], score.by_group or []
    return dict(enumerate(found))


def reads_on_the_host(metric):
    return isinstance(getattr(metric, "strategy", None), cost.MaxProfit | Empirical)


@every_statistic
def test_updates_never_wait_and_give_the_values_of_the_cpu(gpu, deterministic, cls):
    every = list(cases(cls))
    for case in every[:2] + every[2:][-1:]:  # A direct call takes every mixture of options.
        batches = [case.batch(16), plain(case.batch(9, 1)), case.batch(16, 2, torch.bfloat16)]
        for batch in batches:
            batch["groups"] = torch.arange(len(batch["targets"])) % 3 - 1
        there, here = Running(case.metric(), groups=2), Running(case.metric(), groups=2)
        for batch in batches:
            here.update(**batch)
            moved = on(gpu.device, batch)
            with gpu.never_waiting():
                there.update(**moved)
                there.state_dict()  # which reduces what was put aside
        assert_same(parts(there), parts(here))
        assert_same(there.compute(), here.compute())
    case = Case(cls, {})
    there, batch = Running(case.metric()), case.batch(16)
    there.update(**on(gpu.device, batch))
    assert_same(
        there.average, m.MetricStack(it=case.metric())(**batch).it
    )  # of one lane, and with weights


@pytest.mark.parametrize("cls", KEEPING, ids=lambda cls: cls.__name__)
def test_many_kept_scores_are_sorted_on_the_device(gpu, deterministic, cls, monkeypatch):
    monkeypatch.setattr("lightmeter.metrics.snapshot._SORTED_ON_DEVICE", range(1, 1000))
    for case in Case(cls, {}), [each for each in cases(cls) if "bins" not in each.options][-1]:
        batch = case.batch(16) | {"groups": torch.arange(16) % 3 - 1}
        there, here = Running(case.metric(), groups=2), Running(case.metric(), groups=2)
        here.update(**batch)
        there.update(**on(gpu.device, batch))
        assert there.snapshot()._is_sorted_on_device
        assert_same(parts(there), parts(here))


def test_a_users_formula_stays_on_the_host_beside_many_kept_scores(gpu):
    class Misses(m.BinaryRecall):
        def formula(self, counts):
            return torch.from_numpy(counts.fn.numpy())

    running, scores = Running(m.MetricStack("binary_auroc", Misses())), torch.zeros(70_000)
    running.update(scores.to(gpu.device), (scores + 1).to(gpu.device))
    running.snapshot()
    assert running.average["misses"] == len(scores)


@every_statistic
def test_small_batches_are_fetched_and_then_reduced_like_those_of_the_cpu(gpu, cls):
    case = Case(cls, {})
    there = here = Snapshot.empty(case.metric().members())
    for batch in case.batch(16), plain(case.batch(9, 1)), case.batch(16, 2, torch.bfloat16):
        moved = on(gpu.device, batch)
        here = here.updated(batch.pop("inputs"), batch.pop("targets"), batch)
        there = there.updated(moved.pop("inputs"), moved.pop("targets"), moved)
    assert there.to(None).device is None
    assert_same(there.scores()[()].value, here.scores()[()].value)


@every_metric
def test_a_direct_call_never_waits_and_stays_on_the_device(gpu, deterministic, cls):
    for case in cases(cls):
        stack, batch = m.MetricStack(it=case.metric()), case.batch(16)
        moved = on(gpu.device, batch)
        gpu.allow_waiting(reads_on_the_host(stack.it))
        result = stack(**moved)
        gpu.allow_waiting(True)
        assert result.sum().device == gpu.device
        assert_same(result, stack(**batch))


@every_statistic
def test_a_state_moves_between_devices(gpu, cls):
    case = Case(cls, {})
    first, second, whole = case.batch(16), case.batch(16, 1), Running(case.metric())
    whole.update(**first)
    whole.update(**second)
    for start, end in ((gpu.device, "cpu"), ("cpu", gpu.device)):
        before, after, file = whole.fresh(), whole.fresh(), io.BytesIO()
        before.update(**on(start, first))
        after.load_state_dict(before.state_dict())
        after.update(**on(end, second))
        assert_same(after.average, whole.average)
        torch.save(before.to("cpu").state_dict(), file)
        assert b"cuda" not in file.getvalue()
        assert before.to(gpu.device) is before
        assert m.TensorDict(it=before.compute()).sum().device == gpu.device
        other = whole.fresh()
        other.update(**on(end, second))
        assert_same(other.merge(before).average, whole.average)


@every_metric
def test_a_loss_never_waits_and_has_the_gradient_of_the_cpu(gpu, deterministic, cls):
    case = Case(cls, {})
    try:
        loss = case.metric().as_loss()
    except TypeError as error:
        assert "no gradient" in str(error)
        return
    found = []
    for device in ("cpu", gpu.device):
        batch = on(device, case.batch(16))
        gpu.allow_waiting(reads_on_the_host(case.metric()))
        value = loss(**batch | {"inputs": batch["inputs"].requires_grad_()})
        (gradient,) = torch.autograd.grad(value, batch["inputs"])
        gpu.allow_waiting(True)
        found.append({"value": value.detach(), "gradient": gradient})
    assert_same(*found)


@every_statistic
def test_intervals_never_wait_and_are_those_of_the_cpu(gpu, cls, monkeypatch):
    monkeypatch.setattr("lightmeter.metrics.bootstrap.REPLICATES", 20)
    case, found = Case(cls, {}), []
    for device in ("cpu", gpu.device):
        bootstrap, batch = Bootstrap(case.metric()), on(device, case.batch(40))
        with gpu.never_waiting():
            bootstrap.update(**batch)
            bootstrap.update(**batch)
            bootstrap.snapshot.reduced()
        found.append(bootstrap.intervals() or [])
    assert_same(*found)


@pytest.mark.cuda
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@every_metric
def test_large_batches_give_the_values_of_the_cpu(gpu, deterministic, cls, weighted):
    """Under autocast and TF32, which must not matter. Deterministic mode repeats every bit."""
    for case in Case(cls, {}), list(cases(cls))[-1]:
        batch = case.batch(LARGE) if weighted else plain(case.batch(LARGE))
        here, moved, found = Running(case.metric()), on(gpu.device, batch), []
        here.update(**batch)
        for _ in range(2):
            there = here.fresh()
            torch.set_float32_matmul_precision("medium")
            with torch.autocast("cuda", torch.bfloat16):
                with gpu.never_waiting():
                    there.update(**moved)
                found.append(numbers(there.average))
                assert_same(there.compute(), here.average)
            torch.set_float32_matmul_precision("highest")
        assert_same(found[0], here.average, tolerance=1e-6)
        assert not deterministic or found[0].tobytes() == found[1].tobytes()


@pytest.mark.parametrize(
    "cls", [m.CategoricalDice, m.BinaryMCC, m.SoftBinaryMCC, m.R2Score, m.Perplexity, m.BinaryAUROC]
)
def test_sums_over_many_cells_never_wait(gpu, deterministic, cls):
    """A few of each kind, since the simulator is slow."""
    case = Case(cls, {})
    for batch in case.batch(1 << 17), plain(case.batch(1 << 17)):
        stack, moved = m.MetricStack(it=case.metric()), on(gpu.device, batch)
        with gpu.never_waiting():
            found = stack(**moved)
        assert_same(found, stack(**batch), tolerance=1e-6)


@pytest.mark.parametrize(
    ("metric", "inputs", "targets", "message"),
    [
        (m.BinaryF1(), [1.5], [1], "outside"),
        (m.BinaryAUROC(bins=4), [1e30], [1], "outside"),
        (m.CategoricalF1(), [[0.0, 1.0]], [7], "past the last class"),
        (m.Perplexity(), [[0.0, 1.0]], [-5], "negative"),
        (m.ConfusionMatrix(num_classes=2), [9], [1], "predicted labels"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_value_is_nan_or_an_error_and_no_device_assert(
    gpu, metric, inputs, targets, message
):
    inputs, targets = (torch.tensor(each).to(gpu.device) for each in (inputs, targets))
    running = Running(metric)
    with gpu.never_waiting():
        direct = metric(inputs, targets)
        running.update(inputs, targets)
    assert all(map(math.isnan, numbers(direct)))
    for read in (running.compute, running.scores):
        with pytest.raises(ValueError, match=message):
            read()
