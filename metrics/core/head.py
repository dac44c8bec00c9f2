"""The metrics that read one pair of inputs and targets, and the passes they share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from lightmeter.metrics import arrays
from lightmeter.metrics.reading.batch import Batch, signature
from lightmeter.metrics.reading.readers import FAULTS, Reader
from lightmeter.metrics.reading.shapes import Layout
from lightmeter.metrics.statistics.base import State, Statistic, describe

if TYPE_CHECKING:
    from lightmeter.metrics.core.metric import Metric

Path: TypeAlias = tuple[str, ...]
Arguments: TypeAlias = tuple[Any, Any, dict[str, Any]]  # inputs, targets and keywords
States: TypeAlias = dict[str, State]  # by the stored name of a statistic

_CELLS_AT_ONCE = 1 << 19  # On the CPU, so temporaries stay in the cache; half if with classes.


class Member(NamedTuple):
    """A metric, the keys that lead to its inputs, and the keys that lead to its result."""

    route: Path
    path: Path
    metric: "Metric"


@dataclass(frozen=True)
class Census(Statistic):
    """What a reader met in its cells: their weight, NaN predictions and wrong values."""

    reads_scores = False
    cellwise = True

    @property
    def faults(self) -> Mapping[str, str]:
        return FAULTS

    def from_batch(self, cells: Any) -> State:
        if self.reader is not None:
            return dict(cells.census)
        return {"doubles": 1} if arrays.is_double(cells.inputs) else {}


@dataclass
class Pass:
    """One reading of a batch, and the statistics that it feeds. The first is its census."""

    reader: Reader | None
    statistics: dict[str, Statistic] = field(default_factory=dict)
    metrics: list["Metric"] = field(default_factory=list)

    @cached_property
    def pools_cells(self) -> bool:
        """Whether it would make the same of the cells if they all stood in one column."""
        reader = self.reader
        if reader is None or reader.tasks or reader.column_weights:
            return False
        has_classes_last = getattr(reader, "class_dim", -1) == -1
        return has_classes_last and all(each.cellwise for each in self.statistics.values())


class Head:
    """Turns batches into states, and states into values, for members with the same route."""

    def __init__(self, members: Sequence[Member], groups: int | None) -> None:
        self.route = members[0].route
        self.members = members
        self.statistics: dict[str, Statistic] = {}
        passes: dict[Reader | None, Pass] = {}
        names: dict[Statistic, str] = {}

        def enrol(member: Member, statistics: Sequence[Statistic]) -> tuple[str, ...]:
            reader = statistics[0].reader
            enrolled = []
            for statistic in (Census(reader), *statistics):
                if (name := names.get(statistic)) is None:
                    name = names[statistic] = self._name(member, statistic)
                    shared = passes.setdefault(statistic.reader, Pass(statistic.reader))
                    shared.statistics[name] = self.statistics[name] = statistic
                enrolled.append(name)
            passes[reader].metrics.append(member.metric)
            return tuple(enrolled)

        # Per member, the names of its census and its statistics: overall, then by group.
        self.needs: list[tuple[str, ...]] = []
        self.grouped_needs: list[tuple[str, ...]] = []
        for member in members:
            statistics: Sequence[Any] = member.metric.statistics()
            self.needs.append(enrol(member, statistics))
            grouped = [
                replace(statistic, reader=replace(statistic.reader, groups=groups))
                for statistic in statistics
                if groups and hasattr(member.metric, "by_group")
            ]
            self.grouped_needs.append(enrol(member, grouped) if grouped else ())
        self._faults = {name: s.faults for name, s in self.statistics.items() if s.faults}
        self._last_checked: tuple[Any, bool] = None, False
        self.eager = [p for p in passes.values() if p.reader is None or p.reader.eager]
        self.deferrable = [p for p in passes.values() if p.reader and not p.reader.eager]
        declared = (s.keywords or () for p in self.deferrable for s in p.statistics.values())
        self.keywords = {"mask", "sample_weight", *(["groups"] if groups else [])}.union(*declared)

    def _name(self, member: Member, statistic: Statistic) -> str:
        name = describe(statistic)
        users_code = statistic.reader is None or statistic.reader.eager
        if name in self.statistics or (users_code and not isinstance(statistic, Census)):
            return f"{name} of {'/'.join(member.path)}"
        return name

    def select(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Arguments | None:
        """This head's part of a call; None if its inputs or targets are None."""
        for key in self.route:
            inputs, targets = _entry("inputs", inputs, key), _entry("targets", targets, key)
            if inputs is None or targets is None:
                return None
        return inputs, targets, self.own_keywords(extras) if extras else extras

    def own_keywords(self, extras: dict[str, Any]) -> dict[str, Any]:
        """The keywords that all heads share, and this head's entries of those given by head."""
        for key in self.route:
            chosen = {k: v.get(key) if isinstance(v, Mapping) else v for k, v in extras.items()}
            extras = {name: value for name, value in chosen.items() if value is not None}
        return extras

    def check(self, batch: Batch, passes: Sequence[Pass]) -> list[Layout]:
        """Each pass's layout of a batch of tensors, after raising for any wrong shape."""
        layouts = []
        try:
            for shared in passes:
                assert shared.reader is not None
                layouts.append(shared.reader.check(batch))
                for metric in shared.metrics:
                    metric.check(batch, layouts[-1])
        except ValueError as error:
            raise ValueError(f"{self.prefix}{error}") from None
        return layouts

    def row_axes(self, batch: Batch, layouts: Sequence[Layout]) -> int:
        """How many of a batch's first axes may be split up, or joined to others' as one.

        Where cells are pooled that is all of the targets', so sequences of any length join.
        """
        pooled = all(shared.pools_cells for shared in self.deferrable)
        for axes in (batch.targets.ndim if pooled else 1, 1):
            class_axes = (layout.class_axis for layout in layouts if layout.class_axis is not None)
            if batch.is_aligned(axes) and min(class_axes, default=axes) >= axes:
                return int(axes)
        return 0

    def summarise(self, batch: Batch) -> States:
        """The states of every statistic for a batch as the caller passed it."""
        states = self.summarise_eagerly(batch) if self.eager else {}
        if self.deferrable:
            tensors = batch.as_tensors(self.keywords)
            form = signature(tensors.inputs, tensors.targets, tensors.extras)
            last, divisible = self._last_checked
            if form != last:
                divisible = self.row_axes(tensors, self.check(tensors, self.deferrable)) > 0
                self._last_checked = form, divisible
            states.update(self.summarise_checked(tensors, divisible))
        return states

    def summarise_eagerly(self, batch: Batch) -> States:
        """The states of the statistics that run a user's code."""
        states: States = {}
        for shared in self.eager:
            own = batch
            if shared.reader is not None:
                checked = batch.as_tensors(self.keywords)
                self.check(checked, [shared])
                own = replace(checked, extras={**batch.extras, **checked.extras})
            states.update(_run(own, [shared]))
        return states

    def summarise_checked(self, batch: Batch, divisible: bool) -> States:
        """The states of the other statistics, for tensors that passed `check`."""
        if not divisible or not batch.inputs.is_cpu:
            return _run(batch, self.deferrable)
        size = min(batch.inputs.numel(), 2 * batch.targets.numel())
        if size <= _CELLS_AT_ONCE:
            return _run(batch, self.deferrable)
        states: States = {}
        for part in batch.split(math.ceil(len(batch.targets) / math.ceil(size / _CELLS_AT_ONCE))):
            states = self.merge(states, _run(part, self.deferrable))
        return states

    @arrays.quietly()
    def merge(self, first: States, second: States) -> States:
        """The states of two disjoint sets of rows together."""
        merged = {**first, **second}
        for name in first.keys() & second.keys():
            merged[name] = self.statistics[name].merge(first[name], second[name])
        return merged

    def faults(self, states: States, tolerated: str | None = None) -> list[tuple[Any, str]]:
        """Each count of wrong values that may be above 0, with its explanation."""
        found = []
        for name, faults in self._faults.items():
            for entry in states.get(name, ()):
                if entry in faults and entry != tolerated:
                    found.append((states[name][entry], faults[entry]))
        return found

    def raise_faults(self, states: States, tolerated: str | None = None) -> None:
        """Raise `ValueError` if a wrong value was counted. This reads the counts."""
        for count, explanation in self.faults(states, tolerated):
            if count:
                raise ValueError(f"{self.prefix}{int(count)} {explanation}")

    @cached_property
    def reads_scores(self) -> bool:
        """Whether anything that may be deferred needs more of a cell than its best class."""
        return any(
            getattr(shared.reader, "probabilities", True) or statistic.reads_scores
            for shared in self.deferrable
            for statistic in shared.statistics.values()
        )

    @property
    def prefix(self) -> str:
        """How a message about this head starts."""
        return f"Head {'/'.join(self.route)!r}: " if self.route else ""


class Summaries:
    """Finishes each of a head's states on first use, for all the formulas that need it."""

    def __init__(self, head: Head, states: States) -> None:
        self._statistics = head.statistics
        self._states = states
        self._finished: dict[str, Any] = {}

    def __call__(self, names: Sequence[str]) -> list[Any] | None:
        """The summaries with these names; None if there are no names, or one was not gathered."""
        finished, found = self._finished, []
        for name in names:
            if name not in finished:
                if name not in self._states:
                    return None
                finished[name] = self._statistics[name].finish(self._states[name])
            found.append(finished[name])
        return found or None


@arrays.quietly()
def _run(batch: Batch, passes: Sequence[Pass]) -> States:
    states: States = {}
    for shared in passes:
        cells = batch if shared.reader is None else shared.reader.read(batch)
        for name, statistic in shared.statistics.items():
            states[name] = statistic.from_batch(cells)
    return states


def _entry(name: str, values: Any, head: str) -> Any:
    if not hasattr(values, "keys"):
        raise TypeError(
            f"With heads, {name} must be a mapping such as {{{head!r}: ...}}, "
            f"not a {type(values).__name__}."
        )
    try:
        return values[head]
    except KeyError:
        raise KeyError(
            f"The {name} have no head {head!r}, only {list(values.keys())}. Add it, as None if "
            "this batch has nothing for it."
        ) from None
