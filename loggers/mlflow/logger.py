"""`MLflowLogger`: appends to a journal, and leaves the store to the sender process."""

import getpass
import hashlib
import os
import struct
import sys
import uuid
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, cast

from hydra.core.hydra_config import HydraConfig
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from lightmeter import naming
from lightmeter.loggers.files import LocalLog
from lightmeter.loggers.inputs import flatten, numbers_in, reject_unknown_options, storable
from lightmeter.loggers.mlflow import records, uris
from lightmeter.loggers.mlflow.artifacts import Outbox, files_in
from lightmeter.loggers.mlflow.checkpoints import new_checkpoints
from lightmeter.loggers.mlflow.client import LazyClient
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import Journal, Receipt
from lightmeter.loggers.mlflow.keys import JOURNALS_FOLDER, folder_name
from lightmeter.loggers.mlflow.progress import DEFAULT_TIMEOUT
from lightmeter.loggers.mlflow.tags import FINISHED_AT
from lightmeter.loggers.redaction import redact, redact_text
from lightmeter.loggers.resumable import Identity, Origin, ResumableLogger, is_rank_zero

if TYPE_CHECKING:
    from mlflow import MlflowClient


class MLflowLogger(ResumableLogger):
    """Logs to MLflow without ever waiting for it during training.

    Takes the arguments of Lightning's `MLFlowLogger`, and three more.

    Args:
        tracking_uri: By default `MLFLOW_TRACKING_URI`, else `mlflow.db` where the command started.
        save_dir: A local folder for the journal and, by default, the checkpoints.
        synchronous: Wait for the store after each call.
        offline: Only write the journal, for `lightmeter sync` to send.
        resume: Whether a checkpoint's run is continued.
        timeout: Seconds that the end of a stage waits for a store that takes no data.
    """

    LOGGER_JOIN_CHAR = "-"
    tracker = "mlflow"

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        save_dir: str | Path | None = "./mlruns",
        log_model: bool | Literal["all"] = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
        *,
        checkpoint_path_prefix: str = "",
        offline: bool = False,
        resume: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        **misspelt: Any,
    ) -> None:
        reject_unknown_options(MLflowLogger, misspelt)
        keeps = naming.one_of("log_model", log_model, ("true", "false", "all"))
        if not isinstance(tags or {}, Mapping):
            raise TypeError(f"tags must map names to values, such as {{team: vision}}: {tags!r}.")
        if "://" in str(save_dir):
            raise ValueError("save_dir must be a local folder. Name the store in tracking_uri.")
        if experiment_name in (None, ""):
            raise ValueError("experiment_name is empty. Give a name, or leave the option out.")
        super().__init__()
        start_dir = Path(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else Path.cwd())
        self._uri = uris.resolve(tracking_uri and str(tracking_uri), start_dir)
        self._experiment_name = storable(str(experiment_name))
        self._run_name = None if run_name is None else redact_text(str(run_name))
        self.tags = dict(tags or {})
        self._save_dir = os.path.abspath(os.path.expanduser(save_dir or "mlruns"))
        self._log_model = keeps if keeps == "all" else keeps == "true"
        self._checkpoint_path_prefix = checkpoint_path_prefix
        self._key_prefix = f"{prefix}{self.LOGGER_JOIN_CHAR}" if prefix else ""
        self._artifact_location = artifact_location and uris.absolute(str(artifact_location))
        self._synchronous = naming.flag("synchronous", synchronous)
        self._offline = naming.flag("offline", offline)
        self._timeout = float(naming.number("timeout", timeout, 0))
        self._courier: Courier | None = None
        self._continues: Origin | None = None
        self._outbox = Outbox()
        self._checkpointers: list[ModelCheckpoint] = []
        self._checkpoint_times: dict[str, int] = {}
        self._set_up(self._new_identity(run_id), resume, pinned=run_id is not None)

    @property
    def name(self) -> str:
        """The experiment's name, as a folder name."""
        return folder_name(self._experiment_name)

    @property
    def version(self) -> str:
        """The run's local key, which stays the same on resume and needs no store."""
        return str(self.identity["key"])

    @property
    def save_dir(self) -> str:
        """The folder that holds the journals."""
        return self._save_dir

    @property
    def tracking_uri(self) -> str:
        """The store in use, without credentials."""
        return uris.without_secrets(self._uri)

    @property
    def journal_dir(self) -> Path:
        """This run's journal."""
        return Path(self.identity["journal"])

    @property
    @rank_zero_experiment
    def experiment(self) -> "MlflowClient":
        """An `MlflowClient`, made on first use. Its calls bypass the journal and can block."""
        return cast("MlflowClient", LazyClient(self._uri))

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the run, which is created if need be. None if the store is not there."""
        return self.identity["run_id"] or self._receipt().run_id

    @property
    def experiment_id(self) -> str | None:
        """MLflow's id of the experiment. None if the store is not there."""
        return self._receipt().experiment_id

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Append the values to the journal."""
        if not is_rank_zero():
            return
        step = int(step or 0)
        try:
            record = records.encode_metrics(self._key_prefix, metrics, step)
        except struct.error:
            record = records.encode_metrics(self._key_prefix, numbers_in(metrics), step)
        self._write(record)
        if self._synchronous:
            self._flush()

    @rank_zero_only
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        """Record params, flattened and less their secrets."""
        self._record("params", pairs=_pairs(params or {}))

    @rank_zero_only
    def set_tags(self, tags: Mapping[str, Any]) -> None:
        """Set tags on the run, less their secrets."""
        self._record("tags", pairs=_pairs(tags))

    @rank_zero_only
    def join_parent(self, key: str, parent_name: str, own_name: str = "") -> None:
        """Nest the run under the parent of all with this `key`. `run_name` beats `own_name`."""
        digest = hashlib.sha256(key.encode()).hexdigest()[:32]
        self._record("parent", key=digest, name=redact_text(parent_name))
        if own_name and not self._run_name:
            self.set_tags({"mlflow.runName": own_name})

    @rank_zero_only
    def log_artifact(self, local_path: str | Path, artifact_path: str | None = None) -> None:
        """Copy a file or folder into the journal, bound for the folder `artifact_path`."""
        for file, target in files_in(local_path, artifact_path or ""):
            self._add_artifact(file, target)

    @rank_zero_only
    def log_file(self, content: str | bytes, artifact_file: str) -> None:
        """Store text or bytes, unchanged, as the artifact `artifact_file`."""
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        self._add_artifact(data, PurePosixPath(artifact_file))

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        """Upload checkpoints as `log_model` says: now, at the end, or never."""
        if self._log_model == "all" or (self._log_model and checkpoint_callback.save_top_k == -1):
            self._log_checkpoints(checkpoint_callback)
        elif self._log_model and checkpoint_callback not in self._checkpointers:
            self._checkpointers.append(checkpoint_callback)

    @rank_zero_only
    def finish_training(self, global_step: int) -> None:
        """Note the regular end of training, also for machines that lack this journal."""
        super().finish_training(global_step)
        self.set_tags({FINISHED_AT: global_step})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_courier": None, "_checkpointers": []}

    @property
    def _journal(self) -> Journal:
        return Journal(self.journal_dir)

    def _record(self, kind: str, **fields: Any) -> None:
        self._write(records.encode(kind, **fields), opens=self._synchronous)
        if self._synchronous:
            self._flush()

    def _add_artifact(self, content: Path | bytes, target: PurePosixPath) -> None:
        with self._guard():
            copy = self._outbox.add(content, target, self._journal if self._file else None)
            self._record("artifact", copy=copy, path=str(target))

    def _log_checkpoints(self, callback: ModelCheckpoint) -> None:
        for path, notes in new_checkpoints(callback, self._checkpoint_times):
            folder = PurePosixPath(self._checkpoint_path_prefix, path.stem)
            self.log_artifact(path, str(folder))
            for name, text in notes.items():
                self.log_file(text, f"{folder}/{name}")

    def _receipt(self) -> Receipt:
        if is_rank_zero() and not self._journal.receipt(self.tracking_uri).run_id:
            if not self._begun:
                self._open(running=True)
            self._flush()
        return self._journal.receipt(self.tracking_uri)

    def _flush(self) -> None:
        if courier := self._courier_for_run():
            courier.flush()

    def _courier_for_run(self) -> Courier | None:
        if self._offline or not self._journal.exists():
            return None
        if self._courier is None or self._courier.progress.journal != self.journal_dir:
            self._courier = Courier(self.journal_dir, self._uri, self._timeout)
        return self._courier

    def _new_identity(self, run_id: str | None, reuse_journal: bool = True) -> Identity:
        key = run_id if run_id and run_id.isalnum() and reuse_journal else uuid.uuid4().hex
        return {
            "key": key,
            "journal": os.path.join(self._save_dir, JOURNALS_FOLDER, key),
            "tracking_uri": self.tracking_uri,
            "experiment": self._experiment_name,
            "run_id": run_id,
        }

    def _is_current(self, run: Identity) -> bool:
        return bool(run["key"] == self._run["key"])

    def _shares_experiment(self, run: Identity) -> bool:
        return all(run[field] == self._run[field] for field in ("tracking_uri", "experiment"))

    def _folder_of(self, run: Identity) -> Journal | None:
        journal = Journal(Path(run["journal"]))
        known = self._shares_experiment(run) and run["key"].isalnum() and journal.exists()
        return journal if known else None

    def _move_to(self, run: Identity) -> None:
        self._run = run

    def _renew(self, wanted: Origin | None) -> None:
        # Without the run's journal, only the store knows whether the run can be continued.
        unknown = wanted and self._shares_experiment(wanted.run) and not self._folder_of(wanted.run)
        self._continues = wanted if unknown else None
        if self._begun:
            self._run = self._new_identity(None)

    def _open_file(self) -> LocalLog:
        journal = cast(Journal, self._folder or self._journal)
        if not journal.claim():  # a copy of this logger is at work, and one journal has one writer
            self._run = self._new_identity(self._run["run_id"], reuse_journal=False)
            journal = self._journal
            journal.claim()
        self._folder = journal
        if not journal.exists():
            journal.create(self._header())
        self._outbox.empty_into(journal)
        segment = journal.next_segment()
        file = LocalLog(segment, self._guard)
        if courier := self._courier_for_run():
            courier.follow(segment.name)
        return file

    def _header(self) -> dict[str, Any]:
        user = "unknown"
        with suppress(KeyError, OSError):  # containers often run under an id with no name
            user = getpass.getuser()
        return self._run | {
            "time": records.now(),
            "user": user,
            "run_name": self._run_name,
            "artifact_location": self._artifact_location,
            "visit": self._visiting,
            "continues": self._continues and asdict(self._continues),
        }

    def _resume_record(self, source: Identity, step: int) -> bytes:
        return records.encode("resume", source=source, step=step, visit=self._visiting)

    def _on_running(self) -> None:
        self._write(records.encode("status", status="RUNNING", visit=self._visiting))
        source = {"mlflow.source.name": sys.argv[0], "mlflow.source.type": "LOCAL"}
        tags = ({} if self._visiting else source) | self.tags
        if self._run_name:
            tags.pop("mlflow.runName", None)
        self._write(records.encode("tags", pairs=_pairs(tags)))

    def _on_closing(self, ending: str | None) -> None:
        while self._checkpointers:
            self._log_checkpoints(self._checkpointers.pop())
        if ending:
            self._write(records.encode("status", status=ending, visit=self._visiting))

    def _on_closed(self) -> None:
        self._flush()


def _pairs(config: Mapping[str, Any] | Namespace) -> list[tuple[str, str]]:
    return [(key, str(value)) for key, value in flatten(redact(config)).items()]
