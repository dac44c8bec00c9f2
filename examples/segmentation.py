"""Segmentation: which pixels of a noisy scene are an even digit's, and which an odd one's?

The scenes are made from scikit-learn's handwritten digits, which are E. Alpaydin's and
C. Kaynak's, from the UCI Machine Learning Repository.
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from lightmeter.examples.common import Model, TableData

UNSURE = 255  # the label of a stroke's faint edge


class SceneData(TableData):
    """600 scenes of 16 x 16 pixels. Each has one to three digits, and no digit is in two."""

    def __init__(self, batch_size: int = 16) -> None:
        pixels, digits = map(torch.as_tensor, load_digits(return_X_y=True))
        generator = torch.Generator().manual_seed(0)
        ink, classes = torch.zeros(600, 2, 2, 8, 8), torch.zeros(600, 2, 2, 8, 8, dtype=torch.long)
        unused = iter(torch.randperm(len(digits), generator=generator))
        for scene in range(600):
            for corner in torch.randperm(4, generator=generator)[: 1 + scene % 3].tolist():
                at, digit = (scene, *divmod(corner, 2)), next(unused)
                ink[at], classes[at] = pixels[digit].view(8, 8) / 16, 1 + digits[digit] % 2
        ink, classes = (each.transpose(2, 3).reshape(-1, 16, 16) for each in (ink, classes))
        masks = (classes * (ink > 0)).masked_fill((ink > 0) & (ink < 0.25), UNSURE)
        super().__init__(ink.flatten(1), batch_size)
        noise = torch.randn(ink.shape, generator=generator) * 0.2
        self.columns = [(ink + noise)[:, None], masks, torch.arange(600)]


class SegmentationModel(Model):
    """Four convolutions, which give each pixel a logit for each of three classes."""

    def __init__(self, channels: int = 16, lr: float = 0.01) -> None:
        layers: list[nn.Module] = []
        for inputs, size in ((1, 3), (channels, 5), (channels, 5)):
            layers += [nn.Conv2d(inputs, channels, size, padding="same"), nn.ReLU()]
        super().__init__(nn.Sequential(*layers, nn.Conv2d(channels, 3, 1)), lr)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the loss, the logits, the masks, and the ids that name the worst scenes."""
        images, masks, scenes = batch
        logits = self.net(images)
        loss = functional.cross_entropy(logits, masks, ignore_index=UNSURE)
        return {"loss": loss, "preds": logits, "targets": masks, "ids": scenes}
