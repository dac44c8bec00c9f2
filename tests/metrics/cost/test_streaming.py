"""Cost metrics as members of stacks and of `Running`."""

import io
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightmeter.metrics import BinaryAUROC, MetricStack, MultiHeadMetric, Running, cost, stack_of
from lightmeter.metrics.cost import CostMetric, MixtureComponent, MixtureMetric
from lightmeter.metrics.cost.strategies import STRATEGIES
from tests.metrics.catalogue import MATRIX


def every_metric(**options):
    metrics = {name: CostMetric(MATRIX, name, **options) for name in STRATEGIES}
    parts = [
        MixtureComponent("p", metrics["max_profit"], {"c": 3}),
        MixtureComponent("1 - p", metrics["profit"]),
    ]
    prior = CostMetric(MATRIX, {"savings": {"baseline": "prior"}}, **options)
    return {**metrics, "prior": prior, "mixture": MixtureMetric(parts, {"p": 0.3})}


METRICS = every_metric()
STACK = MetricStack(**METRICS)


def rows(seed, shape):
    random = np.random.default_rng(seed)
    columns = {
        "inputs": random.integers(1, 20, shape) / 20,
        "targets": random.integers(0, 2, shape),
        "clv": random.uniform(1, 20, shape),
        "mask": random.random(shape) < 0.8,
        "sample_weight": random.integers(0, 4, shape),
    }
    columns["inputs"][~columns["mask"]] = columns["clv"][~columns["mask"]] = math.nan
    return {name: torch.from_numpy(column) for name, column in columns.items()}


def repeated(metric, data, chosen=True):
    """The direct call on plain rows: dropped ones left out, weighted ones repeated."""
    times = (data["sample_weight"] * data["mask"] * chosen).numpy()
    y, s, clv = (np.repeat(data[name].numpy(), times) for name in ("targets", "inputs", "clv"))
    return metric(y, s, clv=clv)


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("in_numpy", [True, False], ids=["numpy", "torch"])
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), size=st.integers(1, 40), pieces=st.integers(1, 4))
def test_any_split_merged_in_any_order_equals_one_call(in_numpy, seed, size, pieces):
    data, random = rows(seed, size), np.random.default_rng(seed)
    data["groups"] = torch.from_numpy(random.integers(0, 2, size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightmeter.metrics.kernels.arrays.NUMPY_ON_CPU", in_numpy)
        total = Running(STACK, groups=["a", "b"])
        for part in np.array_split(random.permutation(size), min(pieces, size)):
            running = total.fresh()
            running.update(**{name: column[part] for name, column in data.items()})
            total = running.merge(total) if random.random() < 0.5 else total.merge(running)
        scores, on_device = total.scores(), total.compute()
    for name, metric in METRICS.items():
        assert scores[name,].value == close(repeated(metric, data)), name
        assert on_device[name].item() == close(scores[name,].value), name
        for at, group in enumerate("ab"):
            want = repeated(metric, data, data["groups"] == at)
            assert scores[name,].by_group[group] == close(want), name


def test_tasks_are_scored_apart(backend):
    data = rows(1, (60, 2))
    metrics = every_metric(tasks=["x", "y"])
    running = Running(MetricStack(**metrics))
    running.update(**data)
    for (name,), score in running.scores().items():
        columns = [{key: value[:, at] for key, value in data.items()} for at in range(2)]
        assert list(score.by_task.values()) == close([repeated(METRICS[name], c) for c in columns])
    y, s = data.pop("targets"), data.pop("inputs")
    for method in ("optimal_rate", "optimal_threshold"):
        apart = [repeated(getattr(METRICS["max_profit"], method), column) for column in columns]
        assert getattr(metrics["max_profit"], method)(y, s, **data).tolist() == close(apart)


def test_parameters_may_differ_between_batches():
    running, y, s = Running(STACK), torch.tensor([1, 0, 1]), torch.tensor([0.9, 0.4, 0.3]).double()
    running.update(s, y, value=2)
    running.update(s, y, clv=torch.tensor([4.0, 5, 6]), c=0.5)
    for name, metric in METRICS.items():
        want = metric(y.repeat(2), s.repeat(2), clv=[2, 2, 2, 4, 5, 6], c=[1.5] * 3 + [0.5] * 3)
        assert running.average[name] == close(want.item())


def test_update_reads_nothing_on_the_host():
    root = CostMetric({"fn_cost": "sqrt(g + clv)", "random": {"g": "Uniform(0, 1)"}})
    weibull = CostMetric({"fn_cost": "g", "random": {"g": "Weibull(2, clv)"}})
    running = Running(MetricStack(STACK, root=root, weibull=weibull), groups=2)
    data = {name: column.to("meta") for name, column in rows(0, 8).items()}
    for _ in range(2):
        running.update(**data, groups=data["targets"], p=data["inputs"], baseline=data["inputs"])
        (states,) = running.state_dict()["heads"].values()
    costs = [state["cost"] for state in states.values() if "cost" in state]
    assert costs and all(tensor.is_meta for tensor in costs)


def test_expected_costs_keep_constant_state():
    running, sizes = (
        Running(MetricStack(*(METRICS[n] for n in ("cost", "log_cost", "savings")))),
        [],
    )
    for size in (10, 10_000):
        running.update(**rows(0, size))
        (states,) = running.state_dict()["heads"].values()
        sizes.append(sum(np.size(np.asarray(v)) for s in states.values() for v in s.values()))
    assert sizes[0] == sizes[1]


def test_max_profit_shares_the_ranking_metrics_sort():
    running = Running(MetricStack(BinaryAUROC(), cost.empc_score, cost.empcs_score))
    running.update([0.2], [1])
    assert sum(key.startswith("scores(") for key in running.state_dict()["heads"][""]) == 1


def test_a_checkpoint_is_continued_by_new_objects():
    first, second = rows(0, 20), rows(1, 20)
    running, file = Running(STACK), io.BytesIO()
    running.update(**first)
    torch.save(running.state_dict(), file)
    file.seek(0)
    resumed = Running(MetricStack(**every_metric()))
    resumed.load_state_dict(torch.load(file, weights_only=True))
    for each in (running, resumed):
        each.update(**second)
    assert resumed.average == pytest.approx(running.average)


@pytest.mark.parametrize(
    "change", [{"tn_cost": 0.2}, {"defaults": {"c": 2}}, {"random": {"g": "Beta(6, 15)"}}]
)
def test_another_matrix_does_not_take_over_stored_costs(change):
    running, other = Running(METRICS["cost"]), Running(CostMetric(MATRIX | change))
    running.update(**rows(0, 20))
    with pytest.warns(UserWarning, match="No state is known to belong to 'cost'"):
        other.load_state_dict(running.state_dict())
    assert math.isnan(other.average)


def test_stored_names_are_the_same_in_a_fresh_process_which_loads_sympy_late():
    script = (
        "import sys, lightmeter.metrics as m\n"
        "assert not {'sympy', 'scipy'} & set(sys.modules)\n"
        "from lightmeter.metrics import cost\n"
        "running = m.Running(m.MetricStack(cost.empcs_score, cost.empb_score))\n"
        "running.update([0.2], [1], clv=[9])\n"
        "print(list(running.state_dict()['heads']['']))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    running = Running(MetricStack(cost.empcs_score, cost.empb_score))
    running.update([0.2], [1], clv=[9])
    here = running.state_dict()["heads"][""]
    assert printed.decode().strip() == str(list(here))


def test_strategies_are_chosen_by_name():
    options = {"matrix": MATRIX, "from_logits": True, "mask_target": [-1, -100]}
    stack = stack_of(
        [{"Savings": {"baseline": "one"}}, "max-profit", "accuracy"], "binary", options
    )
    running = Running(pickle.loads(pickle.dumps(stack)))
    assert {"clv", "value", "c", "baseline"} <= running.snapshot().keywords
    logits = torch.tensor([2.0, -1, 0.5, 9]).double()
    running.update(logits, torch.tensor([1, 0, 0, -100]), clv=30)
    y, s = [1, 0, 0], logits[:3].sigmoid().numpy()
    assert running.average == pytest.approx(
        {
            "savings": METRICS["savings"](y, s, clv=30, baseline="one"),
            "max_profit": METRICS["max_profit"](y, s, clv=30),
            "accuracy": 2 / 3,
        }
    )


def test_a_refused_batch_loses_nothing():
    running, y, s = Running(METRICS["savings"]), torch.tensor([1, 0]), torch.tensor([0.8, 0.3])
    running.update(s, y, clv=9)
    before = running.average
    for wrong in ({}, {"clv": -1}, {"clv": 1, "value": 1}, {"clv": 1, "baseline": "best"}):
        with pytest.raises(ValueError):
            running.update(s, y, **wrong)
    assert running.average == before


@pytest.mark.parametrize("name", ["cost", "max_profit", "auepc", "mixture"])
@pytest.mark.parametrize(("wrong", "message"), [(-1, "value >= 0"), (math.inf, "'clv'")])
def test_a_wrong_value_in_a_row_raises_when_read(name, wrong, message, backend):
    running = Running(METRICS[name])
    running.update(torch.tensor([0.8, 0.3]), torch.tensor([1, 0]), clv=torch.tensor([wrong, 2.0]))
    with pytest.raises(ValueError, match=message):
        running.compute()


def test_least_cost_cut_of_a_running():
    metric = CostMetric(MATRIX, "empirical_max_profit", from_logits=True)
    running = Running(MultiHeadMetric(churn=MetricStack(gain=metric, cost=METRICS["cost"])))
    assert cost.least_cost_cuts(running, "churn", "gain") == []
    data = rows(3, 50)
    s, y = data.pop("inputs"), data.pop("targets")
    running.update({"churn": s}, {"churn": y}, **data)
    want = [f(y, s, **data) for f in (metric.optimal_threshold, metric.optimal_rate, metric)]
    assert cost.least_cost_cuts(running, "churn", "gain") == [pytest.approx(list(map(float, want)))]
    with pytest.raises(TypeError, match="EmpiricalMaxProfit"):
        cost.least_cost_cuts(running, "churn", "cost")


def test_strategies_are_known_by_name_before_the_package_is_imported():
    script = """
import sys
from lightmeter.callbacks import MetricMonitor, ThresholdTuner
from lightmeter.metrics import MetricRegistry
ThresholdTuner("f1"), MetricMonitor(kind="binary", options={"from_logits": True})
names = [name for name in MetricRegistry]
assert "Savings" in MetricRegistry and "lightmeter.metrics.cost" not in sys.modules
assert MetricRegistry.create("savings", matrix={"fn_cost": 2, "fp_cost": 1})([1, 0], [1, 0]) == 1
print(*names[-10:])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == list(STRATEGIES)


def test_a_ready_made_metric_is_changed_only_for_its_caller():
    mine, want = cost.empcs_score.constrain("roi", 0, 0.1), cost.empcs_score([1, 0], [0.9, 0.2])
    with pytest.raises(ValueError, match="roi"):
        mine([1, 0], [0.9, 0.2])
    assert cost.empcs_score([1, 0], [0.9, 0.2]) == want
    cost.mpc_score.matrix.constrain("clv", 0, 1)
    rebuilt = cost.CostMetric(cost.mpc_score.matrix, "max_profit")
    assert rebuilt([1, 0], [0.9, 0.2]) == cost.mpc_score([1, 0], [0.9, 0.2])
