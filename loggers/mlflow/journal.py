"""A run's journal on disk: what the logger wrote, and how much of it each store has."""

import bisect
import hashlib
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from lightmeter.loggers.files import read_json, write_json
from lightmeter.loggers.mlflow import receipt as receipts
from lightmeter.loggers.mlflow.receipt import Receipt
from lightmeter.loggers.run_folder import RunFolder

FORMAT_VERSION = 1
HEADER = "lightmeter-journal.json"
DELIVERED_JOURNALS_KEPT = 100
_MOST_UNWRITTEN_LINES = 200_000


class Refusal(Exception):
    """Delivery cannot go on until somebody acts. The message names cause and cure."""


class Journal(RunFolder):
    """A header, one segment of records for each time the run was opened, and files to upload."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # By segment, the lines that a full disk refused, each with the place that it would have.
        self._unwritten: dict[str, list[tuple[int, bytes]]] = {}

    @property
    def files(self) -> Path:
        """Where copies of artifacts wait."""
        return self.path / "files"

    def exists(self) -> bool:
        """Whether a run was ever opened here."""
        return (self.path / HEADER).is_file()

    def create(self, header: dict[str, Any]) -> None:
        """Describe the run, for whoever will create it in the store."""
        write_json(self.path / HEADER, {"version": FORMAT_VERSION, **header})

    def header(self) -> dict[str, Any]:
        """The description of the run."""
        header: dict[str, Any] | None = read_json(self.path / HEADER)
        if not isinstance(header, dict) or not isinstance(header.get("version"), int):
            raise Refusal(f"{self.path / HEADER} is missing or damaged. Restore it from a copy.")
        if header["version"] > FORMAT_VERSION:
            raise Refusal(f"The journal has format {header['version']}. Upgrade lightmeter.")
        return header

    def segments(self) -> list[Path]:
        """The files of records, oldest first."""
        return sorted(self.path.glob(f"{'[0-9]' * 6}-*.jsonl"))

    def next_segment(self) -> Path:
        """A name that sorts last, and that no receipt knows from a segment since deleted."""
        last = max((int(path.name[:6]) for path in self.segments()), default=0)
        return self.path / f"{last + 1:06}-{uuid.uuid4().hex[:8]}.jsonl"

    def lines(self, segment: str, start: int, end: float = math.inf) -> Iterator[tuple[int, bytes]]:
        """Each whole line between two places, with its own. A torn end is left out."""
        with suppress(FileNotFoundError), (self.path / segment).open("rb") as file:
            file.seek(start)
            for line in file:
                if start >= end or not line.endswith(b"\n"):
                    break
                yield start, line
                start += len(line)
        unwritten = self._unwritten.get(segment, [])
        for at in range(bisect.bisect_left(unwritten, (start,)), len(unwritten)):
            if unwritten[at][0] >= end:
                break
            yield unwritten[at]

    def remember(self, segment: str, place: int, line: bytes) -> None:
        """Keep in memory a line that its writer could not put on the disk."""
        if len(unwritten := self._unwritten.setdefault(segment, [])) < _MOST_UNWRITTEN_LINES:
            unwritten.append((place, line))

    def forget_delivered(self, receipt: Receipt) -> None:
        """Free the memory of the remembered lines that have arrived."""
        for segment, unwritten in list(self._unwritten.items()):
            needed = [parcel.start for parcel in receipt.set_aside if parcel.segment == segment]
            start = min([receipt.offsets.get(segment, 0), *needed])
            del unwritten[: bisect.bisect_left(unwritten, (start,))]

    def unsent_bytes(self, receipt: Receipt) -> int:
        """The size of the backlog."""
        total = 0
        for segment in self.segments():
            with suppress(FileNotFoundError):  # another sender has just finished the job
                total += max(segment.stat().st_size - receipt.offsets.get(segment.name, 0), 0)
        return total

    def sending_lock(self, store: str) -> BaseFileLock:
        """Held by whoever reads, sends and then updates this store's receipt."""
        return FileLock(self._receipt_path(store).with_suffix(".lock"))

    def receipt(self, store: str) -> Receipt:
        """What `store`, a secret-free URI, has received."""
        path = self._receipt_path(store)
        stored = read_json(path)
        if isinstance(stored, dict) and stored.get("version", 1) > receipts.VERSION:
            raise Refusal(f"{path} has format {stored['version']}. Upgrade lightmeter.")
        return receipts.from_json(stored, path.with_suffix(".jsonl"))

    def save_receipt(self, store: str, receipt: Receipt) -> None:
        """Record what `store` has received."""
        write_json(self._receipt_path(store), receipts.to_json(receipt))

    def is_abandoned(self, store: str, workspace: str | None) -> bool:
        """Whether a job that is gone left records which it meant to send to this store."""
        if not self.segments():
            return False
        header = self.header()
        is_online = header.get("online", self._receipt_path(store).exists())
        place = header["tracking_uri"], header.get("workspace", workspace)
        if not is_online or place != (store, workspace) or self.has_writer():
            return False
        receipt = self.receipt(store)
        return not receipt.is_settled or self.unsent_bytes(receipt) > 0

    def neighbours(self) -> list["Journal"]:
        """The journals of its `save_dir`, itself included."""
        return [Journal(path.parent) for path in self.path.parent.glob(f"*/{HEADER}")]

    def discard(self, delivered: list[Path]) -> None:
        """Delete delivered records, unless the run was reopened. The rest serves a resume."""
        if self.claim(patience=0):
            try:
                if self.segments() == delivered:
                    shutil.rmtree(self.files, ignore_errors=True)
                    for segment in (*delivered, *self.path.glob("receipt-*.jsonl")):
                        segment.unlink()
            finally:
                self.release()

    def prune_neighbours(self) -> None:
        """Delete what remains of the oldest delivered journals beside this one."""
        delivered = [journal for journal in self.neighbours() if not journal.segments()]
        delivered.sort(key=lambda journal: journal.path.stat().st_mtime, reverse=True)
        for journal in delivered[DELIVERED_JOURNALS_KEPT:]:
            if journal.claim(patience=0) and not journal.segments():
                shutil.rmtree(journal.path, ignore_errors=True)
            journal.release()

    def _receipt_path(self, store: str) -> Path:
        digest = hashlib.sha256(store.encode(errors="surrogatepass")).hexdigest()
        return self.path / f"receipt-{digest[:12]}.json"
