"""An update takes at most 256 MiB beyond its inputs and its state. `meta` tensors weigh nothing."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightmeter import metrics as m
from lightmeter.callbacks import MetricMonitor, MetricReport
from lightmeter.metrics import Snapshot
from lightmeter.metrics.cost.base import BaseMetric
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.statistics import ROW_KEYS, Kept
from tests.metrics.catalogue import REGISTERED, cases
from tests.metrics.oracles import is_spectral

LIMIT = 256 << 20


class Peak(TorchDispatchMode):
    """The bytes that operators have allocated and that are still held: now, and at most."""

    now = most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in given:
                self.now += storage.nbytes()
                self.most = max(self.most, self.now)
                weakref.finalize(storage, self.free, storage.nbytes())
        return result

    def free(self, size):
        self.now -= size


def beyond_state(snapshot, inputs, targets, **extras):
    with Peak() as peak:
        snapshot = snapshot.updated(inputs, targets, extras).reduced()
    return peak.most - peak.now


def with_gaps(shape, dtype):
    """No reshape that joins two of its axes is a view."""
    padded = torch.empty([size + 1 for size in shape], dtype=dtype, device="meta")
    return padded[tuple(map(slice, shape))]


def large_batch(case, dtype):
    """One row alone is several blocks, and a float64 copy of the inputs is past the limit."""
    small = case.batch(4)
    classes = list(small["inputs"].shape[small["targets"].ndim :])
    columns = 2 if "tasks" in case.options else 1024 if is_spectral(case.cls) else 1
    shape = [2, 2, (2 if classes else 9) * 2**20 // columns, *[columns] * (columns > 1)]
    if issubclass(case.cls, m.regression.Agreement) and columns == 1:
        shape = [2, shape[-1] * 2] if case.options else [shape[-1] * 4]
    if case.options.get("per_sample") and isinstance(case.metric().statistic(), Kept):
        shape = [math.prod(shape) >> 17, 2**16]  # A row is sorted whole.
    batch = {name: with_gaps(shape, column.dtype) for name, column in small.items()}
    groups = with_gaps(shape[:1], torch.long)
    return batch | {"inputs": with_gaps(shape + classes, dtype), "groups": groups, ROW_KEYS: groups}


def subjects():
    """Each metric per sample and with all its options; but of those that gather alike, one."""
    found = {}
    for first, *_, last in map(cases, REGISTERED):
        for case, dtype in (first, torch.float64), (last, torch.bfloat16):
            gathered = tuple(case.metric().statistics()), "per_sample" in case.options, dtype
            found.setdefault(gathered, pytest.param(case, dtype, id=str(case)))
    return list(found.values())


@pytest.mark.parametrize(("case", "dtype"), subjects())
def test_every_metric_and_what_the_report_adds_to_it(case, dtype, monkeypatch):
    def ends(*args, every=Batch.blocks, **options):
        """The blocks between take as much each. The other tests read them all."""
        blocks = list(every(*args, **options))
        return blocks[:2] + blocks[2:][-1:]

    monkeypatch.setattr(Batch, "blocks", ends)
    spec = MetricMonitor([case.metric()]).specs["val"]
    extra = MetricReport(from_logits=True).extra_statistics(spec)
    snapshot = Snapshot.empty(spec.members, 2, extra)
    assert beyond_state(snapshot, **(batch := large_batch(case, dtype))) < LIMIT
    if dtype.itemsize < 8 and not isinstance(case.metric(), BaseMetric):  # Its blocks are larger.
        assert beyond_state(spec.empty, batch["inputs"], batch["targets"]) < LIMIT


@pytest.mark.parametrize(
    ("k", "shape"), [(10, (2**10, 50_000)), (None, (2**7, 50_000)), (None, (2**20, 4))]
)
def test_lists_of_candidates_with_gains_and_a_mask(k, shape):
    spec = MetricMonitor([m.NDCG(k), m.AveragePrecisionAtK(k), m.HitRate(k)]).specs["val"]
    snapshot = Snapshot.empty(spec.members, extra=MetricReport().extra_statistics(spec))
    scores, gains, mask = (with_gaps(shape, each) for each in (torch.float64, torch.long, bool))
    assert beyond_state(snapshot, scores, gains, mask=mask, **{ROW_KEYS: gains[:, 0]}) < LIMIT


@pytest.mark.parametrize("classes", [200, 2000])
def test_short_rows_of_many_classes_per_sample(classes):
    spec = MetricMonitor([m.CategoricalDice()]).specs["val"]
    snapshot = Snapshot.empty(spec.members, extra=MetricReport().extra_statistics(spec))
    scores, labels = with_gaps((2000, 2, classes), torch.half), with_gaps((2000, 2), torch.long)
    assert beyond_state(snapshot, scores, labels, **{ROW_KEYS: labels[:, 0]}) < LIMIT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_language_models_shifted_logits_are_not_copied(dtype):
    logits = torch.empty(4, 2049, 128_000, dtype=dtype, device="meta")[:, :-1]
    tokens = torch.empty(4, 2049, dtype=torch.long, device="meta")[:, 1:]
    names = ["perplexity", "accuracy", "f1", "brier_score", "ece", "top_k_accuracy"]
    spec = MetricMonitor(names, kind="multiclass", options={"from_logits": True}).specs["val"]
    snapshot = Snapshot.empty(spec.members, extra=MetricReport().extra_statistics(spec))
    assert beyond_state(snapshot, logits, tokens, **{ROW_KEYS: tokens[:, 0]}) < LIMIT


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_rounding_the_scores_of_a_segmentation_batch(kind):
    options = {"from_logits": True, "class_dim": 1}
    empty = MetricMonitor(["auroc"], kind=kind, options=options).specs["train"].empty
    masks = torch.empty(8, 1024, 512, dtype=torch.long, device="meta")
    scores = torch.empty((8, 4, 1024, 512) if kind == "multiclass" else masks.shape, device="meta")
    assert beyond_state(empty, scores, masks, sample_weight=masks.float()) < LIMIT


def test_the_measure_sees_a_copy():
    images = torch.empty(2**26, device="meta")
    snapshot = Snapshot.empty(m.MetricStack(torch.nn.L1Loss()).members())
    assert beyond_state(snapshot, images, images) >= LIMIT
