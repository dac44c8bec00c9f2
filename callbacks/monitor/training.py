"""A monitor's work during training."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from lightmeter.callbacks.monitor import keys, publisher
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.callbacks.monitor.spec import TRAINING_BYTES, Spec
from lightmeter.metrics import Snapshot
from lightmeter.metrics.ranks import Ranks


class Progress(NamedTuple):
    """One rank's own rows, and how far it has come. A new one replaces it whole."""

    live: Snapshot  # the latest batches, on their device
    next_batch: int
    is_due: bool  # whether the window is complete, and being logged
    is_published: bool  # whether the epoch has had no batch since its values were
    window: Snapshot  # on the host, the batches between the last logging point and `live`
    epoch: Snapshot  # likewise, from the epoch's start
    is_whole: bool  # whether `epoch` has missed no batch
    unwritten: tuple[tuple[dict[str, float], int], ...]  # epoch values that the loggers lack


class Training:
    """Logs step values at Lightning's logging points, and epoch values on the last batch.

    Any later, and callbacks that act after validation would read the epoch before.
    """

    def __init__(self, spec: Spec, poster: Publisher) -> None:
        self.spec, self.publisher, self.ranks = spec, poster, Ranks()
        self.divisor = 1  # of the latest step's loss, for accumulation
        self.unlogged: int | None = None  # the latest batch's step, unless a window ends with it
        self._has_seen_graph = False
        self._now = Progress(spec.empty, 0, False, True, spec.empty, spec.empty, True, ())
        # Until an epoch has ended, it is not known which epoch keys the module logs itself.
        self._knows_their_keys = False

    def take(
        self, module: LightningModule, outputs: Any, batch: Any, number: int, is_due: bool
    ) -> None:
        """Take in a batch. Its number is followed, since a resumed run may skip any epoch hook."""
        now, spec = self._now, self.spec
        if number != now.next_batch:
            window = now.window.merge(now.live.to(None))
            now = now._replace(
                live=spec.empty, window=window, epoch=spec.empty, is_whole=not number
            )
        live, skipped = now.live, outputs is None or (type(outputs) is dict and not outputs)
        if not (skipped and (module.automatic_optimization or spec.paths.into_outputs)):
            step = spec.read("train", outputs, batch)
            if not self._has_seen_graph and step.preds is not None:
                self._has_seen_graph = True
                spec.logits.check_graph(step.preds)
            if self.divisor != 1 and module.automatic_optimization and step.loss is outputs["loss"]:
                step.loss = step.loss * self.divisor
            live = step.added_to(live)
        self._now = Progress(live, number + 1, is_due, False, *now[4:])

    def log_window(self, trainer: Trainer, step: int) -> None:
        """Log the step values: those of the batches since the last such point."""
        now, empty = self._now, self.spec.empty
        news = now.live.to(None)
        (window,) = self.ranks.merged([now.window.merge(news)])
        self._now = Progress(
            empty, now.next_batch, False, now.is_published, empty, now.epoch.merge(news), *now[6:]
        )
        self.unlogged = None
        self.spec.check(window, "train", is_window=True)
        values = keys.step_values(window, self.spec.prefix + "train/", self.spec.classes)
        publisher.write(trainer, self.publisher.post(trainer, values), step)

    def close_epoch(self, trainer: Trainer, step: int, is_over: bool) -> keys.Results | None:
        """Publish the epoch, once. Unless it `is_over`, a resumed run may add to it."""
        now, spec = self._now, self.spec
        if now.is_published:
            return None
        news, stem, results = now.live.to(None), spec.prefix + "train/", None
        now = now._replace(
            live=spec.empty, window=now.window.merge(news), epoch=now.epoch.merge(news)
        )
        (epoch,) = self.ranks.merged([now.epoch])
        if not now.is_whole:
            warnings.warn(
                f"Epoch {trainer.current_epoch} has no training values: the checkpoint did not "
                "hold the state of its earlier batches.",
                stacklevel=1,
            )
        elif keys.has_values(epoch):
            spec.check(epoch, "train")
            results = keys.epoch_results(epoch, "train", stem, spec.classes, {})
            values = self.publisher.post(trainer, results.headlines) | results.breakdowns
            at = trainer.current_epoch if spec.by_epoch else step
            now = now._replace(unwritten=(*now.unwritten, (values, at)))
            if not spec.by_epoch and not spec.prefix:
                number = self.publisher.ours(trainer, {"epoch": trainer.current_epoch})
                publisher.write(trainer, number, step)
        elif not any(key.startswith(stem) for key in self.publisher.latest):
            raise spec.paths.nothing_returned("train")  # Otherwise, batches were merely skipped.
        if is_over:
            now = now._replace(epoch=spec.empty, next_batch=0, is_whole=True)
        self._now = now._replace(is_published=True)
        if self._knows_their_keys:
            self.write_epochs(trainer)
        return results

    def write_epochs(self, trainer: Trainer) -> None:
        """Give the loggers the epoch values that were held back."""
        for values, step in self._now.unwritten:
            publisher.write(trainer, self.publisher.ours(trainer, values), step)
            self._knows_their_keys = True
        self._now = self._now._replace(unwritten=())

    def state_dict(self, can_meet: bool) -> dict[str, Any]:
        """All ranks' rows, as plain data. Nothing changes, so a signal handler may call this."""
        now = self._now
        window = epoch = self.spec.empty
        is_whole = not now.next_batch
        if can_meet:
            news = now.live.to(None)
            window = window if now.is_due else now.window.merge(news)
            window, epoch = self.ranks.merged([window, now.epoch.merge(news)])
            is_whole = now.is_whole and len({*self.ranks.gathered(now.next_batch)}) == 1
        stored = {"window": window.bounded(TRAINING_BYTES / 2), "epoch": epoch}
        return {
            **{k: {"metrics": v.state_dict(), "loss": v.loss_sums} for k, v in stored.items()},
            "next_batch": now.next_batch,
            "is_whole": is_whole,
            "unwritten": list(now.unwritten),
            "is_published": now.is_published,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. The first rank takes the stored rows, so any number can resume."""
        empty = self.spec.empty
        stored = [empty.loaded(state[k]["metrics"], state[k]["loss"]) for k in ("window", "epoch")]
        window, epoch = (empty if self.ranks.rank else each.to(None) for each in stored)
        place = state["next_batch"], False, state["is_published"]
        self._now = Progress(
            empty, *place, window, epoch, state["is_whole"], (*state["unwritten"],)
        )
