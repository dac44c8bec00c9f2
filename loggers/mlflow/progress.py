"""What is known of a journal's delivery, and how long it is worth waiting for."""

import logging
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightmeter.loggers.mlflow import uris

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 15.0
_LONGEST_START = 600.0  # importing MLflow and creating a SQLite file, on a crowded machine
_FIRST_REPLY = 4.0
_SECOND_WAIT = 2.0
_SHOW_EVERY = 2.0
_WORTH_SHOWING = 10_000  # bytes


def say(message: str) -> None:
    """Print to a terminal that may have gone with a killed trainer."""
    with suppress(OSError):
        print(message, file=sys.stderr)


class Progress:
    """Collects the news from a journal's deliveries."""

    def __init__(self, journal: Path, uri: str) -> None:
        self.journal, self.uri = journal, uri
        self.address = uris.without_secrets(uri)
        self.sync_options: list[str] = []
        self.refusal: str | None = None
        self.outage: str | None = None
        self._changed = threading.Condition()
        self._told: set[str] = set()
        self._sent = self._backlog = 0
        self._ready_at: float | None = None
        self._advanced_at = self._busy_until = 0.0
        self._given_up = False

    def update(
        self,
        *,
        ready: bool = False,
        sent: int | None = None,
        backlog: int = 0,
        busy_for: float | None = None,
        outage: str | None = None,
        notice: str | None = None,
        refusal: str | None = None,
    ) -> None:
        """Take in one piece of news, and pass on at once what the user can act on."""
        with self._changed:
            now = time.monotonic()
            if ready and self._ready_at is None:
                self._ready_at = now
            if sent is not None and sent > self._sent:
                self._sent, self._backlog, self._advanced_at = sent, backlog, now
                self._given_up, self.outage = False, None
            if busy_for is not None:
                self._busy_until = now + busy_for
            self.outage = outage or self.outage
            self.refusal = refusal or self.refusal
            self._changed.notify_all()
        if outage:
            self._tell("The store does not answer. Logging goes on, into the journal.")
        if notice:
            self._tell(notice)
        if refusal:
            self._tell(self.refused())

    def forget_refusal(self) -> None:
        """Before a new attempt. If that is refused too, the user hears it again."""
        self._told.discard(self.refused())
        self.refusal = None

    def expect_start(self) -> None:
        """A new sender is starting, which is no fault of the store's."""
        self._ready_at = None

    def wait(self, until: Callable[[], bool], timeout: float) -> bool:
        """Wait while the store takes data, and through `timeout` seconds in which it takes none.

        A store that has already used up its time gets only a moment more.
        """
        started = shown = time.monotonic()
        with self._changed:
            while not until():
                now = time.monotonic()
                if now > self._deadline(started, timeout):
                    self._given_up = True
                    return False
                if self._advanced_at > shown + _SHOW_EVERY and self._backlog > _WORTH_SHOWING:
                    shown = now
                    left = f"{self._backlog / 1000:,.0f} kB"
                    say(f"Sending to MLflow at {self.address}: {left} to go")
                self._changed.wait(0.1)
        return True

    def undelivered(self) -> str:
        """The message for a wait that ended with data left: why, and how to finish the job."""
        cause = self.outage or "It gave no reply."
        return f"MLflow at {self.address} has not received everything. {cause} {self._way_out()}"

    def refused(self) -> str:
        """The message for a refusal: cause, cure, and how to finish the job."""
        return f"{self.refusal} {self._way_out()}"

    def _deadline(self, started: float, timeout: float) -> float:
        if self._ready_at is None:
            return started + _LONGEST_START
        patience = min(timeout, _SECOND_WAIT) if self._given_up else timeout
        quiet_since = max(started, self._advanced_at, self._busy_until)
        return max(quiet_since + patience, self._ready_at + _FIRST_REPLY)

    def _way_out(self) -> str:
        command = shlex.join(["lightmeter", "sync", str(self.journal), *self.sync_options])
        hint = " (with credentials in MLFLOW_TRACKING_URI)" if self.uri != self.address else ""
        return f"The data is safe in the journal. To send it{hint}, run:\n  {command}"

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            log.warning(f"MLflow at {self.address}: {message}")
