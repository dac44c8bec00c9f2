"""Real gloo ranks. Most of the checks are in `ranks_job.py`, which they run."""

import json
import sys
from pathlib import Path

from pytest import approx

from tests import commands
from tests.callbacks.ranks_job import TRAIN, VAL
from tests.callbacks.toys import Echo, Resumable, logged, monitor, trainer, truth
from tests.loggers.proxy import free_port

JOB = Path(__file__).with_name("ranks_job.py")


def assert_all_agree(ranks):
    found = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(ranks)]
    assert found == [found[0]] * ranks
    assert found[0]["val/loss"] == approx(truth(*VAL)["loss"])


def test_ddp_on_two_ranks_then_resumed_on_three_and_on_one():
    for ranks in (2, 3):
        commands.run_warm(JOB, "ddp", ranks, 1)
        assert_all_agree(ranks)
    alone = trainer(monitor())
    alone.fit(Echo(), Resumable(TRAIN, 12), ckpt_path="two/step=3.ckpt")
    assert logged(alone.logger, "train") == approx(truth(*TRAIN))


def test_ddp_spawn():
    commands.run_warm(JOB, "ddp_spawn", 2, 1)
    assert_all_agree(2)


def test_two_torchrun_nodes():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with (
        commands.started(*torchrun, "--node-rank=0", JOB, "ddp", 1, 2) as first,
        commands.started(*torchrun, "--node-rank=1", JOB, "ddp", 1, 2) as second,
    ):
        commands.output_of(first)
        commands.output_of(second)
    assert_all_agree(2)
