"""Metrics by name."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lightmeter import naming
from lightmeter.metrics.metric import Metric

MetricClass = TypeVar("MetricClass", bound=type[Metric])


class Registry(Mapping[str, type[Metric]]):
    """Metric classes by name. Letter case, `-` and `_` do not matter.

    >>> from lightmeter.metrics import MetricRegistry
    >>> MetricRegistry["Bounded_RMSE"]()
    BoundedRMSE()
    """

    def __init__(self, later: Mapping[str, str] | None = None) -> None:
        """`later` has names that a module files, which is imported when one is first used."""
        self._later = {
            naming.folded(name): (name, module) for name, module in (later or {}).items()
        }
        self._entries: dict[str, tuple[str, type[Metric]]] = {}

    def register(self, *names: str) -> Callable[[MetricClass], MetricClass]:
        """A class decorator that files a metric under its alias, its class name and `names`."""
        if not all(isinstance(name, str) for name in names):
            raise TypeError("Write @MetricRegistry.register(), with any further names inside.")

        def decorate(cls: MetricClass) -> MetricClass:
            entries: dict[str, tuple[str, type[Metric]]] = {}
            for name in (*names, cls.alias, naming.snake_case(cls.__name__)):
                _, holder = self._entries.get(naming.folded(name), (name, cls))
                # A notebook that runs a class statement again makes a new class of the same name.
                if (holder.__module__, holder.__name__) != (cls.__module__, cls.__name__):
                    raise ValueError(f"{name!r} already names {holder.__name__}. Choose another.")
                entries.setdefault(naming.folded(name), (name, cls))
            self._entries.update(entries)
            return cls

        return decorate

    def spelling(self, name: str) -> str:
        """The name as it was registered."""
        return self._entry(name)[0]

    def create(self, name: str, **options: Any) -> Metric:
        """A metric that logs under `name`."""
        metric = self[name](**options)
        vars(metric)["alias"] = self.spelling(name)
        return metric

    def _entry(self, name: str) -> tuple[str, type[Metric]]:
        if naming.folded(name) in self._later and naming.folded(name) not in self._entries:
            importlib.import_module(self._later[naming.folded(name)][1])
        if naming.folded(name) not in self._entries:
            raise KeyError(f"There is no metric {name!r}. {naming.suggestion(name, self)}")
        return self._entries[naming.folded(name)]

    def __getitem__(self, name: str) -> type[Metric]:
        return self._entry(name)[1]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and naming.folded(name) in self._later | self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._names().values())

    def __len__(self) -> int:
        return len(self._names())

    def _names(self) -> dict[str, str]:
        filed = {folded: name for folded, (name, _) in self._entries.items()}
        return filed | {k: name for k, (name, _) in self._later.items() if k not in filed}


_COST_NAMES = (
    *("cost", "decision_cost", "profit", "log_cost", "savings", "max_profit", "min_cost"),
    *("empirical_max_profit", "empirical_min_cost", "auepc"),
)
MetricRegistry = Registry(dict.fromkeys(_COST_NAMES, "lightmeter.metrics.cost"))
register = MetricRegistry.register
