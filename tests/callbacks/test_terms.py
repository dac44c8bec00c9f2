"""Steps that return a loss and its terms, with or without anything to score."""

import collections
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from lightmeter.callbacks import BestMetrics, MetricMonitor, MetricReport
from lightmeter.callbacks.monitor import terms
from tests.callbacks.toys import Echo, Resumable, loader, logged, monitor, rows, trainer, truth

DATA = LOGITS, LABELS = rows(45)
KL = LOGITS[:, 0].double().numpy()


def returning(**more):
    """A model without predictions. Each of `more` makes a term from the batch's first logits."""

    def step(model, outputs, batch, batch_idx):
        return {"loss": outputs["loss"]} | {k: make(batch[0][:, 0]) for k, make in more.items()}

    return Echo(step)


@settings(max_examples=15)
@given(size=st.integers(1, 20), accumulation=st.integers(1, 4), every=st.integers(1, 3))
def test_terms_are_exact_at_each_step_and_epoch(size, accumulation, every):
    run = trainer(MetricMonitor(), accumulate_grad_batches=accumulation, log_every_n_steps=every)
    run.fit(returning(kl=torch.mean), loader(DATA, size), loader(DATA, size))
    for stage in ("train", "val"):
        assert run.logger.values(f"{stage}/kl") == approx([KL.mean()], abs=1e-6)
        assert run.logger.values(f"{stage}/loss") == approx([truth(*DATA)["loss"]])
    windows = np.split(KL, range(0, 45, size * accumulation * every)[1:])
    for step, value in run.logger.points.get("train/kl_step", ()):
        assert value == approx(windows[step // every].mean(), abs=1e-6)
    assert len(run.logger.steps("train/kl_step")) == run.global_step // every


@pytest.mark.parametrize(
    "convert", [torch.Tensor.item, torch.Tensor.numpy, torch.Tensor.double, lambda x: np.float32(x)]
)
def test_any_float_without_axes_is_a_term_and_nothing_else(convert):
    others = {"rows": torch.clone, "count": len, "name": str, "flag": lambda x: x.mean() > 0}
    model = returning(kl=lambda x: convert(x.mean()), **others, nothing=lambda _: None)
    (result,) = trainer(MetricMonitor()).test(model, loader(DATA, 11))
    assert result == approx({"test/loss": truth(*DATA)["loss"], "test/kl": KL.mean()}, abs=1e-6)


def test_a_term_may_be_a_plain_0_in_some_batches():
    model = returning(kl=lambda x: x.mean() if len(x) < 8 else 0)
    (result,) = trainer(MetricMonitor()).test(model, loader(DATA))
    assert result["test/kl"] == approx(KL[40:].sum() / 45)


def test_a_value_with_an_axis_of_1_is_pointed_out_and_the_cure_works():
    model = returning(kl=lambda x: x.mean(0, keepdim=True))
    with pytest.warns(UserWarning, match=r"'kl' with shape \(1,\).*`extras`"):
        trainer(MetricMonitor()).test(model, loader(DATA))
    (result,) = trainer(MetricMonitor(extras={"kl": "kl"})).test(model, loader(DATA))
    assert result["test/kl"] == approx(KL.mean())


def test_terms_by_path():
    model = returning(parts=lambda x: {"kl": x.mean(), "twice": 2 * x.mean()})
    extras = {"all": "parts", "kl": "parts.kl", "label": lambda batch: batch[1].float().mean()}
    (result,) = trainer(MetricMonitor(extras=extras)).test(model, loader(DATA))
    assert result["test/all/twice"] / 2 == result["test/kl"] == approx(KL.mean())
    assert result["test/label"] == approx(LABELS.double().mean())
    with pytest.raises(ValueError, match=r"'label' of `extras`.*not one number"):
        trainer(MetricMonitor(extras={"label": "batch.1"})).test(model, loader(DATA))


def test_a_term_that_is_named_like_a_metric_makes_way():
    model = Echo(lambda _, outputs, *__: outputs | {"f1": 7.0})
    (result,) = trainer(monitor()).test(model, loader(DATA))
    assert (result["test/terms/f1"], result["test/f1"]) == approx((7, truth(*DATA)["f1"]))


def test_batch_size_counts_the_rows_of_terms():
    model = returning(kl=lambda x: x[x > 0].mean(), batch_size=lambda x: (x > 0).sum())
    (result,) = trainer(MetricMonitor()).test(model, loader(DATA, 2))
    assert result["test/kl"] == approx(KL[KL > 0].mean())


def clips(ids):
    return [torch.ones(at + 1) for at in ids]


class Dotted(dict):
    __getattr__ = dict.__getitem__


BATCHES = {
    "a dict with attributes": lambda ids: Dotted(inner=Dotted(x=torch.tensor(ids))),
    "texts": lambda ids: [str(at) for at in ids],
    "texts by name": lambda ids: {"text": [str(at) for at in ids]},
    "clips": clips,
    "equal clips": lambda ids: [torch.ones(7) for _ in ids],
    "a graph": lambda ids: {"nodes": torch.cat(clips(ids)), "y": torch.tensor(ids)},
    "packed": lambda ids: (pack_sequence(clips(ids), enforce_sorted=False), torch.tensor(ids)),
    "a detector's": lambda ids: ([torch.ones(3, 5, 5) for _ in ids], [{} for _ in ids]),
    "time first": lambda ids: torch.ones(9, len(ids)),
    "an object": lambda ids: SimpleNamespace(scale=torch.tensor(2), x=np.array(ids)),
    "as many columns as rows": lambda ids: [torch.tensor(ids)] * 4,
}


@pytest.mark.parametrize("kind", BATCHES)
def test_without_targets_a_loss_counts_for_its_rows_in_any_batch(kind):
    class Anything(Echo):
        def step(self, batch, batch_idx):
            return {"loss": self.weight * 0 + (1.0, 2.0, 8.0)[batch_idx]}

    batches = DataLoader(range(10), 4, collate_fn=BATCHES[kind])
    (run := trainer(MetricMonitor())).fit(Anything(), batches, batches)
    assert run.logger.values("train/loss") == run.logger.values("val/loss") == approx([2.8])


def test_without_metrics_a_squeezed_row_counts_once_and_a_masked_nan_not_at_all():
    def step(model, outputs, batch, batch_idx):
        mask = batch[1] >= 0 if batch_idx else batch[1] < 0
        kl = batch[0][mask, 0].mean()
        return {"loss": outputs["loss"], "kl": kl, "mask": mask, "targets": batch[0].squeeze()}

    (result,) = trainer(MetricMonitor()).test(Echo(step), loader(DATA, 11))
    assert result == approx({"test/loss": truth(*DATA)["loss"], "test/kl": KL[11:].mean()})


def test_a_function_is_given_the_loss_as_it_was_returned():
    watch = MetricMonitor(extras={"twice": lambda outputs: 2 * outputs["loss"]})
    (run := trainer(watch, accumulate_grad_batches=3)).fit(returning(), loader(DATA))
    assert run.logger.values("train/twice") == approx([2 * truth(*DATA)["loss"]])


@pytest.mark.parametrize("make", [collections.namedtuple, dataclasses.make_dataclass])
def test_a_step_may_return_a_record_or_a_number(make):
    record = make("Record", ["loss", "preds", "targets", "kl"])
    (result,) = trainer(monitor()).test(Echo(lambda _, o, *__: record(**o, kl=2.0)), loader(DATA))
    assert result == approx({f"test/{k}": v for k, v in (truth(*DATA) | {"kl": 2}).items()})
    number = Echo(lambda _, outputs, *__: outputs["loss"].item())
    assert trainer(MetricMonitor()).test(number, loader(DATA)) == [
        {"test/loss": approx(result["test/loss"])}
    ]


def test_the_best_epoch_has_no_value_of_another_and_may_wait_for_its_key():
    def fit(warm_up):
        def step(model, outputs, *_):
            if model.current_epoch:
                return {"loss": outputs["loss"], "late": 1.0}
            model.log("val/own", 3.0)
            return {"loss": outputs["loss"], "early": 3.0} | warm_up

        run = trainer(MetricMonitor(), best := BestMetrics("val/late", "min"), max_epochs=2)
        run.fit(Echo(step), loader(DATA), loader(DATA))
        return best.values

    with pytest.raises(ValueError, match="NaN for it until then"):
        fit({})
    best = fit({"late": math.nan})
    assert best["best/epoch"] == 1
    assert not {"best/val/early", "best/val/own"} & best.keys()


def test_terms_survive_a_resume():
    def fit(*saver, **resume):
        run = trainer(MetricMonitor(), *saver, log_every_n_steps=4)
        run.fit(returning(kl=torch.mean), Resumable(DATA, 8), **resume)
        return run.logger.points["train/kl"], run.logger.points["train/kl_step"]

    whole = fit(ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1))
    for got, want in zip(fit(ckpt_path="step=3.ckpt"), whole, strict=True):
        assert dict(got) == approx(dict(want))


@pytest.mark.parametrize("key", ["val/kl", "val/own"])
def test_the_best_epoch_checkpoints_and_the_report_take_terms_and_the_modules_keys(key):
    def step(model, outputs, *_):
        model.log("val/own", value := abs(model.current_epoch - 1.0) + 0.25)
        return {"loss": outputs["loss"], "kl": value}

    keep, report = ModelCheckpoint(".", "{epoch}", monitor=key), MetricReport(dirpath=".")
    run = trainer(MetricMonitor(), BestMetrics(key, "min"), keep, report, max_epochs=3)
    run.fit(Echo(step), loader(DATA), loader(DATA))
    assert keep.best_model_path.endswith("epoch=1.ckpt")
    assert run.callback_metrics["best/val/kl"] == run.callback_metrics["best/val/own"] == 0.25
    with open(report.path, encoding="utf-8") as page:
        text = page.read()
    assert all(word in text for word in ("kl", "val/own", "0.25"))


@pytest.mark.parametrize(
    "reduce",
    [lambda o: o["loss"], lambda o: {"loss": o["loss"], "kl": 1.0, "mask": o["targets"] >= 0}],
)
def test_a_loss_in_training_and_metrics_in_validation_need_no_option(reduce):
    model = Echo(lambda model, outputs, *_: reduce(outputs) if model.training else outputs)
    (run := trainer(monitor(), log_every_n_steps=1)).fit(model, loader(DATA), loader(DATA))
    assert logged(run.logger, "val") == approx(truth(*DATA))
    assert run.logger.values("train/loss") == approx([truth(*DATA)["loss"]])
    assert not [key for key in run.logger.points if key.startswith(("train/f1", "train/acc"))]


def test_a_key_for_the_progress_bar_that_never_comes_is_named():
    with pytest.warns(UserWarning, match="'val/kll'.*Did you mean 'val/kl'"):
        trainer(MetricMonitor(prog_bar="val/kll")).validate(returning(kl=torch.mean), loader(DATA))


def test_terms_without_end_are_refused(monkeypatch):
    monkeypatch.setattr(terms, "MAX_TERMS", 3)
    model = Echo(lambda _, outputs, batch, batch_idx: {f"term{batch_idx}": 1.0})
    with pytest.raises(ValueError, match="more than 3 different floats"):
        trainer(MetricMonitor()).test(model, loader(DATA))
