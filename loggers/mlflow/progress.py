"""What is asked of a delivery, what is known of it, and how long it is worth waiting for."""

import enum
import json
import logging
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightmeter.loggers.mlflow import uris

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 15.0
SECOND_WAIT = 2.0  # for a store that has already used up its time
REPLY_MARK = b"lightmeter reply "  # Start-up code may print to the sender's output too.
_LONGEST_START = 120.0  # importing MLflow, on a crowded machine
_FIRST_REPLY = 4.0
_SHOW_EVERY = 2.0
_WORTH_SHOWING = 10_000  # bytes
_MOST_MESSAGES = 10


def replies_in(output: Iterable[bytes]) -> Iterator[Any]:
    """What a child process has said. A line that its death cut short is left out."""
    for line in output:
        if line.endswith(b"\n") and (text := line.partition(REPLY_MARK)[2]):
            yield json.loads(text)


class Goal(enum.Enum):
    """When a request to the sender is done."""

    FOLLOW = "follow"  # when the writer says so, or dies
    TRY = "try"  # when all that was written has been tried
    FINISH = "finish"  # when all has arrived, or the store keeps rejecting the rest


@dataclass(eq=False)
class Request:
    """A goal, and who hears the news on the way.

    That is the arguments of `Progress.update`, and three for the courier: whether the request is
    `done`, whether access was `denied`, and whether it was `dropped` for another sender to take.
    """

    goal: Goal
    report: Callable[..., None]
    ends_following: bool = False


def say(message: str) -> None:
    """Print to a terminal that may have gone with a killed trainer."""
    with suppress(OSError):
        print(message, file=sys.stderr)


class Progress:
    """Collects the news of a journal's delivery. Unless `is_quiet`, the user hears of trouble."""

    def __init__(self, journal: Path, uri: str, is_quiet: bool = False) -> None:
        self.journal, self.uri = journal, uri
        self.address = uris.without_secrets(uri)
        self.sync_options: list[str] = []
        self.ids: Sequence[str | None] = None, None  # of the run and its experiment
        self.refusal: str | None = None  # why the last request ended with something left
        self.trouble: str | None = None  # the latest failure
        self.is_in_outage = self.has_given_up = False
        self.advanced_at = 0.0
        self.is_journal_whole = True
        self._standing: str | None = None  # what is left, once all else has arrived
        self._is_quiet = is_quiet
        self._changed = threading.Condition()
        self._told: set[str] = set()
        self._backlog = 0
        self._is_starting = True
        self._ready_at = self._first_ready_at = self._busy_until = 0.0

    def update(
        self,
        *,
        ready: bool = False,
        arrived: bool = False,
        backlog: int = 0,
        busy_for: float | None = None,
        ids: Sequence[str | None] | None = None,
        outage: str | None = None,
        trouble: str | None = None,
        about: str = "",
        notice: str | None = None,
        refusal: str | None = None,
        standing: str | None = None,
    ) -> None:
        """Take in one piece of news, and pass on at once what the user can act on."""
        with self._changed:
            now = time.monotonic()
            if ready:
                self._is_starting, self._ready_at = False, now
                self._first_ready_at = self._first_ready_at or now
            if arrived:
                self._backlog, self.advanced_at = backlog, now
                self.is_in_outage, self._standing = False, None
            self._standing = None if outage else standing or self._standing
            if busy_for is not None:
                self._busy_until = now + busy_for
            if outage or trouble:
                self.trouble, self.is_in_outage = outage or trouble, bool(outage)
            self.ids, self.refusal = ids or self.ids, refusal or self.refusal
            self._changed.notify_all()
        if outage:
            self._tell("The store does not answer. Logging goes on, into the journal.")
        if trouble:
            self._tell(f"{trouble} The sender keeps trying.", about)
        if notice:
            self._tell(notice)

    def expect_start(self) -> None:
        """A request is on its way. A sender that has yet to start is no fault of the store's."""
        self._is_starting = True

    def wait(self, until: Callable[[], bool], timeout: float) -> bool:
        """Wait while data arrives, and through `timeout` seconds in which none does."""
        started = shown = time.monotonic()
        with self._changed:
            while not until():
                now = time.monotonic()
                if now > self._deadline(started, timeout):
                    self.has_given_up = True
                    return False
                if self.advanced_at > shown + _SHOW_EVERY and self._backlog > _WORTH_SHOWING:
                    shown = now
                    left = f"{self._backlog / 1000:,.0f} kB"
                    say(f"Sending to MLflow at {self.address}: {left} to go")
                self._changed.wait(0.1)
        self.has_given_up = False
        return True

    def undelivered(self) -> str:
        """The message for a wait that ended with data left: why, and how to finish the job."""
        cause = self.refusal or self._standing or self.trouble or "It gave no reply."
        return f"MLflow at {self.address} has not received everything. {cause} {self._way_out()}"

    def _deadline(self, started: float, timeout: float) -> float:
        if self._is_starting:
            return started + _LONGEST_START
        quiet_since = max(started, self._ready_at, self.advanced_at, self._busy_until)
        is_spent = self.has_given_up and self.advanced_at < started
        patience = min(timeout, SECOND_WAIT) if is_spent else timeout
        return max(quiet_since + patience, self._first_ready_at + _FIRST_REPLY)

    def _way_out(self) -> str:
        command = shlex.join(["lightmeter", "sync", str(self.journal), *self.sync_options])
        hint = " (with credentials in MLFLOW_TRACKING_URI)" if self.uri != self.address else ""
        where = "The data is safe in the journal. To send it"
        if not self.is_journal_whole:
            where = (
                "The disk was full, so what was logged since then is only in memory, and is lost "
                "when this process ends. To send the earlier data"
            )
        return f"{where}{hint}, run:\n  {command}"

    def _tell(self, message: str, about: str | None = None) -> None:
        """Once for each subject, however the store words its errors."""
        subject = message if about is None else about
        if not self._is_quiet and subject not in self._told and len(self._told) < _MOST_MESSAGES:
            self._told.add(subject)
            log.warning(f"MLflow at {self.address}: {message}")
