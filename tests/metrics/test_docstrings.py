"""What an editor shows of each metric: its parameters, and a docstring that explains them."""

import dataclasses
import inspect
import re
from typing import get_args

import pytest

from lightmeter import metrics, naming
from lightmeter.metrics import RMSE, Metric, MetricRegistry, cost
from lightmeter.metrics.cost.base import READING_OPTIONS, ReadingOptions
from lightmeter.metrics.cost.strategies import STRATEGIES, StrategyName
from lightmeter.metrics.kinds import KINDS, Kind

PUBLIC = [getattr(package, name) for package in (metrics, cost) for name in package.__all__]
METRICS = [
    cls
    for cls in dict.fromkeys(filter(inspect.isclass, [*PUBLIC, *MetricRegistry.values()]))
    if issubclass(cls, Metric) and cls.is_built_in
]
WRAPPERS = [metrics.Running, metrics.MetricStack, metrics.MultiHeadMetric, metrics.Bootstrap]


def options_of(cls):
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls)]
    if cls is cost.BaseMetric:
        return ["name", *READING_OPTIONS]
    return list(inspect.signature(cls).parameters) if cls in WRAPPERS else naming.option_names(cls)


@pytest.mark.parametrize(
    "cls", [*METRICS, *WRAPPERS, *STRATEGIES.values()], ids=lambda cls: cls.__name__
)
def test_a_docstring_has_the_shapes_and_exactly_the_options(cls):
    text = inspect.cleandoc(cls.__doc__)
    assert "\nShapes:\n" in text
    assert set(re.findall(r"^    \**(\w+): ", text, re.MULTILINE)) == set(options_of(cls))


def test_a_class_shows_its_options_and_a_metric_shows_its_call():
    for cls in set(METRICS) - {Metric, cost.BaseMetric}:
        assert list(inspect.signature(cls).parameters) == naming.option_names(cls)
    assert list(inspect.signature(RMSE()).parameters)[:2] == ["inputs", "targets"]


def test_the_types_list_what_is_accepted():
    assert get_args(Kind) == tuple(KINDS)
    assert get_args(StrategyName) == tuple(STRATEGIES)
    assert tuple(ReadingOptions.__annotations__) == READING_OPTIONS
