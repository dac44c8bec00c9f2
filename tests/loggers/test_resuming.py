"""What a checkpoint does to the run, in both trackers."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightmeter.callbacks.run_keeper import RunKeeper, keep_runs
from lightmeter.loggers import TensorBoardLogger
from lightmeter.loggers.mlflow import tags
from lightmeter.loggers.sync import sync
from tests.loggers.support import Counter, accumulator, curve, history, line, runs_in, trainer


@pytest.fixture
def both(make_logger):
    def make(**options):
        return [make_logger(**options), TensorBoardLogger(resume=options.get("resume", True))]

    return make


def crash(loggers, at=8, **options):
    with pytest.raises(RuntimeError):
        trainer(loggers, epochs=3, **options).fit(Counter(fail_at=at))
    return loggers


def resume(loggers, step=5, model=None, **options):
    model = model or Counter(offset=100)
    trainer(loggers, epochs=3, **options).fit(model, ckpt_path=f"ckpt/step={step}.ckpt")
    return loggers


def assert_branched(client, old, new):
    assert client.get_run(new[0].run_id).data.tags[tags.BRANCHED_FROM] == old[0].run_id
    assert history(client, new[0].run_id) == curve(new[1].log_dir) == line(range(5, 15), 100)
    (link,) = accumulator(new[1].log_dir).Tensors("lightmeter/branched_from/text_summary")
    assert link.tensor_proto.string_val[0].endswith(b"version 0")


class RestoresLate(SingleDeviceStrategy):
    """As FSDP and DeepSpeed do: after the hyperparameters have been logged."""

    restore_checkpoint_after_setup = True


@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, RestoresLate])
def test_resume_continues_the_run(strategy, both, client, experiment):
    crash(both())
    mlflow, board = loggers = both()
    for logger in loggers:  # as lightning-hydra-template does, before `fit`
        logger.log_hyperparams({"lr": 0.1})
    statuses = []

    class Watched(Counter):
        def on_train_epoch_end(self):
            mlflow._flush()
            statuses.append(client.get_run(mlflow.run_id).info.status)

    resume(loggers, model=Watched(offset=100), strategy=strategy())

    (run,) = runs_in(client, experiment)
    assert (statuses, run.info.status) == (["RUNNING", "RUNNING"], "FINISHED")
    assert run.data.tags[tags.RESUMED_AT] == "5"
    assert run.data.params == {"lr": "0.1"}
    assert history(client, mlflow.run_id) == sorted(line(range(8)) + line(range(5, 15), 100))
    assert curve(board.log_dir) == line(range(5)) + line(range(5, 15), 100)
    assert [path.name for path in Path(board.root_dir).iterdir()] == ["version_0"]


@pytest.mark.parametrize(
    ("saving", "options", "step"),
    [
        ({"every_n_train_steps": 3}, {}, 6),
        ({"every_n_train_steps": 5}, {}, 5),
        ({"save_on_train_epoch_end": False}, {}, 5),
        ({}, {"val_check_interval": 2}, 7),
    ],
)
def test_tensorboard_shows_one_value_per_step(saving, options, step):
    def callbacks():
        return [RunKeeper(), ModelCheckpoint("ckpt", "{step}", save_top_k=-1, **saving)]

    crash([TensorBoardLogger()], at=9, callbacks=callbacks(), **options)
    (board,) = resume([TensorBoardLogger()], step, callbacks=callbacks(), **options)
    assert curve(board.log_dir) == line(range(step)) + line(range(step, 15), 100)
    steps = [step for step, _ in curve(board.log_dir, "val/score")]
    assert steps == sorted(set(steps))


def test_finished_run_can_be_extended_and_keeps_its_test_score(both, client, experiment):
    first = trainer(both())
    first.fit(Counter())
    first.test(Counter(), verbose=False)
    mlflow, board = resume(both(), step=10, model=Counter())
    assert len(runs_in(client, experiment)) == 1
    assert history(client, mlflow.run_id) == curve(board.log_dir) == line(range(15))
    assert curve(board.log_dir, "test/score") == [(10, 0.5)]


def test_run_that_finished_beyond_the_checkpoint_is_left_alone(both, client):
    trainer(old := both()).fit(Counter())
    assert_branched(client, old, resume(both()))
    assert history(client, old[0].run_id) == curve(old[1].log_dir) == line(range(10))


def test_the_same_loggers_branch_too(both, client, experiment):
    trainer(loggers := both()).fit(Counter())
    mlflow, board = resume(loggers)
    old, new = runs_in(client, experiment)
    assert (mlflow.run_id, board.version) == (new.info.run_id, 1)
    assert history(client, old.info.run_id) == line(range(10))


def test_run_that_is_being_written_is_left_alone(both, client):
    old = crash(both())
    for logger in old:
        logger.log_metrics({"other": 1.0}, 8)
    assert_branched(client, old, resume(both()))
    for logger in old:
        logger.finalize("success")


def test_resume_false_starts_a_new_run(both, client):
    assert_branched(client, crash(both()), resume(both(resume=False)))


def test_another_experiment_starts_a_new_run(both, make_logger, client, experiment):
    old = crash(both())
    new = [make_logger(experiment_name=f"{experiment} b"), TensorBoardLogger(name="b")]
    assert_branched(client, old, resume(new))


def test_another_store_starts_a_new_run(make_logger, client):
    (old,) = crash([make_logger(tracking_uri="sqlite:///other.db", offline=True)])
    (new,) = resume([make_logger()])
    assert client.get_run(new.run_id).data.tags[tags.BRANCHED_FROM] == old.version


def test_run_that_took_a_deleted_runs_number_is_left_alone():
    crash([TensorBoardLogger()])
    shutil.rmtree("logs")
    (stranger,) = crash([TensorBoardLogger()], callbacks=[RunKeeper()])
    (board,) = resume([TensorBoardLogger()])
    assert (board.version, curve(stranger.log_dir)) == (1, line(range(8)))


def test_tuner_leaves_no_trace(both, client, experiment):
    model = Counter()
    model.lr = 0.1
    mlflow, board = both()
    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    trainer([mlflow, board], callbacks=[RunKeeper(), finder]).fit(model)
    (run,) = runs_in(client, experiment)
    assert not {tags.BRANCHED_FROM, tags.RESUMED_AT} & run.data.tags.keys()
    assert history(client, mlflow.run_id) == curve(board.log_dir) != []


def test_another_save_dir_continues_the_run(make_logger):
    (old,) = crash([make_logger(save_dir="monday")])
    (new,) = resume([make_logger(save_dir="tuesday")])
    assert new.run_id == old.run_id


@pytest.mark.parametrize("finished", [False, True])
def test_without_the_journal_the_store_decides(finished, make_logger, client, experiment):
    old = make_logger()
    trainer(old).fit(Counter()) if finished else crash([old])
    old_id = old.run_id
    shutil.rmtree(old.journal_dir)
    (new,) = resume([make_logger()])
    expected = {tags.BRANCHED_FROM: old_id} if finished else {tags.RESUMED_AT: "5"}
    assert expected.items() <= client.get_run(new.run_id).data.tags.items()
    assert len(runs_in(client, experiment)) == 1 + finished


def test_resume_while_offline_gives_one_run(make_logger, client, experiment):
    crash([make_logger(offline=True)])
    resume([make_logger(offline=True)])
    assert sync(Path()) == 0
    (run,) = runs_in(client, experiment)
    assert (run.info.status, len(history(client, run.info.run_id))) == ("FINISHED", 18)


def test_testing_a_checkpoint_adds_to_its_run_at_its_step(both, client, experiment):
    crash(both(), at=12)
    mlflow, board = both()
    tester = trainer([mlflow, board])
    tester.test(Counter(), ckpt_path="ckpt/step=10.ckpt", verbose=False)
    (run,) = runs_in(client, experiment)
    assert history(client, mlflow.run_id, "test/score") == [(10, 0.5)]
    assert (10, 1) in history(client, mlflow.run_id, "epoch")
    assert curve(board.log_dir, "test/score") == [(10, 0.5)]
    assert curve(board.log_dir) == line(range(12))
    assert run.info.status == "FAILED"

    tester.fit(Counter())  # from step 0, which is no part of the old run
    assert len(runs_in(client, experiment)) == 2
    assert history(client, mlflow.run_id) == curve(board.log_dir) == line(range(10))


@pytest.mark.parametrize(("step", "version"), [(5, 1), (10, 0)])
def test_validating_a_checkpoint_never_cuts_a_curve(step, version):
    trainer(TensorBoardLogger()).fit(Counter())
    board = TensorBoardLogger()
    trainer(board).validate(Counter(), ckpt_path=f"ckpt/step={step}.ckpt", verbose=False)
    assert board.version == version


@pytest.mark.parametrize("first", [0, 1])
def test_best_score_survives_in_the_default_folder(first, both):
    def fit(epochs, **options):
        saver = ModelCheckpoint(monitor="val/score", save_last=True)
        trainer([both()[first]], epochs, [saver, RunKeeper()]).fit(Counter(), **options)
        return saver

    before = fit(1)
    after = fit(3, ckpt_path=before.last_model_path)
    assert (after.best_model_path, after.best_model_score) == (before.best_model_path, 0)


def test_another_callback_can_add_the_keeper():
    class Host(Callback):
        def setup(self, trainer, pl_module, stage):
            keep_runs(trainer)
            keep_runs(trainer)

    def callbacks():
        return [Host(), ModelCheckpoint("ckpt", "{step}", save_top_k=-1)]

    crash([TensorBoardLogger()], callbacks=callbacks())
    (board,) = resume([TensorBoardLogger()], callbacks=callbacks())
    assert board.version == 0
    state = torch.load("ckpt/step=5.ckpt", weights_only=True)["lightmeter_runs"]
    assert (state["version"], state["step"]) == (1, 5)


def test_without_a_keeper_nothing_is_mixed(both, client):
    old = crash(both())
    new = resume(both(), callbacks=[])
    assert history(client, old[0].run_id) == curve(old[1].log_dir) == line(range(8))
    assert history(client, new[0].run_id) == curve(new[1].log_dir) == line(range(5, 15), 100)


def test_requeue_signal_does_not_end_the_run(make_logger, client):
    class Requeued(Counter):
        def fail(self):
            self.logger.finalize("finished")
            assert client.get_run(self.logger.run_id).info.status == "RUNNING"

    trainer(logger := make_logger()).fit(Requeued(fail_at=3))
    assert history(client, logger.run_id) == line(range(10))


def test_spawned_workers_hand_the_run_back(both, client, experiment):
    crash(both())
    mlflow, board = both()
    spawning = trainer([mlflow, board], 3, strategy="ddp_spawn", devices=2, limit_val_batches=0)
    spawning.fit(Counter(), ckpt_path="ckpt/step=5.ckpt")
    for logger in (mlflow, board):
        logger.log_metrics({"afterwards": 1.0}, 11)
        logger.finalize("success")
    (run,) = runs_in(client, experiment)
    assert (run.data.metrics["afterwards"], run.info.status) == (1, "FINISHED")
    assert (board.version, curve(board.log_dir)) == (0, line(range(11)))
    assert history(client, run.info.run_id)[8:].count((10, 10)) == 1
