"""Two runs: pairing, verdicts, and the command."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from lightmeter import cli
from lightmeter import metrics as m
from lightmeter.callbacks import MetricMonitor
from lightmeter.callbacks.lightning import set_position
from lightmeter.comparison import compare
from lightmeter.comparison.pairs import difference
from lightmeter.loggers import replicates
from lightmeter.loggers.headlines import stage_of
from lightmeter.loggers.replicates import Resampled
from lightmeter.metrics.statistics import ROW_KEYS
from tests import commands
from tests.callbacks.toys import Echo, loader, monitor, rows, trainer, truth

LOGITS, LABELS = rows(2000)
BETTER = LOGITS + 0.05 * torch.nn.functional.one_hot(LABELS, 3)


@pytest.fixture
def tested(make_logger):
    def test(name, *columns, size=500, change=None, intervals=0.95, shuffle=False, **params):
        logger = make_logger(run_name=name)
        logger.log_hyperparams(params)
        run = trainer(monitor(intervals=intervals), logger=logger)
        run.test(Echo(change), loader(columns, size, shuffle=shuffle), verbose=False)
        return logger.run_id

    return test


@pytest.fixture
def command(store, experiment, monkeypatch, capsys):
    def run(*arguments):
        where = ["--tracking-uri", store, "--experiment", experiment]
        monkeypatch.setattr(sys, "argv", ["lightmeter", "compare", *arguments, *where])
        monkeypatch.setattr("os.environ", {})
        capsys.readouterr()
        return cli.main(), *capsys.readouterr()

    return run


def with_ids(model, outputs, batch, batch_idx):
    return outputs | {"ids": [f"row {number}" for number in batch[2].tolist()]}


def test_pairing_shows_a_gain_that_each_runs_own_interval_hides(tested, command, client, store):
    a = tested('it\'s 100% "A"', LOGITS, LABELS, lr=1, same=1)
    b = tested("b", BETTER, LABELS, size=77, shuffle=True, lr=2, same=1)
    found = compare(a, b, tracking_uri=store)
    hits = [(each.argmax(1) == LABELS).double().numpy() for each in (LOGITS, BETTER)]
    ends = scipy.stats.ttest_rel(hits[1], hits[0]).confidence_interval()
    gain, own = found.metrics["test/accuracy"], client.get_run(b).data.metrics
    assert own["test/accuracy_ci_low"] < gain.a == approx(truth(LOGITS, LABELS)["accuracy"])
    assert gain[2:] == (
        approx(hits[1].mean() - hits[0].mean()),
        *(approx(end, abs=0.0015) for end in ends),
        "better",
    )
    assert found.params == {"lr": ("1", "2")}
    assert found.notes == [
        "No verdict on test/loss: only a monitor's built-in metrics have intervals."
    ]

    code, out, _ = command('it\'s 100% "A"', "b", "--fail-if-worse")
    assert code == 0
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("test/f1")] == [
        "better"
    ]
    code, out, _ = command("b", a, "--fail-if-worse", "--json", "--metric", "Accuracy")
    assert code == 1
    assert json.loads(out) == {
        "test/accuracy": {
            "a": gain.b,
            "b": gain.a,
            "difference": -gain.difference,
            "low": approx(-gain.high, abs=1e-3),
            "high": approx(-gain.low, abs=1e-3),
            "verdict": "worse",
        }
    }
    assert "'test/f1'" in command(a, b, "--metric", "test/f2")[2]
    assert "Give a sweep's parent" in command("b")[2]
    assert command("B", "b")[0] == 2

    code = f"""
import sys
from lightmeter.comparison import compare
assert compare({a!r}, {b!r}, tracking_uri={store!r}).metrics and "torch" not in sys.modules
"""
    assert "Downloading" not in commands.run(sys.executable, "-c", code)


def test_only_runs_on_the_same_rows_get_a_verdict(tested, command):
    ids, order = torch.arange(2000), torch.randperm(2000, generator=torch.Generator())
    tested("a", LOGITS, LABELS, ids, change=with_ids)
    tested("reordered", LOGITS[order], LABELS[order], order, change=with_ids)
    tested(
        "relabelled", BETTER, torch.cat([(LABELS[:1] + 1) % 3, LABELS[1:]]), ids, change=with_ids
    )
    tested("plain", BETTER, LABELS, intervals=None)
    same = json.loads(command("a", "reordered", "--json")[1])["test/f1"]
    assert (same["low"], same["high"], same["verdict"]) == (0, 0, "unclear")
    for other, reason in ("relabelled", "different rows"), ("plain", "B was tested without"):
        code, out, err = command("a", other, "--json", "--fail-if-worse")
        assert (code, {each["verdict"] for each in json.loads(out).values()}) == (2, {None})
        assert reason in err
    tested("plain", BETTER, LABELS, intervals=None)
    assert "2 runs are called 'plain'" in command("a", "plain")[2]


def test_an_earlier_tests_replicates_do_not_judge_a_later_one(make_logger, tested, store):
    logger = make_logger()
    for logits, level in (BETTER, 0.95), (LOGITS.flip(1), None):
        run = trainer(monitor(intervals=level), logger=logger)
        set_position(run, 9 if level else 3, 0)  # as if an earlier checkpoint came second
        run.test(Echo(), loader((logits, LABELS), 2000), verbose=False)
    found = compare(tested("a", LOGITS, LABELS), logger.run_id, "f1", tracking_uri=store)
    assert found.metrics["test/f1"].difference < 0
    assert found.metrics["test/f1"].verdict is None


def test_no_store_is_made_by_looking_for_one():
    with pytest.raises(ValueError, match="There is no store at"):
        compare("a", "b")
    assert not list(Path().iterdir())
    with pytest.raises(ConnectionError, match="sqlite:///"):
        compare("a", "b", tracking_uri="sqlite://mlflow.db")


def resampled(stack, x, y, **extras):
    bootstrap = m.Bootstrap(stack)
    bootstrap.update(x, y, **extras)
    return bootstrap.replicates()


def test_equally_good_models_get_a_verdict_one_time_in_twenty():
    rng, stack, verdicts = (
        np.random.default_rng(0),
        m.MetricStack("accuracy", "binary_brier_score"),
        [],
    )
    for _ in range(1000):
        y = rng.integers(0, 2, 500)
        shared = rng.normal(size=500) + 2 * y - 1
        pair = (resampled(stack, 1 / (1 + np.exp(-shared - rng.normal(size=500))), y) for _ in "ab")
        a, b = (
            [Resampled(1, "max", 0.95, "", 500, r.values) for r in each.values()] for each in pair
        )
        verdicts.append([difference(*both, 0.95).verdict for both in zip(a, b, strict=True)])
    assert np.mean(np.array(verdicts) != "unclear", 0) == approx([0.05, 0.05], abs=0.015)


def test_rounding_is_no_difference():
    a = Resampled(0.5, "min", 0.95, "", 500, np.linspace(0.4, 0.6, 100))
    assert difference(a, a._replace(replicates=a.replicates + 1e-8), 0.95).verdict == "unclear"
    assert difference(a, a._replace(replicates=a.replicates + 1e-5), 0.95).verdict == "worse"


def test_a_diverged_model_is_worse_and_a_few_rows_decide_nothing():
    a = Resampled(0.5, "min", 0.95, "", 500, np.linspace(0.4, 0.6, 100))
    for value in (np.nan, np.inf):
        assert difference(a, a._replace(value=value), 0.95).verdict == "worse"
    few = a._replace(size=3)
    assert difference(few, few._replace(replicates=a.replicates + 1), 0.95).verdict == "unclear"


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("m1-test/f1", "test"),
        ("ema_test/f1", "test"),
        ("val/test_score/mae", "val"),
        ("train/retrieval_loss", "train"),
        ("Dev/score", "val"),
        ("latest", None),
    ],
)
def test_a_keys_stage(key, stage):
    assert stage_of(key) == stage


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(0, 3), st.integers(0, 100))
def test_no_order_batching_padding_or_dtype_changes_the_pairing(size, padding, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.rand(40, 5, generator=generator), torch.randint(2, (40, 5), generator=generator)
    ids, weights = torch.arange(40) * 7, torch.randint(1, 3, (40,), generator=generator)
    want = resampled(m.BinaryF1(), x, y, sample_weight=weights, **{ROW_KEYS: ids})[()]
    bootstrap = m.Bootstrap(m.BinaryF1())
    for part in torch.randperm(40, generator=generator).split(size):
        padded = (
            torch.nn.functional.pad(e[part], (padding, 0), value=v) for e, v in [(x, 0), (y, -1)]
        )
        own = {"sample_weight": weights[part].half(), ROW_KEYS: ids[part]}
        bootstrap.update(*(each.double() for each in padded), **own)
    got = bootstrap.replicates()[()]
    assert (got.rows, got.values) == (want.rows, approx(want.values))
    for other in {"sample_weight": weights * 2}, {ROW_KEYS: ids + (ids == 7)}, {"mask": ids != 7}:
        extras = {"sample_weight": weights, ROW_KEYS: ids} | other
        assert resampled(m.BinaryF1(), x, y, **extras)[()].rows != want.rows


def test_the_gains_of_a_query_are_among_its_targets():
    scores, gains = torch.rand(30, 4), torch.tensor([[0, 1, 0, 2]] * 30)
    hashes = [resampled(m.NDCG(), scores, each)[()].rows for each in (gains, gains.clamp(max=1))]
    assert hashes[0] != hashes[1]


def test_rows_that_share_a_few_ids_get_no_interval():
    run = trainer(MetricMonitor(kind="multiclass", intervals=0.95))
    model = Echo(lambda model, outputs, batch, at: outputs | {"ids": batch[1]})
    with pytest.warns(UserWarning, match="2,000 rows have only about 3 different `ids`"):
        (found,) = run.test(model, loader((LOGITS, LABELS), 500), verbose=False)
    assert "test/f1" in found and "test/f1_ci_low" not in found


def test_a_stored_runs_replicates_still_pair_with_a_new_ones():
    """The file is of format 1, and is never written again."""
    stored = replicates.decode((commands.ROOT / "tests/stored/replicates_1.json").read_bytes())
    x, y = np.arange(300) % 7 / 7, np.arange(300) % 3 == 0
    new = resampled(m.BinaryF1(), x, y, sample_weight=np.arange(300) % 2 + 1)[()]
    assert stored["test/f1"][3:] == (new.rows, 300, approx(new.values))
