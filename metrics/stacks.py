"""Metrics side by side, on the same inputs or on one head's each."""

import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from lightmeter import naming
from lightmeter.metrics.metric import Direction, Measure, Metric
from lightmeter.metrics.registry import MetricRegistry
from lightmeter.metrics.snapshot import Member
from lightmeter.metrics.statistics import Statistic
from lightmeter.metrics.statistics.functions import BatchMean
from lightmeter.metrics.statistics.torchmetrics import TorchMetricState

MetricLike: TypeAlias = str | Callable[..., Any]
"""A registered name, a metric, a stack, a function, a loss or a torchmetrics object."""


class ForeignMetric(Metric):
    """A plain function, a loss or a torchmetrics object, as a metric."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        function = getattr(subject, "func", subject)  # through functools.partial
        self.alias = naming.snake_case(getattr(function, "__name__", type(function).__name__))
        is_loss = hasattr(subject, "reduction") or self.alias.endswith("loss")
        higher = getattr(subject, "higher_is_better", False if is_loss else None)
        if higher is not None:
            self.direction = Direction.MAXIMIZE if higher else Direction.MINIMIZE
        kind = TorchMetricState if _is_torchmetrics(subject, "Metric") else BatchMean
        self._statistic = kind(None, subject)

    def statistic(self) -> Statistic:
        return self._statistic

    def state_settings(self) -> Any:
        return self.subject

    def __repr__(self) -> str:
        return repr(self.subject)


def as_measure(member: Any) -> Measure:
    """Anything that can be a member of a stack, as a metric or a collection."""
    if isinstance(member, Measure):
        return member
    if isinstance(member, str):
        return MetricRegistry.create(member)
    if isinstance(member, type):
        raise TypeError(f"{member.__name__} is a class. Pass an instance: {member.__name__}().")
    if _is_torchmetrics(member, "MetricCollection"):
        return MetricStack(**dict(member.items()))
    if not callable(member):
        raise TypeError(
            f"{member!r} is not a metric. Pass a metric, a registry name, a function, a loss or a "
            "torchmetrics object; put several in a MetricStack."
        )
    return ForeignMetric(member)


def _is_torchmetrics(value: Any, class_name: str) -> bool:
    module = sys.modules.get("torchmetrics")  # If it is not loaded, the value is not from it.
    return module is not None and isinstance(value, getattr(module, class_name))


class Collection(Measure):
    """Named members, reached as attributes or by key. A call gives a `TensorDict`."""

    def __init__(self, named: Iterable[tuple[str, Measure]]) -> None:
        self._members: dict[str, Measure] = {}
        for name, member in named:
            if name in self._members:
                raise ValueError(f"Two members are both called {name!r}. Give one a name: x=...")
            self._members[name] = member
        if not self._members:
            raise ValueError(f"{type(self).__name__} needs at least one member.")

    def keys(self) -> list[str]:
        """The members' names, which are the keys of a result."""
        return list(self._members)

    def items(self) -> ItemsView[str, Any]:
        """The members, with their names."""
        return {name: self[name] for name in self._members}.items()

    def __getitem__(self, name: str) -> Any:
        member = self._members[name]
        return member.subject if isinstance(member, ForeignMetric) else member

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_members", ()):
            raise AttributeError(f"{type(self).__name__} has no member {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


class MetricStack(Collection):
    """Several metrics of the same inputs and targets. A call gives their values by name.

    Shapes:
        Every member gets the same inputs and targets, so they must have shapes that all take.

    Args:
        *metrics: Members that go by their alias. Each is a metric, a registered name, a function, a
            loss or a torchmetrics object. Another stack adds its own members.
        **named: Members that go by the keyword's name.

    Example:
        >>> import torch
        >>> from lightmeter.metrics import BinaryF1
        >>> stack = MetricStack(BinaryF1(), "roc", loss=torch.nn.BCELoss())
        >>> stack(torch.tensor([0.9, 0.4, 0.2]), torch.tensor([1.0, 1.0, 0.0]))
        {'binary_f1': tensor(0.6667), 'roc': tensor(1.), 'loss': tensor(0.4149)}
    """

    def __init__(self, /, *metrics: MetricLike, **named: MetricLike) -> None:
        pairs: list[tuple[str, Measure]] = []
        for measure in map(as_measure, metrics):
            if isinstance(measure, MetricStack):
                pairs += measure._members.items()
            else:
                pairs.append((getattr(measure, "alias", "multi_head_metric"), measure))
        self._unnamed = len(pairs)
        super().__init__([*pairs, *((name, as_measure(m)) for name, m in named.items())])

    def members(self) -> Iterator[Member]:
        for name, measure in self._members.items():
            for head, inner, metric in measure.members():
                yield Member(head, (name, *inner), metric)

    def __repr__(self) -> str:
        shown = [
            repr(member) if index < self._unnamed else f"{name}={member!r}"
            for index, (name, member) in enumerate(self._members.items())
        ]
        return f"MetricStack({', '.join(shown)})"


class MultiHeadMetric(Collection):
    """A metric or stack for each head, which is one of a model's named outputs.

    A keyword such as `mask` is shared by all heads, or is a mapping by head too. A head whose
    inputs or targets are None has nothing in that batch.

    Shapes:
        Inputs and targets are mappings from each head's name to what that head's metrics take.

    Args:
        **heads: By each head's name, a `MetricStack`, anything that can be in one, or a list of
            those.
    """

    def __init__(self, /, **heads: MetricLike | Sequence[MetricLike]) -> None:
        super().__init__(
            (name, MetricStack(*head) if isinstance(head, list | tuple) else as_measure(head))
            for name, head in heads.items()
        )

    def members(self) -> Iterator[Member]:
        for name, measure in self._members.items():
            for head, inner, metric in measure.members():
                yield Member((name, *head), (name, *inner), metric)

    def __repr__(self) -> str:
        return f"MultiHeadMetric({', '.join(f'{k}={v!r}' for k, v in self._members.items())})"
