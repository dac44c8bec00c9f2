"""What `MLflowLogger.experiment` returns."""

import sys
from pathlib import Path
from typing import Any


class LazyClient:
    """Stands in for an `MlflowClient`, and loads MLflow only when it is used.

    Lightning reads every logger's `experiment` at the start of each stage.
    """

    def __init__(self, logger: Any, uri: str) -> None:
        self._logger, self._uri = logger, uri

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`: who asks for MLflow's class has loaded it."""
        return getattr(sys.modules.get("mlflow"), "MlflowClient", LazyClient)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        from mlflow import MlflowClient

        from lightmeter.loggers.mlflow.store import connect

        if name.startswith(("get_", "search_", "list_", "download_")):
            self._logger._flush()  # so that what was logged can be read back
        if not (name in vars(_ByJournal) or name in _BY_WAY_OF_THOSE):
            return getattr(connect(self._uri), name)

        def call(run_id: str | None, *args: Any, **options: Any) -> Any:
            if run_id is not None:
                return getattr(connect(self._uri), name)(run_id, *args, **options)
            client: Any = object.__new__(type("Client", (_ByJournal, MlflowClient), {}))
            client.logger = self._logger
            return getattr(client, name)(None, *args, **options)

        return call


_BY_WAY_OF_THOSE = ("log_figure", "log_image", "log_text", "log_dict")


class _ByJournal:
    """`logger.run_id` is None offline, and in an outage. What is logged to it is not lost."""

    logger: Any

    def log_artifact(self, run_id: None, local_path: str, artifact_path: str | None = None) -> None:
        self.logger.log_artifact(local_path, artifact_path)

    def log_artifacts(self, run_id: None, local_dir: str, artifact_path: str | None = None) -> None:
        for path in sorted(Path(local_dir).iterdir()):
            self.logger.log_artifact(path, artifact_path)

    def _log_artifact_async_helper(self, run_id: None, artifact_file: str, artifact: Any) -> None:
        with self._log_artifact_helper(run_id, artifact_file) as path:  # type: ignore[attr-defined]
            artifact.save(path)

    def log_metric(
        self, run_id: None, key: str, value: float, timestamp: Any = None, step: Any = 0, **_: Any
    ) -> None:
        self.logger.log_metrics({key: value}, step)

    def log_param(self, run_id: None, key: str, value: Any, **_: Any) -> None:
        self.logger.log_hyperparams({key: value})

    def set_tag(self, run_id: None, key: str, value: Any, **_: Any) -> None:
        self.logger.set_tags({key: value})
