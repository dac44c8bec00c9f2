"""Where training's time goes."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple


class Times(NamedTuple):
    """Of some batches."""

    seconds: float = 0.0
    waited: float = 0.0  # for the loader
    starved: float = 0.0  # of that, with no work left on the device, and after the first batch
    rows: int = 0
    steps: int = 0

    def plus(self, later: "Times") -> "Times":
        """With further batches."""
        return Times(*map(sum, zip(self, later, strict=True)))  # type: ignore[arg-type]

    def merge(self, other: "Times") -> "Times":
        """With another rank's share of the same batches. Ranks keep pace, so the slowest counts."""
        return Times(*map(max, self, other))._replace(rows=self.rows + other.rows)  # type: ignore[arg-type]


class Clock:
    """Runs from one batch's end to the next's, unless it is paused between them."""

    def __init__(self, is_idle: Callable[[], bool]) -> None:
        self.times, self._is_idle = Times(), is_idle
        self._since: float | None = None
        self._waited = self._starved = 0.0
        self._depth, self._asked, self._is_first = 0, 0.0, True

    def pause(self) -> None:
        """Leave out all from the last batch's end until the loader is next asked."""
        self._since, self._waited, self._starved = None, 0.0, 0.0

    def asking(self) -> None:
        """The loader is asked for a batch, or to start an epoch, which may include the former."""
        if not self._depth:
            self._asked = perf_counter()
            self._since = self._since or self._asked
        self._depth += 1

    def answered(self) -> None:
        """It has done so."""
        self._depth -= 1
        if not self._depth:
            waited = perf_counter() - self._asked
            self._waited += waited
            self._starved += waited * (not self._is_first and self._is_idle())

    def tick(self, rows: int = 0, steps: int = 0) -> None:
        """Count the time since the last tick, for a batch that has ended."""
        if self._since is not None:
            now, so_far = perf_counter(), self.times
            self.times = Times(
                so_far.seconds + now - self._since,
                so_far.waited + self._waited,
                so_far.starved + self._starved,
                so_far.rows + rows,
                so_far.steps + steps,
            )
            self._since, self._waited, self._starved, self._is_first = now, 0.0, 0.0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Clock, (bool,)
