"""Two heads on scikit-learn's handwritten digits: which digit is it, and is it odd?

The data is E. Alpaydin's and C. Kaynak's, from the UCI Machine Learning Repository.
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from lightmeter.examples.common import Perceptron, TableData


class DigitsData(TableData):
    """1797 images of 8 x 8 pixels, with their digits."""

    def __init__(self, batch_size: int = 32) -> None:
        pixels, digits = load_digits(return_X_y=True)
        super().__init__(pixels, batch_size)
        self.columns = [torch.as_tensor(pixels / 16, dtype=torch.float32), torch.as_tensor(digits)]


class DigitsModel(Perceptron):
    """Ten logits for the digit, and one for whether it is odd."""

    def __init__(self, hidden: int = 64, lr: float = 0.003) -> None:
        super().__init__(64, hidden, 11, lr)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the loss, and each head's predictions and targets."""
        pixels, digit = batch
        logits = self.net(pixels)
        preds = {"digit": logits[:, :10], "odd": logits[:, 10]}
        targets = {"digit": digit, "odd": (digit % 2).to(logits.dtype)}
        loss = functional.cross_entropy(preds["digit"], digit)
        loss = loss + functional.binary_cross_entropy_with_logits(preds["odd"], targets["odd"])
        return {"loss": loss, "preds": preds, "targets": targets}
