"""The worst rows, against a sort of all the rows' errors."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from pytest import approx
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from lightmeter import metrics as m
from lightmeter.callbacks import BestMetrics, MetricMonitor, MetricReport
from lightmeter.callbacks.monitor import ids
from lightmeter.metrics.engine import backlog
from lightmeter.metrics.kernels import arrays
from tests.callbacks import toys
from tests.callbacks.report import support
from tests.callbacks.report.support import batches, found, named, run

LOGITS, LABELS = support.class_rows(300, 5)
LOSSES = functional.cross_entropy(LOGITS.double(), LABELS, reduction="none")


def table(findings, head=0):
    own = named(findings["heads"][head]["tables"])["worst_rows"]
    columns = dict(zip(own["columns"], map(list, zip(*own["data"], strict=True)), strict=True))
    return columns | {"note": own["note"]}


def worst(errors):
    return np.argsort(-np.asarray(errors), kind="stable")[:20].tolist()


def dataset(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def of_loader(monitor, loader):
    return table(run(monitor, loader)[1].findings("test")[0])


@pytest.mark.parametrize(
    "change", [torch.clone, lambda x: x.softmax(1), lambda x: x.log_softmax(1)]
)
def test_classes_by_cross_entropy_however_their_scores_come(change):
    monitor = MetricMonitor(kind="multiclass", classes=list("abcde"))
    got, want = table(found(monitor, preds=change(LOGITS), targets=LABELS)), worst(LOSSES)
    assert got["id"] == want
    assert got["error"] == approx(LOSSES[want].tolist(), rel=1e-5)
    assert got["target"] == ["abcde"[at] for at in LABELS[want]]
    assert got["prediction"] == ["abcde"[at] for at in LOGITS[want].argmax(1)]
    assert "place in the pass" in got["note"]


@pytest.mark.parametrize(("names", "options"), [("f1", {"from_logits": True}), ("auroc", {})])
def test_a_binary_head_shows_probabilities_and_no_dropped_row(names, options):
    logits, labels = support.binary_rows(200)
    losses = functional.binary_cross_entropy_with_logits(logits, labels * 1.0, reduction="none")
    mask, weight, dropped = torch.ones(200).bool(), torch.rand(200), worst(losses)[:3]
    mask[dropped[0]], weight[dropped[1]], labels[dropped[2]], losses[dropped] = False, 0, -1, -1
    monitor = MetricMonitor(names, kind="binary", options=options)
    got = table(found(monitor, preds=logits, targets=labels, mask=mask, sample_weight=weight))
    assert got["id"] == worst(losses)
    assert got["target"] == labels[got["id"]].tolist()
    assert got["prediction"] == approx(logits[got["id"]].sigmoid().tolist())


@pytest.mark.parametrize("block", [2, 10**6])
def test_tasks_show_their_worst_in_the_targets_own_units(monkeypatch, block):
    monkeypatch.setitem(backlog._BLOCK, True, block)
    preds, targets = torch.randn(2, 40, 2, 3, generator=torch.Generator().manual_seed(0))
    targets[::3, :, 1], targets[5], preds[7, 1, 2] = math.nan, math.nan, math.nan
    options = {"tasks": ["a", "b", "c"]}
    monitor = MetricMonitor("mae", kind="regression", options=options, target_scale=10)
    got, errors = table(found(monitor, 7, preds=preds, targets=targets)), abs(preds - targets) * 10
    means = errors.nanmean((1, 2)).nan_to_num(-1).index_fill(0, torch.tensor(7), math.inf)
    assert got["id"] == worst(means)
    assert got["error"] == approx([math.nan, *means[got["id"][1:]].tolist()], nan_ok=True)
    at = errors[got["id"][1:]].nan_to_num(-1).flatten(1).argmax(1)
    assert got["task"] == ["c", *("abc"[each % 3] for each in at)]
    assert got["target"][1:] == approx((targets.flatten(1)[got["id"][1:], at] * 10).tolist())


def test_images_by_their_dice_with_the_classes_most_mistaken():
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(3, (30, 6, 6), generator=generator)
    logits = torch.randn(30, 3, 6, 6, generator=generator) + functional.one_hot(masks).movedim(3, 1)
    logits[4, 1], masks[4, :3] = 99, 2
    monitor = MetricMonitor(kind="segmentation", options={"exclude_classes": 0})
    got = table(found(monitor, 4, preds=logits, targets=masks))
    pairs = zip(masks.flatten(1), logits.argmax(1).flatten(1), strict=True)
    errors = np.float32([1 - sk.f1_score(*each, labels=[1, 2], average="macro") for each in pairs])
    assert (got["id"], got["error"]) == (worst(errors), approx(errors[worst(errors)].tolist()))
    assert (got["id"][0], got["target"][0], got["prediction"][0]) == (4, 2, 1)
    monitor = MetricMonitor(kind="binary_segmentation", options={"from_logits": True})
    got = table(found(monitor, preds=logits[:, 1:2], targets=masks == 1))
    assert got["prediction"] == (logits[got["id"], 1] > 0).sum((1, 2)).tolist()


def test_queries_quantiles_spectra_and_psnr_each_have_their_error():
    x, y = LOGITS.softmax(1), LOGITS.flip(0).softmax(1)
    heads = {
        "query": m.MeanReciprocalRank(),
        "forecast": m.PinballLoss([0.1, 0.3, 0.5, 0.7, 0.9]),
        "spectrum": m.SID(),
        "image": m.PSNR(data_range=1),
        "own": lambda inputs, targets, **extras: torch.tensor(float(len(extras))),
    }
    preds = {"query": LOGITS, "forecast": LOGITS, "spectrum": x, "image": x, "own": x}
    targets = {"query": LABELS, "forecast": y[:, 0], "spectrum": y, "image": y, "own": y}
    findings = found(MetricMonitor(heads=heads), preds=preds, targets=targets)
    gaps, quantiles = y[:, :1] - LOGITS, torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    errors = [
        1 - 1 / (LOGITS.gather(1, LABELS[:, None]) <= LOGITS).sum(1),
        torch.maximum(quantiles * gaps, (quantiles - 1) * gaps).mean(1),
        ((x - y) * (x / y).log()).mean(1),
        (x - y).square().mean(1),
    ]
    for at, own in enumerate(errors):
        assert table(findings, at)["error"] == approx(own[worst(own)].tolist(), rel=1e-5)
    queries = table(findings)
    assert (queries["id"], queries["target"]) == (worst(errors[0]), LABELS[queries["id"]].tolist())
    assert named(findings["lines"])["own/<lambda>"]["value"] == 0  # It was given no keys.


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("given", [None, "numbers", "text"])
@pytest.mark.parametrize("is_numpy", [True, False])
def test_ties_give_the_same_rows_at_any_batch_size_and_order(monkeypatch, given, is_numpy):
    monkeypatch.setattr(arrays, "NUMPY_ON_CPU", is_numpy)
    monkeypatch.setattr(ids, "_NAMES_KEPT", 50)
    errors = (torch.arange(200) % 7).float()
    names = {"numbers": [-(2**62) + n for n in range(200)], "text": [f"{n:03}" for n in range(200)]}
    own = {"ids": names[given]} if given else {}
    rows = dataset(preds=errors, targets=errors * 0, **own)
    want = [str(names[given][at]) if given else at for at in worst(errors)]
    for size, shuffle in ((1, False), (33, True), (500, True)):
        got = of_loader(MetricMonitor("mae"), DataLoader(rows, size, shuffle))
        assert got["id"] == want
    streams = [DataLoader(Stream(rows), 9), DataLoader(Stream(rows[:: -1 if given else 1]), 64)]
    first, second = (of_loader(MetricMonitor("mae"), each) for each in streams)
    assert first == second
    assert first["error"] == [6] * 20


def test_an_index_stays_right_with_workers_a_subset_and_skipped_batches():
    def step(model, outputs, batch, batch_idx):
        return None if batch_idx == 1 else outputs

    for options in ({"sampler": range(299, 99, -1), "num_workers": 1}, {}):
        report, data = MetricReport(max_figures=0), toys.loader((LOGITS, LABELS), 50, **options)
        toys.trainer(toys.monitor(), report).test(toys.Echo(step), data, verbose=False)
        seen = [at for n, batch in enumerate(data.batch_sampler) if n != 1 for at in batch]
        got = table(report.findings("test")[0])
        assert got["id"] == [seen[at] for at in worst(LOSSES[seen])]
        assert "index in the data set" in got["note"]


def test_flattened_rows_get_places_and_ids_that_do_not_fit_a_warning():
    def step(model, outputs, batch, batch_idx):
        twice = {name: outputs[name].repeat_interleave(2, 0) for name in ("preds", "targets")}
        return twice | {"ids": batch[1]}

    report = MetricReport(max_figures=0)
    with pytest.warns(UserWarning, match="one integer or text for each row"):
        toys.trainer(toys.monitor(), report).test(toys.Echo(step), toys.loader((LOGITS, LABELS)))
    assert table(report.findings("test")[0])["id"] == worst(LOSSES.repeat_interleave(2))


def test_the_best_epochs_rows_come_by_a_path_and_survive_a_checkpoint():
    def step(model, outputs, batch, batch_idx):
        logits = batch[0] * (1 + 9 * model.current_epoch)
        loss = functional.cross_entropy(logits, batch[1]) + 0 * model.weight
        return outputs | {"preds": logits, "loss": loss}

    report, columns = MetricReport(max_figures=0), (LOGITS, LABELS, torch.arange(300) + 1000)
    fit = toys.trainer(toys.monitor(extras={"ids": "batch.2"}), BestMetrics(), report, max_epochs=2)
    fit.fit(
        toys.Echo(step),
        toys.loader((LOGITS[:8], LABELS[:8])),
        toys.loader(columns),
    )
    resumed = MetricReport()
    resumed.load_state_dict(report.state_dict())
    got = table(resumed.findings("fit")[0])
    assert got["id"] == [1000 + at for at in worst(LOSSES)]
    assert got["error"] == approx(LOSSES[worst(LOSSES)].tolist(), rel=1e-5)


def test_ids_stay_text_in_the_page_and_in_mlflows_table():
    from lightmeter.loggers import MLflowLogger

    names = ["007", "<script>alert(1)</script>", "=1+1", Path("a/é.png"), "1e5"]
    sent, logger = {}, MLflowLogger(tracking_uri="sqlite:///unused.db")
    logger.log_file = lambda content, path: sent.update({path: content})
    logger.list_tables = logger.log_metrics = logger.finalize = logger.save = lambda *a, **k: None
    data = batches(2, preds=-torch.arange(5.0) + 9, targets=torch.zeros(5), ids=names)
    page = Path(run(MetricMonitor("mae"), data, logger)[1].path).read_text("utf-8")
    stored = json.loads(sent["test/worst_rows.json"])
    assert stored["columns"] == ["id", "target", "prediction", "error"]
    assert [row[0] for row in stored["data"]] == list(map(str, names))
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ([torch.tensor(7), torch.tensor(9)], [9, 7]),
        (np.array([[7], [9]], np.uint8), [9, 7]),
        (torch.tensor([7.0, 9.5]), ["9.5", "7"]),
        ((b"a", b"b"), ["b", "a"]),
        ([2**70, 1], ["1", str(2**70)]),
        ([("a", "b"), torch.tensor([1, 2])], None),
        ({"user": [1, 2], "item": [3, 4]}, None),
        (torch.tensor([[5, 6]]), None),
        ([[1, 2, 3], [4]], None),
        (torch.ones(2).to_sparse(), None),
    ],
)
def test_only_what_is_plainly_one_id_per_row_is_taken_for_that(given, want, recwarn):
    model, report = support.Given(), MetricReport(max_figures=0)
    model.test_step = lambda batch: {"preds": batch, "targets": batch * 0, "ids": given}
    toys.trainer(MetricMonitor("mae"), report).test(model, DataLoader([1.0, 2.0], 2), verbose=False)
    assert table(report.findings("test")[0])["id"] == (want or [1, 0])
    assert any("`ids`" in str(each.message) for each in recwarn) == (not want)


def test_rows_that_lack_the_first_batchs_kind_of_id_say_so():
    def kept(batch):
        return {
            "preds": torch.tensor([x for x in batch if x]),
            "targets": torch.zeros(len([x for x in batch if x])),
        }

    data = DataLoader([0.0, 1.0, 2.0, 3.0], 2, sampler=[3, 2, 1, 0], collate_fn=kept)
    assert of_loader(MetricMonitor("mae"), data)["id"] == ["3", "2", "place 2"]


def test_a_batch_sampler_stays_the_users_own():
    class Resizing(toys.Echo):
        def on_test_start(self):
            sampler = self.trainer.test_dataloaders.batch_sampler
            assert isinstance(sampler, torch.utils.data.BatchSampler)
            assert type(copy.deepcopy(sampler)) is torch.utils.data.BatchSampler
            sampler.note = "written"

    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    data, report = toys.loader((LOGITS, LABELS), 50, **options), MetricReport(max_figures=0)
    own = data.batch_sampler
    for _ in range(2):
        toys.trainer(toys.monitor(), report).test(Resizing(), data, verbose=False)
        assert table(report.findings("test")[0])["id"] == worst(LOSSES)
        assert data.batch_sampler is own
    assert own.note == "written"
