"""What MLflow takes from its surroundings. Importing it is slow, so that is avoided."""

import functools
import json
import os
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from lightmeter.loggers.git import git
from lightmeter.loggers.mlflow import uris

_NOT_FOR_SENDERS = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_RUN_ID",
    "MLFLOW_EXPERIMENT_",
    "MLFLOW_WORKSPACE",
)
_taken_runs: set[str] = set()


def workspace() -> str | None:
    """The workspace that `mlflow.set_workspace` or the user chose."""
    return os.environ.get("MLFLOW_WORKSPACE", "").strip() or None


def offered_run(uri: str, start_dir: Path) -> str | None:
    """The run that `MLFLOW_RUN_ID` names, unless it belongs to another store than this."""
    if not (run_id := os.environ.get("MLFLOW_RUN_ID")):
        return None
    its_store = os.environ.get("MLFLOW_TRACKING_URI")
    stores = {
        uris.without_secrets(uris.resolve(each, start_dir)) for each in (its_store or uri, uri)
    }
    return run_id if len(stores) == 1 else None


def take_run(run_id: str) -> bool:
    """Whether the run that `MLFLOW_RUN_ID` named is still free. It is for one logger only."""
    is_free = run_id not in _taken_runs
    _taken_runs.add(run_id)
    if os.environ.get("MLFLOW_RUN_ID") == run_id:
        del os.environ["MLFLOW_RUN_ID"]
    return is_free


def for_sender(uri: str, workspace: str | None) -> dict[str, str]:
    """The variables of a sender to this store."""
    variables = dict(os.environ)
    if uri.startswith("databricks") and _needs_mlflow():
        from mlflow.utils.databricks_utils import get_databricks_env_vars

        with suppress(Exception):  # Then the sender looks for itself, and says what is wrong.
            variables |= get_databricks_env_vars(uri)  # type: ignore[no-untyped-call]
    variables = {k: v for k, v in variables.items() if not k.startswith(_NOT_FOR_SENDERS)}
    return variables | ({"MLFLOW_WORKSPACE": workspace} if workspace else {})


def context_tags() -> dict[str, str]:
    """The tags by which MLflow says where a run came from."""
    if _needs_mlflow():
        from mlflow.tracking.context.registry import resolve_tags

        return dict(resolve_tags())
    source = sys.argv[0] or "<console>"
    folder = os.path.dirname(os.path.abspath(source))
    tags = {"mlflow.source.name": source, "mlflow.source.type": "LOCAL"}
    if commit := git(folder, "rev-parse", "HEAD"):
        remote = git(folder, "remote").partition("\n")[0]
        tags |= {
            "mlflow.source.git.commit": commit,
            "mlflow.source.git.branch": git(folder, "branch", "--show-current"),
            "mlflow.source.git.repoURL": remote and git(folder, "remote", "get-url", remote),
        }
    with suppress(ValueError, TypeError):
        tags |= json.loads(os.environ.get("MLFLOW_RUN_CONTEXT", "{}"))
    return {key: value for key, value in tags.items() if value}


def point_mlflow_at(uri: str) -> None:
    """Have `mlflow.start_run` and its kin use this store, as Lightning's logger does."""
    import mlflow

    chosen = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    # It sets the variable too, which would send later loggers and child processes here.
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    if chosen is not None:
        os.environ["MLFLOW_TRACKING_URI"] = chosen


def _needs_mlflow() -> bool:
    """Whether MLflow is loaded anyway, or knows more than we do: of a notebook, or by a plug-in."""
    is_hosted = "DATABRICKS_RUNTIME_VERSION" in os.environ or "ipykernel" in sys.modules
    return "mlflow" in sys.modules or is_hosted or _has_context_plugins()


@functools.cache
def _has_context_plugins() -> bool:
    return bool(metadata.entry_points(group="mlflow.run_context_provider"))
