"""A preset assumes logits, and checks that."""

import pytest
import sklearn.metrics as sk
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import MetricMonitor, MetricReport
from lightmeter.metrics import BinaryF1
from tests.callbacks.toys import Echo, Resumable, loader, rows, trainer

DATA = rows(64)
LOGITS, LABELS = DATA


def assuming(*metrics, kind="binary", from_logits="assumed", **options):
    return MetricMonitor(
        metrics or None, kind=kind, options={"from_logits": from_logits}, **options
    )


def returning(change, stage=None):
    def step(model, outputs, batch, batch_idx):
        scores = outputs["preds"][:, 0]
        applies = stage in (None, "train" if model.training else "val")
        return outputs | {"preds": change(scores) if applies else scores, "targets": batch[1] == 0}

    return Echo(step)


@pytest.mark.parametrize("size", [1, 4, 64])
@pytest.mark.parametrize("stage", ["train", "val"])
def test_probabilities_stop_any_stage_before_its_epoch_is_logged(stage, size):
    run = trainer(assuming(), num_sanity_val_steps=2)
    with pytest.raises(ValueError, match=f"in '{stage}'.*return logits.*from_logits=false"):
        run.fit(returning(torch.sigmoid, stage), loader(DATA, size), loader(DATA, size))
    assert f"{stage}/f1" not in run.logger.points


def test_both_cures_give_the_right_value():
    want = sk.f1_score(LABELS == 0, LOGITS[:, 0] > 0)
    for watch, change in (assuming(from_logits=False), torch.sigmoid), (assuming(), lambda z: z):
        assert trainer(watch).test(returning(change), loader(DATA))[0]["test/f1"] == approx(want)


def test_an_endless_epoch_is_stopped_too():
    run = trainer(assuming(), log_every_n_steps=2)
    with pytest.raises(ValueError, match="assumed to be logits"):
        run.fit(returning(torch.sigmoid), loader(rows(100_000), 1000))
    assert run.global_step == 10


def test_a_sigmoid_in_the_graph_stops_the_first_step_however_small_its_range():
    model = returning(lambda z: (z * 1e-3 + model.weight).sigmoid()[:, None].squeeze(1).float())
    with pytest.raises(ValueError, match="come out of a sigmoid"):
        (run := trainer(assuming())).fit(model, loader(DATA))
    assert run.global_step == 1


@pytest.mark.parametrize(
    ("watch", "change"),
    [
        (assuming, lambda z: 0.4 + z * 0.02),
        (lambda: assuming(from_logits=True), torch.sigmoid),
        (lambda: assuming({"f1": BinaryF1(from_logits=True)}), torch.sigmoid),
        (lambda: assuming({"f1": {"from_logits": True}}), torch.sigmoid),
    ],
    ids=["small logits", "vouched for", "by an object", "by one metric"],
)
def test_small_logits_and_a_users_own_word_are_trusted(watch, change):
    (run := trainer(watch(), log_every_n_steps=1)).fit(
        returning(change), loader(DATA, 2), loader(DATA)
    )
    assert run.logger.values("val/f1") == approx([sk.f1_score(LABELS == 0, LABELS >= 0)])


def test_what_a_linear_layer_gives_is_logits_whatever_its_range():
    model = returning(
        lambda z: torch.nn.functional.linear(z.sigmoid()[:, None], model.weight.view(1, 1) + 1)
    )
    (run := trainer(assuming())).fit(model, loader(DATA))
    assert run.logger.values("train/recall") == [1]


@pytest.mark.parametrize("interval", [1.0, 2])
def test_small_logits_of_a_linear_layer_are_trusted_in_validation_but_not_their_sigmoid(interval):
    def fit(before, after):
        def change(z):
            z = torch.nn.functional.linear(before(z)[:, None], model.weight.view(1, 1) + 1)
            return z if model.training else after(z)

        model = returning(change)
        (run := trainer(assuming(), val_check_interval=interval)).fit(model, *[loader(DATA)] * 2)
        return run.logger.values("val/recall")[-1]

    assert fit(torch.sigmoid, torch.clone) == 1
    with pytest.raises(ValueError, match="in 'val'"):
        fit(torch.clone, torch.sigmoid)


def test_probabilities_that_rounding_takes_past_one_are_still_probabilities():
    with pytest.raises(ValueError, match="assumed to be logits"):
        trainer(assuming()).test(returning(lambda z: (z > 0) * 1.0000001), loader(DATA))


def test_junk_in_masked_cells_hides_nothing():
    def padded(model, outputs, batch, _):
        kept = batch[1] != 1
        scores = outputs["preds"][:, 0].sigmoid().where(kept, -100)
        return {"preds": {"odd": scores}, "targets": {"odd": batch[1] == 0}, "mask": kept}

    with pytest.raises(
        ValueError, match=r"head 'odd'.*\+callbacks.metrics.options.odd.from_logits"
    ):
        trainer(assuming(kind={"odd": "binary"})).test(Echo(padded), loader(DATA))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_softmax_stops_only_metrics_that_depend_on_it(dtype):
    model = Echo(lambda _, outputs, *__: outputs | {"preds": outputs["preds"].softmax(1).to(dtype)})
    with pytest.raises(ValueError, match="sum to 1 in every row of 'test'"):
        trainer(assuming("f1", "ece", kind="multiclass")).test(model, loader(DATA))
    charts = []
    for from_logits in ("Assumed", False):
        report = MetricReport(from_logits=from_logits, max_figures=0)
        trainer(assuming(kind="multiclass"), report).test(model, loader(DATA))
        charts.append(report.findings("test")[0]["heads"][0]["charts"])
    assert charts[0] == charts[1]
    assert charts[0][-1]["name"] == "calibration"


def test_log_probabilities_are_logits():
    model = Echo(lambda m, o, *_: o | {"preds": (o["preds"] + 0 * m.weight).log_softmax(1)})
    (run := trainer(assuming("cross_entropy", kind="multiclass"))).fit(model, loader(DATA))
    assert run.logger.values("train/cross_entropy") == approx(run.logger.values("train/loss"))


def test_a_checkpoint_resumes_after_the_assumption_is_settled(recwarn):
    saver = ModelCheckpoint(".", "stop", every_n_train_steps=5)
    trainer(assuming(), saver, log_every_n_steps=1).fit(returning(lambda z: z), Resumable(DATA, 8))
    (run := trainer(assuming(from_logits=True))).fit(
        returning(lambda z: z), Resumable(DATA, 8), ckpt_path="stop.ckpt"
    )
    assert run.logger.values("train/support") == [64]
    assert not [each for each in recwarn if "stored state" in str(each.message)]


def test_labels_of_minus_one_and_one_stop_the_run_and_both_cures_work():
    def test(change):
        model = Echo(
            lambda _, o, batch, __: {"preds": o["preds"][:, 0], **change((batch[1] == 0) * 2 - 1)}
        )
        return trainer(assuming()).test(model, loader(DATA))[0]["test/precision"]

    with pytest.raises(ValueError, match="-1 and 1 but no 0"):
        test(lambda y: {"targets": y})
    assert test(lambda y: {"targets": y > 0}) == approx(
        sk.precision_score(LABELS == 0, LOGITS[:, 0] > 0)
    )
    assert test(lambda y: {"targets": y, "mask": y != -1}) == 1
