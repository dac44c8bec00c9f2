"""Each strategy as a metric in the registry, so that a config can choose it by name."""

from dataclasses import fields
from typing import Any

from lightmeter.metrics.cost.base import READING_OPTIONS
from lightmeter.metrics.cost.metric import CostMetric
from lightmeter.metrics.cost.strategies import STRATEGIES
from lightmeter.metrics.registry import register


class NamedMetric(CostMetric):
    """A `CostMetric` of the strategy that `alias` names. It takes that strategy's options too."""

    def __init__(self, matrix: Any = None, **options: Any) -> None:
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
            "__doc__": strategy.__doc__,
            "__module__": __name__,
        }
        register()(type(strategy.__name__, (NamedMetric,), members))
