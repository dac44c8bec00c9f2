"""Lightning callbacks that measure a run and write through `trainer.loggers`."""

from lightmeter.callbacks.monitor.monitor import MetricMonitor
from lightmeter.callbacks.run_keeper import RunKeeper

__all__ = ["MetricMonitor", "RunKeeper"]
