"""A monitor's work during one pass of validation or testing."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightmeter.callbacks import lightning
from lightmeter.callbacks.monitor import ids, keys, padding, publisher
from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.monitor.listener import listeners
from lightmeter.callbacks.monitor.publisher import Publisher
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.metrics import Bootstrap, Snapshot
from lightmeter.metrics.ranks import Ranks
from lightmeter.metrics.statistics import ROW_KEYS, WorstRows


class Evaluation:
    """A snapshot per dataloader. Ranks meet only at the end, so they may differ in length."""

    def __init__(self, trainer: Trainer, spec: Spec, ranks: Ranks) -> None:
        self.spec, self.stage, self.ranks = spec, spec.stage, ranks
        self._loaders, self._module = named_loaders(trainer, spec.stage), trainer.lightning_module
        heard = listeners(trainer)
        members = [*spec.members, *(m for each in heard for m in each.extra_members(spec))]
        extra = [statistic for each in heard for statistic in each.extra_statistics(spec)]
        extra += spec.logits.statistics()
        self._snapshots = [Snapshot.empty(members, spec.groups, extra)] * len(self._loaders)
        has_intervals = spec.intervals and spec.stage == "test"
        self._bootstraps = [Bootstrap(members) for _ in self._loaders if has_intervals]
        self._counters = [RowCounter(loader) for loader in self._loaders.values()]
        self._is_one_stream = len(self._loaders) == 1
        heads = [*dict.fromkeys(head for head, each in extra if isinstance(each, WorstRows))]
        share = trainer.distributed_sampler_kwargs or {}
        shards, loaders = (
            (share.get("rank", 0), share.get("num_replicas", 1)),
            self._loaders.values(),
        )
        self._keys = [ids.RowKeys(each, heads, *shards) for each in loaders if heads]
        self._ids = [ids.RowIds(each, spec.heads, *shards) for each in loaders if has_intervals]

    def take(self, outputs: Any, batch: Any, batch_idx: int, loader: int | None) -> None:
        """Take in a batch. `loader` is None when there is one, or they are read side by side."""
        self._is_one_stream |= loader is None
        read = list(self._loaders.values())[
            slice(None) if loader is None else slice(loader, loader + 1)
        ]
        if self.ranks.size > 1 and padding.is_only_padding(read, batch_idx):
            return
        at = loader or 0
        step = self.spec.read(outputs, batch, self._module, self._counters[at])
        if step is None:
            return
        has_rows = step.preds is not None and step.targets is not None
        number = batch_idx if len(read) == 1 and batch is not None else None
        if self._keys and has_rows:
            self._keys[at].forget(self._snapshots[at])
            step.extras[ROW_KEYS] = self._keys[at].of(step.targets, step.ids, number)
        self._snapshots[at] = step.added_to(self._snapshots[at])
        if self._bootstraps and has_rows:
            named = {ROW_KEYS: self._ids[at].of(step.targets, step.ids, number)}
            self._bootstraps[at].update(step.preds, step.targets, **step.extras | named)

    def close(self, trainer: Trainer, had_results: bool) -> list[Results]:
        """The results of all ranks. A sanity check has none, but its wrong values raise."""
        spec, merged = self.spec, self.ranks.merged(self._snapshots)
        for bootstrap in self._bootstraps:
            bootstrap.merge_ranks(self.ranks)
        is_blank = not any(map(keys.has_values, merged))
        if is_blank and spec.members and not had_results:
            if not trainer.sanity_checking:
                raise spec.paths.nothing_returned()
            warnings.warn(str(spec.paths.nothing_returned()), stacklevel=1)
        found = []
        for at, (name, snapshot) in enumerate(zip(self._loaders, merged, strict=True)):
            if trainer.sanity_checking:
                snapshot.scores(parts=False)
            elif keys.has_values(snapshot) or (is_blank and not (at or spec.members)):
                spec.check(snapshot)  # Listeners hear of a blank pass too: the module may log.
                resampled = self._bootstraps[at].replicates() if self._bootstraps else {}
                stem = spec.stem + ("" if self._is_one_stream or is_blank else f"{name}/")
                means = spec.means(snapshot)
                found.append(
                    keys.epoch_results(
                        snapshot,
                        means,
                        self.stage,
                        stem,
                        spec.classes,
                        spec.all_keys,
                        resampled,
                        spec.intervals,
                    )
                )
                found[-1].loader = name
                if self._keys:
                    found[-1].ids = ids.merged(self.ranks.gathered(self._keys[at].ids(snapshot)))
        return found


def write(trainer: Trainer, poster: Publisher, results: list[Results], by_epoch: bool) -> None:
    """Give the loggers the values of a pass, once the module has logged its own."""
    headlines = poster.ours(trainer, {k: v for each in results for k, v in each.headlines.items()})
    for each in results:
        each.moved = poster.theirs & each.headlines.keys()
    values = poster.ours(trainer, {k: v for each in results for k, v in each.breakdowns.items()})
    resampled = poster.ours(trainer, {k: v for each in results for k, v in each.resampled.items()})
    step = trainer.current_epoch if by_epoch else lightning.logger_step(trainer)
    if trainer.state.fn == TrainerFn.FITTING:
        values = headlines | values
    else:  # A value called "step" tells Lightning where to put the others.
        ends = [key for key in values if key.endswith(("_ci_low", "_ci_high"))]
        returned = headlines | {key: values.pop(key) for key in ends}
        returned |= {"step": step} if by_epoch and returned else {}
        lightning.log_as_result(trainer.lightning_module, publisher.as_tensors(returned))
    publisher.write(trainer, values, step)
    for logger in trainer.loggers if resampled else ():
        if hasattr(logger, "log_replicates"):  # Naming its class would load the loggers.
            logger.log_replicates(resampled, step)


def named_loaders(trainer: Trainer, stage: str) -> dict[str, Any]:
    """The dataloaders of "val" or "test", each under its key or else its position."""
    loaders = trainer.test_dataloaders if stage == "test" else trainer.val_dataloaders
    counts = trainer.num_test_batches if stage == "test" else trainer.num_val_batches
    return dict(_named(loaders, len(counts)))


def _named(loaders: Any, count: int, stem: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(loaders, Mapping | list | tuple) or (count == 1 and len(loaders) != 1):
        yield stem or "0", loaders
        return
    for name, loader in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
        own = f"{stem}/{name}" if stem else str(name)
        if len(loaders) == count or not isinstance(loader, Mapping | list | tuple):
            yield own, loader
        else:
            yield from _named(loader, 0, own)
