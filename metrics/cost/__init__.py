"""Metrics in money: what a model's decisions cost, to track and to train on.

The ready-made metrics, such as `empc_score`, are attributes of this package.
"""

from lightmeter.metrics.cost import named, prebuilt
from lightmeter.metrics.cost.base import BaseMetric
from lightmeter.metrics.cost.functions import (
    classification_threshold,
    cost_loss,
    least_cost_cuts,
    lift_score,
    savings_score,
)
from lightmeter.metrics.cost.matrix import CostMatrix
from lightmeter.metrics.cost.metric import CostMetric
from lightmeter.metrics.cost.mixture import MixtureComponent, MixtureMetric
from lightmeter.metrics.cost.strategies.base import Strategy
from lightmeter.metrics.cost.strategies.empirical import AUEPC, EmpiricalMaxProfit, EmpiricalMinCost
from lightmeter.metrics.cost.strategies.expected import Cost, DecisionCost, LogCost, Profit, Savings
from lightmeter.metrics.cost.strategies.max_profit import MaxProfit, MinCost
from lightmeter.metrics.statistics.cuts import Cut

__all__ = [
    "AUEPC",
    "BaseMetric",
    "Cost",
    "CostMatrix",
    "CostMetric",
    "Cut",
    "DecisionCost",
    "EmpiricalMaxProfit",
    "EmpiricalMinCost",
    "LogCost",
    "MaxProfit",
    "MinCost",
    "MixtureComponent",
    "MixtureMetric",
    "Profit",
    "Savings",
    "Strategy",
    "classification_threshold",
    "cost_loss",
    "least_cost_cuts",
    "lift_score",
    "savings_score",
]

named.register_strategies()


def __getattr__(name: str) -> BaseMetric:
    if name not in prebuilt.RECIPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return prebuilt.own_copy(name)


def __dir__() -> list[str]:
    return [*globals(), *prebuilt.RECIPES]
