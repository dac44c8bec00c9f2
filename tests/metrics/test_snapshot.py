"""State is a value: it can be saved at any moment, and nothing that is handed out changes it."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, MultiHeadMetric, Running, Snapshot
from lightmeter.metrics.engine import backlog
from lightmeter.metrics.kernels import arrays
from tests.interrupting import at_every_line
from tests.metrics.catalogue import REGISTERED, Case
from tests.metrics.oracles import assert_same

every_metric = pytest.mark.parametrize("cls", REGISTERED, ids=lambda cls: cls.__name__)


def test_a_state_saved_at_any_line_has_whole_batches(backend, monkeypatch):
    monkeypatch.setitem(backlog._WAITING, True, 1200)  # so that some updates reduce the backlog
    heads = MultiHeadMetric(a=["mae", torch.nn.L1Loss()], b="mae")
    running, saved = Running(heads), []
    with at_every_line(lambda: saved.append(running.state_dict())):
        for value, rows in ((1.0, 2), (2.0, 2), (3.0, 2), (5.0, 70_000)):
            x = torch.full((rows,), value)
            running.update({"a": x, "b": x}, dict.fromkeys("ab", x * 0))
        running({"a": x, "b": x}, dict.fromkeys("ab", x * 0))
        last = running.average["b"]
    found, reader = [], running.fresh()
    for state in saved:
        reader.load_state_dict(state)
        (value,) = (
            {round(score.value, 9) for score in reader.scores().values()} if reader.average else {0}
        )
        found.append(value)
    want = [0, 1, 1.5, 2, 350_012 / 70_006, 700_012 / 140_006]
    assert [value for value, _ in itertools.groupby(found)] == approx(want)
    assert last == approx(want[-1])


def test_a_snapshot_can_be_continued_twice():
    start = Snapshot.empty(m.MAE().members()).updated([1.0], [0.0], {})
    left, right = start.updated([3.0], [0.0], {}), start.updated([5.0], [0.0], {})
    found = start, left, right, left.updated([8.0], [0.0], {}), start.merge(left)
    assert [each.scores()[()].value for each in found] == approx([1, 2, 3, 4, 5 / 3])


def test_a_long_backlog_is_copied_and_pickled():
    running = Running(m.MAE(tasks=2))
    for step in range(3000):  # Each batch has another form than the one before.
        running.update(torch.ones(1, 2), torch.zeros(1, 2), sample_weight=1 + step % 2)
    for twin in (copy.deepcopy(running), pickle.loads(pickle.dumps(running))):
        assert twin.scores()[()].support == 9000


@every_metric
def test_no_result_shares_memory_with_the_state(cls, backend):
    case = Case(cls, {})
    running, loaded = Running(case.metric()), Running(case.metric())
    own = running(**case.batch(30, dtype=torch.float64))
    want, state = running.average, running.state_dict()
    loaded.load_state_dict(state)
    for handed_out in arrays.arrays_in([own, running.compute(), state, loaded.compute()]):
        handed_out.zero_()
    assert_same(running.average, want)
    assert_same(loaded.average, want)


class GeometricMean(m.BinaryMetric):
    def statistic(self):
        return m.statistics.BinaryCounts(self.reader)

    def formula(self, counts):
        assert counts.tp.ndim == 1
        recall = counts.tp.div_(counts.tp + counts.fn)  # even in place
        return torch.sqrt(recall * counts.tn / (counts.tn + counts.fp))


@pytest.mark.parametrize("tasks", [None, 2])
@pytest.mark.parametrize("weight", [None, 0.5])
def test_a_users_formula_always_gets_tensors_with_an_axis_of_lanes(backend, tasks, weight):
    x, y = tensor([[0.9] * 2] * 3 + [[0.1] * 2]), tensor([[1, 1], [0, 0], [1, 1], [0, 0]])
    running = Running(GeometricMean(tasks=tasks), groups=2)
    assert running(x, y, sample_weight=weight, groups=[0, 0, 1, 1]) == approx(0.5**0.5)
    for _ in range(2):
        assert running.average == running.compute() == approx(0.5**0.5)
    assert running.scores()[()].by_group == {"0": 0, "1": 1}


@settings(max_examples=25)
@given(
    offset=st.sampled_from([0, 1e3, -1e6]),
    scale=st.sampled_from([1e-12, 1, 1e12]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    rows=st.sampled_from([3, 5000, 700_000]),
    in_numpy=st.booleans(),
)
def test_narrow_inputs_are_within_a_millionth_of_float64(offset, scale, dtype, rows, in_numpy):
    y, noise = torch.randn(2, rows, generator=torch.Generator().manual_seed(0)).double()
    x, y = (((each + offset) * scale).to(dtype) for each in (y + noise / 3, y))
    running = Running(MetricStack("rmse", "mae", "r2"))
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", torch.bfloat16):
        patch.setattr(arrays, "NUMPY_ON_CPU", in_numpy)
        running.update(x, y)
        got = running.average
    x, y = x.double().numpy(), y.double().numpy()
    assert got["rmse"] == approx(sk.root_mean_squared_error(y, x), rel=1e-6, abs=0)
    assert got["mae"] == approx(sk.mean_absolute_error(y, x), rel=1e-6, abs=0)
    if np.ptp(y):
        assert got["r2"] == approx(sk.r2_score(y, x), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("cells", [1, 7, 40])
@pytest.mark.parametrize("class_dim", [1, -1])
def test_blocks_of_any_size_give_the_value_of_the_whole(backend, monkeypatch, cells, class_dim):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 5, 7, 4, generator=generator).movedim(-1, class_dim)
    y, mask = torch.randint(-1, 4, (3, 5, 7), generator=generator), torch.arange(15).view(3, 5) % 4
    extras = {"mask": mask, "sample_weight": [1, 2, 3], "groups": np.array([0, 1, 0])}

    def scores():
        options = {"from_logits": True, "class_dim": class_dim}
        names = ["f1", "cross_entropy", "auroc", {"auprc": {"tasks": 7}}]
        running = Running(m.stack_of(names[: 3 + (cells > 1)], "multiclass", options), groups=2)
        running.update(x, y, **extras)
        return [[s.value, s.support, *s.by_group.values()] for s in running.scores().values()]

    whole = scores()
    monkeypatch.setitem(backlog._BLOCK, True, cells * 4)
    assert np.array(scores()) == approx(np.array(whole))


@pytest.mark.parametrize(("device", "is_async"), [("cuda", True), ("mps", False), ("cpu", False)])
def test_only_copies_to_cuda_do_not_block(device, is_async):
    asked = []

    class Watched(torch.Tensor):
        def to(self, device, non_blocking):
            asked.append(non_blocking)

    arrays.as_tensor(torch.empty(1, device="meta").as_subclass(Watched), torch.device(device))
    assert asked == [is_async]


def test_confident_logits_of_a_vocabulary_keep_their_precision():
    logits = torch.randn(6, 128_256, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, 0], labels = 18, torch.zeros(6, dtype=torch.long)
    stack = m.stack_of(["cross_entropy", "brier_score", "ece"], "multiclass", {"from_logits": True})
    want = stack(logits.double(), labels).item()
    assert want["cross_entropy"] == approx(-logits.double().log_softmax(1)[:, 0].mean())
    assert stack(logits, labels).item() == approx(want, abs=1e-6)


def test_a_loss_works_under_functional_transforms():
    loss, y = m.MSE().as_loss(), tensor([1.0, 2.0])
    assert torch.func.grad(lambda x: loss(x, y))(y * 2).tolist() == [1, 2]
    assert torch.func.hessian(lambda x: loss(x, y))(y).tolist() == [[1, 0], [0, 1]]


def test_the_number_of_classes_is_held_only_where_the_state_needs_it():
    running, loaded, free = (
        Running(m.CategoricalF1()),
        Running(m.CategoricalF1()),
        Running("categorical_accuracy"),
    )
    running(torch.eye(3), torch.arange(3))
    loaded.load_state_dict(running.state_dict())
    for feed in (running, running.update, loaded.update):
        with pytest.raises(ValueError, match="4 classes, but earlier ones scored 3"):
            feed(torch.eye(4), torch.arange(4))
    for choices in (3, 5):
        free.update(torch.eye(choices), torch.zeros(choices))
    assert (loaded.average, free.average) == (1, 0.25)


def test_arrays_that_are_read_only_masked_or_boolean():
    ones = np.broadcast_to(np.float32(1), (300_000,))
    assert np.shares_memory(m.maths.as_tensor(ones).numpy(), ones)
    assert m.CategoricalAccuracy()(torch.eye(3000, dtype=torch.bool), torch.arange(3000)) == 1
    errors = np.ma.array([1.0, 1000.0], mask=[False, True])
    with pytest.raises(TypeError, match=r"mask=~inputs\.mask"):
        m.MAE()(errors, np.zeros(2))
    assert m.MAE()(errors.data, np.zeros(2), mask=~errors.mask) == 1
