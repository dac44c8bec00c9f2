"""Metrics of single rows and of queries, and what the worst rows add to an evaluation."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection, image, retrieval, segmentation

from benchmarks import harness
from benchmarks.harness import Comparison, race
from benchmarks.metrics import against_fastest, batches, on_device, sentences
from lightmeter import metrics
from lightmeter.callbacks import MetricMonitor, MetricReport

Batches = list[tuple[torch.Tensor, ...]]


def comparisons() -> Iterator[Comparison]:
    torch.manual_seed(0)
    yield from _dice()
    yield from _retrieval()
    yield from _worst_rows()


def _ours(metric: Any, data: Batches) -> Callable[[], object]:
    def run() -> object:
        running = metrics.Running(metric)
        for batch in data:
            running.update(*batch)
        return running.average

    return run


def _theirs(build: Callable[[], Any], data: Batches, arguments: Any) -> Callable[[], object]:
    def run() -> object:
        metric = build().to(harness.DEVICE)
        for batch in data:
            metric.update(*arguments(*batch))
        return metric.compute()

    return run


def _maps(count: int, rows: int, classes: int, *size: int) -> Batches:
    labels = torch.randint(classes, (rows, *size))
    return [(on_device(torch.randn(rows, classes, *size)), on_device(labels))] * count


def _dice() -> Iterator[Comparison]:
    """From logits, so each side finds the best class."""
    for shape in ((8, 21, 256, 256), (2, 4, 96, 96, 96), (16, 3, 64, 64)):
        data, classes = _maps(3 if shape[2] > 64 else 30, *shape), shape[1]

        def monai(data: Batches = data, classes: int = classes) -> object:
            metric = importlib.import_module("monai.metrics").DiceMetric(num_classes=classes)
            for x, y in data:
                metric(x.argmax(1, keepdim=True), y[:, None])
            return metric.aggregate()

        runners = {
            "ours": _ours(metrics.CategoricalDice(class_dim=1), data),
            "torchmetrics": _theirs(
                lambda n=classes: segmentation.DiceScore(n, average="macro", input_format="index"),
                data,
                lambda x, y: (x.argmax(1), y),
            ),
        }
        times = race(runners | ({"MONAI": monai} if importlib.util.find_spec("monai") else {}), 5)
        ours, workload = times.pop("ours"), "Dice, " + " x ".join(map(str, shape))
        for peer, seconds in times.items():
            yield Comparison(workload, ours, seconds, peer, 5 if peer == "MONAI" else 10)
    yield against_fastest("PSNR, 16 x 3 x 128 x 128", psnr(images()), 1)


def images() -> Batches:
    return [tuple(on_device(torch.rand(16, 3, 128, 128)) for _ in range(2))] * 10


def psnr(data: Batches) -> dict[str, Callable[[], object]]:
    return {
        "ours": _ours(metrics.PSNR(data_range=1), data),
        "torchmetrics": _theirs(
            lambda: image.PeakSignalNoiseRatio(1.0, dim=(1, 2, 3)), data, lambda *pair: pair
        ),
    }


def _lists(count: int, queries: int, candidates: int) -> Batches:
    """About ten candidates of each query are relevant. The peer needs scores above 0."""

    def one() -> tuple[torch.Tensor, ...]:
        gains = (torch.rand(queries, candidates) < 10 / candidates).long()
        return on_device((torch.randn(gains.shape) + gains).sigmoid()), on_device(gains)

    return [one() for _ in range(count)]


def _retrieval() -> Iterator[Comparison]:
    three = retrieval.RetrievalNormalizedDCG, retrieval.RetrievalMRR, retrieval.RetrievalRecall
    for count, queries, candidates, k in (
        (1, 256, 100, 10),
        (8, 256, 100, 10),
        (1, 64, 50_000, 10),
        (2, 128, 3000, 50),
    ):
        data = _lists(count, queries, candidates)
        numbers = on_device(torch.arange(count * queries)).view(count, queries, 1)
        numbered = [(x, y, n.expand_as(y)) for (x, y), n in zip(data, numbers, strict=True)]
        runners = {
            "ours": _ours(metrics.stack_of("ndcg,mrr,recall", "retrieval", {"k": k}), data),
            "torchmetrics": _theirs(
                lambda k=k: MetricCollection([each(top_k=k) for each in three]),
                numbered,
                lambda *batch: batch,
            ),
        }
        workload = f"NDCG, MRR and recall at {k}, {count} of {queries} x {candidates:,}"
        yield against_fastest(workload, runners, 100)


class _Ready(torch.utils.data.Dataset[Any]):
    """Rows that are in their batches already."""

    def __init__(self, data: Batches) -> None:
        self.data, self.size = data, len(data[0][0])

    def __len__(self) -> int:
        return self.size * len(self.data)

    def __getitems__(self, indices: list[int]) -> Any:
        return self.data[indices[0] // self.size]


class _Given(LightningModule):
    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return {"preds": batch[0], "targets": batch[1]}


class _Timed(MetricMonitor):
    """Adds up the time in its hooks, which call the report."""

    seconds = 0.0

    def _timed(self, hook: Callable[..., None], *args: Any) -> None:
        start = time.perf_counter()
        hook(*args)
        self.seconds += time.perf_counter() - start

    def on_test_start(self, *args: Any) -> None:
        self._timed(super().on_test_start, *args)

    def on_test_batch_end(self, *args: Any) -> None:
        self._timed(super().on_test_batch_end, *args)

    def on_test_epoch_end(self, *args: Any) -> None:
        self._timed(super().on_test_epoch_end, *args)


def measuring_time(kind: str, data: Batches) -> float:
    """The seconds that a monitor takes for a test with a report."""
    size, options = len(data[0][0]), {"from_logits": True}
    options |= {} if kind == "regression" else {"mask_target": -100}
    loader = DataLoader(_Ready(data), size, collate_fn=lambda batch: batch)
    monitor = _Timed(kind=kind, options=options)
    with mock.patch.object(MetricReport, "teardown"):  # Nothing is drawn or written.
        Trainer(
            accelerator=harness.DEVICE.type,
            devices=1,
            callbacks=[monitor, MetricReport(from_logits=True)],
            logger=False,
            enable_progress_bar=False,
        ).test(_Given(), loader, verbose=False)
    return monitor.seconds


def _worst_rows() -> Iterator[Comparison]:
    for workload, kind, data in (
        ("64 x 10 classes", "multiclass", batches("multiclass", 500, 64, 10)),
        ("256 x 1000 classes", "multiclass", batches("multiclass", 50, 256, 1000)),
        ("1024 binary rows", "binary", batches("binary", 200, 1024)),
        ("100,000 regression rows", "regression", batches("regression", 20, 100_000)),
        ("8 x 21 x 256 x 256 maps", "segmentation", _maps(5, 8, 21, 256, 256)),
        ("64 x 50,000 candidates", "retrieval", _lists(1, 64, 50_000) * 5),
        ("sequences of uneven length", "multiclass", sentences(200)),
    ):
        with_them, without = [], []
        for _ in range(7):
            with_them.append(measuring_time(kind, data))
            with mock.patch("lightmeter.callbacks.report.heads.row_errors", return_value=[]):
                without.append(measuring_time(kind, data))
        times = median(with_them), median(without)
        yield Comparison(f"with the worst rows, {workload}", *times, "without", 1 / 1.1)
