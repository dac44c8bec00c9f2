import contextlib

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.accelerator.simulator import DEVICE, SimulatedGPU


class Cuda:
    device = torch.device("cuda", 0)

    @property
    def trainer_options(self):
        return {"accelerator": "cuda", "devices": 1}

    def allow_waiting(self, allowed):
        torch.cuda.set_sync_debug_mode("default" if allowed else "error")

    @contextlib.contextmanager
    def never_waiting(self):
        self.allow_waiting(False)
        try:
            yield
        finally:
            self.allow_waiting(True)


class Simulated(Cuda):
    device = DEVICE

    def __init__(self, mode):
        self.mode = mode

    @property
    def trainer_options(self):
        class AnyDevice(CPUAccelerator):
            def setup_device(self, device):
                pass

        return {"accelerator": AnyDevice(), "strategy": SingleDeviceStrategy(self.device)}

    def allow_waiting(self, allowed):
        self.mode.may_wait = allowed


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "simulated":
        with SimulatedGPU.running() as mode:
            yield Simulated(mode)
    else:
        yield Cuda()
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=[False, True], ids=["free", "deterministic"])
def deterministic(request, monkeypatch):
    if not request.param and request.node.callspec.params["gpu"] == "simulated":
        pytest.skip("The simulator runs the same operators either way, and only refuses fewer.")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as Lightning sets it
    torch.use_deterministic_algorithms(request.param)
    yield request.param
    torch.use_deterministic_algorithms(False)
