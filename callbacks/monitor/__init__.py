"""`MetricMonitor` and its parts."""
