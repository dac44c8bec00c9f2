"""Small models whose gradients a test can work out again, with no Trainer."""

import copy

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightmeter.callbacks import HealthMonitor
from tests.callbacks import toys

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(96, 4, generator=GENERATOR), torch.randn(96, 1, generator=GENERATOR)


class Net(LightningModule):
    """Its learning rate is 0, so every step has the first weights. `change` may edit a loss."""

    def __init__(self, change=None, optimizer=torch.optim.SGD, lr=0.0, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 1)
        self.change, self.make = change, lambda own: optimizer(own, lr=lr, **options)

    def loss(self, x, y):
        return (self.head(self.body(x)).float() - y).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        return self.change(self, loss, batch_idx) if self.change else loss

    def configure_optimizers(self):
        return self.make(self.parameters())


def by_hand(rows, part="", model=None):
    """The norm of the gradient of some rows' mean loss, in the parameters under a name."""
    model = copy.deepcopy(model or Net())
    model.loss(X[rows], Y[rows]).backward()
    return norm(p.grad for name, p in model.named_parameters() if name.startswith(part))


def norm(tensors):
    return sum(t.to_dense().double().square().sum().item() for t in tensors if t is not None) ** 0.5


def batches(size=8):
    return [slice(start, start + size) for start in range(0, len(X), size)]


def fit(model, *callbacks, data=None, ckpt_path=None, **options):
    """The logger, after training with a `HealthMonitor`."""
    run = toys.trainer(*callbacks, HealthMonitor(), **{"log_every_n_steps": 1} | options)
    run.fit(model, toys.loader((X, Y)) if data is None else data, ckpt_path=ckpt_path)
    return run.logger
