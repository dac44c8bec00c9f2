"""Artifacts go up on threads of their own, so that no file holds up the points or another file.

Two other slow jobs go the same way, under absolute paths, which no artifact has: logging a model,
and bringing the run's parent up to date.
"""

import hashlib
import posixpath
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lightmeter.loggers.mlflow import models, wire
from lightmeter.loggers.mlflow.failures import Failure, Schedule
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.receipt import Receipt
from lightmeter.loggers.mlflow.records import MODELS
from lightmeter.loggers.mlflow.store import Store
from lightmeter.loggers.mlflow.sweeps import parent

PARENT = "/parent run"
_AT_ONCE, _AT_MOST = 4, 32
_SLOW = 2.0  # seconds, after which an upload makes room for another
_TRANSFERS_WORTH_WAITING_FOR = 3  # of one file
_LEAST_PROGRESS = 1 << 16  # bytes
_FORWARDED_PER_SECOND = 20 * 2**20  # by a server to its own storage, before it replies


class Uploads:
    """Works off a receipt's `uploads`."""

    def __init__(
        self, journal: Journal, report: Callable[..., None], wake: Callable[[], None]
    ) -> None:
        self.journal, self.report, self.wake = journal, report, wake
        self.may_delete = False  # Only for the journal's own store, since that must get them too.
        self._running: dict[str, _Upload] = {}  # by path
        self.moved: Counter[str] = Counter()  # the bytes of each copy, over all attempts

    def add(self, receipt: Receipt, path: str, copy: str) -> None:
        """A later file takes the place of an earlier one that has yet to arrive."""
        if receipt.uploads.get(path, copy) != copy:
            self._delete(receipt.uploads[path])
        receipt.uploads[path] = copy

    def advance(self, store: Store, receipt: Receipt, schedule: Schedule) -> bool:
        """Take note of those that ended, start those that are due; say if the receipt changed."""
        arrived = False
        for path, upload in list(self._running.items()):
            if not upload.has_ended:
                continue
            del self._running[path]
            if upload.failure:
                schedule[upload.copy] = schedule[upload.copy].after(upload.failure, path)
                self.report(**schedule[upload.copy].news(about=path))
            elif receipt.uploads.get(path) == upload.copy:
                del receipt.uploads[path]
                self._delete(upload.copy)
                arrived = True
        now = time.monotonic()
        quick = sum(now < upload.started_at + _SLOW for upload in self._running.values())
        room = min(_AT_ONCE - quick, _AT_MOST - len(self._running))
        for path, copy in sorted(receipt.uploads.items(), key=lambda p: schedule[p[1]].failures):
            model, is_scores, _ = path.partition("+")
            if is_scores and path.startswith(MODELS) and model in receipt.uploads:
                schedule[copy] = schedule[receipt.uploads[model]]  # They share its fate.
            elif room > 0 and schedule[copy].due <= now and path not in self._running:
                self._running[path] = _Upload(self, store, str(receipt.run_id), path, copy)
                room -= 1
        return arrived

    def _delete(self, copy: str) -> None:
        if self.may_delete:  # Checkpoints are too large to keep.
            shutil.rmtree(self.journal.files / Path(copy).name, ignore_errors=True)


class _Upload:
    def __init__(self, owner: Uploads, store: Store, run_id: str, path: str, copy: str) -> None:
        self._owner, self._store, self._run_id, self._path = owner, store, run_id, path
        self.copy = copy
        self.failure: Failure | None = None
        self._ended, self.started_at = threading.Event(), time.monotonic()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def _run(self) -> None:
        files, (folder, name) = self._owner.journal.files, posixpath.split(self._path)
        file = files / Path(self.copy).name / name
        digest = hashlib.sha256(self._path.encode(errors="surrogatepass")).hexdigest()[:16]
        try:
            with FileLock(files / f"{digest}.lock"):  # Another sender may have an earlier copy.
                if self._path == PARENT:
                    parent.update(self._store, self._run_id)
                elif file.exists():  # Otherwise the journal's own store has it.
                    self._send(file, folder)
        except Exception as error:
            self.failure = Failure.of(error, self._store.uri)
        self._ended.set()
        self._owner.wake()

    def _send(self, file: Path, folder: str) -> None:
        size = sum(each.stat().st_size for each in (file, *file.rglob("*")) if each.is_file())
        wire.this_thread.patience = size / _FORWARDED_PER_SECOND
        is_worth_it = self._owner.moved[self.copy] < _TRANSFERS_WORTH_WAITING_FOR * size
        if is_worth_it and size > _LEAST_PROGRESS:
            threading.Thread(target=self._watch, args=[size], daemon=True).start()
        if folder != MODELS:
            self._store.upload(self._run_id, file, folder)
            return
        if not self._owner.moved[self.copy]:  # Its bytes cannot be watched on a file system.
            self._owner.report(busy_for=size / _FORWARDED_PER_SECOND)
        models.publish(self._store, self._run_id, file)

    def _watch(self, size: int) -> None:
        """Report as long as the file's bytes really move."""
        start, seen = wire.uploaded_bytes, 0
        with suppress(Exception):
            folder = self._store.artifact_folder(self._run_id)
            while seen < size and not self._ended.wait(0.2):
                target = folder and folder / self._path
                moved = wire.uploaded_bytes - start
                moved = target.stat().st_size if target and target.exists() else moved
                if moved >= min(seen + _LEAST_PROGRESS, size):
                    self._owner.moved[self.copy] += moved - seen
                    seen = moved
                    forwarding = size / _FORWARDED_PER_SECOND if seen >= size else 0
                    self._owner.report(arrived=True, busy_for=forwarding)
