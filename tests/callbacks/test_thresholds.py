import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import MetricMonitor, ThresholdTuner
from tests.callbacks.toys import Echo, loader, monitor, trainer


class Binary(Echo):
    """Its logits rise by 1 with each epoch."""

    def step(self, batch, batch_idx, dataloader_idx=0):
        preds = batch[0] + self.current_epoch * (self.trainer.state.fn == "fit")
        return {"loss": self.weight * 0 + 1, "preds": preds, "targets": batch[1]}


def data(seed, shape=(120,)):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(shape, generator=generator) < 0.3).long()
    return (torch.randn(shape, generator=generator) + labels * 1.5).round(decimals=1), labels


def watch(**options):
    options = {"from_logits": True, "matrix": {"fp_cost": 1, "fn_cost": 6}, **options}
    return MetricMonitor(["f1", "recall", "cost"], kind="cost", options=options)


def cost(y, flagged):
    return np.mean(flagged * (1 - y) + 6 * ~flagged * y)


@pytest.mark.parametrize(
    ("options", "merit"),
    [
        ({}, sk.f1_score),
        ({"objective": "F-beta", "beta": 3}, lambda y, f: sk.fbeta_score(y, f, beta=3)),
        ({"objective": "cost"}, lambda y, f: -cost(y, f)),
        (
            {"objective": "recall", "at_least": 0.9},
            lambda y, f: -f.sum() if sk.recall_score(y, f) >= 0.9 else -np.inf,
        ),
        (
            {"objective": "precision", "at_least": 0.8},
            lambda y, f: sk.recall_score(y, f) * (sk.precision_score(y, f) >= 0.8),
        ),
    ],
)
def test_the_best_cut_of_validation_is_applied_to_the_test(options, merit):
    (x, y), (test_x, test_y) = data(0), data(1)
    tuner = ThresholdTuner(**options)
    run = trainer(tuner, watch())
    run.validate(Binary(), loader((x, y)))
    (threshold,) = tuner.thresholds[""]
    best = max(merit(y.numpy(), (x >= cut).numpy()) for cut in x.unique())
    assert merit(y.numpy(), (x.sigmoid() > threshold).numpy()) == approx(best)

    (result,) = run.test(Binary(), loader((test_x, test_y)))
    flagged = test_x.sigmoid() > threshold
    assert result["test/f1"] == approx(sk.f1_score(test_y, test_x > 0))
    assert result["test/tuned/f1"] == approx(sk.f1_score(test_y, flagged))
    assert tuner.thresholds[""] == run.logger.values("test/tuned/threshold") == [threshold]
    if options.get("objective") == "cost":
        assert result["test/tuned/decision_cost"] == approx(cost(test_y.numpy(), flagged.numpy()))
        assert result["test/decision_cost"] == approx(cost(test_y.numpy(), test_x.numpy() > 0))


def test_each_task_has_its_own_and_one_without_labels_keeps_the_default():
    x, y = data(0, (120, 3))
    x[:, 1] += 2
    y[:, 2] = -1
    run = trainer(ThresholdTuner(), watch(tasks=["a", "b", "c"]))
    run.validate(Binary(), loader((x, y)))
    run.test(Binary(), loader((x, y)))
    for at, task in enumerate("ab"):
        best = max(sk.f1_score(y[:, at], x[:, at] >= cut) for cut in x[:, at].unique())
        assert run.logger.values(f"test/tuned/f1_by_task/{task}") == approx([best])
    assert run.logger.values("val/tuned/threshold_by_task/c") == [0.5]


def test_a_checkpoint_holds_the_threshold_of_its_own_weights():
    keep, rows = ModelCheckpoint("kept", "{epoch}", save_top_k=-1), loader(data(0))
    run = trainer(keep, ThresholdTuner(), watch(), max_epochs=3)
    run.fit(Binary(), rows, rows)
    tuned = run.logger.values("val/tuned/threshold")
    assert tuned[0] < tuned[1] < tuned[2]
    fresh = trainer(watch(), ThresholdTuner())
    fresh.test(Binary(), rows, ckpt_path="kept/epoch=1.ckpt")
    assert fresh.logger.values("test/tuned/threshold") == [tuned[1]]

    without = trainer(watch())
    without.fit(Binary(), rows)
    without.save_checkpoint("untuned.ckpt")
    with pytest.warns(UserWarning, match="no threshold for these weights"):
        assert "test/tuned/f1" not in run.test(Binary(), rows, ckpt_path="untuned.ckpt")[0]


@pytest.mark.parametrize(
    ("scores", "from_logits"), [([40.0, 41, 42, 43], True), ([0.0, 0, 0, 0.5], False)]
)
def test_cuts_at_the_ends_of_the_scale(scores, from_logits):
    rows = loader((torch.tensor(scores), torch.tensor([0, 0, 1, 1])))
    run = trainer(ThresholdTuner("recall", at_least=1), watch(from_logits=from_logits))
    run.validate(Binary(), rows)
    (result,) = run.test(Binary(), rows)
    assert (result["test/tuned/recall"], result["test/tuned/f1"]) == approx(
        (1, 1 if from_logits else 2 / 3)
    )


def test_weights_that_were_not_validated_have_no_threshold():
    tuner, rows = ThresholdTuner(), loader(data(0))
    run = trainer(tuner, watch(), max_epochs=3, check_val_every_n_epoch=2)
    run.fit(Binary(), rows, rows)
    assert len(run.logger.values("val/tuned/threshold")) == 1
    assert tuner.state_dict()["thresholds"] == {}


def test_wrong_set_ups():
    two = {"clean": loader(data(0)), "noisy": loader(data(1))}
    with pytest.raises(ValueError, match=r"which `dataloader`.*\['clean', 'noisy'\]"):
        trainer(ThresholdTuner(), watch()).validate(Binary(), two)
    run = trainer(ThresholdTuner(dataloader="noisy"), watch())
    run.validate(Binary(), two)
    assert [key for key in run.logger.points if "tuned" in key] == ["val/noisy/tuned/threshold"]
    with pytest.raises(ValueError, match="needs a binary metric"):
        trainer(ThresholdTuner(), monitor()).validate(Binary(), two)
    with pytest.raises(ValueError, match="at_least goes with"):
        ThresholdTuner("recall")
    with pytest.warns(UserWarning, match="No threshold reaches"):
        reversed_order = loader((torch.arange(4.0), torch.tensor([1, 1, 0, 0])))
        trainer(ThresholdTuner("precision", at_least=0.9), watch()).validate(
            Binary(), reversed_order
        )
