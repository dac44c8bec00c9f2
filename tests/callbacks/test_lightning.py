"""What `callbacks/lightning.py` relies on, checked against the Lightning that is installed."""

import copy
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightmeter.callbacks import lightning
from lightmeter.callbacks.lightning import AfterHook, LightCallback, Schedule
from tests import commands
from tests.callbacks.toys import Echo, loader, rows, trainer

DATA = loader(rows(56))


class Logs(Echo):
    def step(self, batch, batch_idx):
        self.log("number", float(batch_idx))
        return super().step(batch, batch_idx)


def on(hook, action):
    """A callback that keeps what `action(trainer)` gives at each call of a hook."""
    callback = Callback()
    callback.found = []
    setattr(callback, hook, lambda trainer, *_, **__: callback.found.append(action(trainer)))
    return callback


def test_skip_hooks_and_restore_hook():
    class Once(LightCallback):
        calls = 0

        def on_train_batch_end(self, *_):
            self.calls += 1
            self.skip_hooks(Once, "on_train_batch_end")

        def on_train_epoch_end(self, *_):
            self.restore_hook("on_train_batch_end")

    trainer(once := Once(), max_epochs=2).fit(Echo(), DATA)
    assert (once.calls, once.on_before_backward) == (2, None)


def test_add_callback_and_callbacks_of():
    set_up, started = on("setup", id), on("on_train_start", id)
    adder = on("setup", lambda run: [lightning.add_callback(run, c) for c in (set_up, started)])
    (run := trainer(adder)).fit(Echo(), DATA)
    assert lightning.callbacks_of(run) == [started, set_up, adder]
    assert len(set_up.found) == len(started.found) == len(adder.found) == 1


def test_model_checkpoints_and_default_checkpoint_dir():
    run = trainer(keep := ModelCheckpoint(), Checkpoint(), logger=CSVLogger("logs"))
    run.fit(Echo(), DATA)
    assert lightning.model_checkpoints(run) == [keep]
    assert lightning.default_checkpoint_dir(run) == keep.dirpath


def test_schedule_of():
    timed = ModelCheckpoint(train_time_interval=timedelta(1), save_on_train_epoch_end=False)
    assert lightning.schedule_of(timed) == Schedule(False, 0, 0, True)
    assert lightning.schedule_of(ModelCheckpoint(every_n_train_steps=3)) == Schedule(None, 0, 3)
    assert lightning.schedule_of(ModelCheckpoint(every_n_epochs=2)) == Schedule(None, 2)
    assert lightning.schedule_of(EarlyStopping("a", check_on_train_epoch_end=True)) == Schedule(
        True
    )


def test_excuse_repeated_check():
    class Flat(Echo):
        def on_train_epoch_end(self):
            self.log("flat", 1.0)
            if self.current_epoch == 1:
                lightning.excuse_repeated_check(self.trainer, excused)

    for excused, epochs in ([], 3), (["flat"], 4):  # noqa: B007
        (run := trainer(EarlyStopping("flat", patience=2), max_epochs=9)).fit(Flat(), DATA)
        assert run.current_epoch == epochs


@pytest.mark.parametrize(("every", "accumulation"), [(1, 1), (3, 1), (2, 2), (2, 3)])
def test_position_logger_step_and_logging_interval(every, accumulation):
    watch = on(
        "on_train_batch_end",
        lambda t: (*lightning.position(t, accumulation)[1:], lightning.logger_step(t)),
    )
    run = trainer(
        watch, max_epochs=2, log_every_n_steps=every, accumulate_grad_batches=accumulation
    )
    run.fit(Logs(), DATA)
    assert [(n, is_last) for n, _, _, is_last, _ in watch.found] == [
        (n, n == 6) for n in range(7)
    ] * 2
    assert [(step, n) for n, step, due, *_ in watch.found if due] == run.logger.points["number"]
    assert all(found[1] == found[4] for found in watch.found)
    assert lightning.logging_interval(run) == every


def test_is_counted():
    hooks = [on(hook, lightning.is_counted) for hook in ("on_after_backward", "on_train_batch_end")]
    trainer(*hooks).fit(Echo(), DATA)
    assert [each.found for each in hooks] == [[False] * 7, [True] * 7]


def test_moment():
    watch = on("on_validation_epoch_end", lightning.moment)
    trainer(watch, max_epochs=2, val_check_interval=3, accumulate_grad_batches=7).fit(
        Echo(), DATA, DATA
    )
    assert len(set(watch.found)) == len(watch.found) == 4


def test_set_position_and_log_as_result():
    def report(run):
        lightning.log_as_result(run.lightning_module, {"score": torch.tensor(0.5)})

    run = trainer(on("on_test_epoch_end", report))
    lightning.set_position(run, 40, 3)
    assert run.test(Echo(), DATA, verbose=False) == [{"score": 0.5}]
    assert run.logger.points == {"score": [(40, 0.5)], "epoch": [(40, 3)]}


def test_restart_validation():
    def save(run):
        if len(saver.found) == 2:
            run.save_checkpoint("stop.ckpt")

    def restart(run):
        progress = run.fit_loop.epoch_loop.val_loop.batch_progress
        before = progress.current.ready
        lightning.restart_validation(run)
        return before, progress.current.ready

    trainer(saver := on("on_validation_batch_end", save)).fit(Echo(), DATA, DATA)
    restarter, counter = on("on_train_start", restart), on("on_validation_batch_end", id)
    trainer(restarter, counter, max_epochs=2).fit(Echo(), DATA, DATA, ckpt_path="stop.ckpt")
    assert (restarter.found, len(counter.found)) == ([(3, 0)], 7)


def test_after_hook_and_cancel_all():
    order = []

    class Ends(Echo):
        def on_train_epoch_end(self):
            order.append("module")

    def wait(run):
        AfterHook(run.lightning_module, "on_train_epoch_end", lambda: order.append("after"))

    trainer(on("on_train_epoch_end", wait)).fit(model := Ends(), DATA)
    assert order == ["module", "after"]
    wait(model.trainer)
    model.trainer = None
    copy.deepcopy(model).on_train_epoch_end()
    AfterHook.cancel_all(model)
    model.on_train_epoch_end()
    assert order[2:] == ["module", "module"]


def test_wrap_evaluation_loaders_and_unwrap():
    counters = [on(f"on_{stage}_batch_end", id) for stage in ("train", "validation")]
    run = trainer(*counters)
    lightning.wrap_evaluation_loaders(run, lambda loader: list(loader)[:2])
    run.fit(Echo(), DATA, DATA)
    lightning.unwrap(run.strategy)
    run.validate(Echo(), DATA, verbose=False)
    assert [len(counter.found) for counter in counters] == [7, 2 + 7]


def test_wrap_steps():
    seen = []

    def around(name, step, *args):
        outputs = step(*args)
        seen.append(outputs["loss"].item() / run.accumulate_grad_batches)
        return outputs

    class Given(Callback):
        def on_train_batch_end(self, trainer, model, outputs, *_):
            assert outputs["loss"] == pytest.approx(seen[-1])
            trainer.accumulate_grad_batches += 1

    run = trainer(Given())
    lightning.wrap_steps(run, around)
    run.fit(Echo(), DATA, DATA)
    run.test(Echo(), DATA, verbose=False)
    assert len(seen) == 21


def test_validation_interval():
    assert lightning.validation_interval(trainer(val_check_interval=3)) == 3
    if "timedelta" in str(inspect.signature(Trainer).parameters["val_check_interval"]):
        assert lightning.validation_interval(trainer(val_check_interval=timedelta(1))) is None


def test_rows_in():
    batch = {"names": ["a", "b"], "x": [torch.ones(5, 2)]}
    assert (lightning.rows_in(batch), lightning.rows_in("text")) == (5, None)


def test_logged_by_module():
    found = on("on_validation_epoch_end", lightning.logged_by_module)
    trainer(found).validate(Logs(), DATA, verbose=False)
    assert found.found == [{"number": 3.0}]


class Counts(LightCallback):
    batches = kept = 0

    def setup(self, trainer, pl_module, stage):
        lightning.hand_back(trainer, self, "batches", "large")

    def on_train_batch_end(self, *_):
        self.batches, self.kept, self.large = self.batches + 1, 1, bytes(1 << 20)


def test_hand_back():
    script = """
import copy
from tests.callbacks.test_lightning import *
if __name__ == "__main__":
    twin = copy.deepcopy(first := Counts())
    trainer(twin, devices=2, strategy="ddp_fork").fit(Echo(), DATA)  # test_ranks.py spawns.
    assert (first.batches, twin.batches, twin.kept, len(twin.large)) == (0, 4, 0, 1 << 20)
    print("handed back")
"""
    Path("job.py").write_text(script)
    assert "handed back" in commands.run_warm("job.py")


def test_nothing_is_without_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    for name, value in vars(lightning).items():
        if inspect.isfunction(value) and value.__module__ == lightning.__name__:
            assert name.startswith("_") or name in tests


def test_watch_fetches_watch_backward_stop_watching_and_is_accumulating():
    events = []

    class Watches(Callback):
        def on_train_start(self, run, model):
            lightning.watch_fetches(run, lambda: events.append("("), lambda: events.append(")"))
            lightning.watch_backward(run, lambda loss: events.append(str(model.weight.grad.ndim)))

        def on_after_backward(self, *_):
            events.append("!")

        def on_train_batch_end(self, run, *_):
            events.append("a" if lightning.is_accumulating(run) else "s")

    def collate(items):
        events.append("load")
        return torch.utils.data.default_collate(items)

    run = trainer(Watches(), accumulate_grad_batches=2, max_epochs=2)
    run.fit(Echo(), loader(rows(24), collate_fn=collate))
    assert "".join(events) == "()(load)0!a(load)0!s(load)0!s" * 2
    lightning.stop_watching(run)
    assert "backward" not in vars(run.precision_plugin)


def test_ranks_of_and_can_meet():
    """`ranks_job.py` has it tell replicas from shards."""
    assert (ranks := lightning.ranks_of(trainer())).size == 1
    assert lightning.can_meet(ranks, are_all_coming=False)
    assert not lightning.can_meet(ranks._replace(size=2), are_all_coming=True)  # without a group


def test_validation_key_and_weights_to_save():
    last, own = ModelCheckpoint(monitor="step", mode="max"), EarlyStopping("score", mode="max")
    by_training, by_dev = EarlyStopping("train/retrieval"), ModelCheckpoint(monitor="Dev/loss")
    assert lightning.validation_key(trainer(last, by_training)) is None
    assert lightning.validation_key(trainer(last, own)) == ("score", "max")
    assert lightning.validation_key(trainer(own, by_dev)) == ("Dev/loss", "min")

    class Swaps(Callback):
        def on_save_checkpoint(self, run, model, checkpoint):
            checkpoint["state_dict"] = {"weight": 7}

    (run := trainer(Swaps())).fit(Echo(), DATA)
    assert lightning.weights_to_save(run) == {"weight": 7}
