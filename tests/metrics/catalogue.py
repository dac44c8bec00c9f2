"""Every registered metric in every form that changes what it gathers, and batches for each."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from lightmeter import naming
from lightmeter.metrics import MetricRegistry, cost
from tests.metrics.oracles import build, is_spectral, sample

MATRIX = {
    "tp_benefit": "g * value",
    "fp_cost": "c",
    "fn_cost": "value / 4",
    "tn_cost": 0.1,
    "random": {"g": "Beta(6, 14)"},
    "aliases": {"clv": "value"},
    "defaults": {"c": 1.5},
    "constraints": "value >= 0",
}
REGISTERED = sorted(
    {cls for cls in MetricRegistry.values() if cls.__module__.startswith("lightmeter.")},
    key=lambda cls: cls.__name__,
)
CHOICES = {"tasks": 2, "bins": 8, "from_logits": True, "threshold": 0.3, "at": 0.3}


class Case(NamedTuple):
    cls: type
    options: dict

    def __str__(self):
        return "-".join([self.cls.__name__, *self.options])

    def metric(self):
        matrix = {"matrix": MATRIX} if issubclass(self.cls, cost.BaseMetric) else {}
        return build(self.cls, **matrix, **self.options)

    def batch(self, rows, seed=0, dtype=torch.float32):
        """The arguments of `update`, with every keyword that the metric reads."""
        rng = np.random.default_rng(seed)
        shape = (rows, 2) if "tasks" in self.options and not is_spectral(self.cls) else (rows,)
        shape = (rows, 3, *shape[1:]) if "per_sample" in self.options else shape
        inputs, targets = sample(self.cls, shape, seed, dtype)
        if "tasks" in self.options and is_spectral(self.cls):
            inputs, targets = inputs[:, :2], targets[:, :2]
        keywords = {"mask": rng.random(rows) < 0.8, "sample_weight": rng.integers(0, 4, rows) / 2}
        if issubclass(self.cls, cost.BaseMetric):
            keywords["clv"] = rng.integers(1, 20, rows) * 1.0
        if getattr(self.cls, "bounded", False):
            keywords |= {"lt_mask": rng.random(rows) < 0.3, "gt_mask": rng.random(rows) < 0.3}
        tensors = {name: torch.from_numpy(column) for name, column in keywords.items()}
        return {"inputs": inputs, "targets": targets, **tensors}


def cases(cls):
    """Per sample; and with and without each of the `CHOICES` that it has, last with all."""
    if "per_sample" in naming.option_names(cls) and not cls.is_count:
        yield Case(cls, {"per_sample": True})
    own = [name for name in CHOICES if name in naming.option_names(cls)]
    for count in range(len(own) + 1):
        for names in itertools.combinations(own, count):
            yield Case(cls, {name: CHOICES[name] for name in names})
