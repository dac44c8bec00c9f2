"""Lightning callbacks that measure a run and write through `trainer.loggers`.

Each loads on first use, so the monitor alone imports nothing that only the others need.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightmeter.callbacks.best import BestMetrics
    from lightmeter.callbacks.best_model import BestModel
    from lightmeter.callbacks.health.health import HealthMonitor
    from lightmeter.callbacks.monitor.monitor import MetricMonitor
    from lightmeter.callbacks.recorder.recorder import RunRecorder
    from lightmeter.callbacks.report.report import MetricReport
    from lightmeter.callbacks.run_keeper import RunKeeper
    from lightmeter.callbacks.thresholds import ThresholdTuner

__all__ = [
    "BestMetrics",
    "BestModel",
    "HealthMonitor",
    "MetricMonitor",
    "MetricReport",
    "RunKeeper",
    "RunRecorder",
    "ThresholdTuner",
]

_MODULES = {
    "BestMetrics": "best",
    "BestModel": "best_model",
    "HealthMonitor": "health.health",
    "MetricMonitor": "monitor.monitor",
    "MetricReport": "report.report",
    "RunKeeper": "run_keeper",
    "RunRecorder": "recorder.recorder",
    "ThresholdTuner": "thresholds",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {__all__}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
