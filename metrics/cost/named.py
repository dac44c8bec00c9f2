"""Each strategy as a metric in the registry, so that a config can choose it by name."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lightmeter.metrics.cost.base import READING_OPTIONS
from lightmeter.metrics.cost.matrix import CostMatrix
from lightmeter.metrics.cost.metric import CostMetric
from lightmeter.metrics.cost.strategies import STRATEGIES
from lightmeter.metrics.registry import register


class NamedMetric(CostMetric):
    """As a `CostMetric` of the strategy that `alias` names, it takes that strategy's options too.

    Shapes:
        `y_true` (N, ...) is 0 or 1, and `y_score` has the same shape. A parameter is one number, or
        has a value for each row or target.

    Args:
        matrix: A `CostMatrix`, or a mapping of its keywords. It is required.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether to refuse two scores for one target.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
    """

    def __init__(
        self, matrix: CostMatrix | Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        reading = {name: options.pop(name) for name in READING_OPTIONS if name in options}
        super().__init__(matrix, {type(self).alias: options}, **reading)

    def __reduce__(self) -> tuple[Any, ...]:
        # The classes below have no name in this module, and differ only in how they are built.
        return object.__new__, (CostMetric,), self.__getstate__()


def register_strategies() -> None:
    """File a class for each strategy under the strategy's name."""
    for alias, strategy in STRATEGIES.items():
        options = ("matrix", *READING_OPTIONS, *(option.name for option in fields(strategy)))
        members = {
            "alias": alias,
            "OPTIONS": options,
            "passed_on_fields": fields(strategy),
            "__doc__": f"{inspect.getdoc(strategy)}\n\n{inspect.getdoc(NamedMetric)}",
            "__module__": __name__,
        }
        register()(type(strategy.__name__, (NamedMetric,), members))
