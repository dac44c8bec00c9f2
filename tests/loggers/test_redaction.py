"""Secrets stay out, and their harmless namesakes stay in."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightmeter.loggers import TensorBoardLogger, redact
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
        "uri": "http://localhost:5000/a?b=c@d",
        "overrides": ["model.max_tokens=5", "tokenizer=bert"],
    }
    assert redact(config) == config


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
