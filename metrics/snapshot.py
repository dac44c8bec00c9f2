"""All that some metrics have gathered, as a value.

Direct calls, windows, epochs, ranks, checkpoints, intervals and reports all exchange it. It never
changes, so whoever holds one can swap it for the next in one step, and be saved at any moment.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightmeter import naming
from lightmeter.metrics.engine.backlog import FETCHED, Backlog, batches_of
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.head import Member, Name, States
from lightmeter.metrics.engine.means import Means
from lightmeter.metrics.engine.plan import Plan
from lightmeter.metrics.engine.ragged import padded
from lightmeter.metrics.engine.statistic import Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.results import Score, as_scores, as_tensors
from lightmeter.metrics.storage import matching
from lightmeter.metrics.tensordict import TensorDict

__all__ = ["Member", "Name", "Snapshot"]

_CPU = torch.device("cpu")
_SORTED_ON_DEVICE = range(1 << 16, 1 << 22)  # kept scores


class Snapshot(NamedTuple):
    """Some metrics, and their state after some batches. Make the first with `empty`.

    >>> from lightmeter.metrics import MAE
    >>> empty = Snapshot.empty(MAE().members())
    >>> first, second = empty.updated([1.0], [0.0], {}), empty.updated([4.0, 4.0], [0.0, 0.0], {})
    >>> first.scores()[()].value, first.merge(second).scores()[()].value
    (1.0, 3.0)
    """

    plan: Plan
    states: dict[Name, States]  # by head, once it has had a batch
    device: torch.device | None  # of the states; None is the host
    backlogs: dict[Name, Backlog]
    classes: dict[Name, int]  # how many each head's batches had
    means: Means  # of the numbers that came with the batches

    @classmethod
    def empty(
        cls,
        members: Iterable[Member],
        groups: int | Sequence[str] | None = None,
        extra: Iterable[tuple[Name, Statistic]] = (),
        limit: float = math.inf,
    ) -> "Snapshot":
        """One of no rows, that will also gather `extra` statistics for some heads.

        AUROC and AUPRC keep `limit` bytes of each head's scores, and then round them.
        """
        plan = Plan(
            members, () if groups is None else naming.labels("groups", groups), extra, limit
        )
        plan.first_settings = matching.settings(plan)
        return cls(plan, {}, None, {}, {}, Means())

    def emptied(self) -> "Snapshot":
        """One of the same metrics, and no rows."""
        return Snapshot(self.plan, {}, None, {}, {}, Means())

    @property
    def is_empty(self) -> bool:
        """Whether no metric has had a batch."""
        return not (self.states or self.backlogs)

    @property
    def members(self) -> list[Member]:
        """Its metrics, with their heads and names."""
        return self.plan.members

    @property
    def keywords(self) -> set[str] | None:
        """The keywords that its metrics take; None if they take any."""
        return self.plan.keywords

    @property
    def named_keywords(self) -> set[str]:
        """Those that its metrics name, even if one takes any."""
        return self.plan.named_keywords

    # Taking in batches

    def updated(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> "Snapshot":
        """With another batch. No device is waited for, and a wrong shape raises."""
        found, plan, backlogs, classes = self, self.plan, self.backlogs.copy(), self.classes
        for name, head in plan.heads.items():
            if (own := head.select(inputs, targets, extras)) is None:
                continue
            if head.eager:
                with torch.no_grad():
                    found = found._with_eager(name, Batch(*own))
            if not head.deferred:
                continue
            x, y, keywords, form = head.checked(own)
            if form.classes and form.classes != classes.get(name):
                if name in classes:
                    raise self._other_classes(name, form.classes)
                classes = classes | {name: form.classes}
            if not form.size:
                states = head.reduce(Batch(x, y, keywords), form.readers, form.block)
                found = found._with(name, states, form.device)
                continue
            backlog = backlogs.get(name)
            if backlog and backlog[0] + form.size > form.budget:
                found, backlog = found._with_backlog(name, backlog), None
            backlogs[name] = form.added(backlog, x, y, keywords)
        fields = plan, found.states, found.device, backlogs, classes, self.means
        return tuple.__new__(Snapshot, fields)  # Its own constructor would add a tenth to a step.

    def with_means(
        self, values: Mapping[str, Any], weight: Any, hidden: Collection[str], batch: Sequence[Any]
    ) -> "Snapshot":
        """With numbers for `weight` rows; but not a NaN, if its `batch` is all masked."""
        plan, states, device, backlogs, classes, means = self
        means = means.updated(values, weight, lambda: plan.has_cells(*batch), hidden)
        return tuple.__new__(Snapshot, (plan, states, device, backlogs, classes, means))

    def of_batch(
        self,
        inputs: Any,
        targets: Any,
        extras: dict[str, Any],
        differentiable: bool = False,
        is_kept: bool = False,
    ) -> tuple["Snapshot", dict[Name, Any]]:
        """One of this batch alone, and what users' functions returned for it, with gradients."""
        found, returned = self.emptied(), {}
        for name, head in self.plan.heads.items():
            if (own := head.select(inputs, targets, extras)) is None:
                continue
            if head.eager:
                found = found._with_eager(name, batch := Batch(*own, differentiable, is_kept))
                for member, keys in head.needs.items():
                    if (statistic := head.statistics[keys[1]]) in batch.memo:
                        returned[member] = batch.memo[statistic]
            if head.deferred:
                x, y, keywords, form = head.checked(own)
                states = head.reduce(
                    Batch(x, y, keywords, differentiable), form.readers, form.block
                )
                found = found._with(name, states, x.device if differentiable else form.device)
                found.classes.update({name: form.classes} if form.classes else {})
        return found, returned

    def _other_classes(self, name: Name, classes: int) -> ValueError:
        return ValueError(
            f"{self.plan.heads[name].prefix}This batch scores {classes} classes, but earlier ones "
            f"scored {self.classes[name]}. Reset first, or check class_dim."
        )

    def _with(self, name: Name, new: States, device: torch.device | None) -> "Snapshot":
        """With further states of a head. What is on the host follows what is on a device."""
        plan, states, own = self.plan, self.states, self.device
        if device != own:
            if device:
                states = arrays.moved(states, device)
            else:
                new, device = arrays.moved(new, own), own
        states = states | {name: plan.heads[name].merge(states.get(name, {}), new)}
        return Snapshot(plan, states, device, self.backlogs, self.classes, self.means)

    def _with_eager(self, name: Name, batch: Batch) -> "Snapshot":
        states = self.plan.heads[name].reduce_eagerly(batch)
        device = arrays.device_of(states)  # A user's code may leave its results anywhere.
        return self._with(name, arrays.moved(states, device) if device else states, device)

    def _with_backlog(self, name: Name, backlog: Backlog, may_fetch: bool = False) -> "Snapshot":
        found, head = self, self.plan.heads[name]
        there = _CPU if may_fetch and backlog[0] <= FETCHED else None
        batches = [(form, *form.join(copies, there)) for form, copies in batches_of(backlog)]
        for form, batch, readers in (
            padded(batches) if head.is_cellwise and batches[1:] else batches
        ):
            states = head.reduce(batch, readers, form.block)
            found = found._with(name, states, arrays.home(there) if there else form.device)
        return found

    def reduced(self, may_fetch: bool = False) -> "Snapshot":
        """The same, with nothing left waiting. Keep it, to do that work only once.

        If it `may_fetch` a few small batches to the host, it waits for the device.
        """
        found, means = self, self.means
        if not (self.backlogs or means.waiting):
            return self
        for name, backlog in self.backlogs.items():
            found = found._with_backlog(name, backlog, may_fetch)
        means = means.reduced() if means.waiting else means
        return Snapshot(self.plan, found.states, found.device, {}, self.classes, means)

    # Combining and moving

    def merge(self, other: "Snapshot") -> "Snapshot":
        """The rows of both. The other must be of the same metrics, and of other rows."""
        if other.plan is not self.plan and (cause := matching.mismatch(self.plan, other.plan)):
            raise ValueError(f"Cannot merge these states: {cause}. Build both alike.")
        if other.plan is self.plan and not (self.states or self.backlogs or any(self.means)):
            return other
        found = self
        for name, classes in other.classes.items():
            if self.classes.get(name, classes) != classes:
                raise self._other_classes(name, classes)
        for name, states in other.states.items():
            found = found._with(name, states, other.device)
        for name, backlog in other.backlogs.items():
            found = found._with_backlog(name, backlog)
        return Snapshot(*found[:4], other.classes | self.classes, self.means.merge(other.means))

    def to(self, device: torch.device | None) -> "Snapshot":
        """The same on a device. For None, it is fetched to the host."""
        home = device and arrays.home(device)
        own = self.reduced(may_fetch=home is None)
        if home is own.device is own.means.device is None:
            return own
        states, sums = arrays.moved([own.states, own.means.sums], home)
        return own._replace(
            states=states, device=home, means=Means(sums, own.means.shown, (), home)
        )

    def bounded(self, limit: float) -> "Snapshot":
        """The same, with a head's scores rounded if they take more than `limit` bytes."""
        own, heads = self.reduced(), self.plan.heads
        return own._replace(states={k: heads[k].bounded(v, limit) for k, v in own.states.items()})

    # Reading

    def check(self, tolerated: str | None = None) -> None:
        """Raise `ValueError` if a wrong value was counted. This waits for the device."""
        for name, states in self.reduced().states.items():
            self.plan.heads[name].check(states, tolerated)

    @property
    def _is_sorted_on_device(self) -> bool:
        """Whether it keeps scores enough to repay the launches, and few enough to find room."""
        if self.device is None or self.device.type in arrays.NO_FLOAT64_DEVICES:
            return False
        if not all(member.metric.is_built_in for member in self.members):
            return False  # A user's formula must not change its device with the number of rows.
        states = [state for own in self.states.values() for state in own.values() if state]
        return sum(state.get("size", 0) for state in states) in _SORTED_ON_DEVICE

    def scores(self, parts: bool = True) -> dict[Name, Score]:
        """Each metric's `Score`, after raising for wrong values; with or without its `parts`."""
        own = self.reduced() if self._is_sorted_on_device else self.to(None)
        found: dict[Name, Score] = {}
        for name, head in self.plan.heads.items():
            head.check(states := own.states.get(name, {}))
            with arrays.quietly():
                overall = head.summaries(states, head.needs)
                found |= as_scores(head.members, overall)
                by_group = head.summaries(states, head.grouped_needs) if parts else {}
                for member, summaries in overall.items() if parts else ():
                    found[member].add_parts(summaries, by_group.get(member), self.plan.groups)
        return found

    def compute(
        self, returned: Mapping[Name, Any] = {}, tolerated: str | None = None, checks: bool = True
    ) -> Any:
        """The values as tensors on their device, nested as the members are; NaN where wrong."""
        own, values = self.reduced(), dict(returned)
        with arrays.quietly():
            for name, head in self.plan.heads.items():
                states = own.states.get(name, {})
                counts = [count for count, _ in head.faults(states, tolerated)]
                is_wrong = sum(counts) > 0 if checks and counts and own.device else None
                summaries = head.summaries(states, head.needs)
                for _, member, metric in head.members:
                    if member not in values:
                        values[member] = as_tensors(metric, summaries.get(member), is_wrong)
        return self.plan.nested(values, TensorDict)

    def summary(self, head: Name, statistic: Statistic) -> Any:
        """The summary of one of a head's statistics; None if it was not gathered."""
        key = self.plan.heads[head].keys.get(statistic, "")
        state = self.reduced().states.get(head, {}).get(key)
        with arrays.quietly():
            return None if state is None else statistic.finish(state)

    def summaries_of(self, head: Name, kind: type[Statistic]) -> list[Any]:
        """The summaries of those of a head's statistics that are of a kind, and were gathered."""
        own = self.reduced()
        found = (own.summary(head, s) for s in self.plan.heads[head].keys if isinstance(s, kind))
        return [summary for summary in found if summary is not None]

    def summaries(self, name: Name) -> list[Any]:
        """The census of the member of this name and its formula's summaries; none without rows."""
        for head in self.plan.heads.values():
            if name in head.needs:
                states = self.reduced().states.get(head.name, {})
                with arrays.quietly():
                    return head.summaries(states, {name: head.needs[name]}).get(name, [])
        raise KeyError(f"There is no member {name}, only {[m.name for m in self.plan.members]}.")

    def resampler(self, name: Name) -> Callable[[Any], dict[Name, Any]]:
        """From rows of weights for the groups, to the value of a head's metrics under each row."""
        head, states = self.plan.heads[name], self.to(None).states[name]
        with arrays.quietly():
            keys = {key for own in head.grouped_needs.values() for key in own}
            resamplers = {key: head.statistics[key].resampler(states[key]) for key in keys}

        def resample(weights: Any) -> dict[Name, Any]:
            with arrays.quietly():
                found = {key: resampler(weights) for key, resampler in resamplers.items()}
                return {
                    member: metric.evaluate(*map(found.get, head.grouped_needs[member]))
                    for _, member, metric in head.members
                }

        return resample

    def check_doubts(self, refused_from: float = math.inf) -> None:
        """Warn of data that is likely misread, such as labels of -1 and 1; raise, from so much."""
        for name, states in self.reduced().states.items():
            for message, support in self.plan.heads[name].doubts(states):
                if support >= refused_from:
                    raise ValueError(message)
                warnings.warn(message, stacklevel=3)
                break

    # Plain data

    def state_dict(self) -> dict[str, Any]:
        """The metrics' state as versioned data that `torch.load(weights_only=True)` accepts."""
        classes = {"/".join(name): count for name, count in self.classes.items()}
        return matching.stored(self.plan, self.reduced().states) | {"classes": classes}

    def loaded(self, state: Mapping[str, Any], means: Mapping[str, Any] = {}) -> "Snapshot":
        """One of the same metrics with a stored state, and stored means."""
        states = matching.matched(state, self.plan)
        classes = {
            name: count
            for name in states
            if (count := state.get("classes", {}).get("/".join(name)))
        }
        found = Snapshot(
            self.plan, states, arrays.device_of(states), {}, classes, Means.loaded(means)
        )
        return found.to(found.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, tuple(self.reduced())  # A backlog is nested too deeply to be pickled.
