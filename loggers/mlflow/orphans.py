"""Delivers the journals that killed jobs left beside a new one."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from lightmeter.loggers.mlflow import uris
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import HEADER, Journal, Refusal
from lightmeter.loggers.mlflow.progress import SECOND_WAIT, Progress


class Orphans(threading.Thread):
    """Tries each once, oldest first and without a word: its own job has said what went wrong."""

    _known: ClassVar[set[Path]] = set()  # the journals that this process wrote or adopted

    def __init__(self, own: Journal, uri: str, workspace: str | None, timeout: float) -> None:
        super().__init__(daemon=True)
        self._own, self._uri, self._workspace, self._timeout = own, uri, workspace, timeout
        self._advanced_at = time.monotonic()
        self._progress = Progress(own.path, uri, is_quiet=True)
        self._known.add(own.path)

    def run(self) -> None:
        found = []
        for journal in self._own.neighbours():
            with suppress(OSError, KeyError, Refusal):  # It is damaged, or has just been deleted.
                if journal.path not in self._known and journal.is_abandoned(
                    uris.without_secrets(self._uri), self._workspace
                ):
                    found.append(((journal.path / HEADER).stat().st_mtime, journal.path))
        self._known.update(path for _, path in found)
        for _, path in sorted(found):
            self._advanced_at = max(self._advanced_at, self._progress.advanced_at)
            self._progress = Progress(path, self._uri, is_quiet=True)
            Courier(self._progress, self._workspace, self._timeout).flush()

    def wait(self) -> None:
        """Give them time for as long as their data arrives."""
        started, patience = time.monotonic(), min(self._timeout, SECOND_WAIT)
        while self.is_alive():
            last = max(started, self._advanced_at, self._progress.advanced_at)
            if time.monotonic() > last + patience:
                return
            self.join(0.05)
