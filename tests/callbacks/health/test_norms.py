"""Gradient norms and learning rates, against those that are worked out by hand."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from torch import nn

from lightmeter.callbacks.health import health
from tests.callbacks import toys
from tests.callbacks.health.models import Net, X, Y, batches, by_hand, fit, norm

EACH = [by_hand(rows) for rows in batches()]


def scaled(scale=1024.0):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


@pytest.mark.parametrize("unread", [2, 4096])
def test_a_window_has_the_mean_and_the_largest_and_its_last_steps_modules(monkeypatch, unread):
    monkeypatch.setattr(health, "_MOST_UNREAD", unread)
    log, windows = fit(Net(), log_every_n_steps=4, gradient_clip_val=0.01), np.reshape(EACH, (3, 4))
    assert log.steps("health/grad_norm") == [3, 7, 11]
    assert log.values("health/grad_norm") == approx(windows.mean(1))
    assert log.values("health/grad_norm_max") == approx(windows.max(1))
    for child in ("body", "head"):
        want = [by_hand(rows, child) for rows in batches()[3::4]]
        assert log.values(f"health/grad_norm_by_module/{child}") == approx(want)
    assert log.values("health/weight_norm") == approx([norm(Net().parameters())] * 3)
    assert log.values("health/nonfinite_steps") == [0] * 3


def test_accumulation_gives_one_norm_for_each_optimiser_step():
    log = fit(Net(), accumulate_grad_batches=5)
    want = [by_hand(slice(0, 40)), by_hand(slice(40, 80)), by_hand(slice(80, 96)) * 2 / 5]
    assert log.points["health/grad_norm"] == [(at, approx(each)) for at, each in enumerate(want)]


def test_a_skipped_batch_is_no_step_but_may_end_one():
    skipping = Net(lambda model, loss, at: None if at in (0, 1, 3) else loss)
    log = fit(skipping, accumulate_grad_batches=2, limit_train_batches=4)
    assert log.points["health/grad_norm"] == [(1, approx(EACH[2] / 2))]


@pytest.mark.parametrize("options", [{}, {"optimizer": torch.optim.Adam, "fused": True}])
def test_a_loss_scalers_factor_is_taken_out(options):
    log = fit(Net(**options), plugins=scaled())
    assert log.values("health/grad_norm") == approx(EACH, rel=5e-3)


def test_a_step_that_the_scaler_skips_is_routine(caplog):
    log = fit(Net(), plugins=scaled(2.0**20), log_every_n_steps=12)
    (largest,), (count,) = log.values("health/grad_norm_max"), log.values("health/nonfinite_steps")
    assert any(largest == approx(each, rel=5e-3) for each in EACH[3:])
    assert count == 0
    assert "non-finite" not in caplog.text


def test_clipping_by_an_earlier_callback_and_half_precision_weights():
    class Clips(Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    log = fit(Net(), Clips(), precision="bf16-true")
    assert log.values("health/grad_norm") == approx(EACH, rel=3e-2)


class Two(Net):
    """An optimiser for each half, which it steps by hand after clipping."""

    def __init__(self, shares_backward, backward="manual_backward"):
        super().__init__()
        self.automatic_optimization, self.shares_backward, self.how = (
            False,
            shares_backward,
            backward,
        )

    def training_step(self, batch, batch_idx):
        for at, optimizer in enumerate(self.optimizers()):
            if not (at and self.shares_backward):
                self.zero_grad()
                getattr(self, self.how)(self.loss(*batch))
                if self.how == "manual_backward" and self.trainer.precision == "32-true":
                    nn.utils.clip_grad_norm_(self.parameters(), 0.01)
            optimizer.step()

    def by_torch(self, loss):
        loss.backward()

    def configure_optimizers(self):
        return [self.make(each.parameters()) for each in (self.body, self.head)]


@pytest.mark.parametrize("shares_backward", [False, True])
@pytest.mark.parametrize("way", ["clipped", "scaled", "by_torch"])
def test_each_optimiser_that_is_stepped_by_hand_has_its_own_norm(shares_backward, way):
    model = Two(shares_backward, "by_torch" if way == "by_torch" else "manual_backward")
    log = fit(model, plugins=scaled() if way == "scaled" else None)
    halves = np.array([[by_hand(rows, part) for part in ("body", "head")] for rows in batches()])
    assert log.steps("health/grad_norm") == list(range(12))
    assert log.values("health/grad_norm") == approx(halves.mean(1), rel=5e-3)
    assert log.values("health/grad_norm_max") == approx(halves.max(1), rel=5e-3)
    assert log.values("health/grad_norm_by_module/head") == approx(halves[:, 1], rel=5e-3)
    assert {"health/lr/SGD", "health/lr/SGD-1"} <= log.points.keys()


def test_l_bfgs_counts_the_gradient_that_it_starts_from():
    log = fit(Net(optimizer=torch.optim.LBFGS, lr=0.5, max_iter=4), limit_train_batches=2)
    assert log.steps("health/grad_norm") == [0, 1]
    assert log.values("health/grad_norm")[0] == approx(EACH[0])
    assert log.values("health/grad_norm") == log.values("health/grad_norm_max")


class Mixed(Net):
    """Sparse, frozen, float64, direct and unused parameters."""

    def __init__(self):
        super().__init__()
        self.table, self.spare = nn.Embedding(3, 4, sparse=True), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        self.body.requires_grad_(False)

    def loss(self, x, y):
        return super().loss(x + self.table((x[:, 0] > 0).long()), y) * self.gain


def test_parameters_of_every_kind(caplog):
    log = fit(Mixed())
    assert log.values("health/grad_norm") == approx([by_hand(b, "", Mixed()) for b in batches()])
    assert log.values("health/grad_norm_by_module/table")[0] == approx(
        by_hand(batches()[0], "table", Mixed())
    )
    children = {key.rpartition("/")[2] for key in log.points if "by_module" in key}
    assert children == {"head", "table", "gain"}
    assert "'spare' never had a gradient" in caplog.text


def test_the_rate_is_the_one_that_the_step_used():
    class Scheduled(Net):
        def configure_optimizers(self):
            groups = [{"params": self.body.parameters(), "name": "slow"}]
            groups += [{"params": self.head.parameters(), "lr": torch.tensor(0.5)}]
            optimizer = torch.optim.SGD(groups, 0.125)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    log = fit(Scheduled(), limit_train_batches=3)
    assert log.values("health/lr/slow") == [0.125, 0.0625, 0.03125]
    assert log.values("health/lr/pg2") == [0.5, 0.25, 0.125]
    assert fit(Net(lr=0.01), limit_train_batches=1).values("health/lr") == [0.01]


@pytest.mark.parametrize("build", [Net, lambda: Two(False)])
def test_it_adds_no_graph_to_a_compiled_model_and_changes_no_weight(build):
    def trained(is_watched):
        graphs, model = [], build()
        model.make = lambda own: torch.optim.SGD(own, 0.1)
        torch.compiler.reset()
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        if is_watched:
            assert len(fit(compiled, limit_train_batches=3).values("health/grad_norm")) == 3
        else:
            toys.trainer(limit_train_batches=3).fit(compiled, toys.loader((X, Y)))
        return len(graphs), [each.tolist() for each in model.parameters()]

    assert trained(True) == trained(False)


def test_a_large_matrix_keeps_its_precision():
    model = Net()
    model.large = nn.Parameter(torch.randn(3000, 3000), requires_grad=False)
    (got,) = fit(model, limit_train_batches=1).values("health/weight_norm")
    assert got == approx(norm(model.parameters()), rel=1e-6)


def test_a_search_for_the_rate_within_a_run_raises_no_alarm():
    class Searches(LearningRateFinder):
        def on_fit_start(self, trainer, model):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, model)

    model = Net(lambda model, loss, at: loss + (len(model.trainer.callbacks) == 1) * 1e39)
    finder = Searches(num_training_steps=3, update_attr=False, early_stop_threshold=None)
    assert set(fit(model, finder, max_epochs=2).values("health/nonfinite_steps")) == {0}


def test_odd_frozen_weights_and_a_gradient_that_is_only_sometimes_sparse():
    model = Mixed()
    plain = norm(model.parameters())
    odd = torch.ones(2, 2).to(torch.float8_e4m3fn), torch.eye(5).to_sparse_csr(), -torch.ones(1) / 0
    model.odd = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in odd)
    model.change = lambda model, loss, at: loss if at % 2 else loss + 0 * model.table.weight.sum()
    log = fit(model, limit_train_batches=3)
    assert log.values("health/weight_norm") == approx([(plain**2 + 4 + 5) ** 0.5] * 3)
    assert log.values("health/grad_norm") == approx(
        [by_hand(b, "", Mixed()) for b in batches()[:3]]
    )
