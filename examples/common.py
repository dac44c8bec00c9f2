"""What the examples share: a split table of rows, and a model whose three steps are one."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class TableData(LightningDataModule):
    """Rows split 60/20/20, alike in every run. `columns` starts as the features, standardised."""

    def __init__(self, features: Any, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
        cuts = [len(order) * 3 // 5, len(order) * 4 // 5]
        self.train_rows, self.val_rows, self.test_rows = order.tensor_split(cuts)
        features = torch.as_tensor(features, dtype=torch.float32)
        seen = features[self.train_rows]
        self.columns = [(features - seen.mean(0)) / seen.std(0).clamp(min=1e-3)]

    def _loader(self, rows: Tensor, shuffle: bool = False) -> DataLoader[tuple[Tensor, ...]]:
        dataset = TensorDataset(*(column[rows] for column in self.columns))
        return DataLoader(dataset, self.batch_size, shuffle=shuffle)

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        """The training rows, shuffled."""
        return self._loader(self.train_rows, shuffle=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        """The validation rows."""
        return self._loader(self.val_rows)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        """The test rows."""
        return self._loader(self.test_rows)


class Model(LightningModule):
    """A subclass writes `training_step`, which also validates and tests."""

    def __init__(self, net: nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net, lr

    def forward(self, inputs: Tensor) -> Any:
        """The network's outputs, for whoever loads the model."""
        return self.net(inputs)

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        """As in training."""
        return self.training_step(batch, batch_idx)

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        """As in training."""
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW."""
        return torch.optim.AdamW(self.parameters(), self.lr)


class Perceptron(Model):
    """One hidden layer."""

    def __init__(self, features: int, hidden: int, outputs: int, lr: float) -> None:
        layers = nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
        super().__init__(nn.Sequential(*layers), lr)
