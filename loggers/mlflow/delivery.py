"""Carries one journal to one store. Runs in the sender, which alone imports MLflow."""

import posixpath
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightmeter.loggers.mlflow import records, uris
from lightmeter.loggers.mlflow.journal import Journal, Receipt, Refusal
from lightmeter.loggers.mlflow.records import Record
from lightmeter.loggers.mlflow.store import Store, http_status, is_rejection
from lightmeter.loggers.redaction import redact_text

_POINTS_PER_BATCH = 1000
_PAUSE = 1.0
_LONGEST_RETRY_PAUSE = 1.5
_PAUSE_BETWEEN_UPLOAD_ATTEMPTS = 30.0
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 2**20
_CREDENTIALS_CURE = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
    "for an account that may write to the experiment."
)


class Delivery:
    """Sends batch after batch, and moves the receipt on only after the store has taken one.

    A crash in between repeats a batch, which the store ignores. Each batch is sent under a lock,
    so any number of deliveries may work on one journal. `report` takes a `Progress`'s news.
    """

    def __init__(self, journal: Journal, uri: str, report: Callable[..., None]) -> None:
        self._journal, self._uri, self._report = journal, uri, report
        self._address = uris.without_secrets(uri)
        self._store: Store  # set by `_connect`
        self._receipt = Receipt()
        self._receipt_is_saved = True
        self._sent = -1
        self._uploads_due = 0.0

    def run(self, follow: str | None) -> None:
        """Catch up, or with `follow`, keep up for as long as that segment is being written.

        Retries through any outage. Raises `Refusal` if that cannot help.
        """
        pause = 0.1
        while True:
            try:
                self._connect()
                while self._catch_up() == follow is not None:
                    pause = 0.1
                    time.sleep(_PAUSE)
                return
            except Refusal:
                raise
            except Exception as error:
                if is_rejection(error):
                    cure = _CREDENTIALS_CURE if http_status(error) in (401, 403) else ""
                    cure = cure or "Check tracking_uri, experiment_name and run_id."
                    raise Refusal(f"{self._describe(error)} {cure}") from error
                self._report(outage=self._describe(error))
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_PAUSE)

    def _connect(self) -> None:
        if hasattr(self, "_store"):
            return
        if not self._uri.startswith(("sqlite:", "file:", "http")):
            self._report(ready=True)  # connecting to a database server can hang
        try:
            self._store = Store(self._uri)
        except Exception as error:
            unusable = self._uri.startswith(("sqlite:", "file:")) and "locked" not in str(error)
            if unusable or isinstance(error, ImportError):
                raise Refusal(f"{self._describe(error)} Check tracking_uri.") from error
            raise
        self._report(ready=True)

    def _catch_up(self) -> str | None:
        """Send all there is. Returns the segment that is still being written, if any."""
        while True:
            with suppress(Timeout), self._journal.sending_lock(self._address).acquire(0.5, 0.01):
                # Listed first: a writer claims the journal before it adds a segment.
                segments = self._journal.segments()
                live = self._journal.has_writer()
                if not self._send_batch(segments):
                    if segments and not live:
                        self._conclude(segments)
                    elif time.monotonic() > self._uploads_due:
                        self._uploads_due = time.monotonic() + _PAUSE_BETWEEN_UPLOAD_ATTEMPTS
                        self._retry([r for r in self._receipt.set_aside if not r["rejected"]])
                    self._report_backlog(self._receipt)
                    return segments[-1].name if segments and live else None
            self._report_backlog(self._current_receipt())

    def _send_batch(self, segments: list[Path]) -> bool:
        """Send some points and the next record of another kind. Returns whether more may wait."""
        receipt = self._receipt = self._current_receipt()
        if segments and receipt.run_id is None:
            self._store.open_run(self._journal.header(), receipt)
            self._save()
        offsets = dict(receipt.offsets)
        points: list[records.Point] = []
        other, more = None, False
        for segment, line in self._journal.unsent_lines(segments, receipt):
            record = records.decode(line)
            if record is None:
                self._report(notice=f"A damaged line of {segment} was skipped.")
            elif record["kind"] != "metrics":
                other = record
            elif points and len(points) + len(record["points"]) > _POINTS_PER_BATCH:
                more = True
                break
            else:
                points += record["points"]
            offsets[segment] = offsets.get(segment, 0) + len(line)
            if other:
                break
        if points:
            self._send({"kind": "metrics", "points": points})
        if other:
            self._send(other)
        if offsets != receipt.offsets:
            receipt.offsets = offsets
            self._save()
        return more or other is not None

    def _conclude(self, segments: list[Path]) -> None:
        """With the writer gone: retry what was set aside, end the run, and tidy up."""
        receipt = self._receipt
        if receipt.status == "RUNNING":
            last_write = segments[-1].stat().st_mtime_ns // 1_000_000
            self._send({"kind": "status", "status": "KILLED", "time": last_write, "visit": False})
            self._save()
        self._retry(list(receipt.set_aside))
        for record in receipt.set_aside:
            if not record["rejected"]:
                raise ConnectionError(record["reason"])
        if receipt.set_aside:
            first = receipt.set_aside[0]["reason"]
            raise Refusal(f"All but {len(receipt.set_aside)} of the items arrived. {first}")
        with suppress(OSError):
            self._journal.discard(segments)
            self._journal.prune_neighbours()

    def _retry(self, set_aside: list[Record]) -> None:
        for record in set_aside:
            self._receipt.set_aside.remove(record)
            self._send(record)
            self._save()

    def _send(self, record: Record) -> None:
        """Send a record, halving it to single out and set aside what the store rejects."""
        try:
            self._apply(record)
        except Exception as error:
            rejected = is_rejection(error)
            is_to_blame = rejected and http_status(error) not in (401, 403)
            # Artifacts have their own storage, whose failure must not hold up the metrics.
            if not (is_to_blame or record["kind"] == "artifact"):
                raise
            self._store.check_run(str(self._receipt.run_id))
            field = "points" if "points" in record else "pairs"
            items: Sequence[Any] = record.get(field, ())
            if len(items) > 1:
                self._send(record | {field: items[: len(items) // 2]})
                self._send(record | {field: items[len(items) // 2 :]})
                return
            name = str(items[0][0] if items else record.get("path", record["kind"]))
            reason = f"{name[:100]!r} was not accepted: {self._describe(error)}"
            self._receipt.set_aside.append(record | {"reason": reason, "rejected": rejected})
            self._report(notice=f"{reason} It stays in the journal and will be tried again.")

    def _apply(self, record: Record) -> None:
        store, receipt, run_id = self._store, self._receipt, str(self._receipt.run_id)
        match record["kind"]:
            case "metrics":
                store.log_points(run_id, record["points"])
            case "params":
                store.log_params(run_id, record["pairs"])
            case "tags":
                store.set_tags(run_id, record["pairs"])
            case "resume":
                store.note_resume(run_id, record["source"], record["step"], record["visit"])
            case "parent":
                with FileLock(Path(tempfile.gettempdir(), f"lightmeter-{record['key']}.lock")):
                    store.join_parent(run_id, record["key"], record["name"], record["time"])
            case "status" if receipt.made_by_visit or not record["visit"]:
                store.set_status(run_id, record["status"], record["time"])
                receipt.status = record["status"]
            case "artifact":
                self._upload(run_id, record["copy"], record["path"])

    def _upload(self, run_id: str, copy: str, path: str) -> None:
        # An older file that failed must not later overwrite this one.
        self._receipt.set_aside = [r for r in self._receipt.set_aside if r.get("path") != path]
        folder, name = posixpath.split(path)
        file = self._journal.files / Path(copy).name / name
        if not file.exists():  # uploaded and deleted just before a crash
            return
        self._store.check_run(run_id)
        self._report(busy_for=file.stat().st_size / _SLOWEST_UPLOAD_BYTES_PER_SECOND)
        try:
            self._store.upload(run_id, file, folder)
        finally:
            self._report(busy_for=0)
        if self._address == self._journal.header()["tracking_uri"]:
            shutil.rmtree(file.parent, ignore_errors=True)  # checkpoints are too large to keep

    def _current_receipt(self) -> Receipt:
        return self._journal.receipt(self._address) if self._receipt_is_saved else self._receipt

    def _save(self) -> None:
        try:
            self._journal.save_receipt(self._address, self._receipt)
            self._receipt_is_saved = True
        except OSError:  # a full disk is one more reason to get the data out
            self._receipt_is_saved = False

    def _report_backlog(self, receipt: Receipt) -> None:
        sent = sum(receipt.offsets.values())
        if sent != self._sent:
            self._sent = sent
            self._report(sent=sent, backlog=self._journal.unsent_bytes(receipt))

    def _describe(self, error: Exception) -> str:
        text = redact_text(
            str(error).replace(self._uri, self._address), uris.passwords_in(self._uri)
        )
        return f"{' '.join(text.split())[:400].rstrip('.') or type(error).__name__}."
