"""Every read of Lightning's internals, and every patch of it.

`tests/callbacks/test_lightning.py` holds each to what it relies on.
"""

import functools
import multiprocessing.context
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor
from typing_extensions import Self

from lightmeter.loggers.headlines import stage_of
from lightmeter.metrics.ranks import Ranks
from lightmeter.naming import Spellchecked

if TYPE_CHECKING:

    class _TwinCallback: ...

else:  # The Trainer of pytorch_lightning 2.5 takes only callbacks of its own class.
    from pytorch_lightning import Callback as _TwinCallback

_COUNTERS = ("step", "epoch", "global_step")  # by which the latest checkpoints are kept
_EVERY_STEP = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)


class LightCallback(Spellchecked, Callback, _TwinCallback):
    """A callback that costs a training step nothing for the hooks it has no use for.

    Lightning wraps every hook that it calls in a profiler context, which costs more than most of
    our hooks do, but it passes over one that is None.
    """

    def __new__(cls, *args: Any, **options: Any) -> Self:
        callback = super().__new__(cls, *args, **options)
        callback.skip_hooks(Callback, *_EVERY_STEP)
        _ALIVE[id(callback)] = callback
        return callback

    def __getstate__(self) -> dict[str, Any]:
        """A rank that is being spawned learns which callback it is a copy of."""
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return vars(self) | ({"_origin": id(self)} if is_spawning else {})

    def skip_hooks(self, owner: type, *hooks: str) -> None:
        """Have Lightning pass over these hooks, where they are still `owner`'s own."""
        for hook in hooks:
            if getattr(type(self), hook) is getattr(owner, hook):
                vars(self)[hook] = None

    def restore_hook(self, hook: str) -> None:
        """Have Lightning call a hook again."""
        vars(self).pop(hook, None)

    def check_version(self, state: Mapping[str, Any], newest: int) -> None:
        """Raise for state in a checkpoint that a later release wrote."""
        if state["version"] > newest:
            raise ValueError(
                f"This checkpoint holds version {state['version']} of {type(self).__name__}'s "
                f"state, but this lightmeter reads up to version {newest}. Upgrade lightmeter."
            )


# The trainer's callbacks


def callbacks_of(trainer: Any) -> list[Callback]:
    """The trainer's callbacks."""
    return list(trainer.callbacks)


def add_callback(trainer: Any, callback: Callback) -> None:
    """Put a callback first, from another's `setup`."""
    trainer.callbacks = [callback, *trainer.callbacks]  # Lightning is looping over the old list.
    callback.setup(trainer, trainer.lightning_module, trainer.state.fn or "fit")


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    """The trainer's, known by an attribute: `pytorch_lightning` has a class of its own."""
    callbacks: list[Any] = trainer.checkpoint_callbacks
    return [callback for callback in callbacks if hasattr(callback, "save_top_k")]


def validation_key(trainer: Trainer) -> tuple[str, str] | None:
    """The first that a `ModelCheckpoint` or an `EarlyStopping` monitors, and its mode.

    A key that names no stage will do, if none names validation.
    """
    choosers: list[Any] = [*model_checkpoints(trainer), *trainer.early_stopping_callbacks]
    keys = [(e.monitor, e.mode) for e in choosers if e.monitor not in (None, *_COUNTERS)]
    return next(
        (each for stage in ("val", None) for each in keys if stage_of(each[0]) == stage), None
    )


def weights_to_save(trainer: Trainer) -> dict[str, Any]:
    """Those of a checkpoint, into which a callback may put averaged ones. All ranks must ask."""
    return dict(trainer._checkpoint_connector.dump_checkpoint(weights_only=False)["state_dict"])


def default_checkpoint_dir(trainer: Trainer) -> str:
    """Where a `ModelCheckpoint` without a `dirpath` would save, if the trainer has loggers."""
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(logger.save_dir or "", str(logger.name), version, "checkpoints")


class Schedule(NamedTuple):
    """When a `ModelCheckpoint` or an `EarlyStopping` acts."""

    at_epoch_end: bool | None
    epochs: int = 1
    steps: int = 0
    is_timed: bool = False


def schedule_of(callback: Any) -> Schedule:
    """Lightning keeps it in private attributes."""
    if hasattr(callback, "patience"):
        return Schedule(callback._check_on_train_epoch_end)
    every = callback._every_n_epochs, callback._every_n_train_steps
    return Schedule(callback._save_on_train_epoch_end, *every, bool(callback._train_time_interval))


def excuse_repeated_check(trainer: Trainer, keys: Collection[str]) -> None:
    """A resumed run may end its epoch a second time. That must cost `EarlyStopping` no patience."""
    for callback in trainer.early_stopping_callbacks:
        if callback.monitor in keys and schedule_of(callback).at_epoch_end:
            callback.wait_count -= 1


def ranks_of(trainer: Trainer) -> Ranks:
    """The trainer's processes, and which of them read the same rows. All must call this."""
    if trainer.world_size == 1:
        return Ranks()
    return Ranks.of(
        shard=(trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)
    )


def can_meet(ranks: Ranks, are_all_coming: bool) -> bool:
    """Whether a checkpoint may wait for every rank. After `fit`, their group may be gone."""
    return ranks.size == 1 or (are_all_coming and torch.distributed.is_initialized())


# The loops' progress


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning would attach to a `self.log` value right now.

    `global_step` will not do: it counts every optimiser's steps, and is one ahead at batch end.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logging_interval(trainer: Any) -> int:
    """The steps between logging points; 0 if there are none."""
    return 1 if trainer.fast_dev_run else int(trainer.log_every_n_steps)


class Position(NamedTuple):
    """Where a training batch stands. A step that takes several from an iterator counts as one."""

    epoch: int
    number: int
    step: int  # its `logger_step`
    is_logged: bool
    is_last: bool


def position(trainer: Any, accumulation: int) -> Position:
    """That of the batch which is ending."""
    loop = trainer.fit_loop
    progress, step = loop.epoch_loop.batch_progress, loop.epoch_loop._batches_that_stepped
    count, every = progress.current.ready, logging_interval(trainer)
    is_last = progress.is_last_batch or count == loop.max_batches
    # One rank alone may wish to stop, and would wait in vain for the others at a logging point.
    is_stopping = trainer.should_stop and trainer.world_size == 1
    is_due = every > 0 and (is_stopping or not (step + 1) % every)
    is_logged = is_due and (is_last or not count % accumulation)
    return Position(loop.epoch_progress.current.processed, count - 1, step, is_logged, is_last)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the optimiser will not step after this batch."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_counted(trainer: Any) -> bool:
    """Whether a run that resumes from this moment would go on after the latest training batch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(progress.processed == progress.ready)


def validation_interval(trainer: Trainer) -> Any:
    """`val_check_interval`; None if it is a time, for which Lightning does not set it."""
    return getattr(trainer, "val_check_interval", None)


def rows_in(batch: Any) -> int | None:
    """How many rows Lightning would count in a batch; None if it has no tensor."""
    try:
        batch = None if isinstance(batch, Iterator) else batch
        return next((rows for rows in _extract_batch_size(batch) if rows is not None), None)
    except RecursionError:
        return None


def logged_by_module(trainer: Trainer) -> dict[str, float]:
    """The epoch values that the module has logged in the stage whose epoch is ending."""
    values = trainer._logger_connector.metrics["callback"]
    return {key: float(value) for key, value in values.items() if value.numel() == 1}


def moment(trainer: Trainer) -> tuple[int, int]:
    """What tells one validation of a `fit` from the next."""
    return trainer.current_epoch, trainer.fit_loop.total_batch_idx


def set_position(trainer: Trainer, step: int, epoch: int) -> None:
    """Lightning restores these for `fit` only, so a new Trainer would evaluate at step 0."""
    trainer.fit_loop.epoch_progress.current.completed = epoch
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def restart_validation(trainer: Trainer) -> None:
    """Make the next validation pass a whole one.

    After a restart Lightning counts the batches of the interrupted pass as done, but reads the
    loader from its start: it would score a few batches and call that the result.
    """
    trainer.fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run()


# Patches of the module, the strategy and the loop


def log_as_result(module: LightningModule, values: Mapping[str, Tensor]) -> None:
    """Log through the module: `validate` and `test` return nothing else."""
    for key, value in values.items():
        # The values are global already. These two flags together start no collective, and spare
        # the warning that one is missing.
        module.log(key, value, batch_size=1, sync_dist=True, rank_zero_only=True)


class AfterHook:
    """Runs `action` once, after a hook of the module: callbacks go first, but it may log a key."""

    def __init__(self, module: LightningModule, hook: str, action: Callable[[], None]) -> None:
        self._module, self._hook, self._action = module, hook, action
        self._replaced = vars(module).get(hook)
        vars(module)[hook] = self

    def __call__(self) -> None:
        self._remove()
        getattr(self._module, self._hook)()
        self._action()

    def _remove(self) -> None:
        del vars(self._module)[self._hook]
        if self._replaced is not None:
            vars(self._module)[self._hook] = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made in the meantime gets the plain hook."""
        return getattr, (self._module, self._hook)

    @classmethod
    def cancel_all(cls, module: LightningModule) -> None:
        """Take off those that an exception kept from running."""
        while waiting := [each for each in vars(module).values() if isinstance(each, cls)]:
            waiting[0]._remove()


class _Patch(functools.partial[Any]):
    """A function, whose last argument so far is the method that it stands in for."""


def _patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have calls of a method go through `around(method, ...)`."""
    vars(owner)[name] = _Patch(around, getattr(owner, name))


def unwrap(owner: Any) -> None:
    """Leave the strategy, a plugin or a loop as it was."""
    for name, method in list(vars(owner).items()):
        if isinstance(method, _Patch):
            while isinstance(method, _Patch):
                method = method.args[-1]
            del vars(owner)[name]
            if getattr(owner, name, None) != method:  # someone else's patch
                vars(owner)[name] = method


def wrap_steps(trainer: Trainer, around: Callable[..., Any]) -> None:
    """Run each step as `around(name, step, ...)`, which no callback's hook can come between.

    Right after a training step, Lightning divides its loss by `accumulate_grad_batches`.
    """
    for name in ("training_step", "validation_step", "test_step"):
        _patch(trainer.strategy, name, functools.partial(around, name))


def watch_fetches(trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call these around each wait for the training loader: for a batch, or to start an epoch.

    Between two batches' hooks lie other callbacks and the loggers too.
    """
    loop = trainer.fit_loop.epoch_loop
    _patch(loop, "on_run_start", functools.partial(_between, before, after))
    _patch(loop, "_on_before_fetch", functools.partial(_between, bool, before))
    _patch(loop, "_on_after_fetch", functools.partial(_between, after, bool))


def watch_backward(trainer: Trainer, after: Callable[[Tensor], None]) -> None:
    """Call `after(loss)` once each backward pass is over, and before any hook is."""
    _patch(trainer.precision_plugin, "backward", functools.partial(_backward, after))


def stop_watching(trainer: Trainer) -> None:
    """Undo `watch_fetches` and `watch_backward`."""
    unwrap(trainer.fit_loop.epoch_loop)
    unwrap(trainer.precision_plugin)


def _backward(after: Any, backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
    backward(loss, *args, **kwargs)
    after(loss)


def _between(before: Any, after: Any, method: Any, *args: Any) -> None:
    before()
    method(*args)
    after()


def wrap_evaluation_loaders(trainer: Trainer, wrap: Callable[[Any], Any]) -> None:
    """Have evaluation read `wrap(loader)`. The strategy is the last to see it before it is read."""
    _patch(trainer.strategy, "process_dataloader", functools.partial(_process, trainer, wrap))


def _process(trainer: Trainer, wrap: Any, process: Any, loader: Any) -> Any:
    return process(wrap(loader) if trainer.evaluating or trainer.sanity_checking else loader)


# Ranks that are processes of their own, as under `ddp_spawn`

_ALIVE: "weakref.WeakValueDictionary[int, LightCallback]" = weakref.WeakValueDictionary()


def hand_back(trainer: Trainer, callback: LightCallback, *names: str) -> None:
    """Have these attributes reach the callback in the process that started the ranks.

    Lightning sends that process only a dict of results. Unpickling ours there sets them.
    """
    if trainer.is_global_zero and hasattr(
        launcher := trainer.strategy.launcher, "get_extra_results"
    ):
        _patch(launcher, "get_extra_results", functools.partial(_with_parcel, callback, names))


def _with_parcel(callback: LightCallback, names: tuple[str, ...], get: Any, trainer: Any) -> Any:
    # Through a file, since a large result would fill the pipe before anything reads it.
    with tempfile.NamedTemporaryFile(prefix="lightmeter-", delete=False) as file:
        pickle.dump({name: getattr(callback, name) for name in names}, file)
    return {
        **get(trainer),
        file.name: _Parcel(vars(callback).get("_origin", id(callback)), file.name),
    }


class _Parcel(NamedTuple):
    origin: int
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, tuple(self)


def _receive(origin: int, path: str) -> None:
    with open(path, "rb") as file:
        attributes = pickle.load(file)
    os.remove(path)
    if origin in _ALIVE:
        vars(_ALIVE[origin]).update(attributes)
