"""From what a step returned to the arguments of `Running.update`."""

import difflib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightmeter import naming
from lightmeter.callbacks.monitor.sources import NotFound, Source, Tap, describe
from lightmeter.metrics import arrays
from lightmeter.metrics.core.plan import Plan
from lightmeter.metrics.statistics.foreign import count_rows

_OWN_KEYS = ("loss", "batch_size")


@dataclass(slots=True)
class Step:
    """One batch. With heads, `preds` and `targets` are dicts by head."""

    preds: Any
    targets: Any
    extras: dict[str, Any]
    loss: Any
    loss_weight: Any


class StepReader:
    """Finds predictions, targets, the loss and keywords by their paths."""

    def __init__(self, paths: Mapping[str, Any], heads: Sequence[str], plan: Plan) -> None:
        known = {"preds", "targets", *_OWN_KEYS, *plan.keywords}
        if not plan.takes_any_keyword:
            naming.refuse_unknown("`extras`", paths, sorted(known))
        if taken := plan.keywords & {"preds", "targets", *_OWN_KEYS}:
            raise ValueError(
                f"A metric has a parameter {taken.pop()!r}, a key that means something else in a "
                "step's output. Rename the parameter."
            )
        self.heads = heads
        self._is_default = paths == {"preds": "preds", "targets": "targets"}
        self.sources = {name: self._source(name, path) for name, path in paths.items()}
        self.taps: list[Tap] = []
        self._keywords = None if plan.takes_any_keyword else plan.keywords
        self._plain = {"preds", "targets", *_OWN_KEYS}
        self._plain.update(s.keys[0] for s in self._each() if s.root == "outputs" and s.keys)
        self._met: set[str] = set()
        self.reads_submodules = any(source.root == "module" for source in self._each())
        self.paths_into_outputs = [
            source.text for source in self._each(("preds", "targets")) if source.root == "outputs"
        ]

    def _source(self, name: str, path: Any) -> Source | dict[str, Source]:
        if not isinstance(path, Mapping):
            return Source(path)
        naming.refuse_unknown(f"`{name}`, by head,", map(str, path), self.heads)
        return {str(head): Source(own) for head, own in path.items()}

    def _each(self, names: Collection[str] | None = None) -> Iterator[Source]:
        for name in self.sources if names is None else names:
            source = self.sources[name]
            yield from source.values() if isinstance(source, dict) else [source]

    def attach(self, module: nn.Module) -> None:
        """Listen to the submodules that paths name."""
        for source in self._each():
            source.attach(module)
        self.taps = [source.tap for source in self._each() if source.tap]

    def detach(self) -> None:
        """Leave the module as it was."""
        for source in self._each():
            source.detach()
        self.taps = []

    def forget(self) -> None:
        """Drop what submodules have returned so far."""
        for tap in self.taps:
            tap.returned.clear()

    def read(self, outputs: Any, batch: Any, hook: str) -> Step:
        """The step's values, or a `ValueError` that says what `hook` should return."""
        if self._is_default and type(outputs) is dict and len(outputs) == 3:
            try:  # Nearly always, tensors under the usual keys. All else is read below.
                preds, targets = outputs["preds"], outputs["targets"]
                if not self.heads:
                    return Step(preds, targets, {}, outputs["loss"], targets.shape[0])
                if type(preds) is dict is type(targets) and len(targets) == len(self.heads):
                    rows = 0
                    for head in self.heads:
                        _, own = preds[head], targets[head].shape[0]
                        rows = own if own > rows else rows
                    return Step(preds, targets, {}, outputs["loss"], rows)
            except (AttributeError, LookupError, TypeError):
                pass
        found = self._find(outputs, batch, hook)
        preds, targets = found.pop("preds"), found.pop("targets")
        if self.heads:
            preds = self._by_head("preds", preds, hook)
            targets = self._by_head("targets", targets, hook)
        loss, weight = found.pop("loss", None), found.pop("batch_size", None)
        if weight is None and loss is not None:
            each = targets.values() if self.heads else [targets]
            weight = max([count_rows(own) for own in each if own is not None], default=1)
        return Step(preds, targets, found, loss, weight)

    def _find(self, outputs: Any, batch: Any, hook: str) -> dict[str, Any]:
        found = {}
        if isinstance(outputs, Mapping):
            found = {name: outputs[name] for name in _OWN_KEYS if name in outputs}
            if not self._plain.issuperset(outputs):
                found.update(self._keywords_in(outputs))
        elif isinstance(outputs, Tensor) and not outputs.ndim:
            found = {"loss": outputs}
        for name, source in self.sources.items():
            try:
                if isinstance(source, dict):
                    found[name] = {head: own.read(outputs, batch) for head, own in source.items()}
                else:
                    found[name] = source.read(outputs, batch)
            except NotFound as error:
                raise ValueError(f"Cannot find {name}: {error} {self.advice(hook)}") from None
        return found

    def _keywords_in(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in outputs.items() if name not in self._plain}
        if self._keywords is None:
            return others
        for name in others.keys() - self._keywords - self._met:
            self._met.add(name)  # Steps also return things for other callbacks: only near misses.
            known = [*self._keywords, "groups"]
            if name == "weights" or difflib.get_close_matches(str(name), known, cutoff=0.8):
                hint = naming.suggestion(name.removesuffix("s"), sorted(self._keywords))
                if name == "groups":
                    hint = "Name them with MetricMonitor(groups=[...])."
                warnings.warn(f"The step returns {name!r}, which is ignored. {hint}", stacklevel=1)
        return {name: value for name, value in others.items() if name in self._keywords}

    def _by_head(self, name: str, values: Any, hook: str) -> dict[str, Any]:
        try:
            if isinstance(values, Mapping):
                return {head: values[head] for head in self.heads}
            return {head: getattr(values, head) for head in self.heads}
        except (KeyError, AttributeError):
            raise ValueError(
                f"{name} must have the heads {list(self.heads)}, but is {describe(values)}. "
                f"{self.advice(hook)} A head with nothing in a batch may be None."
            ) from None

    def advice(self, hook: str) -> str:
        """What the step should return."""
        shape = "{" + ", ".join(f'"{h}": ...' for h in self.heads) + "}" if self.heads else "..."
        return (
            f'Have {hook} return {{"loss": loss, "preds": {shape}, "targets": {shape}}}, or give '
            'MetricMonitor paths, such as preds="module.net" and targets="batch.1". To leave a '
            "stage out, set `stages`."
        )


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
        return kept & arrays.as_tensor(mask, targets.device).bool().reshape(len(kept), -1)

    extras = move(step.extras)
    extras["mask"] = mask_for(step.targets, extras.get("mask"))
    return replace(step, targets=move(step.targets), extras=extras)
