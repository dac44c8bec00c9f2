"""What is said of a run that diverges or is slow, and where."""

import copy
import math
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from torch.utils.data import DataLoader

from lightmeter.callbacks import HealthMonitor, MetricMonitor, MetricReport
from lightmeter.callbacks.health.record import MAX_POINTS, Record
from lightmeter.loggers import MLflowLogger
from tests.callbacks import toys
from tests.callbacks.health.models import Net, X, Y, batches, by_hand, fit


def said(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("lightmeter")]


def infinite_at(*steps):
    return Net(lambda model, loss, at: loss + (math.inf if at in steps else 0))


def nan_in_the_head(model, loss, at):
    return loss + (model.head.weight * 0).sqrt().sum() if at >= 5 else loss


def test_a_healthy_run_is_silent(caplog):
    fit(Net(lr=0.1))
    assert said(caplog) == []


def test_one_message_names_the_step_at_the_next_logging_point(caplog):
    class Listens(Callback):
        def on_train_batch_start(self, trainer, *_):
            assert len(said(caplog)) == (trainer.global_step > 7)

    log = fit(infinite_at(5, 6, 9), Listens(), log_every_n_steps=4)
    assert log.values("health/nonfinite_steps") == [0, 2, 3]
    finite = [by_hand(batches()[at]) for at in (4, 7)]
    assert log.values("health/grad_norm")[1] == approx(sum(finite) / 2)
    first, last = said(caplog)
    assert first == "The loss was first non-finite at step 5. Training goes on."
    assert "non-finite in 3 optimiser steps" in last


def test_the_module_is_named_and_the_run_is_tagged_and_the_report_says_so_first(caplog):
    logger, report = MLflowLogger(offline=True), MetricReport(max_figures=1)
    fit(Net(nan_in_the_head), MetricMonitor(), report, logger=logger, log_every_n_steps=50)
    assert "The gradient of 'head.weight' was first non-finite at step 5" in said(caplog)[0]
    journal = b"".join(path.read_bytes() for path in logger.journal_dir.glob("*.jsonl"))
    assert journal.count(b'["lightmeter.nonfinite_at_step", "5"]') == 1
    page = Path(report.path).read_text("utf-8")
    assert page.index("first non-finite at step 5") < page.index("<section")


def test_the_report_draws_the_curves_also_after_a_later_test():
    model, report = infinite_at(4), MetricReport()
    model.test_step = model.training_step
    run = toys.trainer(MetricMonitor(), report, HealthMonitor(), log_every_n_steps=1)
    run.fit(model, toys.loader((X, Y)))
    run.test(model, toys.loader((X, Y)), verbose=False)
    page = Path(report.path).read_text("utf-8")
    for title in ("Gradient norm", "Gradient norm by module", "Learning rate", "Waiting for data"):
        assert f"<b>{title}</b><div><svg" in page


def test_a_non_finite_loss_counts_under_a_scaler_and_so_does_one_that_never_recovers(caplog):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1 / 16))]

    assert fit(infinite_at(2), plugins=plugins()).values("health/nonfinite_steps")[-1] == 1
    caplog.clear()
    assert fit(Net(nan_in_the_head), plugins=plugins()).values("health/nonfinite_steps")[-1] == 2
    assert "By step 10, the loss scaler was skipping every step" in said(caplog)[0]


def test_an_error_that_a_nan_causes_still_gets_the_message(caplog):
    def change(model, loss, at):
        assert at < 7, "The loss is NaN."
        return nan_in_the_head(model, loss, at)

    with pytest.raises(AssertionError):
        fit(Net(change), log_every_n_steps=50)
    assert "at step 5" in said(caplog)[0]


def test_early_stopping_can_act_on_it():
    stop = EarlyStopping(
        "health/nonfinite_steps", divergence_threshold=0, check_on_train_epoch_end=True
    )
    assert len(fit(infinite_at(3), stop, max_epochs=5).values("health/nonfinite_steps")) == 12


def test_a_checkpoint_between_logging_points_loses_no_step(caplog):
    def run(**options):
        keep = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=6)
        data = toys.Resumable((X, Y), 8)
        return fit(infinite_at(5), keep, data=data, log_every_n_steps=4, **options)

    whole = run()
    caplog.clear()
    resumed = run(ckpt_path="saved/step=6.ckpt")
    for key in ("grad_norm", "grad_norm_max", "nonfinite_steps"):
        assert resumed.values(f"health/{key}") == approx(whole.values(f"health/{key}")[1:])
    assert "first non-finite at step 5" in said(caplog)[0]


def test_a_second_run_starts_clean_and_a_copy_can_be_made_at_any_time():
    class Copies(Callback):
        def on_before_optimizer_step(self, *_):
            assert copy.deepcopy(watcher).record.alarm == watcher.record.alarm

    watcher = HealthMonitor()
    for model, count in ((infinite_at(1), 1), (Net(), 0)):
        (run := toys.trainer(watcher, Copies())).fit(model, toys.loader((X, Y)))
        assert watcher.record.nonfinite_steps == count
        assert "on_run_start" not in vars(run.fit_loop.epoch_loop)


def test_the_history_stays_short_and_keeps_a_spike():
    record = Record()
    for step in range(2000):
        record = record.logged(step, {"grad_norm_max": 99.0 if step == 777 else 1.0})
    assert MAX_POINTS // 2 <= len(record.history) <= MAX_POINTS
    assert [step for step, own in record.history if own["grad_norm_max"] == 99] == [783]


class Time:
    """A clock that only sleeping moves, so that no test depends on the machine's load."""

    now = 1.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize("accumulation", [1, 2])
def test_time_is_split_between_the_loader_and_the_rest(monkeypatch, caplog, accumulation):
    clock = Time()
    monkeypatch.setattr("lightmeter.callbacks.health.clock.perf_counter", lambda: clock.now)

    class Slow(Callback):
        def on_train_batch_end(self, *_):
            clock.sleep(0.5)

    class Model(Net):
        def validation_step(self, batch):
            clock.sleep(100)

        def on_save_checkpoint(self, checkpoint):
            clock.sleep(100)

    def collate(rows):
        clock.sleep(3)
        return X[rows], Y[rows]

    model = Model(lambda model, loss, at: clock.sleep(0.5) or loss)
    keep = ModelCheckpoint(every_n_train_steps=2)
    options = {"max_epochs": 2, "val_check_interval": 3, "accumulate_grad_batches": accumulation}
    run = toys.trainer(Slow(), HealthMonitor(), keep, log_every_n_steps=4, **options)
    run.fit(model, DataLoader(range(96), 8, collate_fn=collate), toys.loader((X[:1],)))
    for key, value in (("data_wait", 0.75), ("step_s", 4 * accumulation), ("rows_per_s", 2)):
        assert run.logger.values(f"health/{key}") == approx([value] * (6 // accumulation))
    assert said(caplog) == [said(caplog)[0]]
    assert "waited for data 75% of the time" in said(caplog)[0]


def test_a_loader_that_really_sleeps_and_the_peak_of_memory():
    def collate(rows):
        time.sleep(0.03)
        return X[rows], Y[rows]

    log = fit(Net(), data=DataLoader(range(96), 8, collate_fn=collate), log_every_n_steps=6)
    waited = log.values("health/data_wait")[1] * log.values("health/step_s")[1]
    assert waited >= 0.03
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    assert log.values("health/memory_mb")[1] == approx(peak, rel=0.5)


class ByHand(Net):
    def __init__(self, step):
        super().__init__()
        self.automatic_optimization, self.step = False, step

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.step(self, batch, batch_idx)

    def configure_optimizers(self):
        return [self.make(each.parameters()) for each in (self.body, self.head)]


def test_an_optimiser_that_never_gets_a_gradient_is_named_and_lowers_no_mean(caplog):
    def step(model, batch, at):
        model.manual_backward(
            (model.head(model.body(batch[0]).detach()) - batch[1]).square().mean()
        )
        for each in model.optimizers():
            each.step()

    assert fit(ByHand(step)).values("health/grad_norm")[0] == approx(by_hand(batches()[0], "head"))
    assert said(caplog)[0].startswith("'body' never had a gradient")


def test_a_batch_that_the_step_throws_away_spoils_no_later_one(caplog):
    def step(model, batch, at):
        model.manual_backward(model.loss(*batch) * (math.nan if at == 2 else 1))
        for each in model.optimizers() if at != 2 else ():
            each.step()

    assert fit(ByHand(step)).values("health/nonfinite_steps")[-1] == 0
    assert said(caplog) == []


def test_gradients_that_are_assigned_after_the_backward_pass_are_seen(caplog):
    def step(model, batch, at):
        model.manual_backward(model.body(batch[0]).sum())
        model.optimizers()[0].step()
        own = list(model.head.parameters())
        for each, grad in zip(own, torch.autograd.grad(model.loss(*batch), own), strict=True):
            each.grad = grad
        model.optimizers()[1].step()

    got = fit(ByHand(step)).values("health/grad_norm_by_module/head")
    assert got == approx([by_hand(rows, "head") for rows in batches()])
    assert said(caplog) == []


def test_a_module_that_has_been_frozen_since_is_not_named_again(caplog):
    model, keep = Net(), ModelCheckpoint("saved", "last")
    model.spare, model.marker = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.empty(0))
    fit(model, keep)
    assert said(caplog)[0].startswith("'spare' never had a gradient")
    model.spare.requires_grad_(False)
    fit(model, keep, max_epochs=2, ckpt_path="saved/last.ckpt")
    assert len(said(caplog)) == 1
