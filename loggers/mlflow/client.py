"""What `MLflowLogger.experiment` returns."""

from typing import Any


class LazyClient:
    """Stands in for an `MlflowClient`, and loads MLflow only when it is used.

    Lightning reads every logger's `experiment` at the start of each stage.
    """

    def __init__(self, uri: str) -> None:
        self._uri = uri

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        from lightmeter.loggers.mlflow.store import connect

        return getattr(connect(self._uri), name)
