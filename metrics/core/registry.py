"""Metrics by name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lightmeter import naming
from lightmeter.metrics.core.metric import Metric

MetricClass = TypeVar("MetricClass", bound=type[Metric])


class Registry(Mapping[str, type[Metric]]):
    """Metric classes by name. Letter case, `-` and `_` do not matter.

    >>> from lightmeter.metrics import MetricRegistry
    >>> MetricRegistry["Bounded_RMSE"]()
    BoundedRMSE()
    """

    def __init__(self) -> None:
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
        if naming.folded(name) not in self._entries:
            raise KeyError(f"There is no metric {name!r}. {naming.suggestion(name, self)}")
        return self._entries[naming.folded(name)]

    def __getitem__(self, name: str) -> type[Metric]:
        return self._entry(name)[1]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and naming.folded(name) in self._entries

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)


MetricRegistry = Registry()
register = MetricRegistry.register
