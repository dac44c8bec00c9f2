"""Runs a report over fixed predictions."""

import torch
from lightning.pytorch import LightningModule

from lightmeter.callbacks import MetricReport
from tests.callbacks import toys


class Given(LightningModule):
    """Returns its batch, which holds the step's outputs."""

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return batch


def batches(size, **columns):
    def rows(value, part):
        is_heads = isinstance(value, dict)
        return {k: rows(v, part) for k, v in value.items()} if is_heads else value[part]

    targets = columns["targets"]
    count = len(next(iter(targets.values())) if isinstance(targets, dict) else targets)
    dealt = [rows(columns, slice(at, at + size)) for at in range(0, count, size)]
    return torch.utils.data.DataLoader(dealt, batch_size=None)


def run(monitor, data, logger=False, **options):
    """The trainer and the report after a test. No figure is drawn unless asked for."""
    report = MetricReport(**{"max_figures": 0} | options)
    trainer = toys.trainer(monitor, report, logger=logger)
    trainer.test(Given(), data, verbose=False)
    return trainer, report


def found(monitor, size=50, from_logits=None, **columns):
    (findings,) = run(monitor, batches(size, **columns), from_logits=from_logits)[1].findings(
        "test"
    )
    return findings


def named(items):
    return {item["name"]: item for item in items}


def charts(findings, head=0):
    return named(findings["heads"][head]["charts"])


def guesses(findings):
    return {line["name"]: line["guess"] for line in findings["lines"]}


def binary_rows(*shape, share=0.3):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(shape, generator=generator) < share).long()
    return torch.randn(shape, generator=generator) + 2 * labels - 1, labels


def class_rows(count, classes, skill=2.0):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(count, generator=generator) ** 2 * classes).long()
    logits = torch.randn(count, classes, generator=generator)
    logits[torch.arange(count), labels] += skill
    return logits, labels
