"""`MLflowLogger` as a replacement for Lightning's."""

import inspect
import math
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import loggers as stock
from lightning.pytorch.utilities import rank_zero_only
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric

from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.mlflow.keys import folder_name, mlflow_key, param_key
from tests.loggers.support import Counter, curve, history, line, runs_in, trainer

KEYS = st.text() | st.text("ab/.@_ ", max_size=6) | st.text("a/.語", min_size=230, max_size=300)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(MLflowLogger, stock.MLFlowLogger), (TensorBoardLogger, stock.TensorBoardLogger)],
)
def test_takes_lightnings_arguments_in_their_order(ours, theirs):
    expected = [name for name in inspect.signature(theirs).parameters if name != "kwargs"]
    own = list(inspect.signature(ours).parameters)
    assert set(own) >= set(expected)
    # Lightning 2.5 alone has this one, in the middle of the others.
    expected = [name for name in expected if name != "checkpoint_path_prefix"]
    assert own[: len(expected)] == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLflowLogger(tracking_url="x"), "Did you mean 'tracking_uri'"),
        (lambda: TensorBoardLogger(flush_sec=1), "Did you mean 'flush_secs'"),
        (lambda: MLflowLogger(log_model="best"), "Choose from: true, false, all"),
        (lambda: MLflowLogger(tracking_uri="localhost:5000"), "http://localhost:5000"),
        (lambda: MLflowLogger(save_dir="s3://bucket"), "local folder"),
        (lambda: MLflowLogger().log_file("", "../outside"), "must be relative"),
    ],
)
def test_bad_input_names_its_cure(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_defaults_fill_both_trackers_alike_from_an_awkward_folder(monkeypatch):
    folder = Path("50% of ü's runs").resolve()
    folder.mkdir()
    monkeypatch.chdir(folder)
    mlflow, board = MLflowLogger(), TensorBoardLogger()
    monkeypatch.chdir("..")
    fit = trainer([mlflow, board])
    fit.fit(Counter())
    fit.test(Counter(), verbose=False)

    assert (folder / "mlflow.db").is_file()
    client = MlflowClient(mlflow.tracking_uri)
    (run,) = runs_in(client, "lightning_logs")
    assert (run.info.run_id, run.info.status) == (mlflow.run_id, "FINISHED")
    for key in ("value", "val/score", "test/score"):
        assert history(client, mlflow.run_id, key) == curve(board.log_dir, key) != []


def test_default_store_is_where_a_hydra_app_was_started(script):
    process = script("""
import os, sys, hydra
from lightmeter.loggers import MLflowLogger
sys.argv = ["app.py", "hydra.job.chdir=true", "hydra.run.dir=job"]
__file__ = os.path.abspath("app.py")
@hydra.main(version_base="1.3")
def app(config):
    print(os.path.basename(os.getcwd()), MLflowLogger().tracking_uri)
app()
""")
    shown, errors = process.communicate()
    assert shown == f"job sqlite:///{Path.cwd()}/mlflow.db\n", errors


def test_training_loads_no_mlflow_and_sending_loads_no_torch(script):
    training = script("""
import sys
from lightmeter.loggers import MLflowLogger
from tests.loggers.support import Counter, trainer
trainer(MLflowLogger(offline=True)).fit(Counter())
print("mlflow" in sys.modules)
""")
    code = """
import sys
import lightmeter.loggers.sync, lightmeter.loggers.mlflow.sender, lightmeter.loggers.mlflow.delivery
print("torch" in sys.modules or "lightning" in sys.modules)
"""
    sending = script(code, anew=True)
    assert training.communicate()[0] == sending.communicate()[0] == "False\n"


def test_eight_jobs_on_a_new_database(script):
    """Each job has a sender of its own; forking spares them eight imports of torch."""
    process = script("""
import multiprocessing
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
def job(number):
    start.wait()
    for logger in (MLflowLogger("sweep"), TensorBoardLogger()):
        logger.log_metrics({"value": number}, 0)
        logger.finalize("success")
context = multiprocessing.get_context("fork")
start = context.Barrier(8)
for number in range(8):
    context.Process(target=job, args=[number]).start()
""")
    assert process.communicate(timeout=300) == ("", "")
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    assert sorted(found.name for found in client.search_experiments()) == ["Default", "sweep"]
    assert sorted(run.data.metrics["value"] for run in runs_in(client, "sweep")) == [*range(8)]
    boards = Path("logs/lightning_logs").iterdir()
    assert sorted(curve(folder) for folder in boards) == [[(0, number)] for number in range(8)]


def test_jobs_in_one_process_share_nothing(make_logger, client):
    tags = {"team": "vision"}
    loggers = [make_logger(tags=tags, run_name=f"job {number}") for number in range(3)]
    for number, logger in enumerate(loggers):
        logger.log_metrics({"value": number}, number)
    for number, logger in enumerate(loggers):
        logger.finalize("success")
        assert history(client, logger.run_id) == line([number])
        assert client.get_run(logger.run_id).info.run_name == f"job {number}"
    assert tags == {"team": "vision"}


@given(KEYS, st.integers(2, 4))
def test_any_key_gets_a_name_of_its_own_that_mlflow_accepts(key, revision):
    name, revised = mlflow_key(key), param_key(key, revision)
    for accepted in (name, revised):
        _validate_metric(accepted, 1.0, 0, 0)
    assert revised not in (name, mlflow_key(revised))
    assert name == key or mlflow_key(name) != name
    assert Path("root", folder_name(key)).resolve().parent == Path("root").resolve()


def test_keys_stay_apart_and_values_are_kept(make_logger, client):
    logger = make_logger()
    keys = ["p@1", "p1", "p#1", "val/точность", "x" * 400, "x" * 401, "../up", ""]
    logger.log_metrics({key: float(index) for index, key in enumerate(keys)}, 0)
    logger.log_metrics({"nan": math.nan, "low": -math.inf}, 0)
    with pytest.warns(UserWarning, match="'text' was not logged"):
        logger.log_metrics({"text": "a", "t": torch.tensor(2), "n": np.float32(3)}, np.int64(4))
    logger.finalize("success")
    stored = client.get_run(logger.run_id).data.metrics
    assert [stored[mlflow_key(key)] for key in keys] == [*range(len(keys))]
    assert {"p_at_1__42f30109c5", "p1", "val/точность"} <= stored.keys()
    assert math.isnan(stored["nan"])
    assert stored["low"] < -1e308
    assert (history(client, logger.run_id, "t"), stored["n"]) == ([(4, 2)], 3)


def test_params_keep_their_length_and_every_value(make_logger, client):
    logger = make_logger()
    logger.log_hyperparams(Namespace(lr=0.1, text="x" * 7000, net={"layers": [{"width": 8}]}))
    logger.log_hyperparams({"lr": 0.2, "text": "x" * 7000})
    logger.log_hyperparams({"lr": 0.2})
    logger.finalize("success")
    assert client.get_run(logger.run_id).data.params == {
        "lr": "0.1",
        param_key("lr", 2): "0.2",
        "text": "x" * 6000,
        "net/layers/0/width": "8",
    }


def test_options_reach_the_store(make_logger, client):
    options = {"prefix": "a", "artifact_location": "kept", "synchronous": True}
    logger = make_logger(tags={"team": 1}, **options)
    run_id = logger.run_id
    logger.log_metrics({"value": 3.0}, 3)
    assert history(logger.experiment, run_id, "a-value") == line([3])
    assert client.get_run(run_id).data.tags["team"] == "1"
    Path("plots/roc").mkdir(parents=True)
    Path("plots/roc/0.txt").write_text("curve")
    logger.log_artifact("plots", "report")
    assert Path("kept", run_id, "artifacts/report/plots/roc/0.txt").read_text() == "curve"
    logger.finalize("success")


def test_run_id_joins_an_existing_run(make_logger, client, experiment):
    run_id = client.create_run(client.create_experiment(experiment)).info.run_id
    trainer(logger := make_logger(run_id=run_id, experiment_name="ignored")).fit(Counter())
    assert (logger.version, history(client, run_id)) == (run_id, line(range(10)))
    assert client.get_experiment_by_name("ignored") is None


def test_unknown_run_id_is_reported(make_logger, caplog):
    logger = make_logger(run_id="0" * 32, timeout=1)
    logger.log_metrics({"value": 1.0}, 0)
    logger.finalize("success")
    assert "Check tracking_uri, experiment_name and run_id" in caplog.text


def test_pickled_logger_goes_on_with_the_run(make_logger, client):
    logger = make_logger()
    logger.log_metrics({"value": 0.0}, 0)
    copy = pickle.loads(pickle.dumps(logger))
    logger.finalize("success")
    copy.log_metrics({"value": 1.0}, 1)
    copy.finalize("success")
    assert history(client, logger.run_id) == line([0, 1])


def test_other_ranks_write_nothing(make_logger, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    for logger in (make_logger(), TensorBoardLogger()):
        logger.log_hyperparams({"lr": 1})
        logger.log_metrics({"value": 1.0}, 0)
        logger.save()
        logger.finalize("failed")
        assert logger.version is not None
    assert list(Path().iterdir()) == []


def test_flags_that_arrive_as_text(make_logger, client, experiment):
    logger = make_logger(offline="false", log_model="All", timeout="1e1")
    logger.log_metrics({"value": 1.0}, 0)
    logger.finalize("success")
    assert len(runs_in(client, experiment)) == 1
