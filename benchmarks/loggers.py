"""The loggers beside Lightning's own, and the sender beside MLflow's bulk upload."""

import contextlib
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning.pytorch import loggers as stock
from mlflow.entities import Metric

from benchmarks.harness import Comparison, race
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.mlflow.store import connect
from lightmeter.loggers.sync import sync

VALUES = {f"train/head_{index}/metric_step": random.Random(index).random() for index in range(20)}


def comparisons(
    calls: int = 50, backlog_steps: int = 1500, rounds: int = 5
) -> Iterator[Comparison]:
    """The cost of one `log_metrics` call of 20 values, and the time to deliver a backlog."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield _mlflow_call(folder, calls, rounds)
        yield _tensorboard_call(folder, calls, rounds)
        yield _delivery(folder, backlog_steps, rounds)


def _mlflow_call(folder: Path, calls: int, rounds: int) -> Comparison:
    # A store each, so that the sender's locks do not slow the peer down.
    ours = MLflowLogger(tracking_uri=f"sqlite:///{folder}/ours.db", save_dir=folder)
    peer = stock.MLFlowLogger("Default", tracking_uri=f"sqlite:///{folder}/peer.db")
    assert ours.run_id and peer.run_id  # both stores exist, and the sender is at work
    times = _race_calls(ours, peer, calls, rounds)
    return Comparison("MLflow log_metrics, 20 values", *times, "MLFlowLogger on SQLite", 200)


def _tensorboard_call(folder: Path, calls: int, rounds: int) -> Comparison:
    ours, peer = TensorBoardLogger(folder, "ours"), stock.TensorBoardLogger(folder, "peer")
    times = _race_calls(ours, peer, calls, rounds)
    return Comparison("TensorBoard log_metrics, 20 values", *times, "TensorBoardLogger", 5)


def _race_calls(
    ours: stock.Logger, peer: stock.Logger, calls: int, rounds: int
) -> tuple[float, float]:
    def calling(logger: stock.Logger) -> Callable[[], None]:
        steps = itertools.count()

        def run() -> None:
            for step in itertools.islice(steps, calls):
                logger.log_metrics(VALUES, step)

        return run

    seconds = race({"ours": calling(ours), "peer": calling(peer)}, rounds)
    ours.finalize("success")
    peer.finalize("success")
    return seconds["ours"] / calls, seconds["peer"] / calls


def _delivery(folder: Path, steps: int, rounds: int) -> Comparison:
    uri = f"sqlite:///{folder}/ours.db"
    client = connect(uri)
    experiment_id = client.create_experiment("bulk")
    backlogs = [folder / f"backlog_{number}" for number in range(rounds + 1)]
    for backlog in backlogs:
        logger = MLflowLogger("bulk", tracking_uri=uri, save_dir=backlog, offline=True)
        for step in range(steps):
            logger.log_metrics(VALUES, step)
        logger.finalize("success")
    now = int(time.time() * 1000)
    points = [
        Metric(key, value, now, step) for step in range(steps) for key, value in VALUES.items()
    ]

    def send() -> None:
        with contextlib.redirect_stdout(None):
            assert sync(backlogs.pop()) == 0

    def send_in_bulk() -> None:
        client.log_batch(client.create_run(experiment_id).info.run_id, metrics=points)

    seconds = race({"ours": send, "peer": send_in_bulk}, rounds)
    workload = f"Delivering {len(points):,} points to SQLite"
    return Comparison(workload, seconds["ours"], seconds["peer"], "MLflow log_batch", 0.8)
