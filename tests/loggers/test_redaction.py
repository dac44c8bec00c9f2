"""Secrets stay out, and their harmless namesakes stay in."""

from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from lightmeter.callbacks import RunRecorder
from lightmeter.loggers import TensorBoardLogger, redact, variables
from lightmeter.loggers.mlflow.uris import without_secrets
from lightmeter.loggers.sync import sync

SECRET = "dummy7value9of4a2secret"
SECRET_NAMES = """password db_password PGPASSWORD passwd token hf_token accessToken use_auth_token
api_key apiKey API-KEY wandb_key client_secret aws_secret_access_key private_key credentials
Authorization neptune_key key""".split()  # noqa: SIM905


@dataclass
class Login:
    password: str


class Client:
    def __repr__(self):
        return f"Client(region='north', api_key='{SECRET}')"


@given(st.sampled_from(SECRET_NAMES), st.lists(st.sampled_from(["model", "max", 0]), max_size=3))
def test_secret_is_hidden_at_any_depth(name, parents):
    config = {name: SECRET}
    for parent in parents:
        config = [config] if parent == 0 else {parent: config}
    assert str(redact(config)) == str(config).replace(SECRET, "<redacted>")


@pytest.mark.parametrize(
    "config",
    [
        {"api": {"key": "short"}, "password": 1234},
        {"uri": "postgresql://user:sh/or@t@db.invalid/runs"},
        {"uri": "https://host.invalid/data?x=1&access_token=short&y=2"},
        {"uri": f"https://{SECRET}@host.invalid/repo"},
        {"overrides": ["+db.password=short"], "argv": ["--token", "short"]},
        {"headers": {"Authorization": "Bearer short"}},
        {"text": '{"api_key": "short"}'},
        {"name": "hf_" + "short" * 7},
        {"login": Login("short"), "client": Client()},
        OmegaConf.create({"db": {"password": SECRET}, "note": "with ${db.password}"}),
        OmegaConf.create({"password": "short", "broken": "${nowhere}"}),
        OmegaConf.create({"harmless": "${oc.env:SERVICE_TOKEN}"}),
        {"db": {"pass": "short"}, "db_pw": "short", "mysql_pass": "short", "apikey": "short"},
        {"wandb": {"key": "short"}, "github_pat": "short", "api_key_prod": "short"},
        {"hf_token_write": SECRET, "TOKEN_GITHUB": "short", "dbpass": "short", "jwt": "short"},
        {"uri": "postgresql://me@server:short@db/x", "go": "me:short@tcp(db:3306)/x"},
        {"java": "jdbc:oracle:thin:me/short@db:1521/x", "password": 1234.5},
        {"pem": "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\n\nshort"},
        {"login": namedtuple("Login", "user password")("me", "short")},
        {"env": [{"name": "DB_PASSWORD", "value": "short"}]},
        {"headers": [["X-Api-Key", "short"]], "auth": ("me", "short")},
        {"command": "fetch --password short --out x", "curl": "curl -u me:short there"},
        {"uri": "postgresql://u:12/short@db/x", "cache": "redis://:short@db/0"},
        {"uri": f"https://host.invalid/v1?key={SECRET}", "sas": "https://h.invalid?sv=1&sig=short"},
        {"azure": "AccountName=a;AccountKey=short==;E=x", "odbc": "Server=x;Pwd={short};"},
        {"notify": "https://hooks.slack.com/services/T000/B000/short"},
        {"credentials": {"user": "u", "pw": SECRET}, "dsn": f"host=db pw {SECRET}"},
        {"header": "Authorization: Token short", "overrides": ["+db={password:short}"]},
    ],
)
def test_secret_is_hidden_in_any_form(config, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    shown = str(redact(config))
    assert "<redacted>" in shown
    assert not any(word in shown for word in (SECRET, "short", "or@t", "1234", "environment"))


def test_harmless_namesakes_are_kept():
    config = {
        "max_tokens": 512,
        "tokenizer": "distilgpt2",
        "pad_token": "<pad>",
        "token_dim": 8,
        "token_dropout": 0.1,
        "eos_token_id": 2,
        "use_auth_token": False,
        "password": None,
        "monitor_key": "val/categorical_f1",
        "heads": {"token": {"width": 4}},
        "author": "unknown",
        "pool_token": "cls",
        "mask_token": "learnable",
        "eos_token": "<|im_end|>\n",
        "sig": 3,
        "classes": ["pass", "fail"],
        "label2id": {"O": 0, "PASSWORD": 1001, "API_KEY": 1002},
        "session_key": "session_id",
        "mirror": "http://mirror:8080/models/bert@v2",
        "think_token": "<think>",
        "two_pass": {"drop_token": 0.1},
        "s3_key": "runs/3f9a1c0b7d2e4f68a1b2/model.ckpt",
        "cache_key": "3f9a1c0b7d2e4f68",
        "server": {"auth": "disabled"},
        "prompt": "Predict the next token: cat",
        "image": "docker://python:3.11@sha256:abcd",
        "data": "abfss://training-data-container@account.invalid/x",
        "uri": "http://localhost:5000/a?b=c@d",
        "overrides": ["model.max_tokens=5", "tokenizer=bert"],
    }
    assert redact(config) == config


@pytest.mark.parametrize(
    "piece", ["http://host:80/a ", "a:", "token=", "--key ", "a://", '"', "eyJ"]
)
def test_long_text_is_redacted_to_its_end(piece):
    """In quadratic time, each of these would take hours."""
    assert SECRET not in redact(f"{piece * 100_000} ; password={SECRET}")


def test_config_without_an_end_is_refused():
    cyclic, deep, wide = {}, {}, [0] * 100
    cyclic["self"] = [cyclic]
    for _ in range(5000):
        deep = {"inner": deep}
    for _ in range(10):
        wide = [wide] * 100
    for config in (cyclic, deep, wide, OmegaConf.create({"a": {"x": "${b}"}, "b": {"y": "${a}"}})):
        with pytest.raises(ValueError, match=r"contains itself.*ignore="):
            redact(config)


def test_value_from_the_environment_is_hidden_in_the_modules_hyperparameters(monkeypatch):
    monkeypatch.setattr(variables, "_values", {})
    monkeypatch.setenv("LAB_CONNECTION", SECRET)
    config = OmegaConf.create({"model": {"connection": "${oc.env:LAB_CONNECTION}"}})
    RunRecorder(config)
    assert redact({**config.model}) == {"connection": "$LAB_CONNECTION"}


def test_short_value_from_the_environment_and_tags_are_left_alone(make_logger, client, monkeypatch):
    monkeypatch.setattr(variables, "_values", {})
    for name, value in {"POOL": "mean", "JOB": "baseline-2027", "DB_PASSWORD": "short"}.items():
        monkeypatch.setenv(name, value)
        RunRecorder(OmegaConf.create({"it": f"${{oc.env:{name}}}"}))
    assert redact({"reduction": "mean", "a": "short"}) == {"reduction": "mean", "a": "$DB_PASSWORD"}
    logger = make_logger(run_name="baseline-2027", tags={"job": "baseline-2027"})
    run = client.get_run(logger.run_id)
    assert run.info.run_name == run.data.tags["job"] == "baseline-2027"
    logger.finalize("success")


def test_hydra_job_that_saves_no_config_still_hides_its_variables(script):
    Path("app.yaml").write_text("connection: ${oc.env:LAB_CONNECTION}")
    code = """
import os, sys, hydra
from lightmeter.loggers import TensorBoardLogger, redact
sys.argv = ["app.py", "hydra.output_subdir=null"]
__file__ = os.path.abspath("app.py")
@hydra.main(os.getcwd(), "app", version_base="1.3")
def app(config):
    TensorBoardLogger()
    print(redact(config.connection))
app()
"""
    assert script(code, env={"LAB_CONNECTION": SECRET}).communicate()[0] == "$LAB_CONNECTION\n"


def test_values_that_only_look_like_scalars():
    config = {"dtype": np.dtype("float32"), "meta": torch.empty((), device="meta")}
    assert redact(config) == {key: str(value) for key, value in config.items()}


def test_recorder_leaves_the_users_resolver_in_place(monkeypatch):
    monkeypatch.setattr(variables, "_values", {})
    OmegaConf.register_new_resolver("oc.env", lambda name: {"VAULT": SECRET}[name], replace=True)
    try:
        config = OmegaConf.create({"a": "at ${oc.env:VAULT}", "b": "${oc.env:UNSET}"})
        assert RunRecorder(config).job.config == {"a": "at $VAULT", "b": "${oc.env:UNSET}"}
        assert config.a == f"at {SECRET}"
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://user:p%40ss@host.invalid:5000/a", "https://host.invalid:5000/a"),
        ("postgresql://user:p/w@d@db/runs?password=x&ssl=1", "postgresql://user@db/runs?ssl=1"),
        ("sqlite:////data/a@b/mlflow.db", "sqlite:////data/a@b/mlflow.db"),
    ],
)
def test_uri_without_secrets(uri, shown):
    assert without_secrets(uri) == shown


def test_secret_reaches_neither_journal_nor_tracker(make_logger, client):
    config = {"db": {"password": SECRET}, "max_tokens": 5}
    mlflow = make_logger(offline=True, tags={"token": SECRET})
    for logger in (mlflow, TensorBoardLogger()):
        logger.log_hyperparams(OmegaConf.create(config))
        logger.finalize("success")
    written = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    assert sum(b"max_tokens" in content for content in written) == 3
    assert not any(SECRET.encode() in content for content in written)
    assert sync(Path()) == 0
    data = client.get_run(mlflow.run_id).data
    assert data.params == {"db/password": "<redacted>", "max_tokens": "5"}
    assert data.tags["token"] == "<redacted>"
