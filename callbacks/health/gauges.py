"""What is simply looked up at a logging point: learning rates, memory, and the device's state."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def rates_of(optimizer: Optimizer) -> list[Any]:
    """Each group's learning rate as it is now. A scheduler changes a tensor in place."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]


def learning_rates(
    optimizers: Sequence[Optimizer], used: Mapping[int, list[Any]]
) -> dict[str, float]:
    """By key, the rates that each optimiser last `used`, or else has."""
    groups = [(at, group) for at, each in enumerate(optimizers) for group in each.param_groups]
    names, classes = Counter(group.get("name") for _, group in groups), Counter[str]()
    found = {}
    for at, optimizer in enumerate(optimizers):
        kind = type(optimizer).__name__
        owner = [f"{kind}-{classes[kind]}" if classes[kind] else kind] if optimizers[1:] else []
        classes[kind] += 1
        rates = used.get(at) or rates_of(optimizer)
        for number, (group, rate) in enumerate(zip(optimizer.param_groups, rates, strict=False), 1):
            if groups[1:] and (name := group.get("name")) is not None and names[name] == 1:
                parts = [str(name)]
            else:
                parts = owner + [f"pg{number}"] * (len(optimizer.param_groups) > 1)
            if rate is not None:  # Adafactor chooses its own.
                found["/".join(["lr", *parts])] = float(rate)
    return found


def peak_megabytes(device: torch.device) -> float:
    """The most that tensors have taken on an accelerator; or else the process, on the host."""
    if peak := getattr(getattr(torch, device.type, None), "max_memory_allocated", None):
        return float(peak(device)) / 1e6
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def is_idle(device: torch.device) -> bool:
    """Whether a device has done all that it was given. Asking does not wait."""
    return device.type != "cuda" or bool(torch.cuda.current_stream(device).query())
