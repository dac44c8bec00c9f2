"""Fine-tunes a pretrained language model on Python's own help topics. Needs `lightmeter[language]`.

The steps return Hugging Face's output untouched: the config says where the logits and labels are.
"""

import re
from pydoc_data.topics import topics
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


class HelpTopics(LightningDataModule):
    """Paragraphs, padded to the longest in their batch. Padding has the label -100."""

    def __init__(self, pretrained: str, batch_size: int = 4, max_tokens: int = 48) -> None:
        super().__init__()
        self.batch_size, self.max_tokens = batch_size, max_tokens
        self.tokenizer: Any = AutoTokenizer.from_pretrained(pretrained)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        parts = (part.split() for text in topics.values() for part in re.split(r"\n\s*\n", text))
        self.paragraphs = list(dict.fromkeys(" ".join(words) for words in parts if len(words) > 8))

    def _collate(self, texts: list[str]) -> dict[str, torch.Tensor]:
        options = {"padding": True, "truncation": True, "max_length": self.max_tokens}
        batch = dict(self.tokenizer(texts, return_tensors="pt", **options))
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["tokens"] = (batch["labels"][:, 1:] != -100).sum()  # what the loss is a mean over
        return batch

    def _loader(self, paragraphs: Any, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(paragraphs, self.batch_size, shuffle, collate_fn=self._collate)

    def train_dataloader(self) -> DataLoader[Any]:
        """All but the first 32 paragraphs, shuffled."""
        return self._loader(self.paragraphs[32:], shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        """The first 16 paragraphs."""
        return self._loader(self.paragraphs[:16])

    def test_dataloader(self) -> DataLoader[Any]:
        """The next 16."""
        return self._loader(self.paragraphs[16:32])


class LanguageModel(LightningModule):
    """A causal language model from Hugging Face."""

    def __init__(self, pretrained: str, lr: float = 5e-5) -> None:
        super().__init__()
        self.lr = lr
        self.net: Any = AutoModelForCausalLM.from_pretrained(pretrained)
        self.train()

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """The model's output, which holds `loss` and `logits`."""
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        return self.net(**inputs, use_cache=False)

    validation_step = test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW."""
        return torch.optim.AdamW(self.parameters(), self.lr)
