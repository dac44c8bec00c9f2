"""Four measurements of diabetes patients at once, some of them missing and some censored.

The data is from Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression" (2004). It is
complete; labels are hidden and censored here to show how such data is handled.
"""

import math
from typing import Any

import torch
from sklearn.datasets import load_diabetes

from lightmeter.examples.common import Perceptron, TableData
from lightmeter.metrics import BoundedMSE


class DiabetesData(TableData):
    """From age, sex, BMI, blood pressure, cholesterol and LDL: HDL, log triglycerides, glucose,
    and the disease's progression a year later. Targets are standardised."""

    def __init__(
        self, batch_size: int = 16, hidden_share: float = 0.3, censored_share: float = 0.1
    ) -> None:
        table, progression = map(torch.as_tensor, load_diabetes(return_X_y=True, scaled=False))
        super().__init__(table[:, :6], batch_size)
        targets = torch.column_stack([table[:, [6, 8, 9]], progression])
        seen = targets[self.train_rows]
        self.target_mean, self.target_scale = seen.mean(0), seen.std(0)
        # As if an instrument could only say "more than this".
        ceiling = seen.quantile(1 - censored_share, dim=0)
        standardised = (targets.minimum(ceiling) - self.target_mean) / self.target_scale
        chance = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0))
        labels = standardised.masked_fill(chance < hidden_share, math.nan).float()
        self.columns += [labels, targets > ceiling]


class MultitaskModel(Perceptron):
    """Trains on the bounded error that it is also judged by."""

    def __init__(self, hidden: int = 32, lr: float = 0.003) -> None:
        super().__init__(6, hidden, 4, lr)
        self.loss = BoundedMSE().as_loss()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """`gt_mask` flags the targets that are only lower bounds."""
        features, targets, gt_mask = batch
        preds = self.net(features)
        loss = self.loss(preds, targets, gt_mask=gt_mask)
        labels = targets.isfinite().sum()  # what the loss is a mean over
        return {
            "loss": loss,
            "preds": preds,
            "targets": targets,
            "gt_mask": gt_mask,
            "batch_size": labels,
        }
