"""What each rank runs in `test_ranks.py`. It checks itself, then leaves its values in a file."""

import json
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import sklearn.metrics as sk
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from pytest import approx
from torch.utils.data import DataLoader, Sampler, SubsetRandomSampler
from torchmetrics.classification import MulticlassF1Score

from lightmeter.callbacks import (
    BestMetrics,
    HealthMonitor,
    MetricMonitor,
    MetricReport,
    ThresholdTuner,
)
from lightmeter.metrics import (
    Bootstrap,
    CategoricalAccuracy,
    CategoricalDice,
    CategoricalF1,
    Running,
)
from tests.callbacks.health import ranks as health
from tests.callbacks.report.support import Given, charts
from tests.callbacks.toys import Echo, Resumable, loader, logged, monitor, rows, trainer, truth

TRAIN, VAL = rows(96), rows(101, seed=1)


def staged(stage, values):
    return approx({f"{stage}/{name}": value for name, value in truth(*values).items()})


def each_row_counts_once(make):
    """At sizes 50 and 33 the repeated row is alone in its batch. With one row, it is all."""
    for size, data in ((8, VAL), (50, VAL), (33, VAL), (8, rows(1))):
        run = make(monitor())
        assert run.validate(Echo(), loader(data, size), verbose=False) == [staged("val", data)]
    run = make(monitor(), max_epochs=2, num_sanity_val_steps=2, enable_progress_bar=True)
    run.fit(Echo(), loader(TRAIN), loader(VAL, num_workers=1, multiprocessing_context="fork"))
    assert logged(run.logger, "train") == approx(truth(*TRAIN))
    assert run.logger.values("val/support") == [101, 101]
    return {key: float(value) for key, value in run.callback_metrics.items()}


def other_repeats_count_once(make, rank, ranks):
    class Pads(Sampler):
        """Fills every rank's last batch."""

        def __len__(self):
            return 8 * math.ceil(101 / 8 / ranks)

        def __iter__(self):
            return (index % 101 for index in range(rank * len(self), (rank + 1) * len(self)))

    own = {"use_distributed_sampler": False}
    result = make(monitor(), **own).test(Echo(), loader(VAL, sampler=Pads()), verbose=False)
    assert result == [staged("test", VAL)]
    mine = [column[:96][rank::ranks] for column in VAL]  # The same indices are other rows here.
    result = make(monitor(), **own).test(
        Echo(), loader(mine, sampler=range(96 // ranks)), verbose=False
    )
    assert result == [staged("test", [column[:96] for column in VAL])]

    def tested(data, **options):
        return make(monitor(), **options).test(Echo(), data, verbose=False)

    few = loader(mine, sampler=range(5))  # and so are these
    assert tested(few, **own) == [staged("test", [column[: 5 * ranks] for column in VAL])]
    uneven = loader(mine, sampler=range(96 // ranks) if rank else None)
    assert tested(uneven, **own) == [staged("test", [column[:96] for column in VAL])]
    torch.manual_seed(0)
    shuffled = loader(VAL, sampler=SubsetRandomSampler(range(41)))
    assert tested(shuffled) == [staged("test", [column[:41] for column in VAL])]
    assert tested(loader(VAL, 1, sampler=Pads()), **own) == [staged("test", VAL)]
    tiny = [column[:5] for column in VAL]
    filled = [index % 5 for index in range(8 * rank, 8 * rank + 8)]
    assert tested(loader(tiny, sampler=filled), **own) == [staged("test", tiny)]
    ready = list(loader([column[:56] for column in VAL]))  # Its items are batches.
    for sampler in (None, [index % 7 for index in range(rank, 7 + -7 % ranks, ranks)]):
        found = tested(DataLoader(ready, None, sampler=sampler), **own if sampler else {})
        assert found == [staged("test", [column[:56] for column in VAL])]

    class Paired(Echo):
        def step(self, batch, batch_idx):
            return super().step(list(map(torch.cat, zip(*filter(None, batch), strict=True))), 0)

    short = rows(4 * ranks + 1)  # Its repeat would be alone in its batch.
    both = CombinedLoader([loader(short, 4), loader(TRAIN, 4)], "max_size")
    result = make(monitor()).test(Paired(), both, verbose=False)
    assert result == [staged("test", list(map(torch.cat, zip(short, TRAIN, strict=True))))]


def worst_rows_are_those_of_one_process(make):
    errors = (torch.arange(101) % 4).float()  # The 20th ties with five that are left out.
    want = torch.argsort(-errors, stable=True)[:20].tolist()
    for name, size in ((None, 8), ("{:03}.png".format, 50)):
        data = [{"preds": x, "targets": x * 0} for x in errors]
        data = [row | ({"ids": name(at)} if name else {}) for at, row in enumerate(data)]
        report = MetricReport(max_figures=0)
        make(MetricMonitor("mae"), report).test(Given(), DataLoader(data, size), verbose=False)
        for findings in report.findings("test"):  # Only rank 0 has any.
            (table,) = findings["heads"][0]["tables"]
            assert [row[0] for row in table["data"]] == list(map(name or int, want))
        assert len(report.findings("test")) == (dist.get_rank() == 0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for name, spelt in (({}, "{1} of rank {0}"), ({"ids": "{}-{}"}, "{}-{}")):
        shard = [{"preds": 10.0 * rank + at, "targets": 0.0} for at in range(2)]
        shard = [r | {k: v.format(rank, at) for k, v in name.items()} for at, r in enumerate(shard)]
        run = make(MetricMonitor("mae"), report, use_distributed_sampler=False)
        run.test(Given(), DataLoader(shard, 2), verbose=False)
        for findings in report.findings("test"):
            got = [row[0] for row in findings["heads"][0]["tables"][0]["data"]]
            assert got[::-1] == [spelt.format(r, at) for r in range(ranks) for at in range(2)]


def the_report_counts_each_row_once(make):
    report = MetricReport(from_logits=True, max_figures=0, dirpath=f"report{dist.get_rank()}")
    make(monitor(), report).fit(Echo(), loader(TRAIN), loader(VAL))
    for findings in report.findings("fit"):  # Only rank 0 has any.
        drawn = charts(findings)
        assert drawn["confusion"]["data"] == [
            sk.confusion_matrix(VAL[1], VAL[0].argmax(1)).tolist()
        ]
        area = sk.roc_auc_score(VAL[1] == 0, VAL[0].softmax(1)[:, 0])
        assert sk.auc(*drawn["roc"]["data"][0]) == approx(area)
    assert Path(report.dirpath).exists() == (dist.get_rank() == 0)


def images_are_scored_once_each(make):
    logits, labels = VAL[0][:100].view(25, 4, 3), VAL[1][:100].view(25, 4)
    pairs = zip(labels, logits.argmax(2), strict=True)
    want = sum(sk.f1_score(*pair, average="macro") for pair in pairs) / 25
    data = DataLoader([{"preds": x, "targets": y} for x, y in zip(logits, labels, strict=True)], 4)
    (found,) = make(MetricMonitor("dice", intervals=0.9)).test(Given(), data, verbose=False)
    assert found["test/dice_ci_low"] < found["test/dice"] == approx(want)
    (alone := Bootstrap(CategoricalDice())).update(logits, labels)  # So the replicates pair.
    assert (found["test/dice_ci_low"], found["test/dice_ci_high"]) == approx(
        alone.intervals(0.9)[()]
    )


def terms_that_only_some_ranks_have(make, rank, ranks):
    def step(model, outputs, batch, batch_idx):
        terms = {"loss": outputs["loss"], "kl": batch[0].mean()}
        return terms | ({"rare": batch[0].mean()} if rank == 1 else {})

    run = make(MetricMonitor(), accumulate_grad_batches=2, log_every_n_steps=1)
    run.fit(Echo(step), Resumable(TRAIN, 12, rank, ranks), loader(VAL))
    want = {"train/kl": TRAIN[0], "val/kl": VAL[0], "train/kl_step": TRAIN[0][-24:]}
    for key, values in (want | {"train/rare": TRAIN[0][1::ranks]}).items():
        assert run.callback_metrics[key] == approx(values.mean().item())


def a_best_key_that_one_rank_logs(make, rank):
    def step(model, outputs, *_):
        if not rank:
            model.log("val/fid", 2.0 - model.current_epoch, rank_zero_only=True, sync_dist=True)
        return outputs

    run = make(monitor(), best := BestMetrics("val/fid", "min"), max_epochs=2)
    run.fit(Echo(lambda m, o, *_: o if m.training else step(m, o)), loader(TRAIN), loader(VAL))
    assert best.score == (None if rank else 1)


def flattened_tokens(make):
    logits, labels = VAL[0][:100].reshape(25, 4, 3), VAL[1][:100].reshape(25, 4)

    class Tokens(Echo):
        def step(self, batch, batch_idx):
            return super().step([batch[0].flatten(0, 1), batch[1].flatten()], batch_idx)

    result = make(monitor()).test(Tokens(), loader((logits, labels), 5), verbose=False)
    assert result == [staged("test", (VAL[0][:100], VAL[1][:100]))]


def uneven_shards_and_missing_heads(make, rank):
    """Rank 0 has more batches, the only labels of one head, and the only rows of another."""

    def heads(model, outputs, batch, batch_idx):
        logits, labels = batch
        return {
            "preds": {"all": logits, "masked": logits[:, 0], "absent": None if rank else logits},
            "targets": {
                "all": labels,
                "masked": labels * 0 - 1 if rank else labels == 0,
                "absent": labels,
            },
        }

    share = slice(0, 61) if rank == 0 else slice(61 + rank - 1, None, dist.get_world_size() - 1)
    batches = iter(loader((VAL[0][share], VAL[1][share])))
    watch = MetricMonitor(
        heads={"all": [MulticlassF1Score(3)], "masked": "roc", "absent": [CategoricalAccuracy()]},
        intervals=0.95,
    )
    run = make(watch)
    (result,) = run.test(Echo(heads), (batch for batch in batches), verbose=False)
    first = VAL[0][:61], VAL[1][:61]
    assert {key: value for key, value in result.items() if "_ci_" not in key} == approx(
        {
            "test/all/multiclass_f1_score": truth(*VAL)["f1"],
            "test/masked/roc": sk.roc_auc_score(first[1] == 0, first[0][:, 0]),
            "test/absent/categorical_accuracy": truth(*first)["accuracy"],
        }
    )
    return {"low": result["test/masked/roc_ci_low"]}


def traffic_is_bounded(make):
    """Ranks meet only at logging points and epoch ends, and each hears from at most two others."""
    many = MetricMonitor(kind={f"h{n}": "multiclass" for n in range(6)}, groups=4)

    def heads(model, outputs, batch, batch_idx):
        by_head = {k: {f"h{n}": outputs[k] for n in range(6)} for k in ("preds", "targets")}
        return outputs | by_head | {"groups": batch[1]}

    names = ("send_object_list", "recv_object_list", "all_gather_object")
    with mock.patch.multiple(dist, **{n: mock.Mock(wraps=getattr(dist, n)) for n in names}):
        make(many, log_every_n_steps=3, limit_train_batches=8).fit(
            Echo(heads), loader(TRAIN, 2), loader(VAL)
        )
        sent, received, gathered = (getattr(dist, name).call_args_list for name in names)
    meetings = 4  # two step values, the training epoch and validation
    assert len(sent) == meetings * (dist.get_rank() > 0)
    assert len(received) <= 2 * meetings
    assert [call.args[1] for call in gathered] == [dist.get_rank()]  # its shard, at set-up


def an_error_on_one_rank_reaches_all(rank):
    running, classes = Running(CategoricalF1()), 3 + (rank == 1)
    running.update(torch.eye(classes), torch.arange(classes))
    with pytest.raises(ValueError, match="classes"):
        running.synced()


def replicas_count_once(make, ranks):
    """Under tensor parallelism, every rank is given the same rows."""

    class Parallel(Echo):
        def configure_model(self):
            pass

    run = make(monitor(), strategy=ModelParallelStrategy(1, ranks))
    assert run.validate(Parallel(), loader(VAL), verbose=False) == [staged("val", VAL)]
    assert run.logger.values("val/support") == [101]


def a_plain_loop(rank, ranks, device):
    running = Running(CategoricalAccuracy())
    running.update(*(column[rank::ranks].to(device) for column in VAL))
    if rank == 0:  # This would hang if it started a collective.
        assert running.average == approx(truth(VAL[0][::ranks], VAL[1][::ranks])["accuracy"])
    assert running.synced().average == running.synced().average == approx(truth(*VAL)["accuracy"])


def stop_and_resume(make, rank, ranks):
    """Resume from two ranks' checkpoint, which the run on two ranks leaves behind."""
    if not Path("two/step=3.ckpt").exists():
        keep = ModelCheckpoint("two", "{step}", every_n_train_steps=3)
        make(monitor(), keep, max_steps=3).fit(Echo(), Resumable(TRAIN, 12, rank, ranks))
    run = make(monitor())
    run.fit(Echo(), Resumable(TRAIN, 12, rank, ranks), ckpt_path="two/step=3.ckpt")
    assert logged(run.logger, "train") == approx(truth(*TRAIN))


def with_odd(model, outputs, batch, batch_idx):
    return outputs | {"odd": batch[0].softmax(1)[:, 1], "is_odd": batch[1] == 1}


class Leave(Callback):
    def on_fit_end(self, trainer, pl_module):
        values = {key: float(value) for key, value in trainer.callback_metrics.items()}
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(values))


def main(strategy, devices, nodes, device="cpu"):
    def make(*callbacks, **options):
        return trainer(
            *callbacks, devices=devices, num_nodes=nodes, **{"strategy": strategy} | options
        )

    warnings.filterwarnings("error", message=".*sync_dist")
    if strategy == "ddp_spawn":
        odd = MetricMonitor(
            "f1", kind="binary", prefix="odd", preds="outputs.odd", targets="outputs.is_odd"
        )
        best, tuner, report = BestMetrics(), ThresholdTuner(), MetricReport(max_figures=0)
        run, model = (
            make(monitor(), odd, best, tuner, report, watcher := HealthMonitor(), Leave()),
            Echo(with_odd),
        )
        run.fit(model, loader(TRAIN), loader(VAL))
        assert watcher.record.with_gradient == ["weight"]
        assert best.score == approx(truth(*VAL)["loss"])
        (cut,), (result,) = tuner.thresholds["odd/"], run.test(model, loader(VAL))
        want = sk.f1_score(VAL[1] == 1, VAL[0].softmax(1)[:, 1] > cut)
        assert result["odd/test/tuned/f1"] == approx(want)
        assert "Best validation epoch" in Path(report.path).read_text("utf-8")
        return
    values = each_row_counts_once(make)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    other_repeats_count_once(make, rank, ranks)
    terms_that_only_some_ranks_have(make, rank, ranks)
    a_best_key_that_one_rank_logs(make, rank)
    flattened_tokens(make)
    health.check(make, rank, ranks)
    worst_rows_are_those_of_one_process(make)
    the_report_counts_each_row_once(make)
    images_are_scored_once_each(make)
    values |= uneven_shards_and_missing_heads(make, rank)
    traffic_is_bounded(make)
    an_error_on_one_rank_reaches_all(rank)
    replicas_count_once(make, ranks)
    a_plain_loop(rank, ranks, device)
    stop_and_resume(make, rank, ranks)
    Path(f"rank{rank}.json").write_text(json.dumps(values))
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
