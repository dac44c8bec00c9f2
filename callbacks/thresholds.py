"""Choosing a cut-off on validation data, and applying it to the test."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.listener import Listener, callbacks_of, monitors_in
from lightmeter.callbacks.monitor.monitor import MetricMonitor
from lightmeter.metrics.binary import BinaryMetric, DecisionMetric
from lightmeter.metrics.core.head import Member, Path
from lightmeter.metrics.core.probe import Probe
from lightmeter.metrics.statistics.counts import ExactThreshold
from lightmeter.metrics.tuning import Objective, is_priced

STATE_VERSION = 1
_PROBE = "threshold tuner"


class ThresholdTuner(Listener):
    """Picks each binary head's threshold after every validation, one per task if it has tasks.

    The test then reports its decision metrics at that threshold too, under `tuned/`. A checkpoint
    holds the thresholds of its own weights.

    Args:
        objective: "f_beta", "cost" (by the head's cost metric), "recall" or "precision".
        beta: For "f_beta", how many times as much recall counts as precision.
        at_least: The recall or precision that is required.
        heads: The heads to tune; by default all that the objective fits.
        dataloader: The name or index of the validation loader to tune on, if there are several.
    """

    def __init__(
        self,
        objective: str = "f_beta",
        beta: float = 1,
        at_least: float | None = None,
        heads: str | Sequence[str] | None = None,
        dataloader: str | int | None = None,
    ) -> None:
        self.objective = Objective.parse(objective, beta, at_least)
        self.heads = None if heads is None else naming.labels("heads", heads)
        self.dataloader = None if dataloader is None else str(dataloader)
        # By the monitor's prefix and the head's name: the probability above which a row is
        # positive, for each task. Empty once training has moved on from the validated weights.
        self.thresholds: dict[str, list[float]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that there is something to tune. A new `fit` starts without thresholds."""
        monitors = monitors_in(self, callbacks_of(trainer))
        found = {"/".join(route) for monitor in monitors for route in self._templates(monitor)}
        if not found or not found.issuperset(self.heads or ()):
            wanted = "a cost metric" if self.objective.name == "cost" else "a binary metric"
            where = f"each of the heads {list(self.heads)}" if self.heads else "the monitor"
            raise ValueError(f"ThresholdTuner needs {wanted} in {where}. Add one.")
        if stage == TrainerFn.FITTING and not trainer.global_step:
            self.thresholds = {}

    def _templates(self, monitor: MetricMonitor) -> dict[Path, BinaryMetric]:
        """For each head to tune, the metric that says how its scores are read."""
        fits = is_priced if self.objective.name == "cost" else lambda metric: True
        members = sorted(monitor.gauge.members, key=lambda m: isinstance(m.metric, DecisionMetric))
        found: dict[Path, BinaryMetric] = {}
        for route, _, metric in members:  # Later ones win: those that know if scores are logits.
            chosen = self.heads is None or "/".join(route) in self.heads
            if chosen and isinstance(metric, BinaryMetric) and fits(metric):
                found[route] = metric
        return found

    def extra_members(self, monitor: MetricMonitor, stage: str) -> Iterator[Member]:
        """In validation, keep the scores. In the test, add the metrics at the tuned threshold."""
        for route, template in self._templates(monitor).items():
            if stage == "val":
                yield Member(route, (*route, _PROBE), Probe(self.objective.statistic(template)))
            elif thresholds := self.thresholds.get(monitor.gauge.prefix + "/".join(route)):
                yield from self._tuned(monitor, route, template, thresholds)
            else:
                warnings.warn(
                    "ThresholdTuner has no threshold for these weights, so the test reports only "
                    "the default one. Run `validate` first.",
                    stacklevel=1,
                )

    def _tuned(
        self, monitor: MetricMonitor, route: Path, template: BinaryMetric, thresholds: list[float]
    ) -> Iterator[Member]:
        deciders = [
            (path[len(route) :], metric)
            for own_route, path, metric in monitor.gauge.members
            if own_route == route and isinstance(metric, DecisionMetric)
        ]
        for name, metric in deciders:
            if len(thresholds) in (1, len(metric.task_names)):
                tuned = metric.with_options(threshold=thresholds)
                yield Member(route, (*route, "tuned", *name), tuned)
        if self.objective.name == "cost":
            default = deciders[0][1].threshold if deciders else 0.5
            for stem, cuts in (((), default), (("tuned",), thresholds)):
                if (path := (*route, *stem, "decision_cost")) not in (
                    m.path for m in monitor.gauge.members
                ):
                    yield Member(route, path, self.objective.cost_at(template, cuts))

    def on_results(
        self, trainer: Trainer, monitor: MetricMonitor, results: Sequence[Results]
    ) -> None:
        """After validation, tune. After it and the test, log the thresholds."""
        if results[0].stage == "train":
            return
        for route, template in self._templates(monitor).items():
            name, shown = monitor.gauge.prefix + "/".join(route), results
            if results[0].stage == "val":
                shown = [self._chosen(results)]
                self.thresholds[name] = self._tune(shown[0], route, template)
                vars(self).pop("on_train_batch_end", None)
            for each in shown if name in self.thresholds else ():
                key, cuts = (
                    each.stem + "/".join([*route, "tuned", "threshold"]),
                    self.thresholds[name],
                )
                if len(cuts) == 1:
                    each.breakdowns[key] = float(cuts[0])
                else:
                    tasks = zip(template.task_names, cuts, strict=True)
                    each.breakdowns.update(
                        {f"{key}_by_task/{task}": float(cut) for task, cut in tasks}
                    )

    def _tune(self, results: Results, route: Path, template: BinaryMetric) -> list[float]:
        _, summaries = results.meter.metrics.summaries(*route, _PROBE)
        own = np.broadcast_to(getattr(template, "threshold", 0.5), len(template.task_names) or 1)
        cuts = self.objective.cuts(*summaries) if summaries else [math.nan] * len(own)
        return [
            default if math.isnan(cut) else ExactThreshold.at(cut, template.from_logits)
            for cut, default in zip(cuts, own.tolist(), strict=True)
        ]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """The thresholds were for the weights before this batch."""
        self.thresholds = {}
        self.skip_hooks(ThresholdTuner, "on_train_batch_end")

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
        return {"version": STATE_VERSION, "thresholds": stored}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Other weights arrive, perhaps without thresholds of their own."""
        self.thresholds = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the checkpoint's thresholds."""
        self.check_version(state_dict, STATE_VERSION)
        vars(self).pop("on_train_batch_end", None)
        self.thresholds = {
            name: [p if score is None else ExactThreshold(p, score) for p, score in pairs]
            for name, pairs in state_dict["thresholds"].items()
        }
