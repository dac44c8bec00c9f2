"""The half of `MLflowLogger` that keeps its journal: which one, when it opens, and who sends it."""

import functools
import getpass
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from lightmeter.loggers.files import LocalLog
from lightmeter.loggers.inputs import flatten
from lightmeter.loggers.mlflow import environment, records, system, uris
from lightmeter.loggers.mlflow.artifacts import Content, Outbox
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.keys import JOURNALS_FOLDER
from lightmeter.loggers.mlflow.orphans import Orphans
from lightmeter.loggers.mlflow.progress import Progress
from lightmeter.loggers.redaction import redact_shown
from lightmeter.loggers.resumable import Identity, Origin, ResumableLogger, is_rank_zero

_IN_MEMORY = "/dev/shm"


class JournalWriter(ResumableLogger):
    """A `ResumableLogger` whose file is a segment of a journal. Its subclass sets the options."""

    tracker = "mlflow"

    tags: Any
    _tracking_uri: str
    _experiment_name: str
    _run_name: str | None
    _artifact_location: str | None
    _save_dir: str
    _offline: bool
    _synchronous: bool
    _timeout: float
    _sampling: system.Sampling | None
    _collector: system.Collector | None = None

    def _set_up_journal(self, run_id: str | None, offered_run: str | None, resume: bool) -> None:
        self._offered_run = offered_run
        self._workspace = environment.workspace()
        self._courier: Courier | None = None
        self._orphans: Orphans | None = None
        self._continues: Origin | None = None
        self._outbox = Outbox()
        self._tags_given: tuple[str, list[tuple[str, str]]] | None = None
        self._set_up(self._new_identity(run_id), resume, pinned=run_id is not None)

    @property
    def tracking_uri(self) -> str:
        """The store in use, without credentials."""
        return uris.without_secrets(self._tracking_uri)

    @property
    def journal_dir(self) -> Path:
        """This run's journal."""
        return Path(self.identity["journal"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_courier": None, "_orphans": None, "_collector": None}

    def _record(self, kind: str, **fields: Any) -> None:
        self._write(records.encode(kind, **fields), opens=self._synchronous)
        if self._synchronous:
            self._flush()

    def _add_artifact(self, content: Content, target: PurePosixPath, root: str = "") -> None:
        with self._guard():
            journal = Journal(self.journal_dir) if self._file else None
            copy = self._outbox.add(content, target, journal)
            self._record("artifact", copy=copy, path=str(root / target))

    def _ids(self) -> Sequence[str | None]:
        """Those of the run and its experiment, once the store has been asked for them."""
        if is_rank_zero() and not self._known_ids()[0]:
            if not self._begun:
                self._open(running=True)
            courier = self._courier_for_run()
            if not (self._running and courier and courier.progress.has_given_up):
                self._flush()  # Otherwise the sender is at it, and each call would slow training.
        return self._known_ids()

    def _known_ids(self) -> Sequence[str | None]:
        receipt = Journal(self.journal_dir).receipt(self.tracking_uri)
        courier = None if receipt.run_id else self._courier_for_run()  # On a full disk, it knows.
        return courier.progress.ids if courier else (receipt.run_id, receipt.experiment_id)

    def _flush(self) -> None:
        if courier := self._courier_for_run():
            courier.flush()

    def _courier_for_run(self) -> Courier | None:
        if self._offline or not Journal(self.journal_dir).exists():
            return None
        if self._courier is None or self._courier.progress.journal != self.journal_dir:
            progress = Progress(self.journal_dir, self._tracking_uri)
            self._courier = Courier(progress, self._workspace, self._timeout)
        return self._courier

    def _new_identity(self, run_id: str | None, reuse_journal: bool = True) -> Identity:
        key = run_id if run_id and run_id.isalnum() and reuse_journal else uuid.uuid4().hex
        return {
            "key": key,
            "journal": os.path.join(self._save_dir, JOURNALS_FOLDER, key),
            "tracking_uri": self.tracking_uri,
            "workspace": self._workspace,
            "experiment": self._experiment_name,
            "run_id": run_id,
        }

    def _on_use(self) -> None:
        offered, self._offered_run = self._offered_run, None
        if offered and environment.take_run(offered):
            self._run, self._pinned = self._new_identity(offered), True

    def _another_run(self) -> Identity:
        return self._new_identity(None)

    def _is_current(self, run: Identity) -> bool:
        return bool(run["key"] == self._run["key"])

    def _shares_experiment(self, run: Identity) -> bool:
        fields = ("tracking_uri", "workspace", "experiment")
        return all(run[field] == self._run[field] for field in fields if field in run)

    def _folder_of(self, run: Identity) -> Journal | None:
        journal = Journal(Path(run["journal"]))
        known = self._shares_experiment(run) and run["key"].isalnum() and journal.exists()
        return journal if known else None

    def _move_to(self, run: Identity) -> None:
        self._run = {"workspace": self._workspace} | run

    def _renew(self, wanted: Origin | None) -> None:
        # Without the run's journal, only the store knows whether the run can be continued.
        unknown = wanted and self._shares_experiment(wanted.run) and not self._folder_of(wanted.run)
        self._continues = wanted if unknown else None
        if self._begun:
            self._run = self._another_run()

    def _open_file(self) -> LocalLog:
        try:
            return self._open_segment()
        except OSError as error:
            if self._offline or self._begun:
                raise
            self._guard.report(error)
        # A healthy store can do without our disk, so a new journal may be anywhere.
        self._close(None)
        folder = tempfile.mkdtemp(
            "", "lightmeter-", _IN_MEMORY if os.path.isdir(_IN_MEMORY) else None
        )
        self._run = self._run | {"journal": os.path.join(folder, self._run["key"])}
        return self._open_segment()

    def _open_segment(self) -> LocalLog:
        journal = self._claim_journal()
        is_new = not journal.exists()
        if is_new or journal.header().get("online") == self._offline:
            header = self._header() if is_new else journal.header()
            journal.create(header | {"online": not self._offline})
        self._outbox.empty_into(journal)
        segment = journal.next_segment()
        courier = self._courier_for_run()
        overflow = functools.partial(courier.hand_over, segment) if courier else None
        file = LocalLog(segment, self._guard, overflow)
        if is_new and not (self._run["run_id"] or self._visiting):
            file.write(
                records.encode("tags", pairs=pairs_of(redact_shown(environment.context_tags())))
            )
        if courier:
            courier.follow()
        if courier and self._orphans is None:
            self._orphans = Orphans(journal, self._tracking_uri, self._workspace, self._timeout)
            self._orphans.start()
        return file

    def _claim_journal(self) -> Journal:
        journal = self._folder if isinstance(self._folder, Journal) else Journal(self.journal_dir)
        if not journal.claim():  # a copy of this logger is at work, and one journal has one writer
            self._run = self._run | self._new_identity(self._run["run_id"], reuse_journal=False)
            journal = Journal(self.journal_dir)
            journal.claim()
        self._folder = journal
        return journal

    def _header(self) -> dict[str, Any]:
        user = "unknown"
        with suppress(KeyError, OSError):  # containers often run under an id with no name
            user = getpass.getuser()
        return self._run | {
            "time": records.now(),
            "user": user,
            "run_name": self._run_name or self._run.get("name"),
            "artifact_location": self._artifact_location,
            "visit": self._visiting,
            "continues": self._continues and asdict(self._continues),
        }

    def _resume_record(self, source: Identity, step: int) -> bytes:
        return records.encode("resume", source=source, step=step, visit=self._visiting)

    def _on_running(self) -> None:
        self._write(records.encode("status", status="RUNNING", visit=self._visiting))
        tags = {
            k: v
            for k, v in (self.tags or {}).items()
            if k != "mlflow.runName" or not self._run_name
        }
        given = self._run["key"], pairs_of(redact_shown(tags))
        if given != self._tags_given:  # Otherwise each stage would undo a later `set_tags`.
            self._tags_given = given
            self._write(records.encode("tags", pairs=given[1]))

        if self._sampling and self._file and not self._visiting:
            with self._guard():
                began = Journal(self.journal_dir).header()["time"]
                write = functools.partial(_write_sample, self._file, self._sampling, began)
                self._collector = system.Collector(write)

    def _on_closing(self, ending: str | None) -> None:
        collector, self._collector = self._collector, None
        if collector:
            collector.stop()
        if ending:
            self._write(records.encode("status", status=ending, visit=self._visiting))

    def _on_closed(self) -> None:
        if courier := self._courier_for_run():
            courier.finish()
            if self._orphans and not courier.progress.has_given_up:
                self._orphans.wait()


def _write_sample(
    file: Any, sampling: system.Sampling, began: int, values: dict[str, float]
) -> None:
    """Its step counts the periods since the run began, and so goes on in a later stage or job."""
    step = max(records.now() - began, 0) / (1000 * sampling.seconds * sampling.samples)
    file.write(records.encode_metrics(sampling.prefix, values, int(step)))


def pairs_of(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Params or tags as flat pairs of text."""
    return [(key, str(value)) for key, value in flatten(config).items()]
