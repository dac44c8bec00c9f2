"""Choosing a cut-off on validation data, and applying it to the test."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks.best import every_best_metrics_in
from lightmeter.callbacks.lightning import callbacks_of, hand_back
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.listener import Listener
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.metrics.binary import DecisionMetric
from lightmeter.metrics.snapshot import Member, Name
from lightmeter.metrics.statistics import BinaryCounts, Statistic
from lightmeter.metrics.statistics.counts import ExactThreshold
from lightmeter.metrics.statistics.counts import thresholds as thresholds_of
from lightmeter.metrics.tuning import Labelled, Objective, Tuning
from lightmeter.naming import AnySpelling

STATE_VERSION = 2  # Version 1 lacks the numbers of rows.


class ThresholdTuner(Listener):
    """Chooses a binary classifier's threshold on validation data, and applies it to the test.

    The threshold is the probability above which a row is predicted to be positive. After every
    validation, one is chosen for each binary head (a named output of the model), or for each of
    its tasks if it has several. The test then also reports metrics such as F1 at that threshold,
    under `tuned/`. A checkpoint holds the thresholds that belong to its weights.

    Args:
        objective: What the threshold should achieve. "f_beta" and "f1" maximise that score, and
            "cost" minimises the head's cost metric. "recall" takes the strictest threshold that
            reaches a recall of `at_least`. "precision" takes the one that finds the most
            positives at a precision of `at_least`.
        beta: For "f_beta", how many times as much recall counts as precision.
        at_least: For "recall" and "precision", the value that is required, from 0 to 1.
        heads: The names of the heads to tune. By default, all that the objective fits are tuned.
        dataloader: The name or index of the validation loader to tune on, if there are several.
    """

    adds_to_results = True

    def __init__(
        self,
        objective: AnySpelling[Literal["f_beta", "f1", "cost", "recall", "precision"]] = "f_beta",
        beta: float = 1,
        at_least: float | None = None,
        heads: str | Sequence[str] | None = None,
        dataloader: str | int | None = None,
    ) -> None:
        self.objective = Objective.parse(objective, beta, at_least)
        self.heads = None if heads is None else naming.labels("heads", heads)
        self.dataloader = None if dataloader is None else str(dataloader)
        self.thresholds: dict[str, list[float]] = {}
        """Each task's threshold, by the monitor's prefix and the head's name.

        It is empty once training has moved on from the weights that were validated.
        """
        self._rows: dict[str, float] = {}  # that each was tuned on

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that there is something to tune. A new `fit` starts without thresholds."""
        monitors = monitors_in(callbacks_of(trainer), self)
        specs = [spec for monitor in monitors for spec in monitor.specs.values()]
        found = {"/".join(head) for spec in specs for head in self._templates(spec)}
        if not found or not found.issuperset(self.heads or ()):
            wanted = "a cost metric" if self.objective.name == "cost" else "a binary metric"
            where = f"each of the heads {list(self.heads)}" if self.heads else "the monitor"
            raise ValueError(f"ThresholdTuner needs {wanted} in {where}. Add one.")
        if stage == TrainerFn.FITTING and not trainer.global_step:
            self.thresholds = {}
        hand_back(trainer, self, "thresholds", "_rows")

    def _templates(self, spec: Spec) -> dict[Name, Any]:
        """For each head to tune, the metric that says how its scores are read."""
        members = sorted(spec.members, key=lambda m: isinstance(m.metric, DecisionMetric))
        return {  # Later ones win: those that know if scores are logits.
            head: metric
            for head, _, metric in members
            if self.objective.fits(metric) and (self.heads is None or "/".join(head) in self.heads)
        }

    def extra_statistics(self, spec: Spec) -> Iterator[tuple[Name, Statistic]]:
        """In validation, keep the scores. In the test, count the outcomes at the thresholds."""
        for head, template in self._templates(spec).items():
            if spec.stage == "val":
                yield head, self.objective.statistic(template)
                yield head, Labelled(template.reader)
            elif counts := self._counts(spec, head, template):
                yield head, counts

    def _counts(self, spec: Spec, head: Name, template: Any) -> BinaryCounts | None:
        if spec.stage != "test" or not (cuts := self.thresholds.get(spec.prefix + "/".join(head))):
            return None
        return BinaryCounts(template.reader, thresholds_of(cuts), template.from_logits)

    def extra_members(self, spec: Spec) -> Iterator[Member]:
        """In the test, add the metrics at the tuned threshold."""
        for head, template in self._templates(spec).items() if spec.stage == "test" else ():
            if thresholds := self.thresholds.get(spec.prefix + "/".join(head)):
                yield from self._tuned(spec, head, template, thresholds)
            else:
                warnings.warn(
                    "ThresholdTuner has no threshold for these weights, so the test reports only "
                    "the default one. Run `validate` first.",
                    stacklevel=1,
                )

    def _tuned(self, spec: Spec, head: Name, template: Any, cuts: list[float]) -> Iterator[Member]:
        deciders = [
            m for m in spec.members if m.head == head and isinstance(m.metric, DecisionMetric)
        ]
        for _, name, metric in deciders:
            if len(cuts) in (1, len(metric.task_names)):
                tuned = metric.with_options(threshold=cuts)
                yield Member(head, (*head, "tuned", *name[len(head) :]), tuned)
        if self.objective.name == "cost":
            default = deciders[0].metric.threshold if deciders else 0.5
            for stem, own in (((), default), (("tuned",), cuts)):
                if (name := (*head, *stem, "decision_cost")) not in (m.name for m in spec.members):
                    yield Member(head, name, template.at_threshold(own))

    def on_results(self, trainer: Trainer, spec: Spec, results: Sequence[Results]) -> None:
        """After validation, tune. After it and the test, log the thresholds."""
        for head, template in self._templates(spec).items() if results[0].stage != "train" else ():
            name, shown = spec.prefix + "/".join(head), results
            if results[0].stage == "val":
                shown = [self._chosen(results)]
                self.thresholds[name] = self._tune(shown[0], head, template)
                counted = shown[0].snapshot.summary(head, Labelled(template.reader))
                self._rows[name] = float(
                    min(filter(None, counted["cells"]), default=0) if counted else 0
                )
            for each in shown if name in self.thresholds else ():
                key, cuts = each.stem + "/".join([*head, "tuned/threshold"]), self.thresholds[name]
                keys = [f"{key}_by_task/{task}" for task in template.task_names]
                logged = dict(zip(keys if cuts[1:] else [key], map(float, cuts), strict=True))
                if spec.stage == "val" or spec.all_keys or not _are_the_best(trainer, logged):
                    each.breakdowns.update(logged)
                rows, counts = self._rows.get(name), self._counts(spec, head, template)
                each.tunings[head] = Tuning(
                    cuts, template.from_logits, self.objective, rows, counts
                )

    def _tune(self, results: Results, head: Name, template: Any) -> list[float]:
        cuts = self.objective.cuts(results.snapshot, head, template)
        own = np.broadcast_to(getattr(template, "threshold", 0.5), len(cuts))
        return [
            default if math.isnan(cut) else ExactThreshold.at(cut, template.from_logits)
            for cut, default in zip(cuts, own.tolist(), strict=True)
        ]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """The thresholds were for the weights before this batch."""
        self.thresholds = {}

    def _chosen(self, results: Sequence[Results]) -> Results:
        by_name = {each.loader: each for each in results}
        if self.dataloader in by_name or (self.dataloader is None and len(results) == 1):
            return by_name[self.dataloader or results[0].loader]
        raise ValueError(f"Tell ThresholdTuner which `dataloader` to tune on: {list(by_name)}.")

    def state_dict(self) -> dict[str, Any]:
        """Each threshold as a probability, and as a score if it was tuned."""
        stored = {
            name: [[float(each), getattr(each, "score", None)] for each in thresholds]
            for name, thresholds in self.thresholds.items()
        }
        return {"version": STATE_VERSION, "thresholds": stored, "rows": dict(self._rows)}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Other weights arrive, perhaps without thresholds of their own."""
        self.thresholds = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the checkpoint's thresholds."""
        self.check_version(state_dict, STATE_VERSION)
        self._rows = dict(state_dict.get("rows", {}))
        self.thresholds = {
            name: [p if score is None else ExactThreshold(p, score) for p, score in pairs]
            for name, pairs in state_dict["thresholds"].items()
        }


def _are_the_best(trainer: Trainer, thresholds: dict[str, float]) -> bool:
    """Whether a test's thresholds stand under `best/` already."""
    twins = {f"best/{key.replace('test/', 'val/', 1)}": cut for key, cut in thresholds.items()}
    judges = every_best_metrics_in(callbacks_of(trainer))
    return any(twins.items() <= each.values.items() for each in judges)
