"""The policy of delivery, against a real server that only half works."""

import json
import math
import os
import random
import signal
import time
from collections import Counter as Tally
from pathlib import Path

import psutil
import pytest

from lightmeter.loggers.mlflow.records import now
from lightmeter.loggers.mlflow.sweeps.ranking import Trial
from lightmeter.loggers.sync import sync
from tests.loggers.proxy import Reply, free_port
from tests.loggers.support import eventually, history, line, runs_in, senders_of

STATUSES = [200, 202, 204, 302, 400, 401, 403, 404, 408, 409, 413, 429, 500, 502, 503, 504]
BODIES = [
    b"<html>Please log in</html>",
    b'{"message": "no"}',
    b'{"error_code": "INTERNAL_ERROR", "message": "no"}',
    b'{"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "no"}',
    b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "QueuePool limit reached"}',
    b'{"error_code": "RESOURCE_ALREADY_EXISTS"',
    b"\xff\xfe",
]


def any_fault(chance):
    """One of all that a request can meet. Only an error of the gateway may follow a write."""
    status, body = chance.choice(STATUSES), chance.choice(BODIES)
    match chance.choice(["reply", "reply", "late reply", "drop", "delay"]):
        case "reply":
            return Reply(status, body)
        case "late reply":
            return Reply(chance.choice([500, 502, 504]), body, is_relayed=True)
        case "drop":
            return "drop"
    return time.sleep(chance.uniform(0, 0.3))


def stored_points(proxy):
    """How often the server took each point: its database would hide a repetition."""
    batches = [json.loads(body) for body in proxy.stored if b'"metrics"' in body]
    return Tally((each["key"], each["step"]) for batch in batches for each in batch["metrics"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIGHTMETER_TEST_SEEDS", 3))))
def test_every_acceptable_item_arrives_once(seed, make_logger, proxy, server, experiment):
    chance = random.Random(seed)
    rate, refusal = chance.uniform(0.1, 0.35), Reply(chance.choice([400, 413, 500]), BODIES[1])

    def fault(method, path, body):
        if b"unwelcome" in body or b"-7.5" in body:
            return refusal
        return any_fault(chance) if chance.random() < rate else None

    proxy.fault = fault
    script, steps = random.Random(-seed), range(600)
    logger = make_logger(tracking_uri=proxy.uri, timeout=5)
    logger.log_hyperparams({"lr": 0.1, "unwelcome": 1})
    logger.log_file("unwelcome", "bad.txt")
    poisoned, marks = script.choice(steps), sorted(script.sample(steps, 4))
    for step in steps:
        values = {"value": step, "odd": math.nan if step % 50 == 0 else 1.0}
        logger.log_metrics(values | {"some": -7.5 if step == poisoned else 2.0}, step)
        if step % 100 == 0:
            logger.log_metrics({"unwelcome": 1.0}, step)
        if step in marks:
            logger.set_tags({"mark": step})
            logger.log_file(str(step), "latest.txt")
            time.sleep(script.uniform(0, 0.3))
    acceptable = {(key, step) for key in ("value", "odd", "some") for step in steps}
    acceptable.remove(("some", poisoned))
    eventually(lambda: stored_points(proxy).keys() >= acceptable)  # while the writer lives
    logger.finalize("success")

    assert stored_points(proxy) == Tally(acceptable)
    (run,) = runs_in(server, experiment)
    run_id = run.info.run_id
    assert history(server, run_id) == line(steps)
    assert (run.data.params, run.data.tags["mark"]) == ({"lr": "0.1"}, str(marks[-1]))
    assert Path(server.download_artifacts(run_id, "latest.txt", ".")).read_text() == str(marks[-1])
    assert run.info.status == "FINISHED"

    proxy.fault = lambda *request: None
    assert sync(Path()) == 0
    refused = {("some", poisoned), *(("unwelcome", step) for step in steps[::100])}
    assert stored_points(proxy) == Tally(acceptable | refused)
    assert [file.path for file in server.list_artifacts(run_id)] == ["bad.txt", "latest.txt"]


@pytest.mark.parametrize("reply", [Reply(200, BODIES[1]), Reply(404, BODIES[3])])
def test_false_answer_to_a_question(reply, make_logger, proxy, server, experiment):
    """It must neither hide the run that was just made, nor send its files astray."""
    asked = Tally()

    def fault(method, path, body):
        asked[endpoint := path.partition("?")[0]] += 1
        if endpoint.endswith("runs/create") and asked[endpoint] == 1:
            return "drop"
        return reply if method == "GET" and asked[endpoint] % 2 == 0 else None

    proxy.fault = fault
    server.create_experiment(experiment)
    logger = make_logger(tracking_uri=proxy.uri)
    for name in "abc":
        logger.log_file(name, name)
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    (run,) = runs_in(server, experiment)
    assert [file.path for file in server.list_artifacts(run.info.run_id)] == [*"abc"]


def test_key_that_is_always_refused_costs_few_requests(make_logger, proxy, server, caplog):
    proxy.fault = lambda method, path, body: Reply(400, BODIES[1]) if b"key15" in body else None
    logger = make_logger(tracking_uri=proxy.uri)
    for step in range(100):
        logger.log_metrics({f"key{index}": step for index in range(16)}, step)
    logger.finalize("success")
    assert len(stored_points(proxy)) == 1500
    assert sum("log-batch" in path for path, _ in proxy.requests) < 60
    assert "All but 100 of the items arrived. 'key15' was not accepted" in caplog.text


def test_many_refused_keys_on_a_distant_store_hold_up_no_other(make_logger, proxy, server, caplog):
    def fault(method, path, body):
        time.sleep(0.03)
        return Reply(400, BODIES[1]) if b"extra" in body else None

    proxy.fault = fault
    logger = make_logger(tracking_uri=proxy.uri, timeout=3)
    for step in range(20):
        logger.log_metrics({"value": step} | {f"extra{n}": 0 for n in range(150)}, step)
    logger.finalize("success")
    assert history(server, logger.run_id) == line(range(20))
    assert server.get_run(logger.run_id).info.status == "FINISHED"
    assert "All but 3000 of the items arrived. 'extra" in caplog.text
    assert not any("get-history" in path for path, _ in proxy.requests)
    proxy.fault = lambda *request: None
    assert sync(Path()) == 0
    assert len(stored_points(proxy)) == 20 * 151


def test_rate_limit_without_a_burst_only_slows_delivery(make_logger, proxy, server):
    admitted = [0.0]

    def fault(method, path, body):
        if time.monotonic() < admitted[-1] + 0.1:
            return 429
        return admitted.append(time.monotonic())

    proxy.fault = fault
    logger = make_logger(tracking_uri=proxy.uri)
    logger.log_file("a", "a.txt")
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    assert history(server, logger.run_id) == line([0])
    assert Path(server.download_artifacts(logger.run_id, "a.txt", ".")).read_text() == "a"


def test_token_that_is_renewed_during_a_stage(make_logger, proxy, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "old")
    logger = make_logger(tracking_uri=proxy.uri)
    run_id = logger.run_id
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "new")
    proxy.fault = lambda *_: 401 if "old" in proxy.requests[-1][1]["Authorization"] else None
    logger.log_metrics({"value": 0}, 0)
    eventually(lambda: history(server, run_id))
    logger.finalize("success")
    assert server.get_run(run_id).info.status == "FINISHED"


@pytest.mark.parametrize("status", ["RUNNING", "FINISHED"])
def test_dead_writers_journal_leaves_a_later_status(status, script, store, client, experiment):
    run_id = client.create_run(client.create_experiment(experiment)).info.run_id
    script(f"""
import os
from lightmeter.loggers import MLflowLogger
MLflowLogger(tracking_uri={store!r}, run_id={run_id!r}, offline=True).log_metrics({{"value": 0}}, 0)
os._exit(9)
""").communicate()
    client.log_metric(run_id, "value", 1, timestamp=now() + 60_000 * (status == "RUNNING"), step=1)
    if status == "FINISHED":
        client.set_terminated(run_id)
    assert sync(Path()) == 0
    assert (history(client, run_id), client.get_run(run_id).info.status) == (line([0, 1]), status)


@pytest.mark.parametrize(("ended_in", "ending"), [(-60_000, "KILLED"), (120_000, "FINISHED")])
def test_earlier_ending_gives_way(ended_in, ending, make_logger, proxy, server, experiment):
    """The writer's RUNNING never arrived, or the ending has the time of a clock that is ahead."""
    run_id = server.create_run(server.create_experiment(experiment)).info.run_id
    server.set_terminated(run_id, "FAILED", now() + ended_in)
    proxy.fault = lambda method, path, body: 400 if b"RUNNING" in body else None
    logger = make_logger(tracking_uri=proxy.uri, run_id=run_id, offline=True)
    logger.log_metrics({"value": 0}, 0)
    server.log_metric(run_id, "direct", 1)
    logger._running = ending != "KILLED"  # so that closing writes no status
    logger._close(None)
    assert sync(Path()) == 0
    assert server.get_run(run_id).info.status == ending


def test_delivery_goes_on_after_a_spell_of_404(make_logger, proxy, server, caplog):
    logger = make_logger(tracking_uri=proxy.uri)
    run_id = logger.run_id
    proxy.fault = lambda *request: 404
    logger.log_metrics({"value": 0}, 0)
    eventually(lambda: "404" in caplog.text)
    proxy.fault = lambda *request: None
    logger.log_metrics({"value": 1}, 1)
    eventually(lambda: history(server, run_id) == line([0, 1]))
    logger.finalize("success")


@pytest.mark.parametrize("place", [None, "blocked/artifacts", "unknown://bucket"])
def test_upload_that_never_works_ends_no_later_than_the_timeout(
    place, make_logger, proxy, server, caplog
):
    Path("blocked").touch()
    proxy.fault = lambda method, path, body: 500 if method == "PUT" else None
    logger = make_logger(tracking_uri=proxy.uri, artifact_location=place, timeout=1)
    logger.log_file(b"\0" * 200_000, "model.bin")
    logger.log_metrics({"value": 0}, 0)
    run_id = logger.run_id
    logger.finalize("success")
    assert history(server, run_id) == line([0])
    assert server.get_run(run_id).info.status == "FINISHED"
    assert "'model.bin' was not accepted" in caplog.text
    assert "lightmeter sync" in caplog.text


def test_uploads_that_hang_hold_up_nothing_else(make_logger, proxy, server, caplog):
    proxy.fault = lambda method, path, body: "hang" if "stuck" in path else None
    logger = make_logger(tracking_uri=proxy.uri, timeout=5)
    run_id = logger.run_id
    for number in range(4):
        logger.log_file("a", f"stuck{number}.txt")
    logger.log_file("a", "free.txt")
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    assert history(server, run_id) == line([0])
    assert [file.path for file in server.list_artifacts(run_id)] == ["free.txt"]
    assert "'stuck0.txt' got no reply" in caplog.text


def test_store_that_ignores_filters_gets_runs_of_its_own(make_logger, proxy, server, experiment):
    def like_gitlab(path, body):
        if not path.endswith("runs/search"):
            return body
        return json.dumps(json.loads(body) | {"filter": "", "max_results": 2}).encode()

    proxy.edit = like_gitlab
    experiment_id = server.create_experiment(experiment)
    first = make_logger(tracking_uri=proxy.uri)
    first.join_parent("sweep", "a sweep", 0, Trial())
    first.log_metrics({"value": 0}, 0)
    first.finalize("success")
    others = [server.create_run(experiment_id).info.run_id for _ in range(3)]
    second = make_logger(tracking_uri=proxy.uri)
    second.join_parent("sweep", "a sweep", 0, Trial())
    second.log_metrics({"value": 1}, 1)
    second.finalize("success")

    assert [history(server, each.run_id) for each in (first, second)] == [line([0]), line([1])]
    assert [server.get_run(other).info.status for other in others] == ["RUNNING"] * 3
    runs = runs_in(server, experiment)
    (parent,) = {run.data.tags.get("mlflow.parentRunId") for run in runs} - {None}
    assert (len(runs), server.get_run(parent).info.run_name) == (6, "a sweep")


def test_sender_ignores_stray_output_and_the_working_directory(make_logger, client, monkeypatch):
    Path("sitecustomize.py").write_text("print('{a banner', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("queue.py").write_text("raise ImportError('It is not Python\\'s.')")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "for a sender of its own")
    logger = make_logger()
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    assert history(client, logger.run_id) == line([0])


def test_sender_outlives_ctrl_c_and_is_replaced_if_killed(make_logger, client):
    logger = make_logger()
    run_id = logger.run_id
    senders = senders_of(os.getpid())
    for step, number in enumerate([signal.SIGINT, signal.SIGKILL]):
        assert senders_of(os.getpid()) == senders
        for sender in senders:
            sender.send_signal(number)
        logger.log_metrics({"value": step}, step)
        eventually(lambda step=step: len(history(client, run_id)) > step)
    logger.finalize("success")


def test_new_job_delivers_what_killed_jobs_left(script, make_logger, proxy, server, experiment):
    proxy.fault = lambda *request: 503
    job = script(f"""
import time
from lightmeter.loggers import MLflowLogger
loggers = [
    MLflowLogger({experiment!r}, name, {proxy.uri!r} + end, offline=name == "offline")
    for name, end in [("killed", ""), ("offline", ""), ("elsewhere", "/other")]
]
for logger in loggers:
    logger.log_metrics({{"value": 0}}, 0)
print(flush=True)
time.sleep(90)
""")
    job.stdout.readline()
    for process in [psutil.Process(job.pid), *senders_of(job.pid)]:
        process.kill()
    job.communicate()
    proxy.fault = lambda *request: None

    logger = make_logger(tracking_uri=proxy.uri, run_name="new")
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    runs = runs_in(server, experiment)
    assert [(run.info.run_name, run.info.status) for run in runs] == [
        ("killed", "KILLED"),
        ("new", "FINISHED"),
    ]
    assert history(server, runs[0].info.run_id) == line([0])


def test_full_disk_loses_nothing_while_the_server_works(script, proxy, server, experiment):
    job = script(f"""
import resource, signal
from lightmeter.loggers import MLflowLogger
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (3001, 3001))
logger = MLflowLogger({experiment!r}, tracking_uri={proxy.uri!r})
for step in range(1500):
    logger.log_metrics({{"value": step}}, step)
logger.finalize("success")
""")
    _, errors = job.communicate(timeout=90)
    (run,) = runs_in(server, experiment)
    assert (history(server, run.info.run_id), run.info.status) == (line(range(1500)), "FINISHED")
    assert "cannot write under" in errors
    assert "lightmeter sync" not in errors


def test_full_disk_in_an_outage_does_not_claim_that_all_is_safe(script):
    job = script(f"""
import resource, signal
from lightmeter.loggers import MLflowLogger
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (3001, 3001))
logger = MLflowLogger(tracking_uri="http://127.0.0.1:{free_port()}", timeout=0)
for step in range(100):
    logger.log_metrics({{"value": step}}, step)
""")
    _, errors = job.communicate(timeout=90)
    assert "only in memory" in errors
    assert "is safe" not in errors
