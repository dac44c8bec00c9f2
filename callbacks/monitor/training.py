"""A monitor's work during training."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightmeter.callbacks.lightning import Position, is_counted, logger_step, position
from lightmeter.callbacks.monitor import keys, publisher
from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.callbacks.monitor.spec import TRAINING_BYTES, Spec
from lightmeter.metrics import Snapshot
from lightmeter.metrics.ranks import Ranks

_START = Position(0, -1, 0, False, False)


class Progress(NamedTuple):
    """One rank's own rows, and how far it has come. A new one replaces it whole."""

    live: Snapshot  # the latest batches, on their device
    at: Position  # of the last of them; it `is_logged` or `is_last` until that has been done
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
        self.stepped: tuple[Trainer, Any, Any] | None = None  # outputs and batch, until taken
        self.unlogged: int | None = None  # the latest batch's step, unless a window ends with it
        self._now = Progress(spec.empty, _START, True, spec.empty, spec.empty, True, ())
        self._has_seen_graph = False
        self._count: RowCounter | None = None
        # Until an epoch has ended, it is not known which epoch keys the module logs itself.
        self._knows_their_keys = False

    def take(self, trainer: Trainer, outputs: Any, batch: Any) -> Position:
        """Take in the batch that is ending."""
        if (at := position(trainer, self.divisor)).number == 0 and not self._now.is_published:
            _warn_of_no_values(self._now.at.epoch)
        self._now = self._with_batch(trainer, at, outputs, batch, self.divisor)
        self.stepped, self.unlogged = None, at.step
        return at

    def note_terms(self) -> None:
        """Make known the terms that have come, before any has a value."""
        self.spec.known.of_terms("train", self._now.live.means.shown)

    def _with_batch(
        self, trainer: Any, at: Position, outputs: Any, batch: Any, divisor: int
    ) -> Progress:
        now, spec, module = self._now, self.spec, trainer.lightning_module
        if at.number != now.at.number + 1:  # A resumed run may skip any epoch hook.
            window = now.window.merge(now.live.to(None))
            now = now._replace(
                live=spec.empty, window=window, epoch=spec.empty, is_whole=not at.number
            )
        if now.is_published or self._count is None:
            self._count = RowCounter(trainer.train_dataloader)
        live, is_automatic = now.live, module.automatic_optimization
        is_skipped = outputs is None or (type(outputs) is dict and not outputs)
        if divisor != 1 and is_automatic and not is_skipped:
            outputs = outputs | {"loss": outputs["loss"] * divisor}
        is_skipped &= is_automatic
        if not is_skipped and (step := spec.read(outputs, batch, module, self._count)):
            if not self._has_seen_graph and step.preds is not None:
                self._has_seen_graph = True
                spec.logits.check_graph(step.preds)
            live = step.added_to(live)
        return Progress(live, at, False, *now[3:])

    def log_window(self, trainer: Trainer) -> None:
        """Log the step values: those of the batches since the last such point."""
        now, spec = self._now, self.spec
        news, at = now.live.to(None), now.at._replace(is_logged=False)
        (window,) = self.ranks.merged([now.window.merge(news)])
        epoch, self.unlogged = now.epoch.merge(news), None
        self._now = Progress(spec.empty, at, now.is_published, spec.empty, epoch, *now[5:])
        spec.check(window, is_window=True)
        values = keys.step_values(window, spec.means(window), spec.stem, spec.classes)
        publisher.write(trainer, self.publisher.post(trainer, values), at.step)

    def close_epoch(self, trainer: Trainer, is_resumed: bool = False) -> keys.Results | None:
        """Publish the epoch, once. Unless its last batch has come, a resumed run may add to it.

        With `is_resumed`, only an epoch that was saved between its last batch and this.
        """
        now, spec = self._now, self.spec
        if now.is_published or (is_resumed and not now.at.is_last):
            return None
        number = now.at.epoch if now.at.is_last else trainer.current_epoch
        news, stem, results = now.live.to(None), spec.stem, None
        now = now._replace(
            live=spec.empty, window=now.window.merge(news), epoch=now.epoch.merge(news)
        )
        (epoch,) = self.ranks.merged([now.epoch])
        if not now.is_whole:
            _warn_of_no_values(number)
        elif keys.has_values(epoch):
            spec.check(epoch)
            results = keys.epoch_results(
                epoch, spec.means(epoch), "train", stem, spec.classes, spec.all_keys
            )
            step = now.at.step if now.at.is_last else max(logger_step(trainer) - 1, 0)
            results.epoch = number
            values = self.publisher.post(trainer, results.headlines) | results.breakdowns
            now = now._replace(
                unwritten=(*now.unwritten, (values, number if spec.by_epoch else step))
            )
            if not spec.by_epoch and not spec.prefix:
                publisher.write(trainer, self.publisher.ours(trainer, {"epoch": number}), step)
        elif spec.members and not any(key.startswith(stem) for key in self.publisher.latest):
            raise spec.paths.nothing_returned()  # Otherwise, batches were merely skipped.
        if now.at.is_last:
            at = now.at._replace(number=-1, is_last=False)
            now = now._replace(at=at, epoch=spec.empty, is_whole=True)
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
        if self.stepped and is_counted(self.stepped[0]):
            trainer, outputs, batch = self.stepped
            if (at := position(trainer, self.divisor)).number != now.at.number or now.is_published:
                now = self._with_batch(trainer, at, outputs, batch, divisor=1)
        window = epoch = self.spec.empty
        is_whole = now.at.number < 0
        if can_meet:
            news = now.live.to(None)
            window = window if now.at.is_logged else now.window.merge(news)
            window, epoch = self.ranks.merged([window, now.epoch.merge(news)])
            is_whole = now.is_whole and len({*self.ranks.gathered(now.at.number)}) == 1
        stored = {"window": window.bounded(TRAINING_BYTES / 2), "epoch": epoch}
        return {
            **{
                k: {"metrics": v.state_dict(), "means": v.means.stored()} for k, v in stored.items()
            },
            "next_batch": now.at.number + 1,
            "last_batch": {"epoch": now.at.epoch, "step": now.at.step, "is_last": now.at.is_last},
            "is_whole": is_whole,
            "unwritten": list(now.unwritten),
            "is_published": now.is_published,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. The first rank takes the stored rows, so any number can resume."""
        empty = self.spec.empty
        stored = [empty.loaded(state[k]["metrics"], _means(state[k])) for k in ("window", "epoch")]
        window, epoch = (empty if self.ranks.rank else each.to(None) for each in stored)
        at = _START._replace(number=state["next_batch"] - 1, **state.get("last_batch", {}))
        rest = window, epoch, state["is_whole"], (*state["unwritten"],)
        self._now = Progress(empty, at, state["is_published"], *rest)


def _means(stored: Mapping[str, Any]) -> Any:
    if "means" in stored:
        return stored["means"]
    total, weight, batches = stored["loss"]  # Version 1 has no terms.
    return {"loss": [total, weight, True]} if batches else {}


def _warn_of_no_values(epoch: int) -> None:
    warnings.warn(
        f"Epoch {epoch} has no training values: the checkpoint did not hold the state of all of "
        "its batches.",
        stacklevel=1,
    )
