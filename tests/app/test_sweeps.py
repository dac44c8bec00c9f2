"""Hydra's sweepers and launchers, in an app of the user's own."""

from pathlib import Path

import pytest
from pytest import approx

from lightmeter.loggers.mlflow import tags
from tests import commands
from tests.callbacks.toys import truth
from tests.comparison.test_sweeps import data, family

APP = """
import hydra

@hydra.main(".", "config", version_base="1.3")
def main(cfg):
    assert cfg.skill != 9, "before there is a trainer"
    from hydra.utils import instantiate
    from tests.callbacks.toys import Echo, loader, rows, trainer

    each = lambda group: [instantiate(entry) for entry in group.values()]
    run = trainer(*each(cfg.callbacks), logger=each(cfg.logger))
    logits, labels = rows(60, cfg.seed)
    logits[range(60), labels] += cfg.skill
    run.fit(Echo(), loader(rows(8)), loader((logits, labels), 60))
    return float(run.callback_metrics["val/loss"])

if __name__ == "__main__":
    main()
"""
CONFIG = """
defaults:
  - callbacks: [lightmeter/multiclass, lightmeter/best, lightmeter/recorder]
  - logger: lightmeter/both
  - _self_
experiment_name: null
skill: 0
seed: 0
"""
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]


@pytest.fixture
def sweep(store, client, experiment):
    def run(*overrides, config=CONFIG, fails=False):
        Path("app.py").write_text(APP)
        Path("config.yaml").write_text(config)
        typed = "app.py", "-m", f"experiment_name={experiment}", *overrides
        commands.run_warm(*typed, fails=fails, MLFLOW_TRACKING_URI=store)
        parent, children = family(client, experiment)
        names = sorted(run.info.run_name for run in children)
        for tracker in ("tensorboard", "mlflow"):
            assert sorted(p.name for p in Path("logs", tracker, experiment).iterdir()) == names
        return parent, names

    return run


def test_a_job_that_fails_before_it_has_a_run(sweep):
    parent, names = sweep("skill=1,0,9", "seed=1,2", fails=True)
    assert names == [f"skill={skill} seed={seed}" for skill in (0, 1) for seed in (1, 2)]
    assert (parent.info.run_name, parent.info.status) == ("sweep of skill, seed", "FINISHED")
    assert (parent.data.params["skill"], "seed" in parent.data.params) == ("1", False)
    losses = [truth(*data(1, seed))["loss"] for seed in (1, 2)]
    assert parent.data.metrics["best/val/loss"] == approx(sum(losses) / 2)
    assert "2 jobs failed before training" in parent.data.tags[tags.DESCRIPTION]


@pytest.mark.parametrize(("has_preset", "launcher"), [(True, "submitit_local"), (False, "basic")])
def test_optuna(sweep, has_preset, launcher):
    by_hand = CONFIG.replace(", lightmeter/recorder", "")
    by_hand += "callbacks: {recorder: {_target_: lightmeter.callbacks.RunRecorder}}"
    searched = "skill=interval(0.0,2.0)", "seed=3", f"hydra/launcher={launcher}"
    parent, names = sweep(*OPTUNA, *searched, config=CONFIG if has_preset else by_hand)
    assert (parent.info.run_name, parent.info.status) == ("sweep of skill", "FINISHED")
    highest = max(float(name.removeprefix("skill=")) for name in names)
    assert (len(names), float(parent.data.params["skill"])) == (2, approx(highest, rel=1e-3))
