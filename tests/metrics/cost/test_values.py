"""Values and gradients against brute force and SciPy."""

import numpy as np
import pytest
import sympy
import sympy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from lightmeter.metrics import cost
from lightmeter.metrics.cost import CostMatrix, CostMetric, MaxProfit

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(0, 2, 40)
S = special.expit(Y + RANDOM.normal(size=40)).round(2)

DISTRIBUTIONS = {
    "Uniform(-1, 3)": stats.uniform(-1, 4),
    "Beta(2, 3)": stats.beta(2, 3),
    "Normal(1, 2)": stats.norm(1, 2),
    "LogNormal(0.2, 0.5)": stats.lognorm(0.5, scale=np.exp(0.2)),
    "Gamma(3, 0.5)": stats.gamma(3, scale=0.5),
    "Exponential(2)": stats.expon(scale=0.5),
    "ChiSquared(3)": stats.chi2(3),
    "Weibull(2, 3)": stats.weibull_min(3, scale=2),
    "Pareto(0.5, 7)": stats.pareto(7, scale=0.5),
    "Triangular(-1, 3, 0)": stats.triang(0.25, -1, 4),
    "Triangular(0, 3, 0)": stats.triang(0, 0, 3),
    "Triangular(0, 3, 3)": stats.triang(1, 0, 3),
    "Laplace(1, 0.5)": stats.laplace(1, 0.5),
    "Rayleigh(2)": stats.rayleigh(scale=2),
}


def every_cut(y, s):
    """Whether each row is acted on, a cut per row of the result, smallest first."""
    return np.array([s >= threshold for threshold in [np.inf, *np.unique(s)[::-1]]])


def profits(y, acted, tp, fp, fn, tn):
    return -np.where(acted, np.where(y, tp, fp), np.where(y, fn, tn)).mean(1)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(st.booleans(), st.integers(-4, 4)), min_size=1, max_size=14),
    costs=st.tuples(*[st.integers(-3, 3)] * 4),
    weighted=st.booleans(),
)
def test_the_best_cut_is_that_of_brute_force_for_costs_of_any_sign(rows, costs, weighted):
    y, s = np.array(rows, dtype=float).T
    acted = every_cut(y, s)
    profit = profits(y, acted, *costs).round(12)
    keywords = dict(zip(("tp_cost", "fp_cost", "fn_cost", "tn_cost"), costs, strict=True))
    keywords["sample_weight"] = np.full(len(y), 0.1) if weighted else None
    empirical = cost.max_profit_score.rebuilt(strategy=lambda _: cost.EmpiricalMaxProfit())
    for metric, origin in ((cost.max_profit_score, 0), (empirical, profit[0])):
        assert metric(y, s, **keywords) == pytest.approx(profit.max() - origin, abs=1e-9)
        assert metric.optimal_rate(y, s, **keywords) == pytest.approx(acted[profit.argmax()].mean())
        assert ((s >= metric.optimal_threshold(y, s, **keywords)) == acted[profit.argmax()]).all()


@pytest.mark.parametrize("method", ["auto", "quad"])
@pytest.mark.parametrize("text", DISTRIBUTIONS)
def test_expected_max_profit_is_the_integral_of_the_best_cut(text, method):
    matrix = CostMatrix(tp_benefit="x**3 - x + 0.2", fp_cost="1.5 - x", random={"x": text})
    metric, law = CostMetric(matrix, MaxProfit(method, 14)), DISTRIBUTIONS[text]
    acted = every_cut(Y, S)
    tp, fp = (acted @ Y / len(Y))[:, None], (acted @ (1 - Y) / len(Y))[:, None]
    tail = np.geomspace(1e-14, 1e-2, 3000)
    shares = np.unique([*tail, *np.linspace(1e-2, 1 - 1e-2, 30_000), *(1 - tail)])
    x = law.ppf(shares)
    profit = tp * (x**3 - x + 0.2) - fp * (1.5 - x)
    assert metric(Y, S) == pytest.approx(integrate.trapezoid(profit.max(0), shares), rel=1e-4)
    rate = integrate.trapezoid((tp + fp)[profit.argmax(0), 0], shares)
    assert metric.optimal_rate(Y, S) == pytest.approx(rate, abs=5e-4)


@pytest.mark.parametrize("text", DISTRIBUTIONS)
def test_other_strategies_take_each_costs_expectation(text, backend):
    metric = CostMetric({"fn_cost": "(x + v)**2 + max(x - v, 0)", "random": {"x": text}})
    law, v = DISTRIBUTIONS[text], np.array([0.7, 1.2])
    want = [
        law.var() + (law.mean() + each) ** 2 + law.expect(lambda x, v=each: x - v, lb=each)
        for each in v
    ]
    assert metric([1], [0.0], v=v[0]) == pytest.approx(want[0], rel=1e-5)
    assert metric([1, 1], [0.0, 0.0], v=v) == pytest.approx(np.mean(want), rel=1e-5)


def test_a_function_of_two_variables():
    random = {"a": "Uniform(0, 1)", "b": "Uniform(0, 1)"}
    metric = CostMetric({"fn_cost": "max(a, b) + a * b", "random": random})
    assert metric([1], [0.0]) == pytest.approx(2 / 3 + 1 / 4, rel=1e-5)


def test_sympy_expressions_mix_with_text(backend):
    v, x = sympy.Symbol("v", positive=True), sympy.stats.Uniform("x", 0, 4)
    fee = sympy.Piecewise((1, v < 2), (v * sympy.pi, True))
    metric = CostMetric(CostMatrix().add_fn_cost(fee * x).add_fn_cost("v + x"))
    assert metric([1, 1], [0.0, 0.0], v=[1, 3]) == pytest.approx((2 + 6 * np.pi) / 2 + 2 + 2)


def test_auepc_takes_fractional_weights_as_proportions():
    clv, weight = RANDOM.uniform(100, 900, 40), RANDOM.uniform(0.5, 2, 40)
    values = [cost.auepc_score(Y, S, clv=clv, sample_weight=weight * k) for k in (1, 1e-3)]
    assert values[0] == pytest.approx(values[1])
    even = cost.auepc_score(Y, S, clv=clv, sample_weight=np.full(40, 1 / 40))
    assert even == pytest.approx(cost.auepc_score(Y, S, clv=clv))


@pytest.mark.parametrize("strategy", ["cost", "log_cost", "savings", "max_profit"])
def test_logits_give_what_their_probabilities_do(strategy):
    metric = CostMetric({"fp_cost": 1, "fn_cost": 3}, strategy)
    twin = metric.with_options(from_logits=True)
    for method in ("score", "optimal_rate", "optimal_threshold"):
        want = getattr(metric, method)(Y, S + 1e-3)
        assert getattr(twin, method)(Y, special.logit(S + 1e-3)) == pytest.approx(want)


def gradient(metric, logits, targets, **keywords):
    logits = torch.tensor(logits, requires_grad=True)
    value = metric.as_loss()(logits, torch.tensor(targets), **keywords)
    return value.item(), torch.autograd.grad(value, logits)[0].numpy()


def test_the_gradient_under_a_random_cost_has_a_soft_cut_per_piece():
    acted, draws = every_cut(Y, S), stats.beta(6, 14).ppf((np.arange(20_000) + 0.5) / 20_000)
    gains = np.where(Y, draws[:, None] * 40 - 1, -11)
    thresholds = np.array([1, *np.unique(S)[::-1]])[(gains @ acted.T).argmax(1)]
    soft = special.expit(S - thresholds[:, None])
    want = -(gains * soft * (1 - soft)).mean(0) * S * (1 - S) / len(Y)
    value, got = gradient(cost.empc_score, special.logit(S), Y, clv=50)
    assert value == pytest.approx(-cost.empc_score(Y, S, clv=50))
    assert got == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize(
    "name", ["expected_cost_loss_churn", "empc_score", "empcs_score", "expected_log_cost_loss"]
)
def test_dropped_rows_have_no_gradient_and_weights_repeat_rows(name):
    metric, times = getattr(cost, name), RANDOM.integers(0, 3, 40)
    keyword = next(iter({"clv", "roi", "fn_cost"} & metric.parameter_names))
    values, logits = (
        RANDOM.uniform(0.1, 0.4, 40) * (1 if keyword == "roi" else 500),
        special.logit(S),
    )
    y, z, v = (np.repeat(column, times) for column in (Y, logits, values))
    want, per_copy = gradient(metric, z, y, **{keyword: v})
    values[times == 0] = logits[times == 0] = np.nan
    value, got = gradient(metric, logits, Y, sample_weight=times, **{keyword: values})
    assert value == pytest.approx(want)
    assert got == pytest.approx(np.bincount(np.repeat(np.arange(40), times), per_copy, 40))
    value, got = gradient(metric, logits, Y, mask=np.zeros(40), **{keyword: values})
    assert value == 0 and not got.any()


def test_the_cost_loss_stays_on_its_device():
    logits = torch.zeros(4, device="meta", requires_grad=True)
    loss = cost.expected_savings_score.as_loss()(logits, logits.detach(), fn_cost=logits.detach())
    loss.backward()
    assert logits.grad.is_meta


def test_a_strategy_without_a_gradient_names_those_with_one():
    with pytest.raises(TypeError, match=r"AUEPC has no gradient.*LogCost.*MaxProfit"):
        cost.auepc_score.as_loss()
