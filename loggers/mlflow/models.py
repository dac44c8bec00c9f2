"""A model's way from the journal to the store and its registry. Each step is safe to repeat."""

import json
import math
import tempfile
import threading
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric, Run
from mlflow.exceptions import MlflowException

from lightmeter.loggers.mlflow import tags
from lightmeter.loggers.mlflow.keys import mlflow_key
from lightmeter.loggers.mlflow.records import MANIFEST
from lightmeter.loggers.mlflow.store import Store

NAME = "best"
_registering = threading.Lock()


def publish(store: Store, run_id: str, folder: Path) -> None:
    """Log the model that a folder holds; or, if it has only scores, link them to their model."""
    manifest, run = json.loads((folder / MANIFEST).read_bytes()), store.run(run_id)
    model, files = _find(store, run, manifest["key"]), folder / "model"
    if files.exists():
        model = model or store.client.create_logged_model(
            run.info.experiment_id,
            NAME,
            run_id,
            {tags.MODEL: manifest["key"]},
            run.data.params,
        )
        _upload(store, run, model, files, manifest["step"])
    if model:
        _link(store, run, model, manifest)
    if model and manifest.get("register"):
        with _registering:
            mlflow.set_tracking_uri(store.uri)  # An SQL registry looks the model up in that store.
            _register(store, model, manifest["register"])


def _find(store: Store, run: Run, key: str) -> LoggedModel | None:
    query = f"source_run_id = '{run.info.run_id}'"
    found = store.client.search_logged_models([run.info.experiment_id], query)
    own = (each for each in found if each.source_run_id == run.info.run_id)
    return next((each for each in own if each.tags.get(tags.MODEL) == key), None)


def _upload(store: Store, run: Run, model: LoggedModel, files: Path, step: int) -> None:
    outputs = run.outputs.model_outputs if run.outputs else []
    if model.model_id not in (each.model_id for each in outputs):
        store.client.log_outputs(run.info.run_id, [LoggedModelOutput(model.model_id, step)])
    if model.status == "READY":
        return
    store.client.log_model_artifacts(model.model_id, str(files))
    ids = {"model_id": model.model_id, "model_uuid": model.model_id, "run_id": run.info.run_id}
    with tempfile.TemporaryDirectory() as folder:  # The journal's copy may go to other stores too.
        described = yaml.safe_load((files / "MLmodel").read_bytes()) | ids
        Path(folder, "MLmodel").write_text(yaml.safe_dump(described))
        store.client.log_model_artifacts(model.model_id, folder)
    store.client.finalize_logged_model(model.model_id, "READY")


def _link(store: Store, run: Run, model: LoggedModel, manifest: dict[str, Any]) -> None:
    """A linked score is also a point of the run, so it must be one that the run has already."""
    latest = {each.key: each for each in run.data.to_proto().metrics}
    linked, points = {(each.key, each.value) for each in model.metrics or ()}, []
    for name, value in manifest["scores"].items():
        key = mlflow_key(name)
        if not math.isfinite(value) or (key, value) in linked:
            continue
        own = [latest[key]] if key in latest and latest[key].value == value else []
        own = own or store.client.get_metric_history(run.info.run_id, key)
        places = [(each.timestamp, each.step) for each in own if each.value == value]
        place = places[-1] if places else (manifest["time"], manifest["step"])
        points.append(Metric(key, value, *place, model_id=model.model_id))
    store.client.log_batch(run.info.run_id, points, synchronous=True)


def _register(store: Store, model: LoggedModel, name: str) -> None:
    try:
        store.client.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in error.error_code:
            raise
    source, query = f"models:/{model.model_id}", f"run_id = '{model.source_run_id}'"
    versions = store.client.search_model_versions(query)
    version = next(
        (v for v in versions if v.name == name and model.model_id in str(v.source)), None
    )
    version = version or store.client.create_model_version(
        name, source, model.source_run_id, await_creation_for=0, model_id=model.model_id
    )
    listed = json.dumps([{"name": name, "version": version.version}])
    store.client.set_logged_model_tags(model.model_id, {tags.VERSIONS: listed})
