"""Metrics alone, against the fastest peer. Our input checks are on."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional
from torchmetrics.classification import MulticlassAUROC, MultilabelAUROC, MultilabelF1Score

from benchmarks import harness
from benchmarks.harness import Comparison, race
from benchmarks.peers import FAMILIES, Problem
from lightmeter.metrics import (
    BinaryAUROC,
    BinaryF1,
    CategoricalAUROC,
    CategoricalCrossEntropy,
    MultiHeadMetric,
    Running,
)

FOUR = ("accuracy", "precision", "recall", "f1")
ERRORS = ("mse", "mae", "r2", "pearson")
MILLION, LARGE = 1_000_000, 1_100_000
LOGITS = ((16_000, 12), (600, 1000))  # rows and classes
TAGGING = Problem("multiclass", FOUR, 9, ignored=-100)


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(harness.DEVICE)


def sometimes(labels: torch.Tensor, share: float, ignored: float) -> torch.Tensor:
    """The labels, with a share of them replaced by the ignored one."""
    return labels.masked_fill(torch.rand(labels.shape, device=labels.device) < share, ignored)


def batches(family: str, count: int, rows: int, classes: int = 0) -> list[tuple[torch.Tensor, ...]]:
    """Random batches, from a model that is somewhat right. At most 20 differ."""

    def one() -> tuple[torch.Tensor, torch.Tensor]:
        if family == "regression":
            targets = torch.randn(rows)
            return targets + torch.randn(rows), targets
        targets = torch.randint(classes or 2, (rows,))
        if not classes:
            return (torch.randn(rows) + targets - 0.5).sigmoid(), targets
        scores = torch.randn(rows, classes)
        scores[torch.arange(rows), targets] += 2
        return scores.softmax(1), targets

    distinct = [tuple(map(on_device, one())) for _ in range(min(count, 20))]
    return [distinct[at % len(distinct)] for at in range(count)]


def sentences(count: int) -> list[tuple[torch.Tensor, ...]]:
    """Batches of 16 padded sequences, each batch of its own length."""
    return [
        (x.view(16, length, -1), sometimes(y, 0.2, -100).view(16, length))
        for length in torch.randint(10, 128, (count,)).tolist()
        for x, y in batches("multiclass", 1, 16 * length, TAGGING.classes)
    ]


def against_fastest(
    workload: str, runners: Mapping[str, Callable[[], object]], target: float, rounds: int = 5
) -> Comparison:
    times = race(runners, rounds)
    ours = times.pop("ours")
    fastest = min(times, key=times.__getitem__)
    return Comparison(workload, ours, times[fastest], fastest, target)


def comparisons() -> Iterator[Comparison]:
    torch.manual_seed(0)
    for workload, problem, count, rows, target in [
        ("4 multiclass metrics, 56 x 12", Problem("multiclass", FOUR, 12), 1000, 56, 8),
        ("4 binary metrics, 56", Problem("binary", FOUR), 1000, 56, 30),
        ("4 regression metrics, 56", Problem("regression", ERRORS), 1000, 56, 20),
        ("4 multiclass metrics, 288 x 1000", Problem("multiclass", FOUR, 1000), 100, 288, 10),
        ("4 regression metrics, 1.1 million", Problem("regression", ERRORS), 10, LARGE, 2),
        ("4 binary metrics, 1.1 million", Problem("binary", FOUR), 10, LARGE, 12),
        ("AUROC and AUPRC, 2.2 million", Problem("binary", ("auroc", "auprc")), 25, 88_000, 20),
    ]:
        data = batches(problem.family, count, rows, problem.classes)
        yield against_fastest(workload, problem.streams(data), target)
    yield from _cross_entropy()
    yield from _masked()
    yield from _tokens()
    yield from _awkward()
    yield from _everyday()


def logits(rows: int, classes: int) -> list[tuple[torch.Tensor, ...]]:
    return [(x.log(), y) for x, y in batches("multiclass", 10, rows, classes)]


def losses(data: list[tuple[torch.Tensor, ...]]) -> dict[str, Callable[[], object]]:
    return {
        "ours": lambda: _fed(Running(CategoricalCrossEntropy(from_logits=True)), data),
        "torch's loss": lambda: float(sum(functional.cross_entropy(*batch) for batch in data)),
    }


def _cross_entropy() -> Iterator[Comparison]:
    for rows, classes in LOGITS:
        runners = losses(logits(rows, classes))
        yield against_fastest(f"cross-entropy, {rows:,} x {classes}", runners, 1)


def _masked() -> Iterator[Comparison]:
    data = [(x, sometimes(y, 1 / 3, -1)) for x, y in batches("binary", 5, MILLION)]
    runners = Problem("binary", FOUR, ignored=-1).streams(data)
    yield against_fastest("4 binary metrics, a million, a third masked", runners, 4)

    labels = sometimes(on_device(torch.randint(21, (8, 256, 256))), 0.05, 255)
    problem = Problem("multiclass", ("iou", "accuracy"), 21, ignored=255, class_dim=1)
    runners = problem.streams([(on_device(torch.randn(8, 21, 256, 256)), labels)] * 3)
    yield against_fastest("IoU and accuracy, 8 x 21 x 256 x 256", runners, 4)

    tasks = [(x.view(-1, 100), y.view(-1, 100)) for x, y in batches("binary", 40, 25_600)]
    tasks = [(x, sometimes(y, 0.5, -1)) for x, y in tasks]

    options = {"ignore_index": -1, "validate_args": False}
    runners = {
        "ours": lambda: _fed(Running(BinaryAUROC(tasks=100)), tasks),
        "torchmetrics": lambda: _fed(MultilabelAUROC(100, **options), tasks),
    }
    yield against_fastest("masked AUROC, 100 tasks", runners, 5)


def _tokens() -> Iterator[Comparison]:
    scores, tokens = map(on_device, (torch.randn(2048, 50257), torch.randint(50257, (2048,))))
    runners = Problem("multiclass", ("accuracy", "f1"), 50257).streams([(scores, tokens)] * 2)
    ours = runners["ours"]
    for name in "torchmetrics", "ignite's matrix":  # They would count in a matrix of 20 GB.
        runners.pop(name, None)
    if len(runners) > 1:
        yield against_fastest("token accuracy and F1, 2048 x 50257", runners, 7, rounds=3)
    runners = {"ours": ours, "one amax": lambda: [scores.amax(1) for _ in range(2)]}
    yield against_fastest("the same, against reading the logits", runners, 1 / 1.5)


def _awkward() -> Iterator[Comparison]:
    five, data = Problem("multiclass", (*FOUR, "mcc"), 10), batches("multiclass", 200, 64, 10)
    device, heads = data[0][0].device, [f"head{at}" for at in range(20)]

    def our_heads() -> object:
        running = Running(MultiHeadMetric(**{head: five.ours() for head in heads}))
        for x, y in data:
            running.update(dict.fromkeys(heads, x), dict.fromkeys(heads, y))
        return running.average

    one_head = five.streams(data)["torchmetrics"]
    runners = {"ours": our_heads, "torchmetrics": lambda: [one_head() for _ in heads]}
    yield against_fastest("20 heads of 5 metrics", runners, 4, rounds=3)

    four, wide = Problem("binary", FOUR), batches("binary", 20, 1024)
    group = on_device(torch.randint(50, (1024,)))

    def our_groups() -> object:
        running = Running(four.ours(), groups=50)
        for x, y in wide:
            running.update(x, y, groups=group)
        return running.scores()

    def their_groups() -> object:
        collections = [four.torchmetrics(device) for _ in range(50)]
        for x, y in wide:
            for at, collection in enumerate(collections):
                collection.update(x[group == at], y[group == at])
        return [collection.compute() for collection in collections]

    yield against_fastest("50 groups", {"ours": our_groups, "torchmetrics": their_groups}, 4, 3)

    # No peer weights these, so theirs is the lighter job of leaving the weights out.
    problem, data = Problem("multiclass", FOUR, 100), batches("multiclass", 200, 300, 100)
    weight = on_device(torch.rand(300))

    def weighted() -> object:
        running = Running(problem.ours())
        for x, y in data:
            running.update(x, y, sample_weight=weight)
        return running.average

    yield against_fastest("weighted, 300 x 100", problem.streams(data) | {"ours": weighted}, 4)
    for name, change in (
        ("bf16", torch.Tensor.bfloat16),
        ("non-contiguous", lambda x: x.T.contiguous().T),
    ):
        changed = [(change(x), y) for x, y in data[:20]] * 10
        yield against_fastest(f"{name}, 300 x 100", problem.streams(changed), 4)


def _everyday() -> Iterator[Comparison]:
    yield against_fastest("4 tagging metrics, uneven lengths", TAGGING.streams(sentences(200)), 2)

    data = [(x, sometimes(y, 0.3, torch.nan)) for x, y in batches("regression", 10, 100_000)]
    runners = Problem("regression", ERRORS, missing=True).streams(data)
    yield against_fastest("4 regression metrics, 100,000, 30% missing", runners, 2)

    tasks = [(x.view(-1, 12), y.view(-1, 12)) for x, y in batches("binary", 10, 60_000)]
    runners = {
        "ours": lambda: _fed(Running(BinaryF1(tasks=12)), tasks),
        "torchmetrics": lambda: _fed(MultilabelF1Score(12, validate_args=False), tasks),
    }
    yield against_fastest("F1 of 12 tasks, 5000 rows", runners, 2)

    data = logits(5000, 12)
    runners = {
        "ours": lambda: _fed(Running(CategoricalAUROC(from_logits=True)), data),
        "torchmetrics": lambda: _fed(MulticlassAUROC(12, validate_args=False), data),
    }
    yield against_fastest("AUROC of logits, 5000 x 12", runners, 2)


def _fed(metric: Any, data: list[tuple[torch.Tensor, ...]]) -> object:
    metric = metric.to(harness.DEVICE)
    for x, y in data:
        metric.update(x, y)
    return metric.compute()


def single_metrics() -> Iterator[Comparison]:
    """Every metric that a peer has, alone: streamed, and as a direct call."""
    torch.manual_seed(0)
    for family, spellings in FAMILIES.items():
        classes = 13 * (family == "multiclass")
        for rows, count in ((11_000, 32), (900_000 // (classes or 1), 4)):
            data = batches(family, count, rows, classes)
            for name in spellings:
                problem, workload = Problem(family, (name,), classes), f"{family} {name}, {rows}"
                yield against_fastest(f"streamed: {workload}", problem.streams(data), 1, 3)
                calls = problem.calls(*data[0], times=count // 4)
                yield against_fastest(f"direct: {workload}", calls, 0.8, 3)
