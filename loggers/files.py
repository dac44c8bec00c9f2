"""Writing that survives a killed process and a failing disk."""

import json
import logging
import os
import posixpath
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

from lightmeter.loggers.redaction import redact_text

log = logging.getLogger(__name__)

_MOST_UNWRITTEN_BYTES = 32 * 2**20
_REMOTE_FILE_BYTES = 2**20
_LONGEST_LAST_UPLOAD = 15.0  # seconds, for each file


def write_json(path: Path, content: Any) -> None:
    """Replace a file so that a reader finds the old content or the new, never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps(content))
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """What `write_json` wrote, or None if the file is absent or a power cut emptied it."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


class DiskGuard:
    """Turns a logger's storage errors into one message, so that training goes on.

    Libraries for remote storage raise errors of their own, so there `errors` is `Exception`.
    """

    def __init__(self, owner: str, folder: str, errors: type[Exception] = OSError) -> None:
        self._subject, self._errors = f"{owner} cannot write under {folder}", errors
        self._reported = False

    def report(self, error: Exception) -> None:
        """Say what went wrong, the first time only."""
        if not self._reported:
            self._reported = True
            cause = getattr(error, "strerror", None) or error
            log.error(
                redact_text(f"{self._subject}: {cause}. ")
                + "Training goes on, but what is logged meanwhile may be lost. Free some space, "
                "or set a writable save_dir."
            )

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            self.report(error)


class LocalLog:
    """An append-only file whose every write goes straight to the operating system.

    What a full disk refuses waits in memory, up to a limit, and leads the next write. So a
    record that was cut short is completed, and never followed by another's bytes. `overflow` is
    given each refused record too, with the place that it has, or would have, in the file.
    """

    def __init__(
        self, path: Path, guard: DiskGuard, overflow: Callable[[int, bytes], None] | None = None
    ) -> None:
        self._file = path.open("ab", buffering=0)
        self._guard, self._overflow = guard, overflow
        self._unwritten = bytearray()
        self._size = 0  # of all records so far
        self._has_gap = False  # After one, later records would not be in their places.
        self._lock = threading.RLock()

    def write(self, record: bytes) -> None:
        """Append one whole record."""
        with self._lock:
            unwritten = self._unwritten
            self._size += len(record)
            if len(unwritten) < _MOST_UNWRITTEN_BYTES and not self._has_gap:
                unwritten += record
            else:
                self._has_gap = self._overflow is not None
            try:
                while unwritten and not self._file.closed:
                    del unwritten[: self._file.write(unwritten)]
            except OSError as error:
                self._guard.report(error)
            if (unwritten or self._has_gap) and record and self._overflow:
                self._overflow(self._size - len(record), record)

    def close(self) -> None:
        """Try once more to write what is waiting, and close the file."""
        self.write(b"")
        with self._guard():
            self._file.close()


class RemoteLog:
    """A log on slow storage, which a thread brings up to date at intervals.

    Object stores cannot append. So a file is uploaded whole each time, and once it is large, the
    log goes on in a further file that starts with `header` again.
    """

    def __init__(
        self, fs: AbstractFileSystem, path: str, header: bytes, guard: DiskGuard, every: float
    ) -> None:
        self._fs, self._path, self._header, self._guard = fs, path, header, guard
        self._records: deque[bytes] = deque()
        self._content, self._files, self._is_uploaded = bytearray(header), 0, False
        self._taken = self._given = 0  # bytes, each counted by one thread
        self._others: dict[str, bytes] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._upload_every, args=[every], daemon=True)
        self._thread.start()

    def write(self, record: bytes) -> None:
        """Queue one whole record, unless an outage has filled the memory for them."""
        if self._given - self._taken < _MOST_UNWRITTEN_BYTES:
            self._given += len(record)
            self._records.append(record)

    def put(self, path: str, content: bytes) -> None:
        """Queue another file."""
        self._others[path] = content

    def close(self) -> None:
        """Upload the rest, and wait for as long as that gets on."""
        self._closed.set()
        files = -1
        while self._thread.is_alive() and files < self._files:
            files = self._files
            self._thread.join(_LONGEST_LAST_UPLOAD)
        if self._thread.is_alive():
            self._guard.report(TimeoutError("The last upload is taking too long"))

    def _upload_every(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            with self._guard():
                self._upload()
        for pause in (0, 0.5, 1, 2):
            time.sleep(pause)
            with self._guard():
                self._upload()
                break

    def _upload(self) -> None:
        self._fs.makedirs(posixpath.dirname(self._path), exist_ok=True)
        while self._records or not self._is_uploaded:
            if self._is_uploaded and len(self._content) >= _REMOTE_FILE_BYTES:
                self._content, self._files = bytearray(self._header), self._files + 1
            self._is_uploaded = False
            while self._records and len(self._content) < _REMOTE_FILE_BYTES:
                self._content += (record := self._records.popleft())
                self._taken += len(record)
            suffix = f".{self._files:06}" if self._files else ""
            self._fs.pipe_file(self._path + suffix, bytes(self._content))
            self._is_uploaded = True
            if len(self._content) < _REMOTE_FILE_BYTES and not self._closed.is_set():
                break
        while self._others:
            path, content = next(iter(self._others.items()))
            self._fs.pipe_file(path, content)
            if self._others[path] is content:
                del self._others[path]
