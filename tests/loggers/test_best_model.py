"""`BestModel`, as far as a process without lightmeter."""

import functools
import threading
from pathlib import Path

import mlflow.pytorch
import pytest
import torch
from lightning.pytorch import LightningModule, callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import BestMetrics, BestModel, MetricMonitor
from lightmeter.examples.screening import BiopsyData, ScreeningModel
from lightmeter.loggers import TensorBoardLogger
from lightmeter.loggers.mlflow.model_file import save_module
from lightmeter.loggers.mlflow.pickled import contents
from lightmeter.loggers.sync import sync
from tests import commands
from tests.callbacks.toys import loader, trainer
from tests.loggers.support import history

DATA = loader([torch.zeros(1)])


class Climber(LightningModule):
    """Its weight is the number of epochs, and is best at 2."""

    def __init__(self, api_key="", stop_at=None):
        super().__init__()
        self.save_hyperparameters()
        self.weight, self.api_key = torch.nn.Parameter(torch.zeros(())), api_key

    def training_step(self, batch, batch_idx):
        assert self.current_epoch != self.hparams.stop_at
        self.log("train/off", (self.weight - 1).abs(), on_epoch=True, on_step=False)
        return -self.weight

    def validation_step(self, batch, batch_idx):
        return (self.weight - 2).abs()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def fit(logger, *callbacks, model=None, epochs=4, register=None, **options):
    run = trainer(
        BestModel(register), MetricMonitor(), *callbacks, logger=logger, max_epochs=epochs
    )
    run.fit(model or Climber(), DATA, DATA, **options)
    return run


def test_the_search_for_secrets_does_not_go_through_the_trainer_and_its_data():
    model = Climber("hunter2hunter2")
    model.trainer = trainer()
    model.trainer.rows = ["a row of the data"]
    assert "hunter2hunter2" in (found := repr(contents(model)))
    assert "a row of the data" not in found


def logged(client, logger):
    (output,) = client.get_run(logger.run_id).outputs.model_outputs
    (model,) = client.search_logged_models([logger.experiment_id])
    assert (model.model_id, model.status) == (output.model_id, "READY")
    return model


def loaded(model):
    return mlflow.pytorch.load_model(f"models:/{model.model_id}")


def test_the_best_weights_with_their_scores_and_no_secret(make_logger, client, experiment):
    logger, keep = make_logger(), ModelCheckpoint("kept", monitor="val/loss")
    run = fit(logger, keep, model=(model := Climber("hunter2hunter2")), register=experiment)
    assert (model.weight.item(), model.api_key) == (4, "hunter2hunter2")
    run.test(model, DATA, verbose=False)
    assert "test/loss" not in {each.key for each in logged(client, logger).metrics}
    run.test(model, DATA, ckpt_path="best", verbose=False)
    run.test(Climber(), DATA, verbose=False)

    found = logged(client, logger)
    scores = {each.key: each.value for each in found.metrics}
    assert [scores[key] for key in ("best/epoch", "best/val/loss", "test/loss")] == [1, 0, 0]
    assert len(history(client, logger.run_id, "best/val/loss")) == 2
    assert mlflow.pytorch.load_model(f"models:/{experiment}/1").weight.item() == 2
    files = Path(mlflow.artifacts.download_artifacts(f"models:/{found.model_id}")).rglob("*.*")
    assert b"hunter2" not in b"".join(path.read_bytes() for path in files)
    assert len(list(Path("mlruns").rglob("best-model-*"))) == 1


def test_a_best_epoch_before_a_crash_arrives_once_by_sync(make_logger, client, experiment):
    def attempt(**options):
        keep = ModelCheckpoint(f"kept{len(list(Path().iterdir()))}", save_last=True)
        logger = make_logger(offline=True)
        fit(logger, keep, register=experiment, **options)
        return keep.last_model_path

    with pytest.raises(AssertionError):
        attempt(model=Climber(stop_at=3))
    attempt(ckpt_path=attempt(ckpt_path=next(Path().rglob("last.ckpt"))), epochs=5)
    assert sync(Path("mlruns")) == 0
    (version,) = client.search_model_versions(f"name = '{experiment}'")
    assert loaded(logged(client, make_logger(run_id=version.run_id))).weight.item() == 2


def test_it_arrives_once_although_replies_are_lost(make_logger, proxy, server, experiment):
    def first_of_its_kind(method, path, body):
        is_first = method != "GET" and [seen for seen, _ in proxy.requests].count(path) == 1
        return (
            "drop"
            if is_first and path.endswith(("logged-models", "outputs", "versions/create"))
            else None
        )

    proxy.fault = first_of_its_kind
    logger = make_logger(tracking_uri=proxy.uri, timeout=60)
    fit(logger, epochs=2, register=experiment)
    logger = make_logger(tracking_uri=server.tracking_uri, run_id=logger._known_ids()[0])
    assert len(server.search_model_versions(f"name = '{experiment}'")) == 1
    assert loaded(logged(server, logger)).weight.item() == 2


@pytest.mark.parametrize(
    ("callback", "weight"),
    [
        (getattr(callbacks, "WeightAveraging", BestMetrics), 2),
        (lambda: BestMetrics("train/off", "min"), 2),
    ],
    ids=["averaged", "by training"],
)
def test_the_weights_are_those_that_were_judged(make_logger, client, callback, weight):
    fit(logger := make_logger(), callback())  # The mean of 1, 2 and 3 is best.
    assert loaded(logged(client, logger)).weight.item() == approx(weight)


def test_what_it_cannot_do_is_said(make_logger):
    with pytest.raises(ValueError, match="needs lightmeter's MLflowLogger"):
        fit(TensorBoardLogger("board"))
    (model := Climber()).lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot pickle '_thread\.lock'"):
        fit(make_logger(), model=model)
    assert model.weight.item() == 0
    with pytest.raises(ValueError, match="without / or :"):
        BestModel("team/model")
    with pytest.raises(ValueError, match="Without validation"):
        trainer(BestModel(), MetricMonitor(), logger=make_logger()).fit(Climber(), DATA)


class Changing(Climber):
    def on_validation_start(self):
        self.temperature = self.current_epoch

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"old.{k}": v for k, v in checkpoint["state_dict"].items()}


def test_the_whole_module_is_that_of_the_best_epoch(make_logger, client):
    from tokenizers import Tokenizer, models

    model = Changing()
    model.db_password = model.width = 1234
    model.tokenizer = Tokenizer(models.WordLevel({"token": 0, "password": 1, "a": 2}, "a"))
    last = ModelCheckpoint(monitor="step", mode="max")
    fit(logger := make_logger(), last, model=torch.compile(model, backend="eager"))
    found = loaded(logged(client, logger))
    assert (found.weight.item(), found.temperature, found.width) == (2, 1, 1234)
    assert found.tokenizer.encode("password").ids == [1]


def test_the_secrets_in_a_scripts_own_class():
    code = """
import pathlib, torch
from lightmeter.loggers.mlflow.model_file import save_module
HF_TOKEN = "first-hunter2"
class Net(torch.nn.Linear):
    api_keys, password = ["second-hunter2"], b"third-hunter2"
    def log_in(self):
        return dict(token=HF_TOKEN, api_key="fourth-hunter2")
save_module(Net(1, 1), {}, pathlib.Path("model"))
"""
    Path("script.py").write_text(code)
    commands.run_warm("script.py")
    assert b"hunter2" not in Path("model/data/model.pth").read_bytes()
    assert torch.load("model/data/model.pth", weights_only=False)(torch.ones(1)).shape == (1,)


def test_loading_a_model_leaves_its_class_in_this_process_as_it_was():
    matrix = {"fp_cost": 1, "fn_cost": 5}
    save_module(model := ScreeningModel(matrix), {}, Path("model"))
    methods, x = dict(vars(ScreeningModel)), torch.ones(30)
    assert torch.load("model/data/model.pth", weights_only=False)(x) == model(x)
    assert dict(vars(ScreeningModel)) == methods


def log_in(user, api_key):
    return user


def logging_in(password):
    return lambda: password


@pytest.mark.parametrize(
    "holder",
    [
        functools.partial(log_in, "me", api_key="hunter2hunter2"),
        functools.partial(log_in, "me", "hunter2hunter2"),
        logging_in("hunter2hunter2"),
        lambda token="hunter2hunter2": token,
    ],
    ids=["keyword", "position", "closure", "default"],
)
def test_a_secret_that_a_function_holds(holder):
    module = torch.nn.Linear(1, 1)
    module.connect, module.shrink = holder, functools.partial(torch.mul, 0.5)
    save_module(module, {}, Path("model"))
    assert b"hunter2" not in Path("model/data/model.pth").read_bytes()
    module = torch.load("model/data/model.pth", weights_only=False)
    assert module.connect() in ("me", "<redacted>")
    assert module.shrink(torch.ones(())) == 0.5


def test_a_process_without_lightmeter_predicts_the_same(make_logger, client, store):
    model, data = ScreeningModel({"fp_cost": 1, "fn_cost": 5}), BiopsyData()
    run = trainer(MetricMonitor(), BestModel(), logger=(logger := make_logger()))
    run.fit(model, data)
    code = f"""
import sys
sys.modules["lightmeter"] = None
import mlflow, torch
model = mlflow.pytorch.load_model("models:/{logged(client, logger).model_id}")
print(model(torch.ones(30)).item())
"""
    output = commands.run_warm("-c", code, MLFLOW_TRACKING_URI=store)
    assert float(output.split()[-1]) == model(torch.ones(30)).item()
