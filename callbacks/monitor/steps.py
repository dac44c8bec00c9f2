"""From what a step returned to what the metrics take."""

import difflib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightmeter import naming
from lightmeter.callbacks.lightning import rows_in
from lightmeter.callbacks.monitor.paths import NotFound, Path, describe
from lightmeter.callbacks.monitor.submodules import SubmodulePath
from lightmeter.metrics import Snapshot
from lightmeter.metrics.maths import as_tensor, count_rows

HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_RESERVED = {"preds", "targets", "loss", "batch_size"}


@dataclass(slots=True)
class Step:
    """One batch. With heads, `preds` and `targets` are dicts by head."""

    preds: Any
    targets: Any
    extras: dict[str, Any]
    loss: Any
    weight: Any  # of the loss

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with this batch too."""
        has_rows = self.preds is not None and self.targets is not None
        batch = (self.preds, self.targets, self.extras) if has_rows else ()
        snapshot = snapshot.updated(*batch) if batch else snapshot
        return snapshot if self.loss is None else snapshot.with_loss(self.loss, self.weight, *batch)


class Paths:
    """Finds predictions, targets, the loss and the metrics' `keywords`; None means any."""

    def __init__(self, given: Mapping[str, Any], heads: Sequence[str], keywords: set[str] | None):
        if keywords is not None:
            naming.refuse_unknown("`extras`", given, sorted(_RESERVED | keywords))
        if taken := _RESERVED & (keywords or set()):
            raise ValueError(
                f"A metric has a parameter {taken.pop()!r}, a key that means something else in a "
                "step's output. Rename the parameter."
            )
        self._heads, self._keywords = heads, keywords
        self._paths: dict[str, Path | dict[str, Path]] = {}
        for name, path in given.items():
            if isinstance(path, Mapping):
                naming.refuse_unknown(f"`{name}`, by head,", map(str, path), heads)
                self._paths[name] = {str(head): _path(own) for head, own in path.items()}
            else:
                self._paths[name] = _path(path)
        self.into_module = [p for p in self._each(*given) if isinstance(p, SubmodulePath)]
        self.into_outputs = [p.text for p in self._each("preds", "targets") if p.root == "outputs"]
        self._known: dict[tuple[Any, ...], tuple[list[tuple[str, Any]], list[str]]] = {}

    def _each(self, *names: str) -> Iterator[Path]:
        for path in map(self._paths.__getitem__, names):
            yield from path.values() if isinstance(path, dict) else [path]

    def read(self, outputs: Any, batch: Any, stage: str) -> Step:
        """The step's values, or a `ValueError` that says what it should return."""
        keys = tuple(outputs) if isinstance(outputs, (dict, Mapping)) else ()
        returned, followed = self._known.get(keys) or self._learn(keys)
        found: dict[str, Any] = {}
        if not keys and isinstance(outputs, Tensor) and not outputs.ndim:
            found["loss"] = outputs
        for name, key in returned:
            found[name] = outputs[key]
        for name in followed:
            try:
                if isinstance(path := self._paths[name], dict):
                    found[name] = {head: own.read(outputs, batch) for head, own in path.items()}
                else:
                    found[name] = path.read(outputs, batch)
            except NotFound as error:
                raise ValueError(f"Cannot find {name}: {error} {self._advice(stage)}") from None
        preds, targets = found.pop("preds"), found.pop("targets")
        if self._heads:
            preds = self._by_head("preds", preds, stage)
            targets = self._by_head("targets", targets, stage)
        loss, weight = found.pop("loss", None), found.pop("batch_size", None)
        if weight is None and loss is not None:
            for own in targets.values() if self._heads else [targets]:
                weight = weight if own is None else max(weight or 0, count_rows(own))
            weight = rows_in(batch) if weight is None else weight
        extras = found and {name: value for name, value in found.items() if value is not None}
        return Step(preds, targets, extras, loss, weight)

    def _learn(self, keys: tuple[Any, ...]) -> tuple[list[tuple[str, Any]], list[str]]:
        """For outputs with these keys: what to take from which, and which paths to follow."""
        direct = {
            name: path.keys[0]
            for name, path in self._paths.items()
            if isinstance(path, Path) and path.root == "outputs" and len(path.keys) == 1
        }
        direct = {name: key for name, key in direct.items() if key in keys}
        used = {p.keys[0] for p in self._each(*self._paths) if p.root == "outputs" and p.keys}
        returned = {key: key for key in keys if key in ("loss", "batch_size")}
        for key in (key for key in keys if key not in _RESERVED | used):
            if self._keywords is None or key in self._keywords:
                returned[key] = key
            elif not any(key in earlier for earlier in self._known):
                _warn_if_near(key, self._keywords)
        found = [*(returned | direct).items()], [name for name in self._paths if name not in direct]
        if len(self._known) < 1024:  # Keys that never repeat would fill it.
            self._known[keys] = found
        return found

    def _by_head(self, name: str, values: Any, stage: str) -> dict[str, Any]:
        try:
            if isinstance(values, (dict, Mapping)):
                return {head: values[head] for head in self._heads}
            return {head: getattr(values, head) for head in self._heads}
        except (KeyError, AttributeError):
            raise ValueError(
                f"{name} must have the heads {list(self._heads)}, but is {describe(values)}. "
                f"{self._advice(stage)} A head with nothing in a batch may be None."
            ) from None

    def nothing_returned(self, stage: str) -> ValueError:
        """The error for an epoch in which every step returned None."""
        return ValueError(
            f"{HOOKS[stage]} returned None for every batch, so there is no "
            f"{' and '.join(self.into_outputs)}. {self._advice(stage)}"
        )

    def _advice(self, stage: str) -> str:
        shape = "{" + ", ".join(f'"{h}": ...' for h in self._heads) + "}" if self._heads else "..."
        return (
            f'Have {HOOKS[stage]} return {{"loss": loss, "preds": {shape}, "targets": {shape}}}, '
            'or give MetricMonitor paths, such as preds="module.net" and targets="batch.1". To '
            "leave a stage out, set `stages`."
        )


def _path(text: str) -> Path:
    return SubmodulePath(text) if Path(text).root == "module" else Path(text)


def _warn_if_near(key: Any, keywords: set[str]) -> None:
    """Steps also return things for other callbacks, so only a near miss is named."""
    if key == "weights" or difflib.get_close_matches(str(key), [*keywords, "groups"], cutoff=0.8):
        hint = naming.suggestion(key.removesuffix("s"), sorted(keywords))
        if key == "groups":
            hint = "Name them with MetricMonitor(groups=[...])."
        warnings.warn(f"The step returns {key!r}, which is ignored. {hint}", stacklevel=1)


def shifted(step: Step, by: int) -> Step:
    """Pair each position with the target `by` later, for next-token prediction.

    Targets and their masks move, and the last positions are masked: logits are too large to copy.
    """

    def move(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {head: move(own) for head, own in values.items()}
        return values.roll(-by, 1) if isinstance(values, Tensor) and values.ndim > 1 else values

    def mask_for(targets: Any, mask: Any) -> Any:
        if isinstance(targets, Mapping):
            return {
                head: mask_for(own, mask.get(head) if isinstance(mask, Mapping) else mask)
                for head, own in targets.items()
            }
        if targets is None:
            return None
        if targets.ndim != 2:
            raise ValueError(f"shift needs targets of (rows, positions), not {describe(targets)}.")
        kept = torch.arange(targets.shape[1], device=targets.device) < targets.shape[1] - by
        kept = kept.expand(targets.shape)
        if mask is None:
            return kept
        return kept & as_tensor(mask, targets.device).bool().reshape(len(kept), -1)

    extras = move(step.extras)
    extras["mask"] = mask_for(step.targets, extras.get("mask"))
    return replace(step, targets=move(step.targets), extras=extras)
