"""Every value as of the best epoch."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter import naming
from lightmeter.callbacks import lightning
from lightmeter.callbacks.lightning import AfterHook, callbacks_of
from lightmeter.callbacks.monitor import publisher
from lightmeter.callbacks.monitor.evaluation import named_loaders
from lightmeter.callbacks.monitor.keys import MOVED, Results
from lightmeter.callbacks.monitor.listener import Listener
from lightmeter.callbacks.monitor.monitor import monitors_in
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.callbacks.options import Mode
from lightmeter.loggers.headlines import is_threshold
from lightmeter.metrics import Direction
from lightmeter.naming import AnySpelling

STATE_VERSION = 2  # The runs of version 1 have their best values at the steps of their epochs.


class BestMetrics(Listener):
    """Logs `best/epoch`, and `best/<key>` for each value of the best epoch.

    MLflow's table of runs can then be sorted by the best score instead of the last. NaN is never
    the best, and the best so far survives a resume.

    Args:
        monitor: The key that decides which epoch is best, such as "val/f1". It must be an epoch
            value of validation or training.
        mode: Whether the lowest value is best ("min") or the highest ("max"). A metric knows
            this itself, and a key with the word "loss" in it is minimised, so only other keys
            need it.
    """

    def __init__(self, monitor: str = "val/loss", mode: AnySpelling[Mode] | None = None) -> None:
        self.monitor = str(monitor)
        self.mode = None if mode is None else naming.one_of("mode", mode, ("min", "max"))
        self.values: dict[str, float] = {}
        self.results: list[Results] = []  # the best epoch's, if it was in this process
        self._stage: str | None = None  # the one whose end brings a new value
        self._judged: tuple[int, int] | None = None  # when, so that several monitors count once
        self._is_improvement = self._has_validated = False
        self._is_at_step_0 = True
        self._written: dict[str, float] = {}  # what the loggers have, of this stage
        self._late: set[str] = set()  # the values that the module logs as a training epoch ends

    @property
    def score(self) -> float | None:
        """The best value of `monitor` so far."""
        return self.values.get(f"best/{self.monitor}")

    @property
    def judges_training(self) -> bool:
        """Whether the best epoch is chosen by a training key."""
        return self._stage == "train"

    def mode_among(
        self, callbacks: Iterable[Callback], loaders: Collection[str] | None = None
    ) -> str:
        """Whether "min" or "max" is best, by the monitors among these callbacks.

        Until the names of the validation `loaders` are known, a `mode` that was given is trusted
        for a key that may have one in it.
        """
        loaders = () if loaders is None and self.mode else loaders
        keys = [each.known.look_up(self.monitor, loaders) for each in monitors_in(callbacks, self)]
        key = next(filter(None, keys), None)
        if key and (key.is_step or key.stage == "test"):
            raise ValueError(f"BestMetrics needs a val or train epoch key, not {self.monitor!r}.")
        stems = tuple(each.specs["train"].stem for each in monitors_in(callbacks))
        self._stage = (
            key.stage if key else "train" if self.monitor.startswith(stems) else self._stage
        )
        own = key.direction.value if key and key.direction else None
        if self.mode and own and self.mode != own:
            raise ValueError(
                f"{self.monitor!r} is best at its {own}. Leave out mode={self.mode!r}."
            )
        is_loss = "loss" in re.split("[/_]", self.monitor.lower())
        if mode := own or self.mode or ("min" if is_loss else None):
            return mode
        if key:
            raise ValueError(f"Neither way is known to be better for {self.monitor!r}. Set mode.")
        hint = monitors_in(callbacks, self)[0].known.suggestion(self.monitor)
        raise ValueError(
            f"No metric is logged as {self.monitor!r}. {hint} If it is a term, or a key of the "
            'module\'s own, set mode to "min" or "max".'
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Find the direction. A new `fit` has no best, unless its checkpoint brings one."""
        self._stage = None
        self._direction = Direction(self.mode_among(callbacks_of(trainer)))
        self._judged, self._has_validated, self._written = None, False, {}
        if stage == TrainerFn.FITTING and not trainer.global_step:
            self.values, self.results, self._is_at_step_0 = {}, [], True
        lightning.hand_back(trainer, self, "values")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Now it shows whether a key such as `val/a/f1` is a loader's, or the module's own."""
        if trainer.state.fn == TrainerFn.FITTING:
            loaders = named_loaders(trainer, "val").keys()
            self._direction = Direction(self.mode_among(callbacks_of(trainer), loaders))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Show a restored best to other callbacks."""
        self._post(trainer)

    def on_results(self, trainer: Trainer, spec: Spec, results: Sequence[Results]) -> None:
        """Judge a validation."""
        if self.judge(trainer, results[0].stage):  # Only by now are this monitor's cut-offs tuned.
            self.values |= _thresholds(results)
            self._publish(trainer, "val")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Judge a training key, once the module has had its say."""

        def judge() -> None:
            self.judge(trainer, "train end")
            if self._stage == "val":  # Only now are the module's own training values this epoch's.
                late = {f"best/{k}": v for k, v in lightning.logged_by_module(trainer).items()}
                self._late = {*late}
                if self.values.get("best/epoch") == trainer.current_epoch:
                    self.values = self.values | _values(trainer, "train") | late
                self._publish(trainer, "train")
            may_come = trainer.enable_validation and not self._has_validated
            is_missing = self.monitor not in trainer.callback_metrics and not may_come
            if trainer.strategy.reduce_boolean_decision(is_missing):  # One rank may log it alone.
                hint = naming.suggestion(self.monitor, trainer.callback_metrics)
                raise ValueError(
                    f"BestMetrics finds no value of {self.monitor!r}. {hint} If it comes only in "
                    "later epochs, return or log NaN for it until then."
                )

        AfterHook(pl_module, "on_train_epoch_end", judge)

    def judge(self, trainer: Trainer, moment: str) -> bool:
        """Whether what just ended is the best so far. Asking again changes nothing."""
        stage = {"val": "val", "train end": "train"}.get(moment)
        if trainer.state.fn != TrainerFn.FITTING or stage is None:
            return False
        self._has_validated |= stage == "val"
        now = lightning.moment(trainer)
        if now == self._judged or self.monitor not in trainer.callback_metrics:
            return now == self._judged and self._is_improvement
        self._stage = self._stage or stage  # A key of the module's shows its stage by appearing.
        if stage != self._stage:
            return False
        value, best = float(trainer.callback_metrics[self.monitor]), self.score
        sign = 1 if self._direction is Direction.MAXIMIZE else -1
        self._judged = now
        self._is_improvement = not math.isnan(value) and (
            best is None or sign * value > sign * best
        )
        if self._is_improvement:
            self._keep(trainer)
        self._publish(trainer, "val" if stage == "val" else None)
        return self._is_improvement

    def _keep(self, trainer: Trainer) -> None:
        self.results = [each for _, each in _results(trainer, "train", "val")]
        # The earlier best's values must not stand in for any that this epoch lacks.
        values = {key: math.nan for key in self.values if not is_threshold(key)}
        values["best/epoch"] = float(trainer.current_epoch)
        values |= _thresholds(self.results if self._stage == "train" else ())
        values |= _values(trainer, "train") | _values(trainer, "val")
        own = lightning.logged_by_module(trainer) if self._stage == "train" else {}
        own[self.monitor] = float(trainer.callback_metrics[self.monitor])
        self.values = values | {f"best/{key}": value for key, value in own.items()}

    def _publish(self, trainer: Trainer, stage: str | None) -> None:
        """Log what has changed of the training values, the others, or for None all.

        All go at step 0, where each replaces the last. So no dashboard draws them as a curve, and
        MLflow's run table has the latest, also of a killed or resumed run.
        """
        specs = [monitor.specs["train"] for monitor in monitors_in(callbacks_of(trainer))]
        starts = tuple(f"best/{move}{s.prefix}train/" for s in specs for move in ("", MOVED))
        crowding = {
            f"best/{move}{spec.stem}{'/'.join(name)}"
            for spec in specs
            for name in (() if spec.all_keys else [["loss"], *(each.name for each in spec.members)])
            for move in ("", MOVED)
        } - {f"best/{self.monitor}", *self._late}
        values = {
            k: v
            for k, v in self.values.items()
            if not stage or (k.startswith(starts) or k in self._late) == (stage == "train")
            if k not in crowding and repr(v) != repr(self._written.get(k))
        }
        publisher.write(
            trainer, values, 0 if self._is_at_step_0 else lightning.logger_step(trainer)
        )
        self._written |= values
        self._post(trainer)

    def _post(self, trainer: Trainer) -> None:
        scores = {key: value for key, value in self.values.items() if not is_threshold(key)}
        trainer.callback_metrics.update(publisher.as_tensors(scores))

    def state_dict(self) -> dict[str, Any]:
        """The best so far."""
        state = {"monitor": self.monitor, "values": dict(self.values)}
        return {"version": STATE_VERSION, "is_at_step_0": self._is_at_step_0, **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint's best, if it was best by the same key."""
        self.check_version(state_dict, STATE_VERSION)
        values = dict(state_dict["values"]) if state_dict["monitor"] == self.monitor else {}
        if any(values.get(k) != self.values.get(k) for k in ("best/epoch", f"best/{self.monitor}")):
            self.results = []
        self.values, self._is_at_step_0 = values, state_dict.get("is_at_step_0", False)


def _results(trainer: Trainer, *stages: str) -> Iterator[tuple[Publisher, Results]]:
    for monitor in monitors_in(callbacks_of(trainer)):
        for each in (each for stage in stages for each in monitor.results.get(stage, ())):
            if each.epoch == trainer.current_epoch:
                yield monitor.publisher, each


def _values(trainer: Trainer, stage: str) -> dict[str, float]:
    """This epoch's values. A loss stays, unless the module's own epoch value replaces it."""
    found: dict[str, float] = {}
    for poster, each in _results(trainer, stage):
        found |= {k: v for k, v in each.headlines.items() if k.endswith("/loss")}
        found |= poster.ours(trainer, each.headlines) | each.modules_own
    return {f"best/{key}": value for key, value in found.items()}


def _thresholds(results: Iterable[Results]) -> dict[str, float]:
    return {
        f"best/{k}": v for each in results for k, v in each.breakdowns.items() if is_threshold(k)
    }


def best_metrics_in(callbacks: Iterable[Callback]) -> BestMetrics | None:
    """The callback that says which epoch is best. Of several, the first does."""
    return next(iter(every_best_metrics_in(callbacks)), None)


def every_best_metrics_in(callbacks: Iterable[Callback]) -> list[BestMetrics]:
    """The `BestMetrics` among these callbacks."""
    return [each for each in callbacks if isinstance(each, BestMetrics)]


def is_improvement(trainer: Trainer, results: Sequence[Results]) -> bool:
    """Whether these results are the best so far by the trainer's `BestMetrics`.

    Without one that judges validation, the latest count as the best.
    """
    best = best_metrics_in(callbacks_of(trainer))
    if not best or trainer.state.fn != TrainerFn.FITTING:
        return True
    return best.judge(trainer, results[0].stage) or best.judges_training
