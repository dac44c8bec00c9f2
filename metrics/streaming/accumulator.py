"""The running state of one head."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.core.head import Head, States
from lightmeter.metrics.reading.batch import Batch, signature
from lightmeter.metrics.storage.matching import INCOMPLETE
from lightmeter.metrics.streaming.backlog import Backlog, Slot

# What takes a batch in, and the inputs, targets and keywords to call it with.
Staged: TypeAlias = tuple[Callable[..., None], Any, Any, dict[str, Any]]
CPU = torch.device("cpu")


class Accumulator:
    """Takes batches in two moves, so that a batch which one head refuses changes no other."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.device = CPU
        self._states: States = {}
        self._lost: set[str] = set()  # statistics that missed some of the rows
        self._backlog = Backlog()
        self._classes: list[int] | None = None

    def stage(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Staged:
        """Check this head's part of a call and do all that may raise, without taking it in."""
        head = self.head
        try:  # Nearly always, a small batch just like an earlier one.
            x, y = inputs, targets
            for key in head.route:
                x, y = x.get(key), y.get(key)
            own = head.own_keywords(extras) if extras else extras
            slot = self._backlog.slots[signature(x, y, own)]
        except (AttributeError, LookupError, TypeError, ValueError):
            return self._stage_unusual(inputs, targets, extras)
        if slot.queue is None or head.eager:
            return self._stage_unusual(inputs, targets, extras)
        self._make_room(slot)
        return slot.queue.append, x, y, own

    def _stage_unusual(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Staged:
        head, states, queue = self.head, {}, None
        if (own := head.select(inputs, targets, extras)) is None:
            return lambda *_: None, None, None, {}
        batch = Batch(*own)
        if head.eager:
            with torch.no_grad():
                states = head.summarise_eagerly(batch)
        if head.deferrable:
            batch = batch.as_tensors(head.keywords)
            known = signature(batch.inputs, batch.targets, batch.extras)
            slot = self._backlog.slots.get(known) or self._admit(batch)
            if (queue := slot.queue) is None:
                states |= head.summarise_checked(batch, slot.divisible)
            else:
                self._make_room(slot)

        def commit(inputs: Any, targets: Any, extras: dict[str, Any]) -> None:
            if states:
                self.add(states, device_of(inputs))
            if queue is not None:
                queue.append(inputs, targets, extras)

        return commit, batch.inputs, batch.targets, batch.extras

    def _make_room(self, slot: Slot) -> None:
        if self._backlog.size + slot.size > slot.budget:
            self._fold()
        self._backlog.size += slot.size

    def _admit(self, batch: Batch) -> Slot:
        layouts = self.head.check(batch, self.head.deferrable)
        classes = [layout.classes for layout in layouts]
        if self._classes not in (None, classes):
            if not self.is_empty:
                raise ValueError(
                    f"{self.head.prefix}This batch scores {max(classes)} classes, but earlier ones "
                    f"scored {max(self._classes or [])}. Reset first, or check class_dim."
                )
            self._backlog = Backlog()
        self._classes = classes
        axes = {layout.class_axis for layout in layouts}
        axis = axes.pop() if len(axes) == 1 and not self.head.reads_scores else None
        return self._backlog.admit(batch, self.head.row_axes(batch, layouts), axis)

    def _fold(self) -> None:
        for queue in self._backlog.waiting():
            self.add(self.head.summarise_checked(queue.joined(), divisible=False), queue.device)
            queue.copies.clear()  # only now, so that an error loses nothing
        self._backlog.size = 0

    def add(self, states: States, device: torch.device) -> None:
        """Merge in the states of further rows. What is held follows them to their device."""
        if device != self.device:
            self._states, self.device = moved(self._states, device), device
        self._states = self.head.merge(self._states, states) if self._states else states

    def absorb(self, states: States, device: torch.device) -> None:
        """Merge in states gathered elsewhere, perhaps for other metrics than this head has."""
        if not states:
            return
        if states.keys() != (wanted := self.head.statistics.keys()):
            self._lost |= wanted - states.keys()
            states = {name: state for name, state in states.items() if name in wanted}
        self.add(states, device)

    @property
    def is_empty(self) -> bool:
        """Whether nothing was taken in since the last reset."""
        return not (self._states or self._lost or (self._backlog.size and self._backlog.waiting()))

    def states(self) -> States:
        """The state of each statistic that has seen every row."""
        if self._backlog.size:
            self._fold()
        if self._lost:
            return {INCOMPLETE: {}} | {k: v for k, v in self._states.items() if k not in self._lost}
        return self._states

    def to(self, device: torch.device) -> None:
        """Move the state."""
        self._fold()
        self.add({}, device)

    def reset(self) -> None:
        """Forget everything."""
        self._states, self._lost = {}, set()
        self._backlog.clear()


def device_of(value: Any) -> torch.device:
    """Where a tensor is, or the first tensor in a list or dict; the CPU for anything else."""
    if isinstance(value, Tensor):
        return value.device
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return next((device for device in map(device_of, parts) if device != CPU), CPU)
    return CPU


def moved(states: Any, device: torch.device) -> Any:
    """States with their arrays on a device."""
    return arrays.map_arrays(lambda array: arrays.as_array(as_stored(array, device)), states)


def as_stored(array: Any, device: torch.device | None = None) -> Tensor:
    """An array of a state as a tensor."""
    return arrays.as_tensor(np.asarray(array) if isinstance(array, np.generic) else array, device)
