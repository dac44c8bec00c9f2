"""Matrices and calls as people write them, and scikit-learn."""

import math
import pickle

import numpy as np
import pytest
import sympy.stats
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from lightmeter.metrics import Direction, cost, stack_of
from lightmeter.metrics.cost import CostMatrix, CostMetric, MixtureComponent, MixtureMetric
from lightmeter.metrics.cost.prebuilt import RECIPES

Y, S = [1, 0, 1, 0], [0.9, 0.6, 0.4, 0.1]
MISS = CostMetric({"fp_cost": 1, "fn_cost": "d", "aliases": {"miss": "d"}})


def value_of(text, **parameters):
    return CostMetric({"fn_cost": text})([1], [0.0], **parameters)


@pytest.mark.parametrize("name", ["gamma", "beta", "N", "E", "I", "S", "y", "lambda", "λ", "log"])
def test_any_ordinary_name_is_a_parameter(name):
    assert value_of(f"2 * {name}", **{name: 3}) == 6


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("1e-3", 0.001),
        ("1.e2 + 1_000", 1100),
        (" 2 * a^2\n + 1/3", 8 + 1 / 3),
        ("Max(a, 3, 1) - min(a, 0.5) + ABS(-a)", 4.5),
        ("log(8, a) + sqrt(a) * exp(-a)", 3 + 2**0.5 / math.e**2),
        ("(1 + a / 1200) ** 360", (1 + 2 / 1200) ** 360),
        ("ceil(a / 3) + floor(2.5)", 3),
    ],
)
def test_arithmetic(text, want):
    assert value_of(text, **({"a": 2} if "a" in text else {})) == pytest.approx(want)


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "__import__('os').mkdir('made')",
        "a.real",
        "[a for a in b]",
        "a if b else c",
        "a < 1",
        "9**9**9**9",
        "((9 * a)**999)**999",
        "(a - a + 9)**9**9",
        "exp(exp(exp(9)))",
        "1 / 0",
        "a / 0",
        "sqrt(-1)",
        "1e999",
        "1,5",
        "5%",
        "max()",
        "",
        "(" * 900 + "a" + ")" * 900,
        "-" * 1900 + "a",
        "a+" * 5000 + "a",
    ],
    ids=lambda text: text[:20],
)
def test_all_but_bounded_arithmetic_is_refused(text, tmp_path):
    with pytest.raises(ValueError, match="Cannot read"):
        CostMatrix(fp_cost=text)
    assert not list(tmp_path.iterdir())


def test_high_powers_of_sums_are_not_multiplied_out():
    matrix = {"fn_cost": "(a + b + c + g) ** 900", "random": {"g": "Uniform(0, 1)"}}
    assert CostMetric(matrix)([1], [0.0], a=0, b=0, c=0) == pytest.approx(1 / 901)


@pytest.mark.parametrize("convert", ["none", "all"])
def test_a_mixture_wholly_in_yaml(convert):
    config = OmegaConf.create("""
        _target_: lightmeter.metrics.cost.MixtureMetric
        from_logits: "true"
        defaults: {p: "2.5e-1"}
        components:
          - weight: p
            parameters: {c: 2}
            metric:
              _target_: lightmeter.metrics.cost.CostMetric
              strategy: Max-Profit
              matrix:
                _target_: lightmeter.metrics.cost.CostMatrix
                fp_cost: [c, 1e-3]
                fn_cost: value * rate
                random: {rate: "beta(6, b)"}
                aliases: {clv: value}
                defaults: {clv: "2e1", b: 14}
                constraints: [0 <= clv <= 100]
          - _target_: lightmeter.metrics.cost.MixtureComponent
            weight: 1 - p
            metric:
              _target_: lightmeter.metrics.cost.mpc_score.with_options
              mask_target: [-1, -100]
    """)
    metric = pickle.loads(pickle.dumps(instantiate(config, _convert_=convert)))
    first = CostMetric(
        {"fp_cost": 2.001, "fn_cost": "30 * x", "random": {"x": "Beta(6, 14)"}}, "max_profit"
    )
    want = 0.25 * first(Y, S) + 0.75 * cost.mpc_score(Y, S, clv=30)
    assert metric([*Y, -100], [3, 2, -1, -2, 0], clv=30) == pytest.approx(want)
    assert not cost.mpc_score.from_logits


def random(text):
    return CostMetric({"fn_cost": "x", "random": {"x": text}})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MISS(Y, S), "'d' or 'miss' has no value"),
        (lambda: MISS(Y, S, d=1, miss=1), "'d' and 'miss' are the same"),
        (lambda: MISS(Y, S, miss=[1, 2, 3]), "miss has shape"),
        (lambda: MISS(Y, S, miss="a lot"), "'miss' must be one finite number"),
        (lambda: MISS(S, Y, miss=1), "swapped"),
        (lambda: MISS.optimal_rate(torch.tensor(S), torch.tensor(Y), miss=1), "swapped"),
        (lambda: cost.empc_score(S, Y), "swapped"),
        (lambda: cost.lift_score(S, Y), "swapped"),
        (lambda: MISS([1, 2, 1, 2], S, miss=1), "neither 0 nor 1"),
        (lambda: cost.cost_loss(Y, S, fn_costs=1), "Did you mean 'fn_cost'"),
        (lambda: cost.cost_loss([1, 1], [0, 1], fn_cost=1), "both classes"),
        (lambda: cost.mpc_score(Y, S, accept_rate=30), "0 <= accept_rate <= 1"),
        (lambda: cost.empc_score(Y, S, alpha=[1, 1, 1, -1]), "needs alpha > 0"),
        (lambda: cost.empcs_score(Y, S, success_rate=[0, 0, 0, 1]), "sum to 1"),
        (lambda: cost.expected_savings_score(Y, S, baseline=[0, 1, 2, 1]), "baseline scores"),
        (lambda: value_of("1 / a", a=0), "fn cost is inf"),
        (lambda: CostMetric({"fn_cost": "log(a)"})(Y, S, a=[1, 1, 1, -1]), "not finite"),
        (lambda: CostMetric({"fn_cost": "1/a", "fp_cost": "b"})(Y, S, a=0, b=S), "not finite"),
        (lambda: CostMatrix(fp_costs=1), "Did you mean 'fp_cost'"),
        (lambda: CostMatrix(fp_cost="a", defaults={"a": [1, 2]}), "per row"),
        (lambda: CostMetric({"fp_cost": "mask"}), "Rename"),
        (lambda: CostMetric({"fp_cost": 1}, "saving"), "Did you mean 'savings'"),
        (lambda: CostMetric({"fp_cost": 1}, from_logit=True), "Did you mean 'from_logits'"),
        (lambda: CostMetric({"fp_cost": "a", "constraints": "b < 1"}), "'b'"),
        (lambda: cost.MaxProfit(alfa=2), "Did you mean 'alpha'"),
        (lambda: cost.MaxProfit(n_mc_samples_exp=65536), "power of 2"),
        (lambda: stack_of(["savings"], "binary"), "needs `matrix`"),
        (lambda: stack_of(["cost"], "binary", {"matrx": {}}), "Did you mean 'matrix'"),
        (lambda: random("Betta(1, 2)"), "Did you mean 'Beta'"),
        (lambda: random("Beta(1)"), r"Beta\(alpha, beta\)"),
        (lambda: random("Uniform(2, 1)"), "low < high"),
        (lambda: random("Normal(x, 1)"), "independent"),
        (lambda: random("Pareto(1, 0.5)")(Y, S), "without a mean"),
        (lambda: random("Cauchy(0, 1)")(Y, S), "too heavy"),
        (lambda: random(sympy.stats.Poisson("k", 2)), "continuous"),
        (lambda: cost.empc_score(y_true=Y, y_score=np.c_[S, S]), "column per class"),
        (lambda: random("Laplace(a, 1)")(Y, S, a=S), "'a' must be a plain number"),
        (lambda: MixtureMetric([MixtureComponent(1, MISS, {"mis": 1})]), "Did you mean 'miss'"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


def test_a_mixture_constrains_its_components_parameters_under_any_name():
    mixture = MixtureMetric([MixtureComponent(1, cost.mpc_score)])
    assert mixture(Y, S, f=6) == cost.mpc_score(Y, S, f=6)
    mixture.constrain("contact_cost", upper=5)
    with pytest.raises(ValueError, match="contact_cost <= 5"):
        mixture(Y, S, f=6)
    assert mixture(Y, S) == cost.mpc_score(Y, S)


def test_signed_labels_warn():
    with pytest.warns(UserWarning, match="-1 and 1"):
        MISS([1, -1, 1, -1], S, miss=1)


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda values: np.array(values, dtype=np.float32),
        lambda values: np.array(values)[::-1][::-1, None],
        lambda values: torch.tensor(values),
        lambda values: pytest.importorskip("pandas").Series(values, index=[7, 3, 5, 1]),
    ],
)
def test_rows_in_any_container(form):
    y, s, miss = form(Y), form(S), form([2, 3, 4, 5])
    assert float(MISS(y, s, miss=miss)) == pytest.approx((0.2 + 0.6 + 2.4 + 0.1) / 4)
    assert MISS.optimal_threshold(y, s, miss=miss) == pytest.approx([1 / 3, 1 / 4, 1 / 5, 1 / 6])
    assert cost.cost_loss(y, s, fp_cost=1, fn_cost=miss) == 1
    assert cost.lift_score(y, s, fraction=0.25) == 2


@pytest.mark.parametrize("name", RECIPES)
def test_a_nan_score_or_no_rows_gives_nan(name):
    metric = getattr(cost, name)
    keywords = {key: 200 for key in ("clv", "fn_cost") if key in metric.parameter_names}
    for y, s in ((Y, [math.nan, *S[1:]]), ([], []), ([-1], [0.5])):
        assert math.isnan(metric(y, s, **keywords))
        if name != "auepc_score":
            assert math.isnan(metric.optimal_rate(y, s, **keywords))
        if not metric.takes_probabilities and name != "auepc_score":
            assert math.isnan(metric.optimal_threshold(y, s, **keywords))


def test_a_metric_keeps_its_own_copy_of_the_matrix():
    matrix = CostMatrix(fn_cost=2)
    metric = CostMetric(matrix)
    matrix.add_fn_cost(5)
    assert (metric([1], [0.0]), metric.matrix.fn_cost) == (2, 2)


def test_every_prebuilt_metric_scores_a_parallel_grid_search():
    x, y = make_classification(120, random_state=0)
    calls = {}
    for name in RECIPES:
        metric = pickle.loads(pickle.dumps(getattr(cost, name)))
        chosen = {"clv": 300, "fp_cost": 1, "fn_cost": 4}
        calls[name] = metric, {k: v for k, v in chosen.items() if k in metric.parameter_names}
    calls |= {
        f.__name__: (f, {"fp_cost": 1, "fn_cost": 4}) for f in (cost.cost_loss, cost.savings_score)
    }
    calls["lift_score"] = cost.lift_score, {}
    scoring = {
        name: make_scorer(metric, response_method="predict_proba", **keywords)
        for name, (metric, keywords) in calls.items()
    }
    folds = list(StratifiedKFold(2).split(x, y))
    search = GridSearchCV(
        LogisticRegression(), {"C": [1.0]}, scoring=scoring, refit=False, cv=folds, n_jobs=2
    ).fit(x, y)
    train, test = folds[0]
    scores = LogisticRegression().fit(x[train], y[train]).predict_proba(x[test])[:, 1]
    for name, (metric, keywords) in calls.items():
        want = metric(y[test], scores, **keywords)
        assert search.cv_results_[f"split0_test_{name}"] == pytest.approx([want])
        assert name in repr(scoring[name])
    assert calls["empcs_score"][0].direction is Direction.MAXIMIZE
