"""The simulator refuses what CUDA refuses, and nothing else."""

import pytest
import torch

WAITING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "numpy": lambda x: x.numpy(force=True),
    "a blocking copy": lambda x: torch.ones(3).to(x.device),
    "a new tensor": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "a mask": lambda x: x[x > 1],
    "indices on the host": lambda x: x[torch.arange(2)],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.long().bincount(),
    "equal": lambda x: torch.equal(x, x + 1),
}
MIXED = {
    "add": lambda x: x + torch.ones(4),
    "cat": lambda x: torch.cat([x, torch.ones(4)]),
    "stack": lambda x: torch.stack([x.sum(), torch.ones(())]),
    "gather": lambda x: x.gather(0, torch.arange(2)),
}
REFUSED = {
    "histc": lambda x: x.histc(4, 0, 4),
    "median": lambda x: x.median(0),
    "put": lambda x: x.put(x.long(), x),
    "weighted bincount": lambda x: x.long().bincount(x),
}
ALLOWED = {
    "a number on the host": lambda x: x * torch.tensor(2.0),
    "a copy that does not block": lambda x: x + torch.ones(4).to(x.device, non_blocking=True),
    "indices": lambda x: x[x.long().flip(0)],
    "index_add": lambda x: x.index_add(0, x.long() // 2, x),
    "cumsum": lambda x: x.double().cumsum(0),
    "sort": lambda x: (-x).sort().values,
    "writing through a view": lambda x: (x[::2].mul_(5), x)[1],
}


@pytest.fixture
def x(gpu):
    return torch.arange(4.0, device=gpu.device)


@pytest.mark.parametrize("name", WAITING)
def test_waiting(gpu, x, name):
    WAITING[name](x)
    with gpu.never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITING[name](x)


@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices(x, name):
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[name](x)


@pytest.mark.parametrize("deterministic", [True], indirect=True)
@pytest.mark.parametrize("name", REFUSED)
def test_what_deterministic_mode_refuses(x, deterministic, name):
    with pytest.raises(RuntimeError, match="deterministic"):
        REFUSED[name](x)


@pytest.mark.parametrize("name", ALLOWED)
def test_the_rest_gives_the_values_of_the_cpu(gpu, x, deterministic, name):
    with gpu.never_waiting():
        result = ALLOWED[name](x)
    assert result.device == gpu.device
    assert result.tolist() == ALLOWED[name](torch.arange(4.0)).tolist()
