"""Writing that survives a killed process and a failing disk."""

import json
import logging
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

log = logging.getLogger(__name__)

_MOST_UNWRITTEN_BYTES = 32 * 2**20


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
    """Turns a logger's disk errors into one message, so that training goes on."""

    def __init__(self, owner: str, folder: str) -> None:
        self._subject = f"{owner} cannot write under {folder}"
        self._reported = False

    def report(self, error: OSError) -> None:
        """Say what went wrong, the first time only."""
        if not self._reported:
            self._reported = True
            log.error(
                f"{self._subject}: {error.strerror or error}. Training goes on, but what is "
                "logged meanwhile may be lost. Free some space, or set a writable save_dir."
            )

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.report(error)


class LocalLog:
    """An append-only file whose every write goes straight to the operating system.

    What a full disk refuses waits in memory, up to a limit, and leads the next write. So a
    record that was cut short is completed, and never followed by another's bytes.
    """

    def __init__(self, path: Path, guard: DiskGuard) -> None:
        self._file = path.open("ab", buffering=0)
        self._guard = guard
        self._unwritten = bytearray()
        self._lock = threading.RLock()

    def write(self, record: bytes) -> None:
        """Append one whole record."""
        with self._lock:
            unwritten = self._unwritten
            if len(unwritten) < _MOST_UNWRITTEN_BYTES:
                unwritten += record
            try:
                while unwritten and not self._file.closed:
                    del unwritten[: self._file.write(unwritten)]
            except OSError as error:
                self._guard.report(error)

    def close(self) -> None:
        """Try once more to write what is waiting, and close the file."""
        self.write(b"")
        with self._guard():
            self._file.close()


class RemoteLog:
    """An append-only file on slow storage, which a thread brings up to date at intervals."""

    def __init__(self, fs: AbstractFileSystem, path: str, guard: DiskGuard, every: float) -> None:
        self._fs, self._path, self._guard = fs, path, guard
        self._records: list[bytes] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._upload_every, args=[every], daemon=True)
        self._thread.start()

    def write(self, record: bytes) -> None:
        """Queue one whole record."""
        self._records.append(record)

    def close(self) -> None:
        """Upload the rest."""
        self._closed.set()
        self._thread.join()
        self._upload()

    def _upload_every(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self._upload()

    def _upload(self) -> None:
        if count := len(self._records):
            with self._guard():
                with self._fs.open(self._path, "ab") as file:
                    file.write(b"".join(self._records[:count]))
                del self._records[:count]
