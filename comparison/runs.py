"""Finds runs by id or name, and reads what they stored."""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

from lightmeter import naming
from lightmeter.loggers import replicates
from lightmeter.loggers.mlflow import tags, uris
from lightmeter.loggers.mlflow.failures import Failure
from lightmeter.loggers.mlflow.keys import mlflow_key
from lightmeter.loggers.mlflow.store import Store
from lightmeter.loggers.mlflow.sweeps.ranking import unclamped


class Runs:
    """The runs of a store, or of one of its experiments."""

    def __init__(self, uri: str, experiment: str | None) -> None:
        self._store, self._experiment = Store(uri), experiment

    @classmethod
    @contextmanager
    def at(cls, tracking_uri: str | None, experiment: str | None) -> Iterator["Runs"]:
        """The store is the loggers' default. Its errors come without its password."""
        is_file = tracking_uri and os.path.isfile(tracking_uri)
        uri = uris.resolve(
            tracking_uri and f"{'sqlite:///' * bool(is_file)}{tracking_uri}", Path.cwd()
        )
        if missing := uris.missing_database(uri):
            raise ValueError(
                f"There is no store at {missing}. Give the tracking URI that the runs were logged "
                "to, such as sqlite:///logs/mlflow.db, or set MLFLOW_TRACKING_URI."
            )
        try:
            yield cls(uri, experiment)
        except (MlflowException, OSError, SQLAlchemyError) as error:
            failure, address = Failure.of(error, uri), uris.without_secrets(uri)
            raise ConnectionError(f"MLflow at {address}: {failure.text} {failure.cure}") from None

    def find(self, wanted: str) -> Run:
        """The run of this id, or the only one of this name."""
        if re.fullmatch("[0-9a-f]{32}", wanted):
            try:
                return self._store.run(wanted)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        client, experiments = self._store.client, self._experiments()
        pattern = re.sub(r"[^\w =.-]", "_", wanted)  # A user's text stays out of the query.
        alike = client.search_runs([*experiments], f"attributes.run_name LIKE '{pattern}'")
        found = [run for run in alike if run.info.run_name == wanted]
        if not found:
            names = {
                str(run.info.run_name) for run in client.search_runs([*experiments], "", 1, 30)
            }
            place = uris.without_secrets(self._store.uri)
            hint = naming.suggestion(wanted, names) if names else "It has no runs."
            raise ValueError(f"No run at {place} has the id or name {wanted!r}. {hint}")
        if found[1:]:
            ids = [f"{r.info.run_id} in {experiments[r.info.experiment_id]!r}" for r in found[:10]]
            raise ValueError(
                f"{len(found)} runs are called {wanted!r}. Give one of their ids, of "
                "which the newest is first:\n  " + "\n  ".join(ids)
            )
        return found[0]

    def _experiments(self) -> dict[str, str]:
        names = {e.experiment_id: e.name for e in self._store.client.search_experiments()}
        chosen = {key: name for key, name in names.items() if self._experiment in (None, name)}
        if self._experiment is not None and not chosen:
            hint = naming.suggestion(self._experiment, names.values())
            raise ValueError(f"There is no experiment {self._experiment!r}. {hint}")
        return chosen

    def children(self, parent: Run) -> list[Run]:
        """The runs that are nested under one."""
        own = parent.info
        return self._store.tagged(own.experiment_id, tags.PARENT, own.run_id, ViewType.ACTIVE_ONLY)

    def latest(self, run: Run, keys: Sequence[str]) -> dict[str, float]:
        """The values that were logged last. MLflow shows those of the highest step instead."""

        def last(key: str) -> Any:
            points = self._store.client.get_metric_history(run.info.run_id, key)
            return max(points, key=lambda point: point.timestamp)

        shown = {each.key: each for each in run.data.to_proto().metrics}
        is_stale = last(keys[0]).timestamp > shown[keys[0]].timestamp
        return {key: unclamped((last(key) if is_stale else shown[key]).value) for key in keys}

    def replicates(self, run: Run) -> Iterator[tuple[str, replicates.Resampled]]:
        """Those of each of the run's tests, by key."""
        files: Any = get_artifact_repository(run.info.artifact_uri, self._store.uri)
        with tempfile.TemporaryDirectory() as folder:
            for file in files.list_artifacts(replicates.FOLDER):
                files._download_file(
                    file.path, str(copy := Path(folder, "copy"))
                )  # no progress bar
                yield from replicates.decode(copy.read_bytes()).items()


def narrowed(keys: Collection[str], metrics: str | Iterable[str] | None) -> list[str]:
    """The keys that are among these names, end in one, or match one as a pattern."""
    found: dict[str, Any] = {} if metrics else dict.fromkeys(keys)
    for name in (
        part.strip() for text in naming.as_list(metrics or []) for part in text.split(",")
    ):
        exact = [key for key in keys if key in (mlflow_key(name), f"test/{name}")]
        own = exact or [key for key in keys if fnmatchcase(f"/{key}".lower(), f"*/{name}".lower())]
        if not own:
            raise ValueError(f"There is no metric {name!r}. {naming.suggestion(name, keys)}")
        found |= dict.fromkeys(own)
    return list(found)
