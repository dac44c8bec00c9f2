"""The journal, and sending it by hand."""

import json
import os
import shutil
import struct
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightmeter.loggers.mlflow import journal, records
from lightmeter.loggers.mlflow.delivery import Delivery
from lightmeter.loggers.mlflow.progress import Goal, Request
from lightmeter.loggers.mlflow.store import connect
from lightmeter.loggers.sync import sync
from tests.loggers.proxy import free_port
from tests.loggers.support import history, line, runs_in, senders_of

VERSION_1 = Path(__file__).parent / "journal_v1"
RECEIPT_1 = Path(__file__).parent / "receipt_v1"


def write(logger, steps):
    for step in steps:
        logger.log_metrics({"value": step}, step)
    return logger


def finish(delivery):
    """In this process, where a test's patches hold."""
    ended = threading.Event()
    delivery.take(Request(Goal.FINISH, lambda done=False, **news: done and ended.set()))
    assert ended.wait(90)


@given(st.dictionaries(st.text(), st.floats()), st.integers(-(2**63), 2**63 - 1))
def test_metrics_survive_the_journal_bit_for_bit(values, step):
    encoded = records.encode_metrics("", values, step)
    assert encoded.count(b"\n") == 1
    points = records.decode(encoded)["points"]
    assert [(key, struct.pack("d", value), at) for key, value, _, at in points] == [
        (key, struct.pack("d", value), step) for key, value in values.items()
    ]


def test_offline_run_is_sent_once_however_often_sync_runs(make_logger, client, experiment):
    senders = senders_of(os.getpid())
    logger = write(make_logger(offline=True), range(2500))
    logger.finalize("success")
    assert logger.run_id is None
    assert senders_of(os.getpid()) == senders
    assert runs_in(client, experiment) == []

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(sync, [Path()] * 3)) == [0, 0, 0]
    assert sync(Path()) == 0
    (run,) = runs_in(client, experiment)
    assert history(client, run.info.run_id) == line(range(2500))
    assert sum(file.stat().st_size for file in logger.journal_dir.iterdir()) < 2000


def test_sync_beside_a_live_job(make_logger, client, experiment):
    logger = write(make_logger(), range(5))
    assert sync(Path()) == 0
    assert client.get_run(logger.run_id).info.status == "RUNNING"
    write(logger, range(5, 10)).finalize("success")
    (run,) = runs_in(client, experiment)
    assert (history(client, run.info.run_id), run.info.status) == (line(range(10)), "FINISHED")


def test_sync_to_another_store(make_logger, store, client, experiment):
    write(make_logger(tracking_uri=None, offline=True), range(3)).finalize("success")
    assert sync(Path(), store) == 0
    (run,) = runs_in(client, experiment)
    assert history(client, run.info.run_id) == line(range(3))
    assert not Path("mlflow.db").exists()


def test_own_store_gets_everything_after_a_sync_elsewhere(make_logger, client, experiment):
    logger = write(make_logger(offline=True), range(3))
    logger.log_file("some notes", "notes.txt")
    logger.finalize("success")
    other = connect(elsewhere := f"sqlite:///{Path.cwd()}/other.db")
    assert sync(Path(), elsewhere) == sync(Path()) == 0
    for each in (other, client):
        (run,) = runs_in(each, experiment)
        assert history(each, run.info.run_id) == line(range(3))
        assert [file.path for file in each.list_artifacts(run.info.run_id)] == ["notes.txt"]
    assert not list(logger.journal_dir.glob("*.jsonl"))


@pytest.mark.parametrize(
    "damage",
    [b"[]", b"5", b'{"kind": "metrics", "time": 1}', b'{"kind": "tags", "time": 1, "pairs": [5]}'],
)
def test_line_of_json_that_is_no_record(damage, make_logger, client, experiment):
    logger = write(make_logger(offline=True), range(3))
    logger.finalize("success")
    (segment,) = logger.journal_dir.glob("*.jsonl")
    segment.write_bytes(damage + b"\n" + segment.read_bytes())
    assert sync(Path()) == 0
    assert history(client, runs_in(client, experiment)[0].info.run_id) == line(range(3))


def test_version_1_receipt_keeps_its_place_and_what_it_set_aside(store, client, experiment):
    """Its store had taken all but one point, one param and one file."""
    folder = Path(shutil.copytree(RECEIPT_1, "old"))
    run_id = client.create_run(client.create_experiment(experiment)).info.run_id
    (stored,) = folder.glob("receipt-*.json")
    receipt = json.loads(stored.read_bytes()) | {"run_id": run_id}
    journal.Journal(folder)._receipt_path(store).write_text(json.dumps(receipt))
    assert sync(folder, store) == 0
    data = client.get_run(run_id).data
    assert (data.metrics, data.params) == ({"unwelcome": 0.25}, {"unwelcome": "2"})
    assert history(client, run_id, "unwelcome") == [(1, 0.25)]
    assert [file.path for file in client.list_artifacts(run_id)] == ["unwelcome.txt"]


def test_damaged_lines_cost_only_themselves(make_logger, client, experiment, caplog):
    logger = write(make_logger(offline=True), range(5))
    logger.finalize("success")
    (segment,) = logger.journal_dir.glob("*.jsonl")
    lines = segment.read_bytes().splitlines(keepends=True)[:-1]  # less the status
    lines[-1] = lines[-1][:30]
    lines[-4] = b"\0" * 20 + b"\n"
    segment.write_bytes(b"".join(lines))
    write(logger, [5])._close(None)

    assert sync(Path()) == 0
    (run,) = runs_in(client, experiment)
    assert (history(client, run.info.run_id), run.info.status) == (line([0, 2, 3, 5]), "KILLED")
    assert "damaged line" in caplog.text


def test_version_1_journal_still_opens(store, client):
    shutil.copytree(VERSION_1, "old")
    assert sync(Path("old"), store) == 0
    (run,) = runs_in(client, "version 1")
    assert history(client, run.info.run_id, "loss") == [(0, 0.5), (1, 0.25)]
    assert (run.info.run_name, run.info.status) == ("kept", "FINISHED")
    assert (run.data.params, run.data.tags["team"]) == ({"lr": "0.1"}, "vision")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["notes.txt"]


def test_newer_journal_is_left_alone(store, capsys):
    shutil.copytree(VERSION_1, "new")
    Path("new", journal.HEADER).write_text(json.dumps({"version": 2}))
    assert sync(Path("new"), store) == 1
    assert "Upgrade lightmeter" in capsys.readouterr().err
    assert list(Path("new").glob("*.jsonl"))


def test_folder_without_journals_is_an_error(capsys):
    assert sync(Path("missing")) == 2
    assert "save_dir" in capsys.readouterr().err


def test_only_the_newest_delivered_journals_stay(make_logger, store, monkeypatch):
    monkeypatch.setattr(journal, "DELIVERED_JOURNALS_KEPT", 2)
    unsent, *delivered = loggers = [write(make_logger(offline=True), [0]) for _ in range(5)]
    for logger in loggers:
        logger.finalize("success")
    for logger in delivered:
        finish(Delivery(journal.Journal(logger.journal_dir), store))
    kept = {logger.journal_dir for logger in [unsent, *delivered[-2:]]}
    assert set(unsent.journal_dir.parent.iterdir()) == kept


def test_memory_is_flat_through_an_outage_of_a_million_points(make_logger):
    logger = make_logger(tracking_uri=f"http://127.0.0.1:{free_port()}", timeout=0)
    values = {f"key{index}": 0.5 for index in range(20)}
    logger.log_metrics(values, 0)
    logger.finalize("success")  # by now the sender has loaded MLflow and met the outage

    def senders_memory():
        return sum(sender.memory_info().rss for sender in senders_of(os.getpid()))

    before = senders_memory()
    tracemalloc.start()
    for step in range(50_000):
        logger.log_metrics(values, step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    logger.finalize("success")
    assert peak < 2**20
    assert senders_memory() - before < 8 * 2**20
    assert sum(file.stat().st_size for file in logger.journal_dir.iterdir()) > 16 * 10**6
