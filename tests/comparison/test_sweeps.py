"""A loop's parent run, through failures, outages and other machines."""

import json
import math
import shutil
import statistics
import uuid
from pathlib import Path

import pytest
import scipy.stats
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from pytest import approx

from lightmeter.callbacks import BestMetrics, RunRecorder
from lightmeter.comparison import rank
from lightmeter.loggers.mlflow import tags
from lightmeter.loggers.sync import sync
from tests.callbacks.toys import Echo, loader, monitor, rows, trainer, truth
from tests.loggers.support import runs_in


def data(skill, fold):
    logits, labels = rows(60, fold)
    return logits + skill * torch.nn.functional.one_hot(labels, 3), labels


class Crashing(Echo):
    def setup(self, stage):
        raise RuntimeError("no luck")


@pytest.fixture
def loop(make_logger):
    """The more skill, the better validation is and the worse the test."""

    class Loop:
        name = f"loop {uuid.uuid4().hex[:6]}"

        def run(self, skill, fold, model=Echo, judge=None, test=True, **options):
            config = {"net": {"skill": skill, "note": "a|b`c"}, "data": {"fold": fold}}
            self.recorder = RunRecorder(config, parent=self.name)
            callbacks = monitor(), judge or BestMetrics("val/f1"), self.recorder
            run = trainer(*callbacks, logger=make_logger(**options))
            run.fit(model(), loader(rows(8)), loader(data(skill, fold), 60))
            if test:
                run.test(model(), loader(data(-skill, fold), 60), verbose=False)

        def end(self):
            self.recorder.sweep.launch.end()  # as at the program's exit

    return Loop()


def family(client, experiment):
    runs = runs_in(client, experiment)
    (parent,) = [run for run in runs if tags.GROUP in run.data.tags]
    children = [run for run in runs if run is not parent]
    assert {run.data.tags[tags.PARENT] for run in children} == {parent.info.run_id}
    return parent, children


def test_the_parent_has_the_winner_by_validation(loop, client, experiment, store):
    for fold in range(3):
        loop.run(0, fold)
    parent, _ = family(client, experiment)
    assert (parent.info.status, parent.data.params) == ("FINISHED", {})
    assert parent.data.metrics["test/f1_std"] > 0
    loop.run(1, 0)
    parent, _ = family(client, experiment)
    assert parent.data.tags[tags.LEADER] == "net/skill=1"
    assert math.isnan(parent.data.metrics["test/f1_std"])
    typed = f"My notes.\n{parent.data.tags[tags.DESCRIPTION]}"
    client.set_tag(parent.info.run_id, tags.DESCRIPTION, typed)
    loop.run(1, 1)
    with pytest.raises(RuntimeError, match="no luck"):
        loop.run(1, 2, Crashing)
    shutil.rmtree("mlruns/journals")  # as after a hundred further runs
    loop.end()

    parent, children = family(client, experiment)
    for key, sign in ("best/val/f1", 1), ("test/f1", -1):
        values = [truth(*data(sign, fold))["f1"] for fold in range(2)]
        assert parent.data.metrics[key] == approx(statistics.mean(values))
        assert parent.data.metrics[f"{key}_std"] == approx(statistics.stdev(values), abs=1e-7)
    assert not [key for key in parent.data.metrics if "_by_class" in key or "support" in key]
    assert parent.data.params == {"net/skill": "1", "net/note": "a|b`c"}
    assert (parent.info.run_name, parent.info.status) == (loop.name, "FINISHED")
    assert parent.info.start_time <= min(run.info.start_time for run in children)
    assert parent.info.end_time == max(run.info.end_time for run in children)
    assert children[0].info.run_name == f"{loop.name} fold=0"
    text = parent.data.tags[tags.DESCRIPTION]
    notes, _, answer, *_ = text.split("\n\n")
    assert (notes, text.count("runs,")) == ("My notes.", 1)
    assert answer.startswith("**Winner: `net/skill=1`**, with the highest mean of `best/val/f1`")
    assert "Of 6 runs, 5 finished, 1 failed." in text
    table = json.loads(
        Path(client.download_artifacts(parent.info.run_id, "settings.json")).read_text()
    )
    assert table["columns"][:5] == ["#", "net/skill", "scored runs", "all runs", "best/val/f1"]
    assert [row[:4] for row in table["data"]] == [[1, "1", 2, 3], [2, "0", 3, 3]]

    second = rank(loop.name, tracking_uri=store).places[1]
    values = [truth(*data(0, fold))["f1"] for fold in range(3)]
    ends = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert second.metrics["best/val/f1"][2:] == (approx(ends.low), approx(ends.high), 3)


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_a_parent_of_runs_that_did_not_finish(loop, client, experiment, error, status):
    def fail(*_):
        raise error

    with pytest.raises((RuntimeError, SystemExit)):
        loop.run(0, 0, lambda: Echo(fail))
    loop.end()
    parent, _ = family(client, experiment)
    assert (parent.info.status, parent.data.metrics, parent.data.params) == (status, {}, {})
    assert "there is no winner" in parent.data.tags[tags.DESCRIPTION]


def test_the_end_of_a_sweep_leaves_the_status_of_a_run_long_delivered(loop, client, experiment):
    loop.run(0, 0)
    _, (child,) = family(client, experiment)
    (path,) = Path(loop.recorder.sweep.launch.roll).iterdir()
    entry = json.loads(path.read_text())
    entry["header"]["time"] = child.info.start_time  # It joined in the millisecond of its start.
    path.write_text(json.dumps(entry))
    shutil.rmtree("mlruns/journals")
    loop.end()
    parent, (child,) = family(client, experiment)
    assert (parent.info.status, child.info.status) == ("FINISHED", "FINISHED")


def test_no_params_are_written_until_the_last_run_has_arrived(loop, client, experiment):
    stop = {"judge": EarlyStopping("val/accuracy", mode="max"), "test": False}
    loop.run(2, 0, offline=True, save_dir="late", **stop)
    loop.run(0, 0, **stop)
    loop.end()
    parent, _ = family(client, experiment)
    assert parent.data.params == {}
    twin = client.create_run(
        parent.info.experiment_id, tags={tags.GROUP: parent.data.tags[tags.GROUP]}
    )
    client.set_terminated(twin.info.run_id)  # as if another machine had made one too
    assert sync(Path("late")) == 0
    parent, children = family(client, experiment)
    assert parent.data.params["net/skill"] == "2"
    assert parent.data.metrics["val/accuracy"] == approx(truth(*data(2, 0))["accuracy"])
    assert parent.info.end_time == max(run.info.end_time for run in children)


def test_folds_that_start_from_a_finished_runs_checkpoint_leave_it_alone(
    make_logger, client, experiment
):
    def fit(*callbacks, logger=None, **options):
        run = trainer(
            monitor(), *callbacks, logger=logger or make_logger(), max_epochs=1 + len(options)
        )
        run.fit(Echo(), loader(rows(8)), loader(rows(8)), **options)
        return run.logger

    fit(keep := ModelCheckpoint("kept"))
    logger = fit(recorder := RunRecorder(parent=experiment), ckpt_path=keep.best_model_path)
    assert sorted(tags.PARENT in run.data.tags for run in runs_in(client, experiment)) == [0, 0, 1]
    with pytest.warns(UserWarning, match="a new logger for each fold"):
        fit(RunRecorder(parent=experiment), logger=logger)
    recorder.sweep.launch.end()
