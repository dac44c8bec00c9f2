"""Ready-made metrics for churn, lead generation and credit scoring. Each is built on first use."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from lightmeter.metrics.cost.base import BaseMetric
from lightmeter.metrics.cost.matrix import CostMatrix
from lightmeter.metrics.cost.metric import CostMetric
from lightmeter.metrics.cost.mixture import MixtureComponent, MixtureMetric


def _four_costs() -> CostMatrix:
    names: dict[str, Any] = {name: name for name in ("tp_cost", "fp_cost", "fn_cost", "tn_cost")}
    return CostMatrix(**names, defaults=dict.fromkeys(names, 0))


def _share(matrix: CostMatrix, alias: str, symbol: str, default: float) -> CostMatrix:
    return matrix.alias(alias, symbol).set_default(**{alias: default}).constrain(alias, 0, 1)


def _accepting(matrix: CostMatrix, uncertain: bool) -> CostMatrix:
    if uncertain:
        return matrix.set_random(gamma="Beta(alpha, beta)").set_default(alpha=6, beta=14)
    return _share(matrix, "accept_rate", "gamma", 0.3)


def _churn(uncertain: bool) -> CostMatrix:
    matrix = CostMatrix(
        tp_benefit="gamma * (clv - d) - f",
        fp_cost="d + f",
        aliases={"incentive_cost": "d", "contact_cost": "f"},
        defaults={"d": 10, "f": 1, "clv": 200},
    )
    return _accepting(matrix, uncertain)


def _business_churn(uncertain: bool, **defaults: float) -> CostMatrix:
    matrix = CostMatrix(
        tp_benefit="gamma * (1 - delta) * clv - f",
        fp_cost="delta * clv + f",
        aliases={"contact_cost": "f"},
        defaults=defaults,
    )
    return _accepting(_share(matrix, "incentive_fraction", "delta", 0.05), uncertain)


def _leads(contribution: float | None) -> CostMatrix:
    matrix = CostMatrix(
        tp_benefit="D * (R - S) + (1 - D) * (1 - c) * R - f",
        fp_cost="f",
        aliases={"contact_cost": "f", "sales_cost": "S"},
        defaults={"f": 50, "S": 500},
    )
    _share(_share(matrix, "direct_selling", "D", 1), "commission", "c", 0.1)
    if contribution is None:
        return matrix.set_random(R="Gamma(alpha, beta)").set_default(alpha=12, beta=1 / 0.0015)
    return matrix.alias("contribution", "R").set_default(R=contribution)


def _credit(uncertain: bool) -> CostMatrix:
    matrix = CostMatrix(tp_benefit="lam", fp_cost="roi", defaults={"roi": 0.2644})
    if uncertain:
        return matrix.set_random(lam="Uniform(0, 1)")
    return _share(matrix, "loan_lost_rate", "lam", 0.275)


def _expected_credit() -> MixtureMetric:
    def losing(share: float) -> CostMetric:
        matrix = CostMatrix(tp_benefit=share, fp_cost="roi")
        return CostMetric(matrix, "max_profit")

    components = [
        MixtureComponent("success_rate", losing(0)),
        MixtureComponent("default_rate", losing(1)),
        MixtureComponent(
            "1 - success_rate - default_rate", CostMetric(_credit(True), "max_profit")
        ),
    ]
    return MixtureMetric(components, {"success_rate": 0.55, "default_rate": 0.1, "roi": 0.2644})


RECIPES: dict[str, Callable[[], BaseMetric]] = {
    "expected_cost_loss": lambda: CostMetric(_four_costs(), "cost"),
    "expected_log_cost_loss": lambda: CostMetric(_four_costs(), "log_cost"),
    "expected_savings_score": lambda: CostMetric(_four_costs(), "savings"),
    "max_profit_score": lambda: CostMetric(_four_costs(), "max_profit"),
    "mpc_score": lambda: CostMetric(_churn(False), "max_profit"),
    "empc_score": lambda: CostMetric(_churn(True), "max_profit"),
    "expected_cost_loss_churn": lambda: CostMetric(_business_churn(False, f=1, clv=200), "cost"),
    "empb_score": lambda: CostMetric(_business_churn(True, f=15), "empirical_max_profit"),
    "auepc_score": lambda: CostMetric(_business_churn(True, f=15), "auepc"),
    "mpa_score": lambda: CostMetric(_leads(8000), "max_profit"),
    "empa_score": lambda: CostMetric(_leads(None), "max_profit"),
    "expected_cost_loss_acquisition": lambda: CostMetric(_leads(7000), "cost"),
    "mpcs_score": lambda: CostMetric(_credit(False), "max_profit"),
    "empcs_score": _expected_credit,
}


@functools.cache
def prebuilt(name: str) -> BaseMetric:
    """The ready-made metric of this name."""
    metric = RECIPES[name]()
    metric.__name__ = name
    return metric


def own_copy(name: str) -> BaseMetric:
    """A ready-made metric that its caller may constrain or rename, and so change no other's."""
    twin = copy.copy(shared := prebuilt(name))
    twin._empty = shared._empty  # Laying it out takes longer than a small call does.
    return twin
