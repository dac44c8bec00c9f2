"""Lightning callbacks that measure a run and write through `trainer.loggers`."""

from lightmeter.callbacks.best import BestMetrics
from lightmeter.callbacks.monitor.monitor import MetricMonitor
from lightmeter.callbacks.recorder.recorder import RunRecorder
from lightmeter.callbacks.run_keeper import RunKeeper
from lightmeter.callbacks.thresholds import ThresholdTuner

__all__ = ["BestMetrics", "MetricMonitor", "RunKeeper", "RunRecorder", "ThresholdTuner"]
