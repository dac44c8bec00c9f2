"""Artifacts go up on threads of their own, so that no file holds up the points or another file."""

import hashlib
import posixpath
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lightmeter.loggers.mlflow import wire
from lightmeter.loggers.mlflow.failures import Failure, Schedule
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.receipt import Receipt
from lightmeter.loggers.mlflow.store import Store

_AT_ONCE = 4
_ATTEMPTS_WORTH_WAITING_FOR = 2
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
                self.report(trouble=schedule[upload.copy].reason, about=path)
            elif receipt.uploads.get(path) == upload.copy:
                del receipt.uploads[path]
                self._delete(upload.copy)
                arrived = True
        for path, copy in sorted(receipt.uploads.items(), key=lambda p: schedule[p[1]].failures):
            is_due = schedule[copy].due <= time.monotonic() and path not in self._running
            if is_due and len(self._running) < _AT_ONCE:
                is_watched = schedule[copy].failures < _ATTEMPTS_WORTH_WAITING_FOR
                self._running[path] = _Upload(self, store, str(receipt.run_id), path, copy)
                self._running[path].start(is_watched)
        return arrived

    def _delete(self, copy: str) -> None:
        if self.may_delete:  # Checkpoints are too large to keep.
            shutil.rmtree(self.journal.files / Path(copy).name, ignore_errors=True)


class _Upload:
    def __init__(self, owner: Uploads, store: Store, run_id: str, path: str, copy: str) -> None:
        self._owner, self._store, self._run_id, self._path = owner, store, run_id, path
        self.copy = copy
        self.failure: Failure | None = None
        self._ended = threading.Event()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def start(self, is_watched: bool) -> None:
        threading.Thread(target=self._run, args=[is_watched], daemon=True).start()

    def _run(self, is_watched: bool) -> None:
        files, (folder, name) = self._owner.journal.files, posixpath.split(self._path)
        file = files / Path(self.copy).name / name
        digest = hashlib.sha256(self._path.encode(errors="surrogatepass")).hexdigest()[:16]
        try:
            with FileLock(files / f"{digest}.lock"):  # Another sender may have an earlier copy.
                if file.exists():  # Otherwise the journal's own store has it.
                    size = file.stat().st_size
                    wire.this_thread.patience = size / _FORWARDED_PER_SECOND
                    if is_watched and size > _LEAST_PROGRESS:
                        threading.Thread(target=self._watch, args=[size], daemon=True).start()
                    self._store.upload(self._run_id, file, folder)
        except Exception as error:
            self.failure = Failure.of(error, self._store.uri)
        self._ended.set()
        self._owner.wake()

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
                    seen = moved
                    forwarding = size / _FORWARDED_PER_SECOND if seen >= size else 0
                    self._owner.report(arrived=True, busy_for=forwarding)
