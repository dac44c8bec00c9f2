"""What a monitor measures in a stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.monitor.choices import Choice
from lightmeter.callbacks.monitor.known import KnownKeys
from lightmeter.callbacks.monitor.logits import AssumedLogits
from lightmeter.callbacks.monitor.one_hot import OneHotPairs
from lightmeter.callbacks.monitor.rows import shifted
from lightmeter.callbacks.monitor.steps import Keywords, Paths, Step
from lightmeter.callbacks.monitor.units import Units
from lightmeter.metrics.snapshot import Member, Name, Snapshot

TRAINING_BYTES = 20 << 20  # of a head's scores, from which AUROC and AUPRC go on in bins


@dataclass
class Spec:
    """The part of a monitor that is the same in every epoch of a stage."""

    stage: str
    known: KnownKeys
    empty: Snapshot
    paths: Paths
    logits: AssumedLogits
    groups: Any
    classes: Mapping[Name, Sequence[str]]  # by head
    shift: int
    intervals: float | None
    by_epoch: bool
    all_keys: bool
    units: Units | None

    def __post_init__(self) -> None:
        self.members: list[Member] = self.empty.members
        self.heads = [*dict.fromkeys(member.head for member in self.members)]
        self._pairs = OneHotPairs(self.members)
        self.prefix, self.stem = self.known.prefix, f"{self.known.prefix}{self.stage}/"

    def metrics_of(self, head: Name) -> list[Any]:
        """A head's metrics."""
        return [member.metric for member in self.members if member.head == head]

    def read(self, outputs: Any, batch: Any, module: nn.Module, count: RowCounter) -> Step | None:
        """A step's values, as the metrics take them; None if it was skipped."""
        step = self.paths.read(outputs, batch, module, count)
        if step is not None and step.preds is not None:
            if self._pairs.suspects:
                self._pairs.note(step.targets)
            if self.shift:
                step.targets, step.extras = shifted(step.targets, step.extras, self.shift)
            if self.units:
                step.preds = self.units.restored(step.preds, are_preds=True)
                step.targets = self.units.restored(step.targets, are_preds=False)
        return step

    def check(self, snapshot: Snapshot, is_window: bool = False) -> None:
        """Raise for what shows only when the device is read, before any value is logged."""
        self.logits.check(snapshot, is_window)
        self._pairs.check()
        for path in self.paths.into_module:
            path.check()

    def means(self, snapshot: Snapshot) -> dict[str, float]:
        """The loss and the terms, by the names that they are logged under."""
        values = snapshot.means.values()
        names = self.known.of_terms(self.stage, values)
        return {names.get(term, term): value for term, value in values.items()}


def specs_of(
    chosen: Mapping[str, Choice],
    known: KnownKeys,
    groups: Any,
    classes: Mapping[Name, Sequence[str]],
    shift: int,
    intervals: float | None,
    by_epoch: bool,
    all_keys: bool,
    units: Mapping[str, Units],
) -> dict[str, Spec]:
    """A spec for each stage."""
    narrow: set[Name] = set()
    logits = {stage: AssumedLogits(stage, each.assuming, narrow) for stage, each in chosen.items()}
    empty = {
        stage: Snapshot.empty(
            each.members,
            groups,
            logits[stage].statistics(),
            TRAINING_BYTES if stage == "train" else math.inf,
        )
        for stage, each in chosen.items()
    }
    named = {keyword for each in empty.values() for keyword in each.named_keywords}
    is_open = any(each.keywords is None for each in empty.values())
    specs = {}
    for stage, (members, _, given, is_listed, may_be_bare) in chosen.items():
        heads = [*dict.fromkeys(m.head[0] for m in members if m.head)] if members else None
        keywords = Keywords(empty[stage].keywords, named, is_open)
        paths = Paths(stage, given, heads, keywords, is_listed, may_be_bare)
        own = stage, known, empty[stage], paths, logits[stage]
        scaled = units.get(stage) if members else None
        specs[stage] = Spec(*own, groups, classes, shift, intervals, by_epoch, all_keys, scaled)
    return specs
