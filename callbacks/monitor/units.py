"""Standardised predictions and targets, back in the targets' own units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightmeter import naming
from lightmeter.callbacks.monitor.paths import NotFound, follow
from lightmeter.metrics import BinaryMetric, CategoricalMetric
from lightmeter.metrics.maths import as_tensor
from lightmeter.metrics.snapshot import Member


class Units:
    """`value * scale + mean`. Each is a number, one per column, or a path; with heads, by head.

    A path starts at `datamodule` or `module`, and is read as each stage begins.
    """

    def __init__(self, mean: Any, scale: Any, members: Sequence[Member]) -> None:
        heads = [*dict.fromkeys(member.head[0] for member in members if member.head)]
        given = {"target_mean": mean, "target_scale": scale}
        for option, value in given.items():
            if value is not None and isinstance(value, Mapping) != bool(heads):
                raise ValueError(
                    f"{option} must be a mapping by head if, and only if, there are heads."
                )
            naming.refuse_unknown(f"`{option}`, by head,", value if heads and value else (), heads)
        if heads:
            mean, scale = mean or {}, scale or {}
            self._given = {head: (mean.get(head), scale.get(head)) for head in {*mean, *scale}}
        else:
            self._given = {None: (mean, scale)}
        for own, _, metric in members:
            is_scaled = (own[0] if own else None) in self._given
            if is_scaled and isinstance(metric, BinaryMetric | CategoricalMetric):
                raise ValueError(
                    f"{metric.alias} scores labels, which have no target_mean or scale."
                )
        # These heads' predictions have an axis of quantiles after the targets' columns.
        self._with_quantiles = {
            own[0] if own else None
            for own, _, metric in members
            if len(getattr(metric, "quantile_names", ())) > 1
        }
        self._found: dict[str | None, tuple[Tensor, Tensor]] = {}

    def look_up(self, trainer: Trainer) -> None:
        """Read the means and scales, and put them on the training device."""
        roots = {
            "datamodule": getattr(trainer, "datamodule", None),
            "module": trainer.lightning_module,
        }

        def find(value: Any, default: float) -> Tensor:
            if isinstance(value, str) and value.partition(".")[0] in roots:
                root, *keys = value.split(".")
                try:
                    value = follow(roots[root], keys, root)
                except NotFound as error:
                    raise ValueError(f"Cannot find the targets' mean or scale: {error}") from None
            numbers = np.array(naming.as_list(default if value is None else value), dtype=float)
            return as_tensor(numbers.ravel(), trainer.strategy.root_device)

        self._found = {head: (find(m, 0), find(s, 1)) for head, (m, s) in self._given.items()}

    def restored(self, values: Any, are_preds: bool) -> Any:
        """Predictions or targets in the targets' own units."""
        if None in self._found:
            return self._of(None, values, are_preds)
        return {head: self._of(head, own, are_preds) for head, own in values.items()}

    def _of(self, head: str | None, values: Any, are_preds: bool) -> Any:
        if values is None or head not in self._found:
            return values
        mean, scale = self._found[head]
        values = shaped = as_tensor(values, mean.device).detach()
        while shaped.ndim > 1 and shaped.shape[-1] == 1:
            shaped = shaped[..., 0]
        if are_preds and head in self._with_quantiles and shaped.ndim > 1:
            return torch.stack([self._of(head, each, False) for each in shaped.unbind(-1)], -1)
        if not {len(mean), len(scale)} <= {1, shaped.shape[-1] if shaped.ndim > 1 else 1}:
            raise ValueError(
                f"There are {len(mean)} target means and {len(scale)} scales, for values of shape "
                f"{tuple(values.shape)}. Give one of each, or one per column."
            )
        return mean.addcmul(shaped, scale)
