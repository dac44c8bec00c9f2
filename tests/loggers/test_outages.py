"""A real server behind a proxy that fails in every way."""

import base64
import math
import os
import shlex
import time
from collections import Counter as Tally
from pathlib import Path

import pytest

from lightmeter.loggers.mlflow.records import now
from lightmeter.loggers.sync import sync
from tests.loggers.proxy import Reply
from tests.loggers.support import (
    Counter,
    eventually,
    history,
    is_alive,
    line,
    runs_in,
    senders_of,
    trainer,
)


def log_everything(logger, steps):
    """Returns the times between which the points were logged."""
    logger.log_hyperparams({"lr": 0.1})
    logger.set_tags({"team": "vision"})
    logger.log_file("some notes", "notes/a.txt")
    start = now()
    for step in steps:
        logger.log_metrics({"value": float(step)}, step)
    return start, now()


def assert_arrived_once(server, experiment, steps, times):
    (run,) = runs_in(server, experiment)
    points = server.get_metric_history(run.info.run_id, "value")
    assert sorted((point.step, point.value) for point in points) == line(steps)
    assert all(times[0] <= point.timestamp <= times[1] for point in points)
    assert run.data.params == {"lr": "0.1"}
    assert run.data.tags["team"] == "vision"
    notes = server.download_artifacts(run.info.run_id, "notes/a.txt", ".")
    assert Path(notes).read_text() == "some notes"
    assert run.info.status == "FINISHED"


def test_server_that_is_down_at_the_start(make_logger, proxy, server, experiment, caplog):
    proxy.stop()
    logger = make_logger(tracking_uri=proxy.uri)
    times = log_everything(logger, range(1500))
    eventually(lambda: "does not answer" in caplog.text)
    proxy.start()
    logger.finalize("success")
    assert_arrived_once(server, experiment, range(1500), times)


def test_server_that_goes_down_during_fit_and_returns(make_logger, proxy, server, caplog):
    logger = make_logger(tracking_uri=proxy.uri)

    class Interrupted(Counter):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                eventually(lambda: history(server, logger.run_id))
                proxy.stop()
            elif self.current_epoch == 1:
                eventually(lambda: "does not answer" in caplog.text)
                proxy.start()

    trainer(logger, epochs=3).fit(Interrupted())
    assert history(server, logger.run_id) == line(range(15))


@pytest.mark.parametrize("fault", [429, 500, "drop"])
def test_first_attempt_at_every_kind_of_write_fails(fault, make_logger, proxy, server, experiment):
    seen = Tally()

    def first_attempts(method, path, body):
        kind = (path, *(word in body for word in (b'"metrics"', b'"params"', b"FINISHED")))
        seen[kind] += 1
        return fault if seen[kind] == 1 and method != "GET" else None

    proxy.fault = first_attempts
    logger = make_logger(tracking_uri=proxy.uri)
    times = log_everything(logger, range(30))
    logger.finalize("success")
    assert_arrived_once(server, experiment, range(30), times)


@pytest.mark.parametrize("fault", ["down", "hang"])
def test_store_that_never_returns(fault, make_logger, proxy, server, experiment, caplog):
    if fault == "down":
        proxy.stop()
    proxy.fault = lambda *request: "hang"
    logger = make_logger(tracking_uri=proxy.uri, timeout=0.5, save_dir="my logs; here")
    times = log_everything(logger, range(20))
    logger.finalize("success")

    command = shlex.split(caplog.text.strip().splitlines()[-1])
    assert command == ["lightmeter", "sync", str(logger.journal_dir)]
    proxy.fault = lambda *request: None
    proxy.released.set()
    if fault == "down":
        proxy.start()
    assert sync(Path(command[2])) == 0
    assert_arrived_once(server, experiment, range(20), times)


def test_exit_ends_the_wait_and_the_sender(script, proxy):
    proxy.fault = lambda *request: "hang"
    code = f"""
from lightmeter.loggers import MLflowLogger
MLflowLogger(tracking_uri={proxy.uri!r}, timeout=1).log_metrics({{"value": 1.0}}, 0)
"""
    process = script(code, anew=True)
    (sender,) = eventually(lambda: senders_of(process.pid))
    _, errors = process.communicate(timeout=90)
    assert process.returncode == 0
    assert errors.count("lightmeter sync") == 1
    assert not is_alive(sender)


def test_training_makes_no_request_itself(make_logger, proxy):
    proxy.fault = lambda *request: "hang"
    fit = trainer(make_logger(tracking_uri=proxy.uri, timeout=0))
    fit.fit(Counter())
    assert fit.global_step == 10


def test_slow_store_is_waited_for_and_shows_progress(make_logger, proxy, server, capsys):
    proxy.fault = lambda method, path, body: time.sleep(0.5 * (b'"metrics"' in body))
    logger = make_logger(tracking_uri=proxy.uri, timeout=4)
    for step in range(8000):
        logger.log_metrics({"value": float(step)}, step)
    logger.finalize("success")
    assert "kB to go" in capsys.readouterr().err
    assert history(server, logger.run_id) == line(range(8000))


def test_bad_credentials_are_reported_at_once(make_logger, proxy, server, experiment, caplog):
    proxy.fault = lambda *request: Reply(401, b'{"message": "401 Unauthorized"}')
    logger = make_logger(tracking_uri=proxy.uri, timeout=1)
    times = log_everything(logger, range(5))
    eventually(lambda: "MLFLOW_TRACKING_TOKEN" in caplog.text)
    logger.finalize("success")
    assert sync(Path(), timeout=1) == 1
    proxy.fault = lambda *request: None
    assert sync(Path()) == 0
    assert_arrived_once(server, experiment, range(5), times)


@pytest.mark.parametrize("when", ["before", "during"])
def test_deleted_experiment(when, make_logger, proxy, server, experiment, caplog):
    experiment_id = server.create_experiment(experiment)
    logger = make_logger(tracking_uri=proxy.uri)
    if when == "during":
        assert logger.experiment_id == experiment_id
    server.delete_experiment(experiment_id)
    times = log_everything(logger, range(5))
    eventually(lambda: f"experiments restore --experiment-id {experiment_id}" in caplog.text)
    logger.finalize("success")
    server.restore_experiment(experiment_id)
    assert sync(Path()) == 0
    assert_arrived_once(server, experiment, range(5), times)


@pytest.mark.parametrize("status", [400, 413])
def test_rejected_item_blocks_no_other(status, make_logger, proxy, server, caplog):
    proxy.fault = lambda method, path, body: status if b"unwelcome" in body else None
    logger = make_logger(tracking_uri=proxy.uri)
    logger.log_hyperparams({"a": 1, "unwelcome": 2, "b": 3})
    logger.log_file("unwelcome", "bad.txt")
    for step in range(8):
        logger.log_metrics({"value": step, **({"unwelcome": 1} if step == 3 else {})}, step)
    logger.finalize("success")
    run = server.get_run(logger.run_id)
    assert history(server, logger.run_id) == line(range(8))
    assert (run.data.params, run.info.status) == ({"a": "1", "b": "3"}, "FINISHED")
    assert "'unwelcome' was not accepted" in caplog.text

    proxy.fault = lambda *request: None
    assert sync(Path()) == 0
    assert history(server, logger.run_id, "unwelcome") == [(3, 1)]
    assert server.get_run(logger.run_id).data.params["unwelcome"] == "2"
    assert [file.path for file in server.list_artifacts(logger.run_id)] == ["bad.txt"]


def test_broken_artifact_storage_holds_up_no_metric(make_logger, proxy, server, experiment):
    proxy.fault = lambda method, path, body: 500 if method == "PUT" else None
    logger = make_logger(tracking_uri=proxy.uri)
    times = log_everything(logger, range(5))
    assert history(server, logger.run_id) == line(range(5))
    proxy.fault = lambda *request: None
    logger.finalize("success")
    assert_arrived_once(server, experiment, range(5), times)


def test_awkward_text_and_numbers_reach_a_server(make_logger, proxy, server):
    logger = make_logger(tracking_uri=proxy.uri)
    params = {f"p{index}": "語" * 6000 for index in range(70)}
    logger.log_hyperparams(params | {"odd": "a\0b\ud800"})
    logger.log_metrics({"nan": float("nan"), "inf": float("inf"), "精度@1": 1.0}, 0)
    logger.finalize("success")
    data = server.get_run(logger.run_id).data
    assert data.params == params | {"odd": r"a\x00b\ud800"}
    assert math.isnan(data.metrics.pop("nan"))
    assert data.metrics.pop("inf") > 1e308
    assert [key[:7] for key in data.metrics] == ["精度_at_1"]


def test_password_in_the_uri_is_used_and_never_written(make_logger, proxy, caplog, monkeypatch):
    uri = proxy.uri.replace("//", "//user:hunter2@")
    proxy.fault = lambda *request: 403
    logger = make_logger(tracking_uri=uri, timeout=1)
    trainer(logger).fit(Counter())
    assert logger.tracking_uri == proxy.uri
    assert "lightmeter sync" in caplog.text
    assert "hunter2" not in caplog.text
    assert not [f for f in Path().rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]

    proxy.fault = lambda *request: None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert sync(Path()) == 0
    expected = f"Basic {base64.b64encode(b'user:hunter2').decode()}"
    assert {headers["Authorization"] for _, headers in proxy.requests} == {expected}


def test_each_job_has_its_own_credentials_and_no_telemetry(make_logger, proxy, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("DO_NOT_TRACK", "true")  # so that a failure sends nothing either
    for token in ("first-token", "second-token"):
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
        proxy.requests.clear()
        logger = make_logger(tracking_uri=proxy.uri)
        logger.log_metrics({"value": 1.0}, 0)
        logger.finalize("success")
        assert {headers["Authorization"] for _, headers in proxy.requests} == {f"Bearer {token}"}
        environments = [sender.environ() for sender in senders_of(os.getpid())]
        (used,) = [env for env in environments if env.get("MLFLOW_TRACKING_TOKEN") == token]
        assert used["MLFLOW_DISABLE_TELEMETRY"] == "true"
