"""A model whose predictions are in its data, so the right answer is known without training."""

import sklearn.metrics as sk
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightmeter.callbacks import MetricMonitor


class Memory(Logger):
    """Keeps every point as `points[key] = [(step, value), ...]`."""

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.points = {}

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.points.setdefault(key, []).append((step, value))

    def log_hyperparams(self, params):
        pass

    def steps(self, key):
        return [step for step, _ in self.points.get(key, [])]

    def values(self, key):
        return [value for _, value in self.points.get(key, [])]


class Echo(LightningModule):
    """Returns the batch's logits as they are. `change` may edit what a step returns."""

    def __init__(self, change=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.change = change

    def step(self, batch, batch_idx, dataloader_idx=0):
        logits, labels = batch[:2]
        loss = functional.cross_entropy(logits.float(), labels) + 0 * self.weight
        outputs = {"loss": loss, "preds": logits, "targets": labels}
        return self.change(self, outputs, batch, batch_idx) if self.change else outputs

    def training_step(self, batch, batch_idx):
        return self.step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(batch, batch_idx)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Resumable:
    """Batches that go on where a checkpoint left off, dealt out to whatever ranks there are."""

    def __init__(self, columns, batch_size, rank=0, ranks=1):
        self.batches = list(zip(*(column.split(batch_size) for column in columns), strict=True))
        self.share, self.position = slice(rank, None, ranks), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield [column[self.share] for column in self.batches[self.position - 1]]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 3, generator=generator) + functional.one_hot(labels, 3), labels


def loader(columns, batch_size=8, **options):
    return DataLoader(TensorDataset(*columns), batch_size, **options)


def truth(logits, labels):
    """What `monitor()` should report for these rows."""
    guesses = logits.argmax(1)
    return {
        "loss": functional.cross_entropy(logits.double(), labels).item(),
        "accuracy": sk.accuracy_score(labels, guesses),
        "f1": sk.f1_score(labels, guesses, average="macro"),
    }


def monitor(**options):
    return MetricMonitor(["accuracy", "f1"], kind="multiclass", **options)


def trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": Memory(),
        "enable_checkpointing": any(hasattr(each, "dirpath") for each in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(callbacks=list(callbacks), **defaults | options)


def logged(logger, stem, at=-1, suffix=""):
    return {
        name: logger.values(f"{stem}/{name}{suffix}")[at] for name in ("loss", "accuracy", "f1")
    }
