"""Real gloo ranks. Most of the checks are in `ranks_job.py`, which they run."""

import json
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


def torchrun(port, devices, nodes=1, node=0):
    """It forks its ranks, so that they need not import torch again."""
    options = [f"--nproc-per-node={devices}", f"--nnodes={nodes}", f"--node-rank={node}"]
    options += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    options += ["--start-method=fork", "--run-path"]
    code = "from torch.distributed.run import main; main()"
    return commands.started_warm("-c", code, *options, JOB, "ddp", devices, nodes)


def test_ddp_on_two_ranks_then_resumed_on_three_and_on_one():
    commands.run_warm(JOB, "ddp", 2, 1)  # Lightning starts the other rank.
    assert_all_agree(2)
    with torchrun(free_port(), devices=3) as job:
        commands.output_of(job)
    assert_all_agree(3)
    alone = trainer(monitor())
    alone.fit(Echo(), Resumable(TRAIN, 12), ckpt_path="two/step=3.ckpt")
    assert logged(alone.logger, "train") == approx(truth(*TRAIN))


def test_ddp_spawn():
    commands.run_warm(JOB, "ddp_spawn", 2, 1)
    assert_all_agree(2)


def test_two_torchrun_nodes():
    port = free_port()
    with (
        torchrun(port, devices=1, nodes=2, node=0) as first,
        torchrun(port, devices=1, nodes=2, node=1) as second,
    ):
        commands.output_of(first)
        commands.output_of(second)
    assert_all_agree(2)
