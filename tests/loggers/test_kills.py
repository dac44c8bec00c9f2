"""Processes that die, and disks that refuse."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from lightmeter.loggers import TensorBoardLogger
from lightmeter.loggers.run_folder import RunFolder
from lightmeter.loggers.sync import sync
from tests.loggers.proxy import free_port
from tests.loggers.support import (
    Counter,
    curve,
    eventually,
    history,
    is_alive,
    line,
    runs_in,
    senders_of,
    trainer,
)

BOARD = "logs/lightning_logs/version_0"


@pytest.fixture
def preamble(store, client, experiment):
    return f"""
import itertools, os, resource, signal, time
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from tests.loggers.support import Counter, trainer
loggers = [MLflowLogger({experiment!r}, tracking_uri={store!r}), TensorBoardLogger()]
"""


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_signal_gives_killed_and_loses_no_point(name, script, preamble, client, experiment):
    process = script(f"""{preamble}
signal.signal(signal.SIGINT, signal.default_int_handler)
class Waiting(Counter):
    def fail(self):
        print(flush=True)
        while not self.trainer.received_sigterm:
            time.sleep(0.01)
trainer(loggers, callbacks=[]).fit(Waiting(fail_at=7, workers=1))
""")
    process.stdout.readline()
    (sender,) = senders_of(process.pid)
    if name == "SIGTERM":  # a scheduler signals every process of the job
        eventually(lambda: runs_in(client, experiment))
        sender.terminate()
    process.send_signal(getattr(signal, name))
    process.communicate(timeout=90)

    eventually(lambda: not is_alive(sender))
    (run,) = runs_in(client, experiment)
    assert run.info.status == "KILLED"
    steps = range(8 if name == "SIGTERM" else 7)  # Lightning lets the batch finish
    assert history(client, run.info.run_id) == curve(BOARD) == line(steps)


def test_forked_worker_does_not_keep_a_killed_writer_alive(script):
    process = script(
        """
import os, pathlib, sys
from lightmeter.loggers.run_folder import RunFolder
folder = RunFolder(pathlib.Path("run"))
folder.claim()
if os.fork() == 0:
    print(flush=True)
sys.stdin.read()
""",
        anew=True,
        stdin=subprocess.PIPE,
    )
    process.stdout.readline()
    assert RunFolder(Path("run")).has_writer()
    process.kill()
    process.wait()
    assert not RunFolder(Path("run")).has_writer()
    process.communicate()


def test_exception_gives_failed(make_logger, client):
    with pytest.raises(RuntimeError):
        trainer(logger := make_logger()).fit(Counter(fail_at=3))
    assert client.get_run(logger.run_id).info.status == "FAILED"
    assert history(client, logger.run_id) == line(range(3))


def test_killed_sender_is_replaced_during_the_run(make_logger, client):
    logger = make_logger()
    run_id = logger.run_id
    for sender in senders_of(os.getpid()):
        sender.kill()
    logger.log_metrics({"value": 0.0}, 0)
    assert eventually(lambda: history(client, run_id)) == line([0])
    logger.finalize("success")


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIGHTMETER_TEST_SEEDS", 1))))
def test_writer_and_senders_killed_at_random_moments(seed, script, preamble, client, experiment):
    pause = random.Random(seed).uniform
    process = script(f"""{preamble}
for step in itertools.count():
    for logger in loggers:
        logger.log_metrics({{"value": step}}, step)
    print(step, flush=True)
    time.sleep(0.002)
""")
    (sender,) = eventually(lambda: senders_of(process.pid))
    eventually(lambda: runs_in(client, experiment))
    time.sleep(pause(0, 1))
    sender.kill()
    (sender,) = eventually(lambda: [s for s in senders_of(process.pid) if s != sender])
    time.sleep(pause(0, 3))
    process.kill()
    time.sleep(pause(0, 0.5))
    if is_alive(sender):
        sender.kill()
    logged = len(process.communicate()[0].split())

    interrupted = script("from lightmeter.loggers.sync import sync; sync('.')", anew=True)
    time.sleep(pause(1, 3))
    family = psutil.Process(interrupted.pid)
    for member in [*family.children(), family]:
        member.kill()
    assert sync(Path()) == 0

    (run,) = runs_in(client, experiment)
    assert run.info.status == "KILLED"
    for points in (history(client, run.info.run_id), curve(BOARD)):
        assert points in (line(range(logged)), line(range(logged + 1)))


def test_sender_of_a_killed_trainer_gives_up_on_a_dead_store(script):
    process = script(f"""
import os
from lightmeter.loggers import MLflowLogger
logger = MLflowLogger(tracking_uri="http://127.0.0.1:{free_port()}", timeout=1)
logger.log_metrics({{"value": 1.0}}, 0)
os.kill(os.getpid(), 9)
""")
    _, errors = process.communicate(timeout=90)  # returns once the sender, too, has closed stderr
    assert "lightmeter sync" in errors


def test_full_disk_gives_one_message_and_catches_up(script, preamble, client, experiment):
    process = script(f"""{preamble}
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
_, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for step in range(100):
    if step in (1, 90):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1001 if step == 1 else unlimited, unlimited))
    for logger in loggers:
        logger.log_metrics({{"value": step}}, step)
raise ValueError
""")
    _, errors = process.communicate(timeout=90)
    assert errors.count("MLflowLogger cannot write") == 1
    assert errors.count("TensorBoardLogger cannot write") == 1
    (run,) = runs_in(client, experiment)
    assert history(client, run.info.run_id) == curve(BOARD) == line(range(100))
    assert run.info.status == "FAILED"  # without any call of `finalize`


def test_unwritable_folder_does_not_end_training(make_logger, client, caplog):
    Path("blocked").touch()  # root may write anywhere, but not below a file
    loggers = [make_logger(save_dir="blocked/mlflow"), TensorBoardLogger("blocked/board")]
    fit = trainer(loggers)
    fit.fit(Counter())
    assert fit.global_step == 10
    assert caplog.text.count("cannot write under") == 2

    Path("blocked").unlink()
    for logger in loggers:
        logger.finalize("success")
    assert history(client, loggers[0].run_id) == curve(loggers[1].log_dir) == line(range(10))
