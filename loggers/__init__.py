"""Lightning loggers for MLflow and TensorBoard that cost little and lose nothing.

The loggers load on first use, so the sender and `lightmeter sync` import no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lightmeter.loggers.redaction import redact, redact_text

if TYPE_CHECKING:
    from lightmeter.loggers.mlflow.logger import MLflowLogger
    from lightmeter.loggers.tensorboard.logger import TensorBoardLogger

__all__ = ["MLflowLogger", "TensorBoardLogger", "redact", "redact_text"]

_PACKAGES = {"MLflowLogger": "mlflow", "TensorBoardLogger": "tensorboard"}


def __getattr__(name: str) -> object:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {__all__}")
    return getattr(import_module(f"{__name__}.{_PACKAGES[name]}.logger"), name)
