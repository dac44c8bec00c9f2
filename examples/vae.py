"""A variational autoencoder of the digits. It has no predictions, only a loss and its terms."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lightmeter.examples.common import Perceptron


class Autoencoder(Perceptron):
    """`net` encodes an image as the mean and log-variance of `latent` numbers."""

    def __init__(
        self, hidden: int = 128, latent: int = 8, beta: float = 0.25, lr: float = 0.003
    ) -> None:
        super().__init__(64, hidden, 2 * latent, lr)
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, 64))
        self.beta = beta

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the loss and its two terms, each per image."""
        pixels, _ = batch
        mean, log_variance = self.net(pixels).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        errors = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="none")
        recon = errors.sum(1).mean()
        kl = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return {"loss": recon + self.beta * kl, "recon": recon, "kl": kl}
