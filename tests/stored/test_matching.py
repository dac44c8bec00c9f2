"""A state goes to the metric that gathered it, and never to another."""

import copy
import functools
import gc
import inspect
import math
import pickle
from collections.abc import Sequence
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import sympy
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from omegaconf import OmegaConf
from pytest import approx

from lightmeter import metrics as m
from lightmeter.metrics import MetricStack, Running, UnmatchedStateWarning, cost
from lightmeter.metrics.cost.algebra.formula import Formula
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.statistics import BinaryCounts, Mean, Statistic
from lightmeter.metrics.storage import migration
from tests.metrics.catalogue import MATRIX, REGISTERED, cases
from tests.metrics.oracles import assert_same
from tests.stored.subjects import (
    SUBJECTS,
    CountAbove,
    PowerError,
    PowerMean,
    batch_for,
    fed,
    mixture,
    power_error,
)
from tests.stored.test_releases import FOLDER, STATES, stored, values

pytestmark = pytest.mark.filterwarnings("error::lightmeter.metrics.UnmatchedStateWarning")

X, Y = torch.tensor([3.0, 3.0]), torch.zeros(2)


def closure(power):
    return lambda inputs, targets: power_error(inputs, targets, power)


def made_class(power):
    class Made(m.ElementwiseMetric):
        def unreduced(self, inputs, targets):
            return (inputs - targets) ** power

    return Made()


class Configured(m.ElementwiseMetric):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def unreduced(self, inputs, targets):
        return (inputs - targets) ** self.config.power


class Scorer:
    def __init__(self, power):
        self.power = power

    def score(self, inputs, targets):
        return power_error(inputs, targets, self.power)


class PowerLoss(torch.nn.Module):
    def __init__(self, power):
        super().__init__()
        self._power = power

    def forward(self, inputs, targets):
        return power_error(inputs, targets, self._power)


class Slotted:
    __slots__ = ("direction",)

    def __init__(self, power):
        self.direction = power

    def __call__(self, inputs, targets):
        return power_error(inputs, targets, self.direction)


class Helped(m.ElementwiseMetric):
    def __init__(self, helper):
        super().__init__()
        self.helper = helper

    def unreduced(self, inputs, targets):
        return self.helper.score(inputs, targets).expand_as(inputs)


class Moving(PowerLoss):
    def forward(self, inputs, targets):
        self._power = self._power.to(inputs.device)
        return power_error(inputs, targets, self._power[-9])


class Summed(torch.nn.Module):
    def __init__(self, losses):
        super().__init__()
        self.losses = losses

    def forward(self, inputs, targets):
        return sum(loss(inputs, targets) for loss in self.losses)


class Net(LightningModule):
    def __init__(self, power):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def loss(self, inputs, targets):
        return power_error(inputs, targets, self.hparams.power)


def weighing(weights):
    losses = {"l1_loss": torch.nn.L1Loss(), "mse_loss": torch.nn.MSELoss()}
    return lambda a, b: sum(weight * losses[name](a, b) for name, weight in weights.items())


def decorated(power):
    @functools.wraps(torch.nn.functional.l1_loss)
    def wrapper(inputs, targets):
        return torch.nn.functional.l1_loss(inputs, targets) ** power

    return wrapper


# Each is 3 ** power on X and Y.
POWERS = {
    "elementwise": PowerError,
    "mean": PowerMean,
    "partial": lambda power: functools.partial(power_error, power=power),
    "closure": closure,
    "default": lambda power: lambda inputs, targets, p=power: power_error(inputs, targets, p),
    "made class": made_class,
    "namespace": lambda power: Configured(SimpleNamespace(power=power)),
    "hydra": lambda power: Configured(OmegaConf.create({"power": power, "unset": "???"})),
    "method": lambda power: Scorer(power).score,
    "module": PowerLoss,
    "tensor": lambda power: PowerLoss(torch.tensor(power)),
    "long tensor": lambda power: Moving(torch.tensor([1.0] * 5000 + [power] * 100)),
    "slots": Slotted,
    "module list": lambda power: Summed(torch.nn.ModuleList([PowerLoss(power)])),
    "a module's method": lambda power: Net(power).loss,
    "helper": lambda power: Helped(Scorer(power)),
    "decorator": decorated,
}
UNLIKE = {
    **{name: (build(1), build(3)) for name, build in POWERS.items()},
    "lambdas": (lambda a, b: (a - b).mean(), lambda a, b: (a * b).mean()),
    "lengths": (Summed([PowerLoss(1)]), Summed([PowerLoss(1)] * 2)),
    "keys": (weighing({"l1_loss": 1}), weighing({"mse_loss": 1})),
    "classes": (PowerError(1), made_class(1)),
    "losses": (torch.nn.L1Loss(), torch.nn.MSELoss()),
    "functions": (torch.nn.functional.l1_loss, torch.nn.functional.mse_loss),
    "a loss's option": (torch.nn.HuberLoss(), torch.nn.HuberLoss(delta=2)),
    "a default": (power_error, functools.partial(power_error, power=2)),
    "torchmetrics": (torchmetrics.MinkowskiDistance(1), torchmetrics.MinkowskiDistance(3)),
    "statistics": (CountAbove(1), CountAbove(5)),
}


def seen(**members):
    running = Running(MetricStack(**members))
    running.update(X, Y)
    return running


def loaded(state, **members):
    running = Running(MetricStack(**members))
    running.load_state_dict(state)
    return running


@pytest.mark.parametrize("kind", POWERS)
@given(order=st.permutations([1, 2, 3]))
def test_instances_keep_their_own_states_in_any_order(kind, order):
    def members(powers):
        return {f"p{power}": POWERS[kind](power) for power in powers}

    before, want = seen(**members([1, 2, 3])), {"p1": 3, "p2": 9, "p3": 27}
    assert loaded(before.state_dict(), **members(order)).average == want
    assert seen(**members(order)).merge(before).average == want


@pytest.mark.parametrize("kind", UNLIKE)
def test_another_metric_under_the_same_name_takes_no_state(kind):
    first, second = UNLIKE[kind]
    with pytest.warns(UnmatchedStateWarning, match="'error' was saved with another"):
        running = loaded(seen(error=first, mae="mae").state_dict(), error=second, mae="mae")
    assert running.average == approx({"error": math.nan, "mae": 3}, nan_ok=True)
    running, before = seen(error=second), seen(error=second).average
    with pytest.raises(ValueError, match="'error' differ in"):
        running.merge(seen(error=first))
    assert running.average == before


def test_mixtures_with_other_weight_functions_do_not_merge():
    def weighted(factor):
        return Running(mixture(lambda values: values["p"] * factor))

    assert weighted(1).merge(weighted(1)).average == 0
    with pytest.raises(ValueError, match="differ in weight"):
        weighted(1).merge(weighted(2))


def test_a_users_subclass_does_not_take_its_parents_state():
    class Doubled(BinaryCounts):
        def from_batch(self, cells):
            return {name: 2 * count for name, count in super().from_batch(cells).items()}

    class DoubledCounts(m.ConfusionCounts):
        def statistic(self):
            return Doubled(self.reader)

    with pytest.raises(ValueError, match="gather different things"):
        Running(DoubledCounts()).merge(Running(m.ConfusionCounts()))


def test_renaming_a_users_code_keeps_its_state():
    source = inspect.getsource(PowerMean) + inspect.getsource(power_error)
    namespace = {"m": m, "Mean": Mean}
    exec(source.replace("PowerMean", "Mine").replace("power_error", "mine"), namespace)
    state = seen(a=PowerMean(3), b=power_error).state_dict()
    assert loaded(state, a=namespace["Mine"](3), b=namespace["mine"]).average == {"a": 27, "b": 3}


def test_settings_that_change_as_it_runs_or_are_declared_incidental_keep_the_state():
    class Counting(PowerError):
        calls = 0

        def unreduced(self, inputs, targets):
            self.calls += 1
            return super().unreduced(inputs, targets)

    class Filed(Configured):
        def unreduced(self, inputs, targets):
            assert self.config.folder
            return super().unreduced(inputs, targets)

        def state_settings(self):
            return {"power": self.config.power}

    used = Counting(3)
    state = seen(a=used, b=Filed(SimpleNamespace(power=2, folder="monday"))).state_dict()
    for counting in (used, Counting(3)):
        filed = Filed(SimpleNamespace(power=2, folder="tuesday"))
        assert loaded(state, a=counting, b=filed).average == {"a": 27, "b": 9}


class Noting(PowerLoss):
    """A loss that reads and keeps more than its value needs."""

    def __init__(self, config):
        super().__init__(1)
        self.config, self.last, self.sizes = config, None, []
        self.register_buffer("unused", torch.rand(3))

    def forward(self, inputs, targets):
        self.sizes.append(len(inputs))
        self.last = float(power_error(inputs, targets, self.config.power))
        return torch.tensor(self.last)


class Declaring(Scorer):
    def score(self, inputs, targets):
        return power_error(inputs, targets) + 0 * self.power

    def state_settings(self):
        return {}


def used(metric, times):
    for _ in range(times):
        metric(X, Y)
    return metric


@pytest.mark.parametrize(
    "build",
    [
        lambda run: used(Noting(SimpleNamespace(power=1, resume=run)), run),
        lambda run: Noting(OmegaConf.create({"power": 1, "resume": run})),
        lambda run: Declaring(run).score,
        lambda run: lambda a, b, own={"resume": run}: power_error(a, b, own.get("power", 1)),
        lambda run: PowerLoss(1 + run * 1e-9),
        lambda run: used(torchmetrics.MeanAbsoluteError(), run),
    ],
)
def test_what_changes_no_value_keeps_the_state(build):
    before = seen(error=build(0))
    assert loaded(before.state_dict(), error=build(1)).average == approx({"error": 3})
    assert seen(error=build(2)).merge(before).average == approx({"error": 3})


def test_data_that_a_metric_holds_is_not_read():
    class Lazy(Sequence):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            pytest.fail("It was read.")

    assert not Running(PowerLoss(Lazy())).state_dict()["heads"][""]


def test_costs_that_read_other_columns_keep_their_own_states():
    def costing(column):
        return cost.CostMetric(
            cost.CostMatrix().add_fn_cost("value").alias(column, "value"), "cost"
        )

    before = Running(MetricStack(a=costing("gross"), b=costing("net")))
    before.update(Y, Y + 1, gross=X * 10, net=X)
    after = loaded(before.state_dict(), c=costing("gross"), b=costing("net"))
    assert after.average == {"c": 30, "b": 3}


def test_option_that_numpy_computed():
    key = BinaryCounts(m.ConfusionCounts().reader, np.float64(0.25)).stored_key().text()
    assert key == "binary_counts(threshold=0.25)"
    assert migration._translated("BinaryCounts(threshold=np.float64(0.25))") == key


def test_no_setting_is_stored_as_it_is():
    state = seen(a=Configured(SimpleNamespace(power=1, api_key="hunter2"))).state_dict()
    assert b"hunter2" not in pickle.dumps(state)


def test_a_state_without_its_head_or_its_groups_gets_a_message():
    before = Running(m.MultiHeadMetric(a="mae", b="mae"))
    before.update({"a": X, "b": X}, {"a": Y, "b": Y})
    after = Running(m.MultiHeadMetric(a="mae", c="mae"), groups=2)
    with pytest.warns(UnmatchedStateWarning, match="'a' for these groups.*to 'c'.*no head 'b'"):
        after.load_state_dict(before.state_dict())
    assert after.average == approx({"a": 3, "c": math.nan}, nan_ok=True)


def test_ours_declare_keys_and_unlike_statistics_have_unlike_ones():
    by_key = {}
    for case in (case for cls in REGISTERED for case in cases(cls)):
        state = Running(case.metric(), groups=2).state_dict()
        assert state["settings"] == {"": {}}
        (head,) = Running(case.metric(), groups=2).snapshot().plan.heads.values()
        for key, statistic in head.statistics.items():
            assert by_key.setdefault(key, statistic) == statistic


def test_costs_that_differ_only_in_their_checks_keep_their_states():
    strict = cost.CostMetric(MATRIX | {"constraints": "value >= 1"})
    members, batch = {"a": cost.CostMetric(MATRIX), "b": strict}, batch_for("Cost", 0)
    before = fed(Running(MetricStack(**members)), batch)
    after = loaded(before.state_dict(), **dict(reversed(members.items())))
    assert after.average == before.average


@pytest.fixture
def all_ours_renamed():
    ours = {
        each: (each.__name__, each.__qualname__)
        for each in gc.get_objects()
        if type(each) is FunctionType
        or (type(each) is type and issubclass(each, Statistic | Reader))
        if (each.__module__ or "").startswith("lightmeter.metrics.")
    }
    for each in ours:
        each.__name__ = each.__qualname__ = "renamed"
    yield
    for each, names in ours.items():
        each.__name__, each.__qualname__ = names


@pytest.mark.parametrize("path", STATES, ids=lambda path: path.name)
def test_renaming_our_statistics_and_functions_loses_nothing(path, all_ours_renamed):
    for name in ("RMSE", "BinaryCalibrationError", "Savings", "a user's mean", "foreign"):
        (batch, (state, _)), build = stored(path)[name], SUBJECTS[name][0]
        running = Running(build())
        running.load_state_dict(state)
        assert_same(values(running), values(fed(Running(build()), batch)))


def test_the_order_of_sympys_terms_does_not_matter(monkeypatch):
    a, b = sympy.symbols("a b")
    expression = a * b * 3 + a + 1
    first = Formula.of(expression)
    for kind in (sympy.Add, sympy.Mul):
        monkeypatch.setattr(kind, "args", property(lambda self: self._args[::-1]), raising=False)
    second = Formula.of(expression)
    assert first.tree != second.tree
    assert first.key == second.key == "add(1, a, mul(3, a, b))"


def test_how_sympy_prints_does_not_matter(monkeypatch):
    before = fed(Running(cost.CostMetric(MATRIX)), batch_for("Cost", 0))
    monkeypatch.setattr(sympy.Basic, "__str__", lambda self: sympy.srepr(self))
    after = Running(cost.CostMetric(MATRIX))
    assert "Symbol" in repr(after)
    after.load_state_dict(before.state_dict())
    assert after.average == before.average


@pytest.fixture
def two_old_means():
    """Version 2 stored `a` without its name, since it came first."""
    batch, (state, _) = stored(FOLDER / "running_2.states.xz")["a user's mean"]
    return copy.deepcopy(state), fed(Running(SUBJECTS["a user's mean"][0]()), batch).average


def test_an_old_state_follows_its_metric_to_another_place(two_old_means):
    state, want = two_old_means
    assert loaded(state, b=PowerMean(3), a=PowerMean(1)).average == approx(want)


@pytest.mark.parametrize("names", ["abc", "ac", "c", "b"])
def test_an_old_state_that_could_be_either_metrics_is_not_guessed(two_old_means, names):
    state, want = two_old_means
    with pytest.warns(UnmatchedStateWarning, match="No metric is known to gather Mean"):
        running = loaded(state, **{name: PowerMean(3) for name in names})
    expected = {name: want["b"] if name == "b" else math.nan for name in names}
    assert running.average == approx(expected, nan_ok=True)
