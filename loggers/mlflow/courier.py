"""The trainer's side of a delivery: it asks the sender, hears its news, and waits."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightmeter.loggers.mlflow import environment
from lightmeter.loggers.mlflow.process import SenderProcess
from lightmeter.loggers.mlflow.progress import Goal, Progress

log = logging.getLogger(__name__)

_MOST_RESTARTS = 5  # in a row, without anything arriving


class Courier:
    """Gets one journal to one store, by way of this process's sender."""

    def __init__(self, progress: Progress, workspace: str | None, timeout: float) -> None:
        self.progress = progress
        self._workspace, self._timeout = workspace, timeout
        self._following: dict[str, str] | None = None  # the variables of the sender that follows
        self._restarts = 0
        self._handed_over: tuple[Path, int] | None = None  # and the size that would hold it all

    def follow(self) -> None:
        """Deliver in the background until `finish`, even if this process dies."""
        self._following = self._variables()
        self._ask(self._following, Goal.FOLLOW, threading.Event())

    def hand_over(self, segment: Path, place: int, line: bytes) -> None:
        """Give the sender a line that the disk refused."""
        self._handed_over = segment, place + len(line)
        message = {"segment": segment.name, "place": place, "line": line.decode()}
        with suppress(OSError):
            SenderProcess.submit(self._variables(), self._message(**message), None)

    def flush(self) -> None:
        """Wait until all that was written has been tried."""
        self._reach(self._variables(), Goal.TRY)

    def finish(self) -> bool:
        """Wait until the store has all that was written, or say why it has not."""
        variables, was_following, arrived = self._variables(), bool(self._following), False
        self._following = None
        try:
            arrived = self._reach(variables, Goal.FINISH, was_following)
        finally:  # also on Ctrl-C
            if not arrived:
                if self._handed_over:
                    segment, size = self._handed_over
                    self.progress.is_journal_whole = segment.stat().st_size >= size
                log.warning(self.progress.undelivered())
        return arrived

    def _variables(self) -> dict[str, str]:
        return self._following or self._present_variables()

    def _present_variables(self) -> dict[str, str]:
        return environment.for_sender(self.progress.uri, self._workspace)

    def _reach(self, variables: dict[str, str], goal: Goal, ends_following: bool = False) -> bool:
        done, self.progress.refusal = threading.Event(), None
        self._ask(variables, goal, done, ends_following)
        return self.progress.wait(done.is_set, self._timeout) and self.progress.refusal is None

    def _ask(
        self, variables: dict[str, str], goal: Goal, done: threading.Event, ends: bool = False
    ) -> None:
        def hear(is_done: bool, news: dict[str, Any] | None) -> None:
            if news is None and self._restarts < _MOST_RESTARTS:
                self._restarts += 1
                self._ask(variables, goal, done, ends)
                return
            if news is None:
                is_done, news = True, {"refusal": "The sender keeps dying. Is memory short?"}
            if news.pop("dropped", False):
                present = self._present_variables()
                self._following = self._following and present
                if goal is not Goal.FOLLOW or self._following:
                    self._ask(present, goal, done, ends)
                return
            if news.pop("denied", False) and self._present_variables() != variables:
                with suppress(OSError):  # The credentials may have been renewed.
                    SenderProcess.submit(variables, self._message(drop=True), None)
            self._restarts *= not news.get("arrived")
            self.progress.update(**news)
            if is_done:
                done.set()
                self.progress.update()  # wakes the wait

        message = self._message(goal=goal.value, timeout=self._timeout, ends_following=ends)
        self.progress.expect_start()
        try:
            SenderProcess.submit(variables, message, hear)
        except OSError as error:
            hear(True, {"refusal": f"The sender could not start: {error}."})

    def _message(self, **fields: Any) -> dict[str, Any]:
        return {"journal": str(self.progress.journal), "uri": self.progress.uri, **fields}
