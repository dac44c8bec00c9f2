"""Code that was written for Lightning's loggers, and for MLflow's own ways."""

import copy
import json
import os
from pathlib import Path

import mlflow
import pytest
import pytorch_lightning
from lightning.pytorch import loggers as stock
from lightning.pytorch.callbacks import LambdaCallback
from matplotlib.figure import Figure

from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from lightmeter.loggers.mlflow import environment
from lightmeter.loggers.sync import sync
from tests.loggers.support import Counter, curve, history, line, runs_in, trainer


@pytest.mark.parametrize("package", [stock, pytorch_lightning.loggers])
def test_ours_are_instances_of_lightnings(package):
    assert isinstance(MLflowLogger(), package.MLFlowLogger)
    assert isinstance(TensorBoardLogger(), package.TensorBoardLogger)


@pytest.mark.parametrize("offline", [False, True])
def test_figure_logged_through_the_client(offline, make_logger, client, experiment):
    logger = make_logger(offline=offline)
    assert isinstance(logger.experiment, mlflow.MlflowClient)
    logger.experiment.log_figure(logger.run_id, Figure(), "figures/a.png")
    logger.experiment.log_text(run_id=logger.run_id, text="words", artifact_file="figures/b.txt")
    logger.experiment.log_metric(logger.run_id, "value", 3.0, step=3)
    logger.finalize("success")
    assert sync(Path()) == 0
    run_id = runs_in(client, experiment)[0].info.run_id
    files = client.list_artifacts(run_id, "figures")
    assert [file.path for file in files] == ["figures/a.png", "figures/b.txt"]
    assert history(client, run_id) == line([3])


def test_copies_of_an_unused_trainer_have_runs_of_their_own(make_logger, client, experiment):
    template = trainer([make_logger(), TensorBoardLogger()], epochs=1, callbacks=[])
    for offset in (0, 100):
        (fold := copy.deepcopy(template)).fit(Counter(offset))
        assert history(client, fold.loggers[0].run_id) == line(range(5), offset)
        assert curve(fold.loggers[1].log_dir) == line(range(5), offset)
    assert len(runs_in(client, experiment)) == 2


def test_fluent_calls_reach_the_run(make_logger, client):
    logger = make_logger()
    with mlflow.start_run(run_id=logger.run_id):
        mlflow.log_param("from", "fluent")
    logger.finalize("success")
    assert client.get_run(logger.run_id).data.params == {"from": "fluent"}
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_context_tags_are_mlflows_also_without_loading_it(script):
    Path("train.py").write_text("""
import json, sys
from lightmeter.loggers.mlflow.environment import context_tags
ours = context_tags()
assert "mlflow" not in sys.modules
from mlflow.tracking.context.registry import resolve_tags
print(json.dumps([ours, resolve_tags()]))
""")
    process = script("""
import subprocess, sys
git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
    subprocess.run([*git, *command], check=True)
subprocess.run([sys.executable, "train.py"], check=True)
""")
    ours, theirs = json.loads(process.communicate()[0])
    del theirs["mlflow.user"]  # which the run is created with
    assert ours.items() >= theirs.items() >= {"mlflow.source.name": "train.py"}.items()
    assert "mlflow.source.git.commit" in ours


def test_context_tags_reach_the_run_and_yield_to_the_users(make_logger, client):
    logger = make_logger(tags={"mlflow.source.name": "mine"})
    tags = client.get_run(logger.run_id).data.tags
    assert (tags["mlflow.source.type"], tags["mlflow.source.name"]) == ("LOCAL", "mine")
    logger.finalize("success")


def test_run_from_the_environment_serves_one_logger(make_logger, client, experiment, monkeypatch):
    run_id = client.create_run(client.create_experiment(experiment)).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    unused, first, second = (make_logger() for _ in range(3))
    for step, logger in enumerate([first, second, make_logger()]):
        logger.log_metrics({"value": step}, step)
        logger.finalize("success")
    assert history(client, run_id) == line([0])
    assert len(runs_in(client, experiment)) == 3
    assert unused.identity["run_id"] is None


def test_run_of_another_store_is_not_taken(make_logger, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    assert make_logger().identity["run_id"] is None


def test_experiment_from_the_environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "chosen")
    assert (MLflowLogger().name, MLflowLogger("given").name) == ("chosen", "given")


def test_journal_remembers_its_workspace(make_logger, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-a")
    logger = make_logger(tracking_uri=proxy.uri, offline=True)
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-b")
    proxy.fault = lambda *request: 503
    sync(Path(), timeout=0)
    assert {headers["X-MLFLOW-WORKSPACE"] for _, headers in proxy.requests} == {"team-a"}


def test_sender_gets_the_credentials_of_a_databricks_notebook(monkeypatch):
    from mlflow.legacy_databricks_cli.configure import provider
    from mlflow.utils import databricks_utils

    class InProcess(provider.DatabricksConfigProvider):
        def get_config(self):
            return provider.DatabricksConfig.from_token("https://host.invalid", "made-up")

    monkeypatch.setattr(databricks_utils, "_dynamic_token_config_provider", InProcess())
    variables = environment.for_sender("databricks", None)
    assert variables["DATABRICKS_HOST"] == "https://host.invalid"
    assert variables["DATABRICKS_TOKEN"] == "made-up"


def test_file_stores_refusal_keeps_its_cure(caplog):
    logger = MLflowLogger(tracking_uri="file:store")
    logger.log_metrics({"value": 0}, 0)
    logger.finalize("success")
    assert logger.run_id or "MLFLOW_ALLOW_FILE_STORE" in caplog.text  # Older releases allow it.


def test_tables_join_the_users_own(make_logger, client):
    logger = make_logger()
    client.set_tag(logger.run_id, "mlflow.loggedArtifacts", '[{"path": "a", "type": "table"}]')
    for _ in range(2):
        logger.list_tables(["b"])
    logger.finalize("success")
    listed = json.loads(client.get_run(logger.run_id).data.tags["mlflow.loggedArtifacts"])
    assert [table["path"] for table in listed] == ["a", "b"]


def test_private_names_that_users_set_and_override(make_logger, client, experiment):
    class Own(MLflowLogger):
        def _scan_and_log_checkpoints(self, checkpoint_callback):
            self.log_file("", "mine")

    run_id = client.create_run(client.create_experiment(experiment)).info.run_id
    logger, board = Own(tracking_uri=client.tracking_uri, log_model=True), TensorBoardLogger()
    logger._run_id, logger._prefix, logger._mlflow_client = run_id, "fold", client
    board._version = "fold"
    trainer([logger, board]).fit(Counter())
    assert logger.experiment is client
    assert history(client, run_id, "fold-value") == curve("logs/lightning_logs/fold") != []
    assert [file.path for file in client.list_artifacts(run_id)] == ["mine"]


def test_later_stage_keeps_a_changed_tag_and_what_was_logged_reads_back(make_logger):
    fit = trainer(logger := make_logger(tags={"stage": "new"}))
    fit.fit(Counter())
    logger.set_tags({"stage": "trained"})
    assert logger.experiment.get_run(logger.run_id).data.tags["stage"] == "trained"
    fit.test(Counter(), verbose=False)
    assert logger.experiment.get_run(logger.run_id).data.tags["stage"] == "trained"


@pytest.mark.parametrize("options", [{"version": "named"}, {"sub_dir": "inner"}])
def test_callback_writes_into_the_log_dir_before_the_first_point(options):
    def write(trainer, *_, **__):
        Path(trainer.logger.log_dir, "notes.txt").touch()

    logger = TensorBoardLogger(**options)
    trainer(logger, callbacks=[LambdaCallback(setup=write)]).fit(Counter())
    assert {"notes.txt", "hparams.yaml"} <= {*os.listdir(logger.log_dir)}
