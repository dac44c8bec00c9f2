import pickle
from pathlib import Path

import pytest
import sklearn.metrics as sk
import torch
from hydra.utils import instantiate
from omegaconf.errors import MissingMandatoryValue
from pytest import approx

from lightmeter.app.train import train
from lightmeter.callbacks import MetricMonitor
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from tests.callbacks.toys import Echo, loader, rows, trainer

LOGITS, LABELS = rows(40)
PADDED = torch.cat([torch.tensor([-1, -100]), LABELS[2:]])
IS_TWO = torch.where(PADDED < 0, PADDED, PADDED == 2)
BINARY_F1 = sk.f1_score(IS_TWO[2:], LOGITS[2:, 2] > 0)
MACRO_F1 = sk.f1_score(LABELS[2:], LOGITS[2:].argmax(1), average="macro")
ACCURACY = sk.accuracy_score(LABELS[2:], LOGITS[2:].argmax(1))
ONE_HOT = torch.eye(3)[LABELS]
SPECTRA = LOGITS.softmax(1)
R2 = sk.r2_score(LABELS.numpy(), LOGITS[:, 0].numpy())
R2_OF_TASKS = sk.r2_score(ONE_HOT.numpy(), LOGITS.numpy())


@pytest.mark.parametrize(
    ("preset", "overrides", "preds", "targets", "key", "want"),
    [
        ("binary", [], LOGITS[:, 2], IS_TWO, "f1", BINARY_F1),
        ("multiclass", [], LOGITS, PADDED, "f1", MACRO_F1),
        ("multiclass", ["metrics=F1"], LOGITS, PADDED, "f1", MACRO_F1),
        (
            "multilabel",
            [],
            LOGITS,
            ONE_HOT,
            "f1",
            sk.f1_score(ONE_HOT, LOGITS > 0, average="micro"),
        ),
        ("regression", [], LOGITS[:, 0], LABELS, "r2", R2),
        ("multitask", ["options.tasks=3"], LOGITS, ONE_HOT, "r2", R2_OF_TASKS),
        ("spectral", [], SPECTRA * 7, SPECTRA, "sid", 0),
        (
            "cost",
            ["options.matrix={fp_cost: 1, fn_cost: 1}"],
            LOGITS[:, 2],
            IS_TWO,
            "cost",
            (LOGITS[2:, 2].sigmoid() - IS_TWO[2:]).abs().mean().item(),
        ),
        ("segmentation", [], LOGITS.T[None], PADDED[None], "dice", MACRO_F1),
        ("binary_segmentation", [], LOGITS[None, None, :, 2], IS_TWO[None], "dice", BINARY_F1),
        ("retrieval", ["options.k=1"], LOGITS, PADDED, "hit_rate", ACCURACY),
        ("multihead", ["kind={a: multiclass}"], {"a": LOGITS}, {"a": PADDED}, "a/f1", MACRO_F1),
    ],
)
def test_each_preset_reads_logits_and_masks_padding(
    config, preset, overrides, preds, targets, key, want
):
    overrides = [f"callbacks.metrics.{override}" for override in overrides]
    callbacks = instantiate(config(f"callbacks=lightmeter/{preset}", *overrides).callbacks)
    assert list(callbacks) == ["metrics"]
    model = Echo(lambda model, outputs, *_: outputs | {"preds": preds, "targets": targets})
    run = trainer(pickle.loads(pickle.dumps(callbacks.metrics)))
    run.fit(model, loader(rows(1)), loader(rows(1)))
    assert run.callback_metrics[f"val/{key}"] == approx(want, abs=1e-6)
    run.save_checkpoint("hydra.ckpt")
    assert torch.load("hydra.ckpt", weights_only=True)["callbacks"][callbacks.metrics.state_key]


@pytest.mark.parametrize(
    ("preset", "key"), [("multitask", "tasks"), ("multihead", "kind"), ("cost", "matrix")]
)
def test_a_preset_asks_for_what_it_cannot_know(config, preset, key):
    with pytest.raises(MissingMandatoryValue, match=key):
        instantiate(config(f"callbacks=lightmeter/{preset}").callbacks)


@pytest.mark.parametrize(
    ("slip", "right"), [("+ckpt_pth=a", "ckpt_path"), ("+trainer.max_epoch=1", "max_epochs")]
)
def test_a_misspelt_key_of_the_app_is_refused(config, slip, right):
    with pytest.raises(TypeError, match=f"Did you mean '{right}'"):
        train(config("experiment=digits", slip))


def test_a_users_list_replaces_the_defaults(config):
    mine = "[recall, {top_k_accuracy: {k: 2}}, {_target_: lightmeter.metrics.CategoricalMCC}]"
    composed = config("callbacks=lightmeter/multiclass", f"callbacks.metrics.metrics={mine}")
    watch: MetricMonitor = instantiate(composed.callbacks.metrics)
    assert watch.known.names == ["loss", "recall", "top_k_accuracy", "multiclass-mcc"]


@pytest.mark.parametrize(
    ("choice", "kinds"),
    [
        ("mlflow", [MLflowLogger]),
        ("tensorboard", [TensorBoardLogger]),
        ("both", [MLflowLogger, TensorBoardLogger]),
    ],
)
def test_logger_configs(config, choice, kinds):
    loggers = instantiate(config(f"logger=lightmeter/{choice}").logger)
    assert [type(logger) for logger in loggers.values()] == kinds


QUIET = [
    "logger=lightmeter/tensorboard",
    "trainer.enable_progress_bar=false",
    "trainer.accelerator=cpu",
]


def test_the_multitask_example_learns_in_original_units(config, capsys):
    best_loss = train(config("experiment=multitask", *QUIET))
    row = next(line for line in capsys.readouterr().out.splitlines() if "bounded-rmse" in line)
    assert best_loss < 0.7
    assert 10 < float(row.split()[1]) < 30


def test_the_screening_example_saves_money(config):
    assert train(config("experiment=screening", *QUIET)) > 0.5


def test_the_vae_example_logs_its_terms(config, capsys):
    best_loss = train(config("experiment=vae", "trainer.max_epochs=2", *QUIET))
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    val = {row[0]: float(row[2]) for row in table if row[:1] in (["recon"], ["kl"])}
    assert best_loss == approx(val["recon"] + 0.25 * val["kl"], abs=1e-3)
    assert best_loss < 30


def test_the_segmentation_example_beats_its_guess_and_is_watched(config, capsys):
    assert train(config("experiment=segmentation", "trainer.max_epochs=2", *QUIET)) > 0.3
    assert "Scored row by row" in capsys.readouterr().out
    page = next(Path("logs/tensorboard/segmentation").glob("*/report.html")).read_text("utf-8")
    assert page.count("rows with the largest error") == 2
    assert "<b>Gradient norm</b><div><svg" in page


def test_the_health_preset_stands_alone(config):
    (watcher,) = instantiate(config("callbacks=lightmeter/health").callbacks).values()
    (run := trainer(watcher, log_every_n_steps=1)).fit(Echo(), loader(rows(8)))
    assert run.logger.values("health/lr") == [0.1]


def test_options_for_a_preset_that_is_no_longer_chosen(config):
    with pytest.raises(ValueError, match="options for 'best'"):
        train(config("experiment=digits", "callbacks=lightmeter/multihead"))
