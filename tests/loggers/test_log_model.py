"""Checkpoints among a run's artifacts."""

import functools
import os
from argparse import Namespace
from collections import Counter as Tally
from collections import deque
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

from lightmeter.loggers import variables
from lightmeter.loggers.mlflow.checkpoint_secrets import copy_without_secrets
from tests.loggers.support import Counter, trainer

SECRET = "dummy7value9of4a2secret"


class Configured(Counter):
    def __init__(self, setting):
        super().__init__()
        self.save_hyperparameters()


@dataclass(frozen=True, slots=True)
class Login:
    password: str
    port: int = 5


class Pair(NamedTuple):
    uri: str
    weight: float


class Account(NamedTuple):
    user: str
    password: str


def uploaded(client, logger):
    """Every file of the run, by its path."""
    folder = Path(client.download_artifacts(logger.run_id, "", os.getcwd() + "/got"))
    return {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}


def steps_of(files):
    checkpoints = {name: file for name, file in files.items() if name.endswith(".ckpt")}
    return {name: torch.load(file)["global_step"] for name, file in checkpoints.items()}


@pytest.fixture(autouse=True)
def downloads(in_own_folder):
    Path("got").mkdir()


@pytest.mark.parametrize(("log_model", "steps"), [(False, []), (True, [10]), ("all", [5, 10])])
def test_which_are_uploaded(log_model, steps, make_logger, client):
    logger = make_logger(log_model=log_model)
    trainer(logger, callbacks=[ModelCheckpoint(filename="{step}")]).fit(Counter())
    files = uploaded(client, logger)
    assert steps_of(files) == {f"step={step}/step={step}.ckpt": step for step in steps}
    for name in (f"step={step}" for step in steps):
        assert f"original_filename: {name}.ckpt" in files[f"{name}/metadata.yaml"].read_text()


def test_one_base_name_in_several_folders(make_logger, client):
    """A key's slash makes a folder, and here every epoch has the same value."""
    best = ModelCheckpoint("a", "{step}-{val/flat:.0f}", save_top_k=-1)
    first = ModelCheckpoint("b/best", "model", monitor="val/score", mode="min")
    last = ModelCheckpoint("c/best", "model", monitor="val/score", mode="max")
    logger = make_logger(log_model=True)
    trainer(logger, callbacks=[best, first, last]).fit(Counter())
    assert steps_of(uploaded(client, logger)) == {
        "step=5-val/flat=0/flat=0.ckpt": 5,
        "step=10-val/flat=0/flat=0.ckpt": 10,
        "best/model/model.ckpt": 5,
        "model/model.ckpt": 10,
    }


def test_remote_checkpoint(make_logger, client):
    logger = make_logger(log_model=True)
    trainer(logger, callbacks=[ModelCheckpoint(f"memory://{logger.version}", "m")]).fit(Counter())
    assert steps_of(uploaded(client, logger)) == {"m/m.ckpt": 10}


def test_checkpoint_that_is_a_folder(make_logger, client):
    callback = ModelCheckpoint("ckpt")
    callback.best_model_path = os.path.abspath("ckpt/sharded.ckpt")
    Path(callback.best_model_path, "rank").mkdir(parents=True)
    torch.save({"hyper_parameters": {"api_key": SECRET}}, "ckpt/sharded.ckpt/meta.pt")
    Path("ckpt/sharded.ckpt/rank/0.distcp").write_text("weights")
    logger = make_logger(log_model="all")
    logger.after_save_checkpoint(callback)
    logger.finalize("success")
    files = uploaded(client, logger)
    assert files["sharded/sharded.ckpt/rank/0.distcp"].read_text() == "weights"
    assert SECRET.encode() not in files["sharded/sharded.ckpt/meta.pt"].read_bytes()


def test_server_that_proxies_its_artifacts(make_logger, proxy, server):
    logger, content = make_logger(tracking_uri=proxy.uri, log_model=True), os.urandom(5 * 2**20)
    logger.log_file(content, "größere files/part 1.bin")
    model = Configured({"api_key": SECRET, "lr": 0.1})
    trainer(logger, callbacks=[checkpointer := ModelCheckpoint(filename="m")]).fit(model)
    assert server.get_run(logger.run_id).info.artifact_uri.startswith("mlflow-artifacts:")
    files = uploaded(server, logger)
    assert files["größere files/part 1.bin"].read_bytes() == content
    assert not any(SECRET.encode() in body for body in proxy.stored)
    loaded = Configured.load_from_checkpoint(files["m/m.ckpt"])
    assert loaded.hparams.setting == {"api_key": "<redacted>", "lr": 0.1}
    assert loaded.weight == model.weight != 0
    assert SECRET.encode() in Path(checkpointer.best_model_path).read_bytes()


def copied(checkpoint):
    torch.save(checkpoint, "source")
    copy_without_secrets(Path("source"), Path("copy"))
    return torch.load("copy", weights_only=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda secret: {"db": {"password": secret}, "id2label": {0: "cat"}, "size": (1, 2)},
        lambda secret: {"args": Namespace(hf_token=secret, lr=0.1, out=Path("out"))},
        lambda secret: {"logins": [Login(secret)], "api_key": secret.encode()},
        lambda secret: {
            "credentials": {"token": secret, "until": date(2030, 1, 2), "at": Path("a")}
        },
        lambda secret: {"pad_token": np.int64(3), "queue": deque([{"password": secret}])},
        lambda secret: {"login": Account("me", secret), "counts": Tally(secret=3, the=9)},
        lambda secret: OmegaConf.create({"api_key": secret, "at": Path("a"), "text": r"\${b}"}),
        lambda secret: {"source": Pair(f"postgresql://user:{secret}@db/x", 0.5)},
        lambda secret: OmegaConf.create({"api_key": secret, "names": {1: "a"}, "lr": 0.1}),
        lambda secret: {
            "model": OmegaConf.create({"api_key": secret, "m": {"a": "${b}"}, "b": 1}).m
        },
    ],
)
def test_only_the_secret_changes(make):
    got = copied({"hyper_parameters": make(SECRET)})["hyper_parameters"]
    assert (got, type(got)) == (make("<redacted>"), type(make("")))
    assert SECRET.encode() not in Path("copy").read_bytes()


@pytest.mark.parametrize("secret", [SECRET, "short", 123456])
def test_secret_in_a_partial(secret):
    got = copied({"hyper_parameters": {"client": functools.partial(dict, password=secret, n=5)}})
    hidden = "<redacted>" if isinstance(secret, str) else 0
    assert got["hyper_parameters"]["client"]() == {"password": hidden, "n": 5}


def test_checkpoint_without_secrets_is_copied_as_it_is():
    vocabulary = {f"word{index}": index for index in range(5000)} | {"password": 5000}
    hparams = {"vocabulary": vocabulary, "net": torch.nn.Linear(2, 2), "nan": float("nan")}
    nodes = [{"classes": ["pass", "fail"], "unk_token": "@@UNKNOWN@@"} for _ in range(40)]
    for node in (*nodes, hparams):
        node["near"] = list(nodes)
    copied({"hyper_parameters": hparams})
    assert Path("copy").read_bytes() == Path("source").read_bytes()


def test_secret_is_taken_out_wherever_it_stands_and_is_named(caplog):
    weights = {"weight": torch.arange(5.0)}
    hparams = {"some_password": SECRET, "db": {"password": "weight"}}
    got = copied({"state_dict": weights, "note": f"by {SECRET}", "hyper_parameters": hparams})
    assert got["note"] == "by <redacted>"
    assert torch.load("copy", mmap=True)["state_dict"]["weight"].tolist() == [0, 1, 2, 3, 4]
    assert "some_password" in caplog.text


class Checked:
    def __init__(self):
        self.api_key = SECRET

    def __setstate__(self, state):
        assert state["api_key"].isalnum()
        vars(self).update(state)


def test_copy_that_would_not_load_is_not_uploaded(make_logger, client, caplog):
    logger = make_logger(log_model=True)
    trainer(logger, callbacks=[ModelCheckpoint()]).fit(Configured([Checked()]))
    assert uploaded(client, logger) == {}
    assert "without api_key, which" in caplog.text


def test_variable_in_the_checkpoints_own_path_is_kept(monkeypatch):
    monkeypatch.setattr(variables, "_values", {"JOB": "baseline_v2"})
    Path("runs/baseline_v2").mkdir(parents=True)
    best = os.path.abspath("runs/baseline_v2/best.ckpt")
    got = copied({"best": best, "hyper_parameters": {"job": "baseline_v2"}})
    assert got == {"best": best, "hyper_parameters": {"job": "$JOB"}}


def test_module_that_holds_its_trainer(make_logger, client, caplog):
    fit = trainer(logger := make_logger(log_model=True), callbacks=[ModelCheckpoint("c", "m")])
    fit.fit(Configured(SimpleNamespace(loggers=[logger])))
    assert uploaded(client, logger)["m/m.ckpt"].read_bytes() == Path("c/m.ckpt").read_bytes()
