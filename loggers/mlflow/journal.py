"""A run's journal on disk: what the logger wrote, and how much of it each store has."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from lightmeter.loggers.files import read_json, write_json
from lightmeter.loggers.mlflow.records import Record
from lightmeter.loggers.run_folder import RunFolder

FORMAT_VERSION = 1
HEADER = "lightmeter-journal.json"
DELIVERED_JOURNALS_KEPT = 100


class Refusal(Exception):
    """Delivery cannot go on until somebody acts. The message names cause and cure."""


@dataclass
class Receipt:
    """What one store has received of a journal."""

    run_id: str | None = None
    experiment_id: str | None = None
    status: str | None = None
    made_by_visit: bool = False
    offsets: dict[str, int] = field(default_factory=dict)
    set_aside: list[Record] = field(default_factory=list)


class Journal(RunFolder):
    """A header, one segment of records for each time the run was opened, and files to upload."""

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
        if header is None:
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

    def unsent_lines(self, segments: list[Path], receipt: Receipt) -> Iterator[tuple[str, bytes]]:
        """Each whole line past the receipt, with its segment's name. A torn end is left out."""
        for segment in segments:
            with segment.open("rb") as file:
                file.seek(receipt.offsets.get(segment.name, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    yield segment.name, line

    def unsent_bytes(self, receipt: Receipt) -> int:
        """The size of the backlog."""
        total = 0
        for segment in self.segments():
            with suppress(FileNotFoundError):  # another sender has just finished the job
                total += segment.stat().st_size - receipt.offsets.get(segment.name, 0)
        return total

    def sending_lock(self, store: str) -> BaseFileLock:
        """Held by whoever reads, sends and then updates this store's receipt."""
        return FileLock(self._receipt_path(store).with_suffix(".lock"))

    def receipt(self, store: str) -> Receipt:
        """What `store`, a secret-free URI, has received."""
        return Receipt(**read_json(self._receipt_path(store)) or {})

    def save_receipt(self, store: str, receipt: Receipt) -> None:
        """Record what `store` has received."""
        write_json(self._receipt_path(store), asdict(receipt))

    def discard(self, delivered: list[Path]) -> None:
        """Delete delivered records, unless the run was reopened. The rest serves a resume."""
        if self.claim(patience=0):
            try:
                if self.segments() == delivered:
                    shutil.rmtree(self.files, ignore_errors=True)
                    for segment in delivered:
                        segment.unlink()
            finally:
                self.release()

    def prune_neighbours(self) -> None:
        """Delete what remains of the oldest delivered journals beside this one."""
        beside = [Journal(path.parent) for path in self.path.parent.glob(f"*/{HEADER}")]
        delivered = [journal for journal in beside if not journal.segments()]
        delivered.sort(key=lambda journal: journal.path.stat().st_mtime, reverse=True)
        for journal in delivered[DELIVERED_JOURNALS_KEPT:]:
            if journal.claim(patience=0) and not journal.segments():
                shutil.rmtree(journal.path, ignore_errors=True)
            journal.release()

    def _receipt_path(self, store: str) -> Path:
        digest = hashlib.sha256(store.encode(errors="surrogatepass")).hexdigest()
        return self.path / f"receipt-{digest[:12]}.json"
