"""Gets to the store whatever it will take of some items, in few requests."""

import random
import time
from collections.abc import Callable, Sequence

from lightmeter.loggers.mlflow.failures import Failure
from lightmeter.loggers.mlflow.records import Item
from lightmeter.loggers.mlflow.store import Store
from lightmeter.loggers.mlflow.sweeps import parent

_PAUSE_PER_FAILURE, _LONGEST_PAUSE = 0.02, 1.0
_MOST_FAILURES, _LONGEST_SEARCH = 24, 2.0  # in a row. Then other items get their turn.


class Sieve:
    """A failure is the items' fault only if the store still answers. Otherwise it is raised.

    A status cannot tell: gateways say 404 in an outage, and a store may say 500 to one value.
    """

    def __init__(self, store: Store, run_id: str, on_arrival: Callable[[], None]) -> None:
        self._store, self._run_id, self._on_arrival = store, run_id, on_arrival
        self._arrived: set[int] = set()
        self._streak, self._advanced_at = 0, time.monotonic()
        self.failure = Failure("It was not tried.", 500)  # the latest
        self.has_answered = False  # whether the store is known to work
        self.is_in_doubt = False  # whether items may have arrived unnoticed

    def has_arrived(self, item: Item) -> bool:
        """Whether the store has this very item."""
        return id(item) in self._arrived

    def unsent(self, items: Sequence[Item]) -> list[Item]:
        """The items, less any that arrived although their reply did not."""
        self.is_in_doubt = True
        left = self._store.missing(self._run_id, items)
        self.has_answered, self.is_in_doubt = True, False
        self._note({*map(id, items)} - {*map(id, left)})
        return left

    def offer(self, items: Sequence[Item]) -> list[Item]:
        """Send the items together, and return those that did not arrive."""
        if not items:
            return []
        try:
            if items[0].label[0] == "parent":
                parent.join(self._store, self._run_id, items[0].content)
            else:
                self._store.send(self._run_id, items)
        except Exception as error:
            self.failure, self._streak = Failure.of(error, self._store.uri), self._streak + 1
            if not self.failure.is_rejection:
                time.sleep(min(_PAUSE_PER_FAILURE * self._streak, _LONGEST_PAUSE))  # to breathe
                return self.unsent(items)
            if not self.has_answered:
                self._store.missing(self._run_id, [])
                self.has_answered = True
            return list(items)
        self._note({*map(id, items)})
        return []

    def by_label(self, items: Sequence[Item]) -> None:
        """Send the labels that the store takes whole."""
        left = [] if self._is_spent() else self.offer(items)
        if len(labels := list(dict.fromkeys(item.label for item in left))) > 1:
            first = {*labels[: len(labels) // 2]}
            self.by_label([item for item in left if item.label in first])
            self.by_label([item for item in left if item.label not in first])

    def by_item(self, items: Sequence[Item], samples: int) -> None:
        """Send what the store takes of one label. If it refuses some samples, it refuses all."""
        if len(left := self.offer(items)) > 1:
            chosen = random.sample(left, min(samples, len(left)))
            if [sample for sample in chosen if not self.offer([sample])]:
                self._in_halves([item for item in left if item not in chosen])

    def _in_halves(self, items: Sequence[Item]) -> None:
        if not self._is_spent() and len(left := self.offer(items)) > 1:
            self._in_halves(left[: len(left) // 2])
            self._in_halves(left[len(left) // 2 :])

    def _is_spent(self) -> bool:
        is_late = self._streak > 1 and time.monotonic() > self._advanced_at + _LONGEST_SEARCH
        return is_late or self._streak >= _MOST_FAILURES

    def _note(self, arrived: set[int]) -> None:
        if arrived:
            self._arrived |= arrived
            self._streak, self._advanced_at = 0, time.monotonic()
            self._on_arrival()
