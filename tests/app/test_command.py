"""`lightmeter`, as typed."""

import ast
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from pytest import approx
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from tests import commands
from tests.commands import LIGHTMETER
from tests.loggers.support import accumulator, curve, history, runs_in

SMALL = ["trainer.max_epochs=1", "trainer.accelerator=cpu", "+trainer.limit_train_batches=2"]


def with_train(*overrides):
    return [LIGHTMETER, "train", *overrides]


def test_the_digits_demo_puts_the_same_points_in_both_trackers():
    output = commands.run(*with_train("experiment=digits", "trainer.max_epochs=2"))
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    (run,) = runs_in(client, "digits")
    folder = "logs/tensorboard/digits/version_0"
    assert run.info.status == "FINISHED"
    assert set(run.data.metrics) == set(accumulator(folder).PluginTagToContent("scalars"))
    keys = [f"{s}/{n}" for s in ("train", "val", "test") for n in ("loss", "digit/f1", "odd/f1")]
    for key in [*keys, "train/digit/f1_step", "best/val/digit/f1", "test/odd/tuned/f1"]:
        points = history(client, run.info.run_id, key)
        assert points
        assert curve(folder, key) == [(step, approx(value)) for step, value in points]
    assert run.data.metrics["test/digit/f1_ci_low"] < run.data.metrics["test/digit/f1"]
    assert "mlflow ui --backend-store-uri sqlite:///" in output
    assert "tensorboard --logdir" in output


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_sweep_is_one_parent_with_children_named_by_what_varied(launcher, store, client):
    name = uuid.uuid4().hex
    overrides = ["experiment=screening", "model.lr=0.1,1e-3", f"hydra/launcher={launcher}", *SMALL]
    overrides += [f"experiment_name=x{name}", "+db={password: hunter2hunter2, max_tokens: 7}"]
    overrides += ["+note=from ${oc.env:SITE}", "test=false"]
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    Path("tracked").write_text("before")
    subprocess.run([*git, "add", "tracked"], check=True)
    subprocess.run([*git, "commit", "-qm", "start"], check=True)
    Path("tracked").write_text("after")
    commands.run(*with_train("-m", *overrides), MLFLOW_TRACKING_URI=store, SITE="inner-value")

    runs = {run.info.run_name: run for run in runs_in(client, f"x{name}")}
    parent = runs.pop("sweep of model.lr")
    assert sorted(runs) == ["model.lr=0.001", "model.lr=0.1"]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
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

    events = accumulator(f"logs/tensorboard/x{name}/version_0")
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.EXPERIMENT_TAG]
    experiment = plugin_data_pb2.HParamsPluginData.FromString(content).experiment
    declared = experiment.metric_infos
    assert experiment.hparam_infos[0].name == "model/lr"
    assert {"best/val/savings", "test/recall"} <= {info.name.tag for info in declared}
    assert "hp_metric" not in events.PluginTagToContent("scalars")
    assert events.PluginTagToContent("custom_scalars")


def test_ddp_works_for_one_job_and_stops_a_sweep_at_once():
    ddp = ["experiment=screening", "logger=lightmeter/tensorboard", "trainer.devices=2", *SMALL]
    commands.run(*with_train(*ddp, "trainer.strategy=ddp"))
    assert curve("logs/tensorboard/screening/version_0", "test/support") == [(2, 114)]
    output = commands.run(*with_train("-m", "seed=1,2", *ddp, "trainer.strategy=ddp"), fails=True)
    assert "Use strategy=ddp_spawn" in output
    assert "#1" not in output


def test_a_sweep_works_under_ddp_spawn():
    spawn = ["experiment=screening", "trainer.strategy=ddp_spawn", "trainer.devices=2", *SMALL]
    output = commands.run(
        *with_train("-m", "seed=1,2", *spawn, "logger=lightmeter/tensorboard", "test=no")
    )
    assert output.count("the best by val/savings") == 2
    for run in ("version_0", "version_1"):
        assert curve(f"logs/tensorboard/screening/{run}", "val/support") == [(1, 114)]


def test_your_own_module_in_the_working_folder():
    Path("mine.py").write_text(
        "from tests.callbacks.toys import Echo, loader, rows\n"
        "class Model(Echo):\n"
        "    train_dataloader = test_dataloader = lambda self: loader(rows(20))\n"
    )
    mine = ["model._target_=mine.Model", "callbacks=lightmeter/multiclass", "~logger", *SMALL]
    assert "recall" in commands.run(*with_train(*mine))


@pytest.mark.parametrize("arguments", [["--help"], ["sync", "."]])
def test_help_and_sync_load_no_torch(arguments):
    code = f"""
import atexit, sys
from lightmeter.cli import main
atexit.register(lambda: print(sorted({{"torch", "lightning"}} & set(sys.modules))))
sys.argv = ["lightmeter", *{arguments}]
main()
"""
    assert ast.literal_eval(commands.run(sys.executable, "-c", code).splitlines()[-1]) == []
