"""The ways to turn costs and scores into one number."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from lightmeter import naming
from lightmeter.metrics.cost.strategies.base import Strategy
from lightmeter.metrics.cost.strategies.empirical import AUEPC, EmpiricalMaxProfit, EmpiricalMinCost
from lightmeter.metrics.cost.strategies.expected import Cost, DecisionCost, LogCost, Profit, Savings
from lightmeter.metrics.cost.strategies.max_profit import MaxProfit, MinCost

StrategyName: TypeAlias = Literal[
    "cost",
    "decision_cost",
    "profit",
    "log_cost",
    "savings",
    "max_profit",
    "min_cost",
    "empirical_max_profit",
    "empirical_min_cost",
    "auepc",
]
STRATEGIES: dict[str, type[Strategy]] = {
    "cost": Cost,
    "decision_cost": DecisionCost,
    "profit": Profit,
    "log_cost": LogCost,
    "savings": Savings,
    "max_profit": MaxProfit,
    "min_cost": MinCost,
    "empirical_max_profit": EmpiricalMaxProfit,
    "empirical_min_cost": EmpiricalMinCost,
    "auepc": AUEPC,
}


def as_strategy(value: Any) -> Strategy:
    """A strategy, its class, its name or `{name: {option: value}}`, as a strategy."""
    if isinstance(value, Strategy):
        return value
    if isinstance(value, type) and issubclass(value, Strategy):
        return value()
    is_pair = isinstance(value, Mapping) and len(value) == 1
    name, options = next(iter(value.items())) if is_pair else (value, None)
    return STRATEGIES[naming.one_of("strategy", name, STRATEGIES)](**options or {})
