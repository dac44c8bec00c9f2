"""Screening for breast cancer, where a miss costs far more than a false alarm.

The data is W. Wolberg's, N. Street's and O. Mangasarian's, from the UCI Machine Learning
Repository. The costs are made up.
"""

from collections.abc import Mapping
from typing import Any

import torch
from sklearn.datasets import load_breast_cancer

from lightmeter.examples.common import Perceptron, TableData
from lightmeter.metrics.cost import CostMetric


class BiopsyData(TableData):
    """569 biopsies with 30 measurements each. A target of 1 is malignant."""

    def __init__(self, batch_size: int = 16) -> None:
        measurements, benign = load_breast_cancer(return_X_y=True)
        super().__init__(measurements, batch_size)
        self.columns.append(torch.as_tensor(1 - benign))


class ScreeningModel(Perceptron):
    """Trains on the expected cost under the matrix that it is also judged by."""

    def __init__(self, matrix: Mapping[str, Any], hidden: int = 16, lr: float = 0.003) -> None:
        super().__init__(30, hidden, 1, lr)
        self.loss = CostMetric(matrix, "cost").as_loss()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the loss, the logits and the targets."""
        measurements, malignant = batch
        logits = self.net(measurements)
        return {"loss": self.loss(logits, malignant), "preds": logits, "targets": malignant}
