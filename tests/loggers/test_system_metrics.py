"""MLflow's collectors, by way of the journal."""

import time
import uuid

import psutil
import pytest

from lightmeter.loggers import MLflowLogger
from tests.loggers.support import history


def collectors():
    children = [each for each in psutil.Process().children() if each.status() != "zombie"]
    return [each for each in children if "lightmeter.loggers.mlflow.system" in each.cmdline()]


def test_points_reach_the_store_and_the_collector_ends_with_the_run(store, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "True")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.1")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_NODE_ID", "a")
    logger = MLflowLogger(uuid.uuid4().hex, tracking_uri=store, prefix="mine")
    logger.log_metrics({"x": 1}, 0)
    key, deadline = "system/a/system_memory_usage_megabytes", time.monotonic() + 60
    # On a busy machine, two samples may come within one period, and share a step.
    while len(by_step := dict(history(client, logger.run_id, key))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert len(collectors()) == 1
    logger.finalize("success")
    assert collectors() == []
    used = by_step[min(by_step)]
    assert used == pytest.approx(psutil.virtual_memory().used / 1e6, rel=0.5)
    assert "system/a/cpu_utilization_percentage" in client.get_run(logger.run_id).data.metrics


@pytest.mark.parametrize(
    ("option", "variable", "count"), [(True, "", 1), ("no", "true", 0), (None, "", 0)]
)
def test_the_option_beats_the_variable(monkeypatch, option, variable, count):
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", variable)
    logger = MLflowLogger(offline=True, log_system_metrics=option)
    logger.log_metrics({"x": 1}, 0)
    assert len(collectors()) == count
    logger.finalize("success")


def test_a_wrong_interval_is_named_at_once(monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "5s")
    with pytest.raises(ValueError, match="SAMPLING_INTERVAL must be a number"):
        MLflowLogger(log_system_metrics=True)
