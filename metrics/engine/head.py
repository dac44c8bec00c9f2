"""The metrics that read one pair of inputs and targets, and the statistics that they share."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lightmeter.metrics.engine.backlog import Form
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.rows import Rows, RowStatistic
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.engine.statistic import Census, State, Statistic
from lightmeter.metrics.kernels import arrays, checks

Name: TypeAlias = tuple[str, ...]  # keys into nested mappings
Arguments: TypeAlias = tuple[Any, Any, dict[str, Any]]  # inputs, targets and keywords
States: TypeAlias = dict[str, Any]  # by the statistic's key; None for one that missed some rows

MAX_KEPT_SCORES = 1 << 27
BINS = 400_000  # that a head has for its scores once they are too many to keep: 9.6 MB


class Member(NamedTuple):
    """A metric, the name of the head whose inputs it reads, and the name of its value."""

    head: Name
    name: Name
    metric: Any

    @property
    def label(self) -> str:
        """What a message calls it."""
        return "/".join(self.name) or str(self.metric.alias)


class Head:
    """Turns batches into states, and states into summaries. It holds none of them.

    It gathers its members' statistics, for `groups` too, and the `extra` ones. Scores that may be
    rounded are kept up to `limit` bytes.
    """

    def __init__(
        self,
        members: Sequence[Member],
        groups: int | None,
        extra: Sequence[Statistic],
        limit: float,
    ) -> None:
        self.members, self.name, self.limit = members, members[0].head, limit
        self.prefix = f"Head {'/'.join(self.name)!r}: " if self.name else ""  # of messages
        self.keys: dict[Statistic, str] = {}
        self.owners: dict[str, Member] = {}  # of the statistics that run a user's code
        # By a member's name, the keys of its census and its statistics: overall, and by group.
        self.needs: dict[Name, list[str]] = {}
        self.grouped_needs: dict[Name, list[str]] = {}
        self._metrics: dict[Reader, list[Any]] = {}
        exact: set[str] = set()
        # In the order of their names, so that the order of the members changes no key.
        for member in sorted(members, key=lambda member: member.name):
            own = member.metric.overall.statistics()
            own = [Census(own[0].reader), *own]
            self._metrics.setdefault(own[0].reader, []).append(member.metric)
            grouped = [
                replace(each, reader=replace(each.reader, groups=groups))
                for each in (own if groups and member.metric.has_lanes else ())
            ]
            needs = self.needs[member.name] = [self._key(each, member) for each in own]
            by_group = self.grouped_needs[member.name] = [
                self._key(each, member) for each in grouped
            ]
            exact.update(() if member.metric.may_round else (*needs, *by_group))
        self._roundable = [key for key in self.keys.values() if key not in exact]
        self.own_keys = {*self.keys.values()}  # The extra ones are never stored.
        for statistic in extra:
            for each in (Census(statistic.reader), statistic):
                self.keys.setdefault(each, f"extra {len(self.keys)}")
        self.statistics = {key: statistic for statistic, key in self.keys.items()}
        self._by_reader: dict[Reader | None, dict[str, Statistic]] = {}
        self._by_row: dict[Reader | None, dict[str, RowStatistic]] = {}  # by their parts' reader
        self._parts: dict[Reader | None, dict[Statistic, None]] = {}
        for statistic, key in self.keys.items():
            if isinstance(statistic, RowStatistic):
                reader = statistic.parts[0].reader
                self._by_row.setdefault(reader, {})[key] = statistic
                self._parts.setdefault(reader, {}).update(dict.fromkeys(statistic.parts))
            else:
                self._by_reader.setdefault(statistic.reader, {})[key] = statistic
        # Their statistics would show a value that is not finite, so they need not look for one.
        self._trusted = {
            reader
            for reader, own in self._by_reader.items()
            if reader and not reader.groups and len(own) > 1 and reader not in self._by_row
            if all(each.shows_non_finite for each in own.values())
        }
        self.eager = [reader for reader in self._by_reader if reader is None or reader.eager]
        self.deferred = [reader for reader in self._by_reader if reader and not reader.eager]
        later = self._later = [each for each in self.keys if each.reader in self.deferred]
        self.keywords = {"mask", "sample_weight", *(["groups"] if groups else [])}
        self.keywords.update(*(each.keywords or () for each in later))
        self._faults = {key: each.faults for key, each in self.statistics.items() if each.faults}
        # Whether a cell's column does not matter, and whether its row does not either.
        by_column = any(reader.tasks or reader.column_weights for reader in self.deferred)
        self.is_cellwise = not by_column and all(each.cellwise for each in later)
        self._pools = self.is_cellwise and self._by_row.keys().isdisjoint(self.deferred)
        labels = [{*getattr(reader, "mask_target", ())} for reader in self._by_reader if reader]
        self.ignored = tuple(set.intersection(*labels)) if labels else ()  # by all of its readers
        self._forms: dict[tuple[Any, ...], Form] = {}

    def _key(self, statistic: Statistic, member: Member) -> str:
        if statistic not in self.keys:
            declared = statistic.stored_key()
            key = declared.text()
            if statistic.reader is not None:
                key += f" of {statistic.reader.stored_key().text()}"
            if declared.is_custom:
                key += f" for {json.dumps('/'.join(member.name))}"
            while key in self.keys.values():  # They differ only in what they check.
                key += " again"
            if declared.is_custom:
                self.owners[key] = member
            self.keys[statistic] = key
        return self.keys[statistic]

    def select(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Arguments | None:
        """This head's part of a call; None if its inputs or targets are None."""
        for key in self.name:
            if type(inputs) is not dict or key not in inputs:
                _require(key, "inputs", inputs)
            if type(targets) is not dict or key not in targets:
                _require(key, "targets", targets)
            inputs, targets = inputs[key], targets[key]
            if inputs is None or targets is None:
                return None
            if extras:  # A keyword is shared by all heads, or given by head.
                own = {k: v.get(key) if isinstance(v, Mapping) else v for k, v in extras.items()}
                extras = {name: value for name, value in own.items() if value is not None}
        return inputs, targets, extras

    def checked(self, own: Arguments) -> tuple[Tensor, Tensor, dict[str, Any], Form]:
        """Its part of a call as tensors, and their form. A wrong shape raises at once."""
        x, y, extras = own
        is_plain = type(x) is Tensor is type(y)
        for name in extras:
            is_plain = is_plain and type(extras[name]) is Tensor and name in self.keywords
        if not is_plain:
            batch = Batch(x, y, extras).as_tensors(self.keywords)
            x, y, extras = batch.inputs, batch.targets, batch.extras
        key: Any = x.shape, x.dtype, x.is_cpu or x.device, y.shape, y.dtype, y.is_cpu or y.device
        for name in extras:
            is_tensor = isinstance(value := extras[name], Tensor)
            key += (name, value.shape, value.dtype, value.device) if is_tensor else (name, value)
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= 1024:  # Shapes or constants that never repeat.
                self._forms = {}
            form = self._forms[key] = self._form(Batch(x, y, extras))
        return x, y, extras, form

    def _form(self, batch: Batch) -> Form:
        readers: dict[Layout, list[Reader]] = {}
        for reader in self.deferred:
            readers.setdefault(self._layout(batch, reader), []).append(reader)
        tensors = [batch.targets, *(v for v in batch.extras.values() if isinstance(v, Tensor))]
        class_axis = min(each.class_axis if each.class_axis is not None else 99 for each in readers)
        # Where cells are pooled, all of the targets' axes are rows, so any lengths can be joined.
        joinable = (
            axes
            for axes in (batch.targets.ndim if self._pools else 1, 1)
            if axes <= min(batch.inputs.ndim, class_axis)
            and all(tensor.shape[:axes] == batch.inputs.shape[:axes] for tensor in tensors)
        )
        width = max(each.width(layout) for each in self._later for layout in readers)
        width = max(width, *(layout.classes * layout.is_soft for layout in readers))
        reads_scores = any(each.reads_scores for each in self._later)
        reads_scores |= any(getattr(reader, "probabilities", True) for reader in self.deferred)
        by_class = any(each.by_class for each in self._later)
        return Form(batch, readers, next(joinable, 0), width, reads_scores, by_class)

    def _layout(self, batch: Batch, reader: Reader) -> Layout:
        try:
            layout = reader.check(batch)
            for metric in self._metrics.get(reader, ()):
                metric.check(batch, layout)
                if metric.overall is not metric:
                    metric.overall.check(batch, layout)
        except ValueError as error:
            raise ValueError(f"{self.prefix}{error}") from None
        return layout

    def reduce_eagerly(self, batch: Batch) -> States:
        """The states of the statistics that run a user's code, which must see each batch whole."""
        states: States = {}
        for reader in self.eager:
            with arrays.quietly():
                if reader is None:
                    states |= {key: s.from_batch(batch) for key, s in self._by_reader[None].items()}
                    continue
                own = batch.as_tensors(self.keywords)
                layout = self._layout(own, reader)
                cells = reader.read(replace(own, extras=batch.extras | own.extras), layout)
                states |= self._gathered(reader, cells, {})
        return states

    def reduce(self, batch: Batch, readers: dict[Layout, list[Reader]], size: int) -> States:
        """The states of the other statistics, for a checked batch, in blocks of `size` cells."""
        states: States = {}
        unfinished: dict[Reader, Rows] = {}
        for whole, own in readers.items():
            blocks: Any = [(batch, whole)]
            if math.prod(whole.shape) > size:
                blocks = batch.blocks(whole, size, whole_rows=not self.is_cellwise)
            for block, layout in blocks:
                found: States = {}
                with arrays.quietly():
                    for reader in own:
                        found |= self._read(reader, block, layout, unfinished)
                states = self.merge(states, found) if states else found
        return states

    def _read(
        self, reader: Reader, block: Batch, layout: Layout, unfinished: dict[Reader, Rows]
    ) -> States:
        """On the host, a block may be read on trust, and again if its states are not finite."""
        is_trusted = block.is_on_host and reader in self._trusted
        found = self._gathered(reader, cells := reader.read(block, layout, is_trusted), unfinished)
        if cells.is_trusted and not all(map(_is_finite, found.values())):
            return self._gathered(reader, reader.read(block, layout), unfinished)
        return found

    def _gathered(self, reader: Reader, cells: Cells, unfinished: dict[Reader, Rows]) -> States:
        """The states of a block's cells, and of the rows that end in it."""
        statistics, parts = self._by_reader[reader], self._parts.get(reader, ())
        cells.peers = statistics.values(), parts
        found = {key: statistic.from_batch(cells) for key, statistic in statistics.items()}
        if parts and len(cells.targets):
            rows = unfinished.pop(reader, None) or Rows(reader, parts, cells.batch)
            rows.add(cells)
            if cells.batch.ends_rows:
                found |= {key: each.from_batch(rows) for key, each in self._by_row[reader].items()}
            else:
                unfinished[reader] = rows
        return found

    def merge(self, first: States, second: States) -> States:
        """The states of two disjoint sets of rows together, within their limits."""
        merged, grows = first | second, False
        with arrays.quietly():
            for key, state in second.items():
                if key in first:
                    is_lost = first[key] is None or state is None
                    merged[key] = None if is_lost else self.statistics[key].merge(first[key], state)
                grows = grows or "size" in (state or ())
        return self.bounded(merged, self.limit) if grows else merged

    def bounded(self, states: States, limit: float) -> States:
        """The states, with their scores rounded if they are too many. Other data would raise."""
        kept = {key: states[key] for key in self._roundable if "size" in (states.get(key) or ())}
        is_full = any(state["size"] > MAX_KEPT_SCORES for state in kept.values())
        sizes = (self.statistics[key].nbytes(state) for key, state in kept.items())
        if is_full or (limit < math.inf and sum(sizes) > limit):
            with arrays.quietly():
                states = states | {
                    key: self.statistics[key].rounded(state, BINS // len(kept))
                    for key, state in kept.items()
                }
        for key, state in states.items():
            if state and "size" in state:
                self.statistics[key].check_size(state)
        return states

    def faults(self, states: States, tolerated: str | None = None) -> list[tuple[Any, str]]:
        """Each count of wrong values that may be above 0, with its explanation."""
        found = []
        for key, faults in self._faults.items():
            for entry in states.get(key) or ():
                if entry in faults and entry != tolerated:
                    found.append((states[key][entry], faults[entry]))
        return found

    def check(self, states: States, tolerated: str | None = None) -> None:
        """Raise `ValueError` if a wrong value was counted. This reads the counts."""
        for count, explanation in self.faults(states, tolerated):
            if count:
                raise ValueError(f"{self.prefix}{int(count)} {explanation}")

    def doubts(self, states: States) -> Iterator[tuple[str, float]]:
        """What readers doubt of their cells, and the weight of those. This reads the counts."""
        for key, state in states.items():
            census = self.statistics[key]
            if not (isinstance(census, Census) and census.reader and state):
                continue
            if (doubt := census.reader.doubt(state)) and (support := state["support"].sum()):
                yield self.prefix + doubt, support

    def summaries(self, states: States, needs: dict[Name, list[str]]) -> dict[Name, list[Any]]:
        """For each member that has all it `needs`, its census and the summaries of its formula."""
        finished: dict[str, State] = {}
        found = {}
        for name, keys in needs.items():
            if keys and None not in map(states.get, keys):
                for key in keys:
                    if key not in finished:
                        finished[key] = self.statistics[key].finish(states[key])
                found[name] = list(map(finished.__getitem__, keys))
        return found


def _is_finite(state: State) -> bool:
    return all(checks.known_finite(each) for each in state.values() if type(each) is not int)


def _require(head: str, name: str, values: Any) -> None:
    if not hasattr(values, "keys"):
        raise TypeError(
            f"With heads, {name} must be a mapping such as {{{head!r}: ...}}, "
            f"not a {type(values).__name__}."
        )
    if head not in (known := list(values.keys())):
        raise KeyError(
            f"The {name} have no head {head!r}, only {known}. Add it, as None if this batch has "
            "nothing for it."
        )
