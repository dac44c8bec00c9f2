"""The manual's recipes, on models of their kind, against answers that are worked out apart."""

import re
import sys
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from lightning.pytorch import Callback, LightningModule
from mlflow import MlflowClient
from pytest import approx
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchmetrics.functional.text import bleu_score, word_error_rate

from tests import commands
from tests.callbacks.toys import loader, rows, trainer, truth
from tests.loggers.support import accumulator, curve, runs_in

X, Y = rows(45)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


PAGE = (commands.ROOT / "docs/recipes.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^##? (.*)\n((?s:.*?))(?=^## |\Z)", PAGE, re.MULTILINE))
PROGRAMS = [title for title, text in SECTIONS.items() if "\nfit(" in text or " fit(" in text][1:]


def recipe(title):
    return re.search(r"^```\w+\n(.*?)^```", SECTIONS[title], re.DOTALL | re.MULTILINE)[1]


def defined_by(*titles):
    """What some recipes define, without the training."""
    exec(recipe("Recipes"), found := {})
    for title in titles:
        exec(recipe(title), found := found | {"fit": lambda *_: mock.MagicMock()})
    return found


@pytest.fixture
def without_autolog(monkeypatch):
    """It patches libraries, and hooks into their import."""
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    mlflow.autolog(disable=True)


@pytest.mark.parametrize("title", PROGRAMS)
def test_a_recipe_runs_and_logs_the_keys_that_it_names(title, request):
    if "torchvision" in recipe(title):
        pytest.importorskip("torchvision")
    if "autolog" in title:
        request.getfixturevalue("without_autolog")
    earlier = defined_by("Classification") if "Classifier(nn" in recipe(title) else {}
    exec(recipe("Recipes"), found := {"Classifier": earlier.get("Classifier")})
    exec(recipe(title), found)
    if title == "Seeds and folds":
        exec(recipe("Comparing two runs"), found)
        assert found["f1"].low <= found["f1"].difference <= found["f1"].high
    if "MLflowLogger" in found:
        client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
        runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
        assert len(runs) == (1 if "autolog" in title else 3)
        logged = {key for run in runs for key in run.data.metrics}
    else:
        logged = set(accumulator("logs/lightning_logs/version_0").PluginTagToContent("scalars"))
    named = set(re.findall(r"`((?:train|val|test|best|health)/[\w/]+)`", SECTIONS[title]))
    assert named
    assert named <= logged


class Model(LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(title, model, train, val=None, *others, **options):
    """Train with the recipe's steps and callbacks."""
    found = defined_by(title)
    *_, cls = (each for each in found.values() if isinstance(each, type))
    for name in (
        {"training_step", "validation_step"} & vars(cls).keys() if title != "chemprop" else ()
    ):
        setattr(type(model), name, vars(cls)[name])
    (run := trainer(*found["callbacks"], *others, **options)).fit(model, train, val)
    return run


def mean_of(seen):
    values, counts = zip(*seen, strict=True)
    return approx(np.average(values, weights=counts))


def test_a_vae():
    class Autoencoder(Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder, self.seen = nn.Linear(3, 4), nn.Linear(2, 3), {}

        def losses(self, batch):
            mean, log_sd = self.encoder(batch[0]).chunk(2, 1)
            posterior = torch.distributions.Normal(mean, log_sd.exp())
            recon = functional.mse_loss(self.decoder(posterior.rsample()), batch[0])
            kl = torch.distributions.kl_divergence(posterior, type(posterior)(0, 1)).mean()
            stage = "train" if self.training else "val"
            for name, term in (("recon", recon), ("kl", kl), ("loss", recon + kl)):
                self.seen.setdefault(f"{stage}/{name}", []).append((term.item(), len(mean)))
            return recon, kl

        def validation_step(self, batch, batch_idx):
            return self.training_step(batch, batch_idx)

    run = fit("A VAE", model := Autoencoder(), *[loader([X])] * 2, accumulate_grad_batches=4)
    assert len(model.seen) == 6
    for key, seen in model.seen.items():
        assert run.logger.values(key) == [run.callback_metrics[f"best/{key}"]] == [mean_of(seen)]


def test_a_gan_with_two_optimisers():
    class Gan(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.seen = False, ([], [])
            self.net = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 3)])

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in self.net]

        def learn(self, at, margins):
            loss, optimizer = functional.softplus(-margins).mean(), self.optimizers()[at]
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.seen[at].append((loss.item(), len(margins)))
            return loss

        def judge_fakes(self, batch):
            return self.net[0](self.net[1](torch.randn_like(batch[0])))

    run = fit("A GAN", model := Gan(), loader([X]), log_every_n_steps=2)
    assert run.logger.values("train/d_loss") == [mean_of(model.seen[0])]
    assert run.logger.values("train/g_loss") == [mean_of(model.seen[1])]
    assert run.logger.points["train/g_loss_step"] == [
        (step, approx(value)) for step, (value, _) in zip((1, 3, 5), model.seen[1], strict=True)
    ]
    assert "train/g_loss_step" in run.progress_bar_metrics


def test_a_mixup_classifier():
    class Mixup(Model):
        def __init__(self):
            super().__init__()
            self.net, self.seen = nn.Linear(3, 3), []

        def mix(self, x, y):
            return [0.7 * each + 0.3 * each.roll(1, 0) for each in (x, torch.eye(3)[y])]

        def loss(self, logits, labels):
            self.seen.append((logits.detach(), labels))
            return functional.cross_entropy(logits, labels)

        def validation_step(self, batch, batch_idx):
            return {"preds": self.net(batch[0]), "targets": batch[1]}

    got = fit("Mixup", model := Mixup(), *[loader([X, Y])] * 2).callback_metrics
    logits, labels = map(torch.cat, zip(*model.seen, strict=True))
    assert got["train/cross_entropy"] == approx(functional.cross_entropy(logits, labels).item())
    assert got["train/accuracy"] == approx(sk.accuracy_score(labels.argmax(1), logits.argmax(1)))
    assert got["val/cross_entropy"] == approx(truth(model.net(X).detach(), Y)["loss"])


def test_a_detector():
    pytest.importorskip("torchvision")
    from torchmetrics.detection import MeanAveragePrecision
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    corners = torch.rand(7, 2, 2) * 8
    boxes = torch.cat([corners, corners + 16], 2)
    data = [(torch.rand(3, 32, 32), {"boxes": b, "labels": torch.tensor([1, 2])}) for b in boxes]
    batches = DataLoader(data, 3, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    model = type("Detector", (Model,), {})()
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model.net = FasterRCNN(
        nn.Conv2d(3, 4, 4, 4), 3, min_size=32, max_size=32, rpn_anchor_generator=anchors
    )
    got = fit("A detector", model, batches, batches).callback_metrics
    images, targets = zip(*data, strict=True)
    want = MeanAveragePrecision()(model.eval().net(images), targets)["map"].item()
    assert got["val/det/map"] == got["best/val/det/map"] == approx(want, abs=1e-6)
    assert want > 0
    terms = [
        value for key, value in got.items() if re.fullmatch("train/loss_(?!step).*(?<!_step)", key)
    ]
    assert (len(terms), sum(terms)) == (4, approx(got["train/loss"].item(), rel=1e-5))


def test_a_speech_model():
    texts = [f"the cat sat on mat number {n} today" for n in range(11)]
    heard = [text.replace("mat", "hat the") if n % 3 else text for n, text in enumerate(texts)]

    class Listener(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(1, 1)

        def loss(self, batch):
            return self.net(batch[0][:, None].float()).square().mean() / 100

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def decode(self, audio):
            return [heard[n] for n in audio]

    batches = DataLoader(list(enumerate(texts)), 4)
    got = fit("Speech", Listener(), batches, batches).callback_metrics
    assert got["val/words/wer"] == approx(word_error_rate(heard, texts).item())
    assert got["val/text/bleu"] == approx(bleu_score(heard, [[each] for each in texts]).item())
    assert [key for key in got if key.startswith("train/")] == ["train/loss"]


def test_chemprops_mpnn_with_missing_labels_and_scaled_targets():
    chemprop = pytest.importorskip("chemprop")
    layers, data = chemprop.nn, chemprop.data
    molecules = [chain + end for chain in ("C", "CC", "CCC", "c1ccccc1C") for end in "CNOFS"]
    random = np.random.default_rng(0)
    labels = random.normal([2, 300], [1, 50], (len(molecules), 2))
    labels[::3, 0] = labels[1::4, 1] = np.nan

    def dataset():
        points = map(data.MoleculeDatapoint.from_smi, molecules, labels)
        return data.MoleculeDataset(list(points))

    sets = train, val, _ = dataset(), dataset(), dataset()
    val.normalize_targets(scaler := train.normalize_targets())
    unscale = layers.UnscaleTransform.from_standard_scaler(scaler)
    model = chemprop.models.MPNN(
        layers.BondMessagePassing(d_h=16),
        layers.MeanAggregation(),
        layers.RegressionFFN(n_tasks=2, input_dim=16, output_transform=unscale),
        metrics=[layers.RMSE()],
    )

    class Trained(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            seen.append(model(batch.bmg).detach())

    seen, batches = [], [data.build_dataloader(each, 6, shuffle=False) for each in sets]
    run = fit("chemprop", model, *batches[:2], Trained())
    run.test(model, batches[2], verbose=False)
    final = torch.cat(run.predict(model, batches[2])).numpy()
    trained = scaler.inverse_transform(torch.cat(seen))
    for stage, preds in (("train", trained), ("val", final), ("test", final)):
        known = [(y[~np.isnan(y)], p[~np.isnan(y)]) for y, p in zip(labels.T, preds.T, strict=True)]
        moved = "lightmeter/" * (stage != "train")
        for key, score in (
            (f"{moved}{stage}/rmse", sk.root_mean_squared_error),
            (f"{stage}/mae", sk.mean_absolute_error),
            (f"{stage}/r2", sk.r2_score),
        ):
            want = [score(*pair) for pair in known]
            assert run.logger.values(key) == approx([np.mean(want)], 1e-5, 1e-5)
            assert run.logger.values(f"{key}_by_task/weight") == approx(want[1:], 1e-5, 1e-5)


TEMPLATE = {
    "src/common.py": """
import torch
from hydra.utils import instantiate
from lightning.pytorch import LightningModule

DATA = list(zip(*(column.split(8) for column in torch.load("src/rows.pt"))))

def loader(batches):
    return torch.utils.data.DataLoader(batches, None)

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.unused = torch.nn.Identity(), torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]) + 0 * self.unused

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def each(group):
    return [instantiate(entry) for entry in (group or {}).values() if "_target_" in entry]
""",
    "src/train.py": """
import hydra
from common import *

@hydra.main("../configs", "train", version_base="1.3")
def main(cfg):
    trainer = instantiate(cfg.trainer, callbacks=each(cfg.callbacks), logger=each(cfg.logger))
    trainer.fit(Model(), loader(DATA), loader(DATA))

main()
""",
    "src/eval.py": """
import hydra
from common import *

@hydra.main("../configs", "eval", version_base="1.3")
def main(cfg):
    trainer = instantiate(cfg.trainer, logger=each(cfg.logger))
    trainer.test(Model(), loader(DATA), ckpt_path="kept/best.ckpt")

main()
""",
    "configs/callbacks/default.yaml": """
model_checkpoint:
  {_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: kept, filename: best}
early_stopping:
  {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, patience: 1}
""",
    "configs/trainer/cpu.yaml": "{_target_: lightning.pytorch.Trainer, accelerator: cpu}",
    "configs/paths/default.yaml": "log_dir: ${hydra:runtime.cwd}/records/",
    "configs/hydra/default.yaml": "run: {dir: '${paths.log_dir}/runs'}",
}


def test_an_app_laid_out_like_lightning_hydra_template(tmp_path):
    shared = "logger: lightmeter/both, trainer: cpu, paths: default, hydra: default, measure"
    (handing,) = re.findall(
        "`(trainer: .*)` to", (commands.ROOT / "docs/recipes.md").read_text("utf-8")
    )
    files = {
        "configs/measure.yaml": recipe("lightning-hydra-template"),
        "configs/train.yaml": f"defaults: [_self_, callbacks: default, {shared}]",
        "configs/eval.yaml": f"defaults: [_self_, {shared}]\n{handing}",
    }
    for name, text in (TEMPLATE | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    torch.save((X, Y), "src/rows.pt")
    outputs = [commands.run_warm(f"src/{name}.py") for name in ("train", "eval")]
    assert "did not build" not in "".join(outputs)
    assert {path.name for path in Path().iterdir()} == {"src", "configs", "kept", "records"}
    (run,) = runs_in(MlflowClient(f"sqlite:///{tmp_path}/records/mlflow.db"), "lightning_logs")
    f1 = approx(truth(X, Y)["f1"])
    assert (run.data.metrics["val/f1"], run.data.metrics["test/f1"]) == (f1, f1)
    board = "records/tensorboard/lightning_logs/version_0"
    assert len(curve(board, "val/f1")) == 2  # It stopped early.
    output = commands.run_warm("src/eval.py", "~trainer.callbacks", "~logger.mlflow")
    assert "did not build its `callbacks`" in output
