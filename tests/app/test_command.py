"""`lightmeter`, as typed."""

import ast
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from pytest import approx
from tensorboard.plugins.hparams import metadata

from tests import commands
from tests.commands import LIGHTMETER
from tests.loggers.support import accumulator, curve, history, runs_in

SMALL = ["trainer.max_epochs=1", "trainer.accelerator=cpu", "+trainer.limit_train_batches=2"]


def train(*overrides, **options):
    return commands.run_warm(LIGHTMETER, "train", *overrides, **options)


def test_the_digits_demo_puts_the_same_points_in_both_trackers():
    output = commands.run(LIGHTMETER, "train", "experiment=digits", "trainer.max_epochs=2")
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    (run,) = runs_in(client, "digits")
    folder = f"logs/tensorboard/digits/{run.info.run_name}"
    assert run.info.status == "FINISHED"
    assert set(run.data.metrics) == set(accumulator(folder).PluginTagToContent("scalars"))
    health = ("grad_norm", "weight_norm", "lr", "step_s", "rows_per_s", "data_wait", "memory_mb")
    assert len([key for key in run.data.metrics if not key.startswith(("health/", *health))]) <= 90
    assert "best/val/odd/tuned/threshold" in run.data.metrics
    assert not [key for key in run.data.params if key.startswith(("callbacks/", "logger/"))]
    keys = [f"{s}/{n}" for s in ("train", "val", "test") for n in ("loss", "digit/f1", "odd/f1")]
    for key in [*keys, "train/digit/f1_step", "best/val/digit/f1", "test/odd/tuned/f1"]:
        points = history(client, run.info.run_id, key)
        assert points
        assert curve(folder, key) == [(step, approx(value)) for step, value in points]
    assert run.data.metrics["test/digit/f1_ci_low"] < run.data.metrics["test/digit/f1"]
    assert "mlflow ui --backend-store-uri sqlite:///" in output
    assert "tensorboard --logdir" in output
    before_the_table = output.partition(" metric ")[0].split("\n")
    progress = ("Epoch 1/1", "Testing", "train/loss_step: ", "val/digit/accuracy: ")
    progress += ("Sending to MLflow",)  # on a busy machine
    assert [
        line for line in before_the_table if line.strip() and not line.strip().startswith(progress)
    ] == []
    assert not re.search(r"INFO|Warning|\.py:\d|v_num", output)
    (log,) = Path("outputs").rglob("*.log")
    assert log.read_text("utf-8").count("GPU available") == 1


def test_a_parallel_sweep_is_one_parent_with_children_named_by_what_varied(store, client):
    name = uuid.uuid4().hex
    overrides = ["experiment=screening", "model.lr=0.1,1e-3", "hydra/launcher=joblib", *SMALL]
    overrides += [f"experiment_name=x{name}", "+db={password: hunter2hunter2, max_tokens: 7}"]
    overrides += ["+note=from ${oc.env:SITE}", "test=false"]
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    Path("tracked").write_text("before")
    subprocess.run([*git, "add", "tracked"], check=True)
    subprocess.run([*git, "commit", "-qm", "start"], check=True)
    Path("tracked").write_text("after")
    train("-m", *overrides, MLFLOW_TRACKING_URI=store, SITE="inner-value")

    runs = {run.info.run_name: run for run in runs_in(client, f"x{name}")}
    parent = runs.pop("sweep of model.lr")
    assert sorted(runs) == ["model.lr=0.001", "model.lr=0.1"]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert (parent.info.status, parent.data.params["model/lr"]) == ("FINISHED", "0.1")
    run = runs["model.lr=0.1"]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert (run.data.tags["mlflow.source.git.commit"], run.data.tags["git.dirty"]) == (
        commit,
        "true",
    )
    assert (run.data.params["model/lr"], run.data.params["db/max_tokens"]) == ("0.1", "7")
    config = Path(client.download_artifacts(run.info.run_id, "config.yaml")).read_text()
    assert yaml.safe_load(config)["model"]["matrix"]["defaults"]["late_treatment"] == 20
    assert yaml.safe_load(config)["note"] == "from $SITE"
    written = b"".join(path.read_bytes() for path in Path("logs").rglob("*") if path.is_file())
    for secret in ("hunter2", "inner-value"):
        assert secret not in f"{run.data}{config}{written}"

    events = accumulator(f"logs/tensorboard/x{name}/model.lr=0.1")
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["model/lr"].number_value
        == 0.1
    )
    assert "hp_metric" not in events.PluginTagToContent("scalars")
    assert events.PluginTagToContent("custom_scalars")


def test_ddp_works_for_one_job_and_stops_a_sweep_at_once():
    ddp = ["experiment=screening", "logger=lightmeter/tensorboard", "trainer.devices=2", *SMALL]
    train(*ddp, "trainer.strategy=ddp")
    (folder,) = Path("logs/tensorboard/screening").iterdir()
    assert curve(folder, "test/support") == [(2, 114)]
    output = train("-m", "seed=1,2", *ddp, "trainer.strategy=ddp", fails=True)
    assert "Use strategy=ddp_spawn" in output
    assert "#1" not in output


def test_a_sweep_works_under_ddp_spawn():
    spawn = ["experiment=screening", "trainer.strategy=ddp_spawn", "trainer.devices=2", *SMALL]
    output = train("-m", "seed=range(1,2)", *spawn, "logger=lightmeter/tensorboard", "test=no")
    assert "the best by val/savings" in output
    assert curve("logs/tensorboard/screening/seed=1", "val/support") == [(1, 114)]


def test_your_own_module_in_the_working_folder():
    Path("mine.py").write_text(
        "from tests.callbacks.toys import Echo, loader, rows\n"
        "import logging, warnings\n"
        "class Model(Echo):\n"
        "    def on_fit_start(self):\n"
        "        warnings.warn('my ' + 'warning')  # The source line is shown too.\n"
        "        logging.getLogger('lightning.pytorch').info('my news')\n"
        "    train_dataloader = test_dataloader = lambda self: loader(rows(20))\n"
    )
    mine = ["model._target_=mine.Model", "callbacks=lightmeter/multiclass", "~logger", *SMALL]
    output = commands.run(LIGHTMETER, "train", *mine)  # Hydra sets up logging before Lightning.
    assert "recall" in output
    assert (output.count("my warning"), output.count("my news")) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("--info -h -- experiment=digits", "digits"),
        ("experiment=digits --run --hel", "digits"),
        ("-mh experiment=digits model.lr=0.001,0.01", "lightmeter"),
    ],
)
def test_help_shows_the_usage_and_a_config(arguments, name):
    output = commands.run(commands.LIGHTMETER, "train", *arguments.split())
    assert output.startswith("lightmeter train: fit")
    assert f"\nexperiment_name: {name}\n" in output


@pytest.mark.parametrize("arguments", [["train", "--help"], ["sync", "."]])
def test_help_and_sync_load_no_torch(arguments):
    code = f"""
import atexit, sys
from lightmeter.cli import main
atexit.register(lambda: print(sorted({{"torch", "lightning"}} & set(sys.modules))))
sys.argv = ["lightmeter", *{arguments}]
main()
"""
    assert ast.literal_eval(commands.run(sys.executable, "-c", code).splitlines()[-1]) == []
