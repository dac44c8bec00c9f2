"""The checks of `tests/callbacks/ranks_job.py`, with all that a step returns on an accelerator."""

import sys

import torch
from torch.utils._pytree import tree_map_only

from tests.accelerator.simulator import DEVICE, SimulatedGPU
from tests.callbacks import ranks_job, toys


def main(device):
    step = toys.Echo.step

    def step_on_device(*args):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), step(*args))

    toys.Echo.step = step_on_device
    ranks_job.main("ddp", devices=2, nodes=1, device=device)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "cuda":  # Unlike NCCL, gloo lets the ranks share one device.
        main("cuda")
    else:
        with SimulatedGPU.running():
            main(DEVICE)
