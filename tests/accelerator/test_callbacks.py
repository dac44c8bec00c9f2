"""Every callback in a real Trainer, held to CUDA's rules and to the values of the CPU."""

import contextlib

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

from lightmeter import callbacks
from tests.callbacks.toys import Echo, Resumable, loader, rows, trainer

TRAIN, VAL, EVERY = rows(80), rows(37, seed=1), 4
MEASURING = [name for name in callbacks.__all__ if name != "BestModel"]  # It needs a store.


class Guard(Callback):
    """First in the list it forbids waiting, unless a logging point is due; last, it allows it."""

    def __init__(self, gpu, is_first):
        self.gpu, self.is_first = gpu, is_first

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        is_due = (trainer.global_step + 1) % EVERY == 0 or trainer.is_last_batch
        self.gpu.allow_waiting(is_due or batch_idx + 1 == trainer.num_training_batches)

    def on_validation_batch_start(self, *_):
        self.gpu.allow_waiting(False)

    def on_train_batch_end(self, *_):
        if not self.is_first:
            self.gpu.allow_waiting(True)

    on_test_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_train_batch_end


def heads(model, outputs, batch, batch_idx):
    logits, labels = batch
    is_two, real = labels == 2, logits[:, 2].float()
    preds = {"class": logits, "is_two": logits[:, 2], "money": logits[:, 2], "real": real}
    targets = {"class": labels, "is_two": is_two, "money": is_two, "real": labels.float()}
    length = 2 + batch_idx % 2  # Sequences that differ in length are padded on the device.
    preds |= {
        "query": logits,
        "map": torch.stack([logits, logits.flip(1), -logits], 2)[..., :length],
    }
    targets |= {"query": labels, "map": labels[:, None].expand(-1, length)}
    preds["tags"], targets["tags"] = preds["map"].transpose(1, 2), targets["map"]
    return outputs | {
        "preds": preds,
        "targets": targets,
        "ids": {
            "real": labels * 1000 + batch_idx,
            "class": [f"{batch_idx}/{n}" for n in range(len(real))],
        },
        "sample_weight": {"is_two": functional.softplus(logits[:, 0].float())},
        "groups": labels % 2,
        "term": real.mean(),
        "on_the_host": float(batch_idx),
        "batch_size": (labels >= 0).sum(),
    }


def every_callback():
    """A new one joins by itself, unless it needs arguments."""
    monitor = {
        "kind": {"class": "multiclass", "is_two": "binary", "money": "cost", "real": "regression"}
        | {"query": "retrieval", "map": "segmentation", "tags": "multiclass"},
        "options": {"from_logits": True, "money": {"matrix": {"fp_cost": 1, "fn_cost": 5}}},
        "groups": 2,
        "intervals": 0.9,
        "target_mean": {"real": 3},
        "target_scale": {"real": 2},
    }
    arguments = {"MetricMonitor": monitor, "MetricReport": {"max_figures": 0}}
    found = {}
    for name in MEASURING:
        with contextlib.suppress(ModuleNotFoundError):  # A machine with a GPU may lack Hydra.
            found[name] = getattr(callbacks, name)(**arguments.get(name, {}))
    return found


def fit_and_test(before=(), after=(), ckpt_path=None, **options):
    ours = every_callback()
    run = trainer(
        *before,
        *ours.values(),
        *after,
        **{"max_epochs": 2, "log_every_n_steps": EVERY, "num_sanity_val_steps": 1} | options,
    )
    model = Echo(heads)
    if options.get("strategy") == "fsdp":  # It refuses a scalar parameter.
        model.weight = torch.nn.Parameter(torch.zeros(1))
    run.fit(model, Resumable(TRAIN, 8), loader(VAL), ckpt_path=ckpt_path)
    run.test(model, loader(VAL), verbose=False)
    # The guesses, and the errors of the worst rows.
    findings = ours["MetricReport"].findings("test") if "MetricReport" in ours else []
    guesses = [line["guess"] for found in findings for line in found["lines"] if line["guess"]]
    tables = [head["tables"][-1] for found in findings for head in found["heads"]]
    return run.logger.points, guesses + [row[-1] for table in tables for row in table["data"]]


def assert_same_points(got, want):
    assert got.keys() == want.keys()
    for key, points in got.items():
        if key.endswith(("step_s", "rows_per_s", "data_wait", "memory_mb")):
            continue
        assert dict(points) == pytest.approx(dict(want[key]), nan_ok=True, rel=1e-5), key


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return fit_and_test(default_root_dir=tmp_path_factory.mktemp("cpu"))


def test_no_callback_is_left_out(on_the_cpu):
    assert list(every_callback()) == MEASURING
    assert on_the_cpu[1], "The report has no guesses."


def test_nothing_waits_between_logging_points(on_the_cpu, gpu, deterministic):
    guards = [Guard(gpu, is_first=True)], [Guard(gpu, is_first=False)]
    points, guesses = fit_and_test(*guards, deterministic=deterministic, **gpu.trainer_options)
    assert_same_points(points, on_the_cpu[0])
    assert guesses == pytest.approx(on_the_cpu[1], rel=1e-5)
    if missing := set(MEASURING) - set(every_callback()):
        pytest.skip(f"The others passed, but {sorted(missing)} lack their dependencies.")


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids=str)
def test_a_checkpoint_resumes_on_either_device(on_the_cpu, devices):
    keep = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=13)
    fit_and_test(after=[keep], accelerator=devices[0], devices=1)
    points, _ = fit_and_test(ckpt_path="saved/step=13.ckpt", accelerator=devices[1], devices=1)
    last = [{key: own[-1:] for key, own in each.items()} for each in (points, on_the_cpu[0])]
    assert_same_points(*last)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_changes_no_value(on_the_cpu, precision):
    points, _ = fit_and_test(accelerator="cuda", devices=1, precision=precision)
    assert_same_points(points, on_the_cpu[0])


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_strategy_over_nccl_changes_no_value(on_the_cpu, strategy, monkeypatch):
    """With one rank, so that one device will do."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    try:
        points, _ = fit_and_test(accelerator="cuda", devices=1, strategy=strategy)
        assert torch.distributed.get_backend() == "nccl"
    finally:
        torch.distributed.destroy_process_group()
    assert_same_points(points, on_the_cpu[0])
