"""What each rank checks of a `HealthMonitor`. `ranks_job.py` calls it."""

import math
import time

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from pytest import approx
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightmeter.callbacks import HealthMonitor, MetricMonitor
from tests.callbacks.health.models import Net, X, Y, batches, by_hand, norm
from tests.callbacks.toys import Resumable


class Sharded(Net):
    def configure_model(self):
        fully_shard(self.body, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


class Split(Net):
    def configure_model(self):
        plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


class Flattened(DDPStrategy):
    """The first FSDP, whose own strategy asks for a GPU."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def configure_ddp(self):
        self.model = FullyShardedDataParallel(
            self.model, device_id=torch.device("cpu"), **self.options
        )


def check(make, rank, ranks):
    def fit(model, share=(rank, ranks), **options):
        run = make(HealthMonitor(), log_every_n_steps=2, **options)
        run.fit(model, Resumable((X, Y), 12, *share))
        return run.callback_metrics

    ways = [
        (Net(), {}),
        (Sharded(), {"strategy": ModelParallelStrategy(ranks, 1)}),
        (Net(), {"strategy": Flattened(use_orig_params=True)}),
        (Net(), {"strategy": Flattened(sharding_strategy=ShardingStrategy.NO_SHARD)}),
    ]
    if ranks == 2:
        ways.append((Split(), {"strategy": ModelParallelStrategy(1, ranks), "share": (0, 1)}))
    last = [by_hand(rows) for rows in batches(12)[-2:]]
    for model, options in ways:
        found = {key.removeprefix("health/"): float(v) for key, v in fit(model, **options).items()}
        assert (found["grad_norm"], found["grad_norm_max"]) == approx((sum(last) / 2, max(last)))
        assert found["weight_norm"] == approx(norm(Net().parameters()))
        assert found["rows_per_s"] * found["step_s"] == approx(12)
        if "grad_norm_by_module/_flat_param" not in found:
            assert found["grad_norm_by_module/head"] == approx(by_hand(batches(12)[-1], "head"))

    class Slow(Resumable):
        def __iter__(self):
            return (time.sleep(0.05 * (rank == 1)) or batch for batch in super().__iter__())

    run = make(HealthMonitor(), log_every_n_steps=4)
    model = Net(lambda model, loss, at: loss + (math.inf if (rank, at) == (1, 2) else 0))
    run.fit(model, Slow((X, Y), 12, rank, ranks))
    found = run.callback_metrics
    assert found["health/nonfinite_steps"] == 1
    assert found["health/data_wait"] * found["health/step_s"] >= 0.05

    def wishes_to_stop(model, loss, at):
        model.trainer.should_stop |= (rank, at) == (0, 1)
        return loss

    run = make(HealthMonitor(), MetricMonitor(), min_epochs=1, log_every_n_steps=5)
    run.fit(Net(wishes_to_stop), Resumable((X, Y), 12, rank, ranks))
    assert run.logger.steps("health/grad_norm") == [4]
    assert run.logger.steps("train/loss_step") == [4, 7]
