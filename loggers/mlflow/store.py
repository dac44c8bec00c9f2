"""What is said to MLflow of a run. Each call is safe to repeat after a lost reply."""

import itertools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH, MAX_TAG_VAL_LENGTH

from lightmeter.loggers.inputs import storable
from lightmeter.loggers.mlflow import summary, tags, uris
from lightmeter.loggers.mlflow.failures import Failure
from lightmeter.loggers.mlflow.journal import Refusal
from lightmeter.loggers.mlflow.keys import folder_name, mlflow_key, param_key
from lightmeter.loggers.mlflow.receipt import Receipt
from lightmeter.loggers.mlflow.records import POINTS, Item, Point, now

# A run whose machine died stays RUNNING; only recent points show that somebody is writing it.
_LIVE_WITHIN_MS = 120_000
_OWN_WITHIN_MS = 30_000  # A writer may log by MLflow's client too, after its last record.


def connect(uri: str) -> MlflowClient:
    """A client for the store. A new SQLite file appears whole, however many jobs want it."""
    if database := uris.missing_database(uri):
        with FileLock(f"{database}.lock"):
            if uris.missing_database(uri):
                with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow") as drafts:
                    draft = MlflowClient(uris.resolve("sqlite:///draft", Path(drafts)))
                    draft.search_experiments()
                    draft._tracking_client.store.engine.dispose()  # Windows moves no open file.
                    os.replace(Path(drafts, "draft"), database)
    return MlflowClient(uri)


class Store:
    """One MLflow store."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.client = connect(uri)
        self._database = uris.sqlite_file(uri)

    def open_run(self, header: dict[str, Any], receipt: Receipt) -> None:
        """Find the journal's run, or the run that it continues, or create one; note which."""
        # Looked up once: a lookup that failed by chance would hide the run, and so double it.
        experiment = None if header["run_id"] else self._experiment_id(header)
        run = self._find(header, experiment)
        if run is None and (wanted := header["continues"]):
            run = self._find(wanted["run"], experiment)
            run = run if run and _can_continue(run, wanted, header["time"]) else None
        if run is None:
            run = self.client.create_run(
                str(experiment),
                start_time=header["time"],
                tags={tags.JOURNALS: header["key"], "mlflow.user": header["user"]},
                run_name=header["run_name"] and storable(header["run_name"]),
            )
        _require_active(run)
        with suppress(MlflowException):  # Only a later resume needs it, and a full run refuses it.
            self._extend_tag(run, tags.JOURNALS, header["key"])
        made_here = run.info.start_time == header["time"]
        receipt.run_id, receipt.experiment_id = run.info.run_id, run.info.experiment_id
        receipt.status = "RUNNING" if made_here else None
        receipt.made_by_visit = made_here and header["visit"]

    def send(self, run_id: str, items: Sequence[Item]) -> None:
        """Send some points, or the items of one other record."""
        contents = [item.content for item in items]
        record = contents[0]
        match items[0].label[0]:
            case "params":
                self.log_params(run_id, contents)
            case "tags":
                self.set_tags(run_id, contents)
            case "tables":
                self.list_tables(run_id, record["paths"])
            case "status":
                self.set_status(run_id, record["status"], record["time"])
            case "resume":
                self.note_resume(run_id, record["source"], record["step"], record["visit"])
            case _:
                self.log_points(run_id, contents)

    def missing(self, run_id: str, items: Sequence[Item]) -> list[Item]:
        """The items, less the points that it has. It raises in an outage.

        The file store would keep such a point twice, and some servers refuse a second NaN.
        """
        run = self.run(run_id)
        _require_active(run)
        latest = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        points = [item.content for item in items if item.label[0] in POINTS]
        keys = {key for key, _, _, step in points if latest.get(mlflow_key(key), -math.inf) >= step}
        stored = {point for key in keys for point in self._history(run_id, key)}
        return [
            item
            for item in items
            if item.label[0] not in POINTS or _comparable(*item.content) not in stored
        ]

    def log_points(self, run_id: str, points: Iterable[Point]) -> None:
        """An SQL store keeps one copy of points that agree in key, value, time and step."""
        metrics = [Metric(mlflow_key(key), value, time, step) for key, value, time, step in points]
        if any(abs(metric.step) >= 2**63 for metric in metrics):  # else a 500 that says nothing
            raise MlflowException.invalid_parameter_value("A step must fit in 64 bits.")
        self.client.log_batch(run_id, metrics=metrics, synchronous=True)

    def log_params(self, run_id: str, pairs: Iterable[tuple[str, str]]) -> None:
        """A param that already has another value gets a numbered key beside it."""
        stored = self.run(run_id).data.params
        params = []
        for key, text in pairs:
            value = storable(text)[:MAX_PARAM_VAL_LENGTH]
            names = (param_key(key, revision) for revision in itertools.count(1))
            name = next(name for name in names if stored.get(name, value) == value)
            params.append(Param(name, value))
        self.client.log_batch(run_id, params=params, synchronous=True)

    def set_tags(self, run_id: str, pairs: Iterable[tuple[str, str]]) -> None:
        """A tag's latest value replaces the one before, but a summary spares what was typed."""
        latest = dict(pairs)
        if summary.is_marked(text := latest.get(tags.DESCRIPTION, "")):
            stored = self.run(run_id).data.tags.get(tags.DESCRIPTION, "")
            latest[tags.DESCRIPTION] = summary.joined(stored, text)
        run_tags = [
            RunTag(mlflow_key(key), storable(value)[:MAX_TAG_VAL_LENGTH])
            for key, value in latest.items()
        ]
        self.client.log_batch(run_id, tags=run_tags, synchronous=True)

    def list_tables(self, run_id: str, paths: Iterable[str]) -> None:
        """Add to the artifacts that MLflow's table view opens, as many as its tag has room for."""
        listed = json.loads(self.run(run_id).data.tags.get(tags.TABLES, "[]"))
        for entry in ({"path": path, "type": "table"} for path in paths):
            if entry not in listed and len(json.dumps([*listed, entry])) <= MAX_TAG_VAL_LENGTH:
                listed.append(entry)
        self.set_tags(run_id, [(tags.TABLES, json.dumps(listed))])

    def artifact_folder(self, run_id: str) -> Path | None:
        """Where the run's artifacts are, if that is on a file system."""
        uri = self.run(run_id).info.artifact_uri
        return Path(local_file_uri_to_path(uri)) if is_local_uri(uri, False) else None  # type: ignore[no-untyped-call]

    def upload(self, run_id: str, file: Path, folder: str) -> None:
        """Copy a file into a folder of the run's artifacts."""
        self.client.log_artifact(run_id, str(file), folder or None)

    def set_status(self, run_id: str, status: str, time: int) -> None:
        """Mark the run as RUNNING, or as ended at `time`, unless it has ended later."""
        run = self.run(run_id).info
        if run.status != "RUNNING" and time < (run.end_time or 0) <= now():
            return
        if status == "RUNNING":
            self.client.update_run(run_id, status)
        else:
            self.client.set_terminated(run_id, status, time)

    def mark_killed(self, run_id: str, time: int) -> None:
        """The writer died after `time`. Another may have gone on with the run, or ended it."""
        run = self.run(run_id)
        goes_on = _newest_point(run) > max(time + _OWN_WITHIN_MS, now() - _LIVE_WITHIN_MS)
        if not goes_on and (run.info.status == "RUNNING" or (run.info.end_time or 0) < time):
            self.client.set_terminated(run_id, "KILLED", time)

    def note_resume(self, run_id: str, source: dict[str, Any], step: int, visit: bool) -> None:
        """Tag the run with where it resumed, or with the run that it branched from."""
        run = self.run(run_id)
        if source["key"] in run.data.tags.get(tags.JOURNALS, ""):
            if not visit:
                self._extend_tag(run, tags.RESUMED_AT, str(step))
            return
        experiment = self.client.get_experiment_by_name(source["experiment"])
        parent = self._find(
            {**source, "run_id": None}, experiment.experiment_id if experiment else None
        )
        link = parent.info.run_id if parent else source["run_id"] or source["key"]
        self.set_tags(run_id, [(tags.BRANCHED_FROM, link), (tags.BRANCHED_AT, str(step))])

    def _find(self, identity: dict[str, Any], experiment: str | None) -> Run | None:
        if identity["run_id"]:
            return self.run(identity["run_id"])
        if experiment is None or not identity["key"].isalnum():
            return None
        runs = self.tagged(experiment, tags.JOURNALS, identity["key"], ViewType.ALL)
        return runs[-1] if runs else None

    def tagged(self, experiment: str, tag: str, word: str, view: Any) -> list[Run]:
        """The runs with a word in a tag, newest first. GitLab answers any search with all runs."""
        query = f"tags.`{tag}` LIKE '%{word}%'"
        found: list[Run] = []
        tokens: list[str | None] = [None]
        while len({*tokens}) == len(tokens):  # The last page's token is None again.
            page = self.client.search_runs([experiment], query, view, page_token=tokens[-1])
            found += [run for run in page if word in run.data.tags.get(tag, "").split()]
            tokens.append(page.token or None)
        return found

    def run(self, run_id: str) -> Run:
        """The run, which must be there."""
        run = self.client.get_run(run_id)
        if run.info.run_id != run_id:
            raise ConnectionError("Its reply is not the run that was asked for.")
        return run

    def _history(self, run_id: str, key: str) -> Iterator[tuple[Any, ...]]:
        """A key's stored points; none if the store never tells, and then they are sent again."""
        errors = []
        for _ in range(4):
            try:
                points = self.client.get_metric_history(run_id, mlflow_key(key))
                return (_comparable(key, each.value, each.timestamp, each.step) for each in points)
            except MlflowException as error:
                errors.append(Failure.of(error, self.uri))
        if len({error.status for error in errors}) > 1:
            raise ConnectionError(errors[-1].text)
        return iter(())

    def _experiment_id(self, header: dict[str, Any]) -> str:
        name, location = header["experiment"], header["artifact_location"]
        if self._database and not location:  # MLflow's default depends on the working directory
            location = (self._database.parent / "mlartifacts" / folder_name(name)).as_uri()
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self.client.create_experiment(name, location)
            except MlflowException:  # perhaps another job was quicker
                if (experiment := self.client.get_experiment_by_name(name)) is None:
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


def _comparable(key: str, value: float, time: int, step: int) -> tuple[Any, ...]:
    """A point as every store gives it back: SQL has no infinity, and NaN equals nothing."""
    largest = sys.float_info.max
    return key, None if math.isnan(value) else min(max(value, -largest), largest), time, step


def _require_active(run: Run) -> None:
    if not run.info.run_id:
        raise ConnectionError("Its reply holds no run.")
    if run.info.lifecycle_stage == "deleted":
        raise Refusal(
            "The run or its experiment is deleted. Restore it with "
            f"`mlflow runs restore --run-id {run.info.run_id}` or "
            f"`mlflow experiments restore --experiment-id {run.info.experiment_id}`."
        )


def _newest_point(run: Run) -> int:
    return max((metric.timestamp for metric in run.data.to_proto().metrics), default=0)


def _can_continue(run: Run, wanted: dict[str, Any], time: int) -> bool:
    """The rules for resuming, applied to a run whose journal is on another machine."""
    if run.info.lifecycle_stage == "deleted":
        return False
    if run.info.status == "RUNNING":
        return time - _newest_point(run) > _LIVE_WITHIN_MS
    finished_at = int(run.data.tags.get(tags.FINISHED_AT, 0))
    step = 0 if wanted.get("is_for_a_sweep") else wanted["global_step"]
    return not (wanted["stage"] == "fit" and finished_at > step)
