"""Everything that is said to MLflow. Each call is safe to repeat after a lost reply."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH, MAX_TAG_VAL_LENGTH

from lightmeter.loggers.inputs import storable
from lightmeter.loggers.mlflow import tags, uris
from lightmeter.loggers.mlflow.journal import Receipt, Refusal
from lightmeter.loggers.mlflow.keys import folder_name, mlflow_key, param_key
from lightmeter.loggers.mlflow.records import Point

# A run whose machine died stays RUNNING; only recent points show that somebody is writing it.
_LIVE_WITHIN_MS = 120_000


def connect(uri: str) -> MlflowClient:
    """A client for the store. A new SQLite file appears whole, however many jobs want it."""
    database = uris.sqlite_file(uri)
    if database and not (database.exists() and database.stat().st_size):
        with FileLock(f"{database}.lock"):
            if not (database.exists() and database.stat().st_size):
                with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow") as drafts:
                    MlflowClient(uris.resolve("sqlite:///draft", Path(drafts))).search_experiments()
                    os.replace(Path(drafts, "draft"), database)
    return MlflowClient(uri)


def http_status(error: Exception) -> int:
    """The status that an error stands for; 500 if it is a failure to get any answer."""
    if (response := getattr(error, "response", None)) is not None:
        return int(getattr(response, "status_code", 500))
    if not isinstance(error, MlflowException):
        return 500
    # MLflow reports statuses that it has no name for, such as 413, only in its message.
    quoted = re.search(r"failed with error code (\d{3})", error.message)
    return int(quoted[1] if quoted else error.get_http_status_code())  # type: ignore[no-untyped-call]


def is_rejection(error: Exception) -> bool:
    """Whether the store answered no, so that asking again would not help."""
    status = http_status(error)
    return 400 <= status < 500 and status not in (408, 409, 425, 429, 499)


class Store:
    """One MLflow store."""

    def __init__(self, uri: str) -> None:
        self._client = connect(uri)
        self._database = uris.sqlite_file(uri)

    def open_run(self, header: dict[str, Any], receipt: Receipt) -> None:
        """Find the journal's run, or the run that it continues, or create one; note which."""
        wanted = header["continues"]
        run = self._find(header)
        if run is None and wanted:
            run = self._find(wanted["run"])
            run = run if run and _can_continue(run, wanted, header["time"]) else None
        if run is None:
            run = self._client.create_run(
                self._experiment_id(header),
                start_time=header["time"],
                tags={tags.JOURNALS: header["key"], "mlflow.user": header["user"]},
                run_name=header["run_name"] and storable(header["run_name"]),
            )
        _require_active(run)
        self._extend_tag(run, tags.JOURNALS, header["key"])
        made_here = run.info.start_time == header["time"]
        receipt.run_id, receipt.experiment_id = run.info.run_id, run.info.experiment_id
        receipt.status = "RUNNING" if made_here else None
        receipt.made_by_visit = made_here and header["visit"]

    def check_run(self, run_id: str) -> None:
        """Raise unless the store answers and the run takes data."""
        _require_active(self._client.get_run(run_id))

    def log_points(self, run_id: str, points: Iterable[Point]) -> None:
        """The store keeps one copy of points that agree in key, value, time and step."""
        metrics = [Metric(mlflow_key(key), value, time, step) for key, value, time, step in points]
        if any(abs(metric.step) >= 2**63 for metric in metrics):  # else a 500, retried for ever
            raise MlflowException.invalid_parameter_value("A step must fit in 64 bits.")
        self._client.log_batch(run_id, metrics=metrics, synchronous=True)

    def log_params(self, run_id: str, pairs: Iterable[tuple[str, str]]) -> None:
        """A param that already has another value gets a numbered key beside it."""
        stored = self._client.get_run(run_id).data.params
        params = []
        for key, text in pairs:
            value = storable(text)[:MAX_PARAM_VAL_LENGTH]
            names = (param_key(key, revision) for revision in itertools.count(1))
            name = next(name for name in names if stored.get(name, value) == value)
            params.append(Param(name, value))
        self._client.log_batch(run_id, params=params, synchronous=True)

    def set_tags(self, run_id: str, pairs: Iterable[tuple[str, str]]) -> None:
        """A tag's latest value replaces the one before."""
        run_tags = [
            RunTag(mlflow_key(key), storable(value)[:MAX_TAG_VAL_LENGTH]) for key, value in pairs
        ]
        self._client.log_batch(run_id, tags=run_tags, synchronous=True)

    def upload(self, run_id: str, file: Path, folder: str) -> None:
        """Copy a file into a folder of the run's artifacts."""
        self._client.log_artifact(run_id, str(file), folder or None)

    def set_status(self, run_id: str, status: str, time: int) -> None:
        """Mark the run as RUNNING, or as ended at `time`."""
        if status == "RUNNING":
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status, time)

    def note_resume(self, run_id: str, source: dict[str, Any], step: int, visit: bool) -> None:
        """Tag the run with where it resumed, or with the run that it branched from."""
        run = self._client.get_run(run_id)
        if source["key"] in run.data.tags.get(tags.JOURNALS, ""):
            if not visit:
                self._extend_tag(run, tags.RESUMED_AT, str(step))
            return
        parent = self._find({**source, "run_id": None})
        link = parent.info.run_id if parent else source["run_id"] or source["key"]
        self.set_tags(run_id, [(tags.BRANCHED_FROM, link), (tags.BRANCHED_AT, str(step))])

    def join_parent(self, run_id: str, key: str, name: str, time: int) -> None:
        """Nest the run under the parent with this key, which the first child creates."""
        experiment = self._client.get_run(run_id).info.experiment_id
        query = f"tags.`{tags.GROUP}` = '{key}'"
        parents = self._client.search_runs([experiment], query)
        parent = (
            parents[-1]
            if parents
            else self._client.create_run(experiment, time, {tags.GROUP: key}, storable(name))
        )
        self._client.set_terminated(parent.info.run_id, "FINISHED", time)
        self.set_tags(run_id, [("mlflow.parentRunId", parent.info.run_id)])

    def _find(self, identity: dict[str, Any]) -> Run | None:
        if identity["run_id"]:
            return self._client.get_run(identity["run_id"])
        experiment = self._client.get_experiment_by_name(identity["experiment"])
        if experiment is None or not identity["key"].isalnum():
            return None
        query = f"tags.`{tags.JOURNALS}` LIKE '%{identity['key']}%'"
        runs = self._client.search_runs([experiment.experiment_id], query, ViewType.ALL)
        return runs[-1] if runs else None

    def _experiment_id(self, header: dict[str, Any]) -> str:
        name, location = header["experiment"], header["artifact_location"]
        if self._database and not location:  # MLflow's default depends on the working directory
            location = (self._database.parent / "mlartifacts" / folder_name(name)).as_uri()
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self._client.create_experiment(name, location)
            except MlflowException:  # perhaps another job was quicker
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            raise Refusal(
                f"The experiment {name!r} is deleted. Restore it with "
                f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`."
            )
        return str(experiment.experiment_id)

    def _extend_tag(self, run: Run, key: str, word: str) -> None:
        words = run.data.tags.get(key, "").split()
        if word not in words:
            self.set_tags(run.info.run_id, [(key, " ".join([*words, word]))])


def _require_active(run: Run) -> None:
    if run.info.lifecycle_stage == "deleted":
        raise Refusal(
            "The run or its experiment is deleted. Restore it with "
            f"`mlflow runs restore --run-id {run.info.run_id}` or "
            f"`mlflow experiments restore --experiment-id {run.info.experiment_id}`."
        )


def _can_continue(run: Run, wanted: dict[str, Any], time: int) -> bool:
    """The rules for resuming, applied to a run whose journal is on another machine."""
    if run.info.lifecycle_stage == "deleted":
        return False
    if run.info.status == "RUNNING":
        newest = max((metric.timestamp for metric in run.data.to_proto().metrics), default=0)
        return bool(time - newest > _LIVE_WITHIN_MS)
    finished_at = int(run.data.tags.get(tags.FINISHED_AT, 0))
    return not (wanted["stage"] == "fit" and finished_at > wanted["global_step"])
