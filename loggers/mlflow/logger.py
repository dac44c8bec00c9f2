"""`MLflowLogger`: appends to a journal, and leaves the store to the sender process."""

import functools
import hashlib
import os
import struct
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, cast

import pytorch_lightning
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch import loggers as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from lightmeter import naming
from lightmeter.loggers import replicates
from lightmeter.loggers.hydra_config import with_job_values
from lightmeter.loggers.inputs import numbers_in, reject_unknown_options, storable
from lightmeter.loggers.mlflow import environment, records, system, tags, uris
from lightmeter.loggers.mlflow.artifacts import files_in, image_files, write_model
from lightmeter.loggers.mlflow.checkpoints import Checkpoints
from lightmeter.loggers.mlflow.client import LazyClient
from lightmeter.loggers.mlflow.keys import folder_name, mlflow_key
from lightmeter.loggers.mlflow.progress import DEFAULT_TIMEOUT
from lightmeter.loggers.mlflow.sweeps import roll
from lightmeter.loggers.mlflow.sweeps.ranking import Trial
from lightmeter.loggers.mlflow.writer import JournalWriter, pairs_of
from lightmeter.loggers.redaction import redact, redact_shown, redact_text
from lightmeter.loggers.resumable import is_rank_zero

if TYPE_CHECKING:
    from mlflow import MlflowClient


class MLflowLogger(JournalWriter, stock.MLFlowLogger):
    """Logs to MLflow without ever waiting for it during training.

    Each call appends to a *journal*, which is a folder on the local disk. A separate process
    sends the journal to the *store*, which is MLflow's server or database. What could not be sent
    stays in the journal, and `lightmeter sync` sends it later. The class takes the arguments of
    Lightning's `MLFlowLogger`, and five more.

    Args:
        experiment_name: The name of the experiment. The default is `MLFLOW_EXPERIMENT_NAME`, or
            else "lightning_logs".
        run_name: The name of the run. Without one, `RunRecorder` or MLflow chooses it.
        tracking_uri: The address of the store. The default is `MLFLOW_TRACKING_URI`, or else the
            SQLite file `mlflow.db` in `store_dir`.
        tags: Tags to set on the run, by name.
        save_dir: A local folder for the journal and, by default, the checkpoints.
        log_model: Whether to upload checkpoints. True uploads those that are kept when training
            ends, and "all" uploads each one as it is saved.
        prefix: A text to put before the key of every metric.
        artifact_location: Where a new experiment keeps its artifacts, which are its runs' files.
        run_id: The id of an existing run to add to. The default is `MLFLOW_RUN_ID`, for the first
            logger that uses it.
        synchronous: Whether to wait for the store after each call.
        checkpoint_path_prefix: The folder among the run's artifacts for uploaded checkpoints.
        store_dir: The folder of the default store, relative to where the command was started.
        offline: Whether to write only the journal, for `lightmeter sync` to send later.
        resume: Whether a run that starts from a checkpoint continues that checkpoint's run.
        timeout: How many seconds the end of `fit`, `validate` or `test` waits for a store that
            takes no data.
        log_system_metrics: Whether to fill MLflow's System metrics tab. The default is what
            `MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING` says.
        **misspelt: Any other option is refused, with the nearest right name.
    """

    def __init__(
        self,
        experiment_name: str | None = None,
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
        store_dir: str | Path = ".",
        offline: bool = False,
        resume: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        log_system_metrics: bool | None = None,
        **misspelt: Any,
    ) -> None:
        reject_unknown_options(MLflowLogger, misspelt)
        keeps = naming.one_of("log_model", log_model, ("true", "false", "all"))
        if not isinstance(tags or {}, Mapping):
            raise TypeError(f"tags must map names to values, such as {{team: vision}}: {tags!r}.")
        if "://" in str(save_dir):
            raise ValueError("save_dir must be a local folder. Name the store in tracking_uri.")
        if experiment_name == "":
            raise ValueError("experiment_name is empty. Give a name, or leave the option out.")
        # Lightning's own constructor would load MLflow, and open the store.
        start_dir = Path(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else Path.cwd())
        self._tracking_uri = uris.resolve(
            tracking_uri and str(tracking_uri), start_dir, store_dir or "."
        )
        if experiment_name is None:
            experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lightning_logs"
        self._experiment_name = storable(str(experiment_name))
        self._run_name = None if run_name is None else redact_text(str(run_name))
        self.tags = dict(tags or {})
        self._save_dir = os.path.abspath(os.path.expanduser(save_dir or "mlruns"))
        self._log_model = "all" if keeps == "all" else keeps == "true"
        self._checkpoints = Checkpoints(checkpoint_path_prefix)
        self._checkpointers: list[ModelCheckpoint] = []
        self._prefix = prefix
        self._own_client: Any = None
        self._artifact_location = artifact_location and uris.absolute(str(artifact_location))
        self._synchronous = naming.flag("synchronous", synchronous)
        self._offline = naming.flag("offline", offline)
        self._timeout = float(naming.number("timeout", timeout, 0))
        self._sampling = system.sampling(log_system_metrics)
        offered = None if run_id else environment.offered_run(self._tracking_uri, start_dir)
        self._set_up_journal(run_id, offered, resume)

    @property
    def name(self) -> str:
        """The experiment's name, as a folder name."""
        return folder_name(self._experiment_name)

    @property
    def version(self) -> str:
        """The name that `RunRecorder` gave the run, or else its local key. A resume keeps it."""
        return str(self.identity.get("name") or self.identity["key"])

    @property
    def run_name(self) -> str | None:
        """The run's name, if `RunRecorder` or the user gave it one."""
        return super().run_name or self._given_name

    def rename(self, name: str | None) -> None:
        """Take a name whose folder is reserved. In the store, one that the user gave stays."""
        super().rename(name)
        if name and self._begun and not self._given_name:
            self.set_tags({tags.NAME: name})

    @property
    def _given_name(self) -> str | None:
        given = self._run_name or (self.tags or {}).get(tags.NAME)
        return given and str(given)

    @property
    def save_dir(self) -> str:
        """The folder that holds the journals."""
        return self._save_dir

    @property
    @rank_zero_experiment
    def experiment(self) -> "MlflowClient":
        """An `MlflowClient`, made on first use. Its calls bypass the journal and can block."""
        if "mlflow" in sys.modules:
            environment.point_mlflow_at(self._tracking_uri)
        return cast("MlflowClient", self._own_client or LazyClient(self, self._tracking_uri))

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the run, which is created if need be. None if the store is not there."""
        if run_id := self.identity["run_id"] or self._ids()[0]:
            environment.point_mlflow_at(self._tracking_uri)
        return run_id

    @property
    def experiment_id(self) -> str | None:
        """MLflow's id of the experiment. None if the store is not there."""
        return self._ids()[1]

    def _join_run(self, run_id: str | None) -> None:
        self._close(None)
        self._set_up_journal(run_id, None, self._resume)

    # Code that was written for Lightning's logger reads and sets these.
    _run_id: Any = property(lambda self: self.run_id, _join_run)
    _experiment_id: Any = property(lambda self: self.experiment_id, lambda self, _: None)
    _mlflow_client: Any = property(
        lambda self: self.experiment, lambda self, client: setattr(self, "_own_client", client)
    )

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
        self._record("params", pairs=pairs_of(redact(with_job_values(params or {}))))

    @rank_zero_only
    def set_tags(self, tags: Mapping[str, Any]) -> None:
        """Set tags on the run, less their secrets."""
        self._record("tags", pairs=pairs_of(redact_shown(tags)))

    @rank_zero_only
    def join_parent(
        self, key: str, name: str, began: int, trial: Trial, roll_folder: Path | None = None
    ) -> None:
        """Nest the run under the parent of all with this `key`, for `RunRecorder`."""
        trial = trial._replace(key=mlflow_key(self._key_prefix + trial.key))
        self._record("tags", pairs=[(tags.TRIAL, trial.encode())])
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        parent = {"key": digest, "name": redact_text(name), "began": began}
        self._record("parent", **parent)
        if roll_folder:
            entry = {"job": trial.job, "timeout": self._timeout, "parent": parent}
            roll.enter(roll_folder, self._header() | {"online": not self._offline}, entry)

    @rank_zero_only
    def log_image(self, key: str, image: Any, step: int | None = None) -> None:
        """Show a tensor, an array, a figure or a PIL image among the run's charts, by step."""
        for path, content in image_files(f"{self._key_prefix}{key}", image, int(step or 0)):
            self.log_file(content, path)
        self.set_tags({tags.HAS_IMAGES: True})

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
    def log_replicates(self, metrics: Mapping[str, replicates.Resampled], step: int) -> None:
        """Store a test's bootstrap replicates, by their keys, for `lightmeter compare`."""
        named = {mlflow_key(self._key_prefix + key): each for key, each in metrics.items()}
        self.log_file(replicates.encode(named), replicates.artifact_path(named, step))

    @rank_zero_only
    def log_best_model(
        self, key: str, step: int, scores: Mapping[str, float], folder: Path, name: str | None
    ) -> None:
        """For `BestModel`: log the model in a folder, and register it under `name`."""
        self._add_model(key, {"key": key, "step": step, "register": name}, scores, folder)

    @rank_zero_only
    def log_model_scores(self, key: str, step: int, scores: Mapping[str, float]) -> None:
        """Link more scores to the run's model with this key, if it has one."""
        self._add_model(f"{key}+{uuid.uuid4().hex}", {"key": key, "step": step}, scores, None)

    def _add_model(
        self, target: str, manifest: dict[str, Any], scores: Mapping[str, float], files: Path | None
    ) -> None:
        named = {self._key_prefix + key: value for key, value in scores.items()}
        write = functools.partial(write_model, manifest | {"scores": named}, files)
        self._add_artifact(write, PurePosixPath(target), records.MODELS)

    @rank_zero_only
    def list_tables(self, artifact_files: Iterable[str]) -> None:
        """Have MLflow's table view open these artifacts, beside those that it lists already."""
        self._record("tables", paths=list(artifact_files))

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        """Upload checkpoints as `log_model` says: now, at the end, or never."""
        if self._log_model == "all" or (self._log_model and checkpoint_callback.save_top_k == -1):
            self._scan_and_log_checkpoints(checkpoint_callback)
        if self._log_model and checkpoint_callback not in self._checkpointers:
            self._checkpointers.append(checkpoint_callback)

    @rank_zero_only
    def finish_training(self, global_step: int) -> None:
        """Note the regular end of training, also for machines that lack this journal."""
        super().finish_training(global_step)
        self.set_tags({tags.FINISHED_AT: global_step})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_checkpointers": []}

    def _scan_and_log_checkpoints(self, checkpoint_callback: ModelCheckpoint) -> None:
        self._checkpoints.upload_new(checkpoint_callback, self.journal_dir, self._add_artifact)

    def _on_closing(self, ending: str | None) -> None:
        while self._checkpointers:
            self._scan_and_log_checkpoints(self._checkpointers.pop())
        super()._on_closing(ending)


# For code that imports that package, and asks `isinstance`.
pytorch_lightning.loggers.MLFlowLogger.register(MLflowLogger)
