"""Models that cannot be edited."""

import collections
import copy
import dataclasses
import io
import weakref

import pytest
import torch
from lightning.pytorch import Callback
from pytest import approx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightmeter.callbacks import MetricMonitor
from tests.callbacks.toys import Echo, loader, logged, monitor, rows, trainer, truth

DATA = rows(30)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


class Closed(Echo):
    """Returns only the loss from training, and nothing from validation."""

    def __init__(self, run=lambda net, x: net(x)):
        super().__init__()
        self.net = torch.nn.Sequential(collections.OrderedDict(fc=torch.nn.Identity()))
        self.run = run

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.run(self.net, batch[0] + 0 * self.weight), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))


@pytest.mark.parametrize("path", ["module.net", "module.net.fc", "module.net[-1]"])
def test_what_a_submodule_returned(path):
    run, model = trainer(monitor(preds=path, targets="batch.1")), Closed()
    run.fit(model, loader(DATA), loader(DATA))
    assert logged(run.logger, "train") == approx(truth(*DATA)) == logged(run.logger, "val")
    assert not any(module._forward_hooks for module in model.modules())


def test_activation_checkpointing_does_not_count_as_a_second_run():
    run = trainer(monitor(preds="module.net", targets="batch.1"))
    run.fit(Closed(lambda net, x: checkpoint(net, x, use_reentrant=True)), loader(DATA))
    assert logged(run.logger, "train") == approx(truth(*DATA))


@pytest.mark.parametrize(
    ("path", "call", "message"),
    [
        ("module.net", lambda net, x: net(net(x)), "module.net ran 2 times"),
        ("module.net", lambda net, x: net.forward(x), "module.net ran 0 times"),
        ("module.net.fcc", lambda net, x: net(x), "no submodule 'fcc'. Did you mean 'fc'"),
        ("batch.2", lambda net, x: net(x), "batch is a list of 2 items, with no item 2"),
    ],
)
def test_a_path_that_leads_nowhere(path, call, message):
    with pytest.raises(ValueError, match=message):
        trainer(monitor(preds=path, targets="batch.1")).validate(Closed(call), loader(DATA))


def test_paths_reach_into_tuples_dicts_and_dataclasses():
    model = Echo(lambda model, outputs, *_: (outputs["loss"], {"out": Output(outputs["preds"])}))
    watch = MetricMonitor(
        kind={"head": "multiclass"},
        preds={"head": "outputs.1.out.logits"},
        targets={"head": "batch.1"},
        extras={"loss": "outputs.0", "mask": "batch.2"},
    )
    kept = torch.arange(30) % 3 > 0
    (result,) = trainer(watch).test(model, loader((*DATA, kept)))
    assert result["test/loss"] == approx(truth(*DATA)["loss"])
    assert result["test/head/f1"] == approx(truth(DATA[0][kept], DATA[1][kept])["f1"])


def test_shift_scores_each_position_against_the_next_token():
    generator = torch.Generator().manual_seed(0)
    logits, tokens = torch.randn(10, 6, 3, generator=generator), rows(60)[1].reshape(10, 6)
    attended = torch.arange(6) < torch.randint(2, 7, (10, 1), generator=generator)

    class Language(Echo):
        def test_step(self, batch, batch_idx):
            return {"preds": batch[0], "targets": batch[1], "mask": batch[2]}

    (result,) = trainer(monitor(shift=1)).test(Language(), loader((logits, tokens, attended), 4))
    want = truth(logits[:, :-1][attended[:, 1:]], tokens[:, 1:][attended[:, 1:]])
    assert result == approx({"test/accuracy": want["accuracy"], "test/f1": want["f1"]})


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict])
def test_targets_may_hold_more_than_the_heads(mapping):
    tokens = rows(60)[1].reshape(10, 6)

    class Language(Echo):
        def test_step(self, batch, batch_idx):
            targets = mapping(word=batch[1], ids=torch.arange(len(batch[1])))
            return {"loss": torch.ones(()), "preds": mapping(word=batch[0]), "targets": targets}

    watch = MetricMonitor(heads={"word": "categorical_accuracy"}, shift=1)
    logits = torch.eye(3)[tokens.roll(-1, 1)]
    (result,) = trainer(watch).test(Language(), loader((logits, tokens), 4))
    assert result["test/word/categorical_accuracy"] == 1


class Changes(Echo):
    """Changes a submodule's output in place, after it has been returned."""

    def __init__(self, change):
        super().__init__(change)
        self.net = torch.nn.Hardtanh(-99, 99)

    def step(self, batch, batch_idx):
        return self.change(self.net(batch[0])).mean() * self.weight


@pytest.mark.parametrize("call", ["fit", "test"])
@pytest.mark.parametrize("width", [4, 100_000], ids=["small", "large"])
def test_an_output_that_is_changed_in_place_is_right_or_refused(call, width):
    def mae(change):
        run = trainer(MetricMonitor("mae", preds="module.net", targets="batch.0"))
        getattr(run, call)(Changes(change), loader([torch.rand(16, width)]))
        return run.logger.values("train/mae" if call == "fit" else "test/mae")

    assert mae(lambda x: x + 16) == [0]
    if width == 4:
        assert mae(lambda x: x.add_(16)) == [0]
    else:
        with pytest.raises(ValueError, match=r"changed module\.net in place.*out of place"):
            mae(lambda x: x.add_(16))


def test_a_change_to_a_few_middling_values_of_a_large_output_is_noticed():
    def change(x):
        x[:, 7] = 0.5
        return x

    run = trainer(MetricMonitor("mae", preds="module.net", targets="batch.0"))
    with pytest.raises(ValueError, match="in place"):
        run.test(Changes(change), loader([torch.rand(16, 100_000)]))


@pytest.mark.parametrize(
    "kind", [collections.namedtuple("Heads", "a"), dataclasses.make_dataclass("Heads", ["a"])]
)
def test_heads_in_a_record_are_kept_from_changes_too(kind):
    model = Changes(lambda heads: heads.a.add_(16))
    model.net.forward = lambda x: kind(x.clone())
    watch = MetricMonitor(heads={"a": "mae"}, preds="module.net", targets={"a": "batch.0"})
    assert trainer(watch).test(model, loader([torch.rand(16, 4)]))[0]["test/a/mae"] == 0


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_end", "on_train_batch_end", "on_before_zero_grad"]
)
def test_the_hook_is_in_no_copy_of_the_model(hook):
    def export(trainer, model, *_):
        torch.save(model.net, file := io.BytesIO())
        found.append((b"lightmeter" in file.getvalue(), copy.deepcopy(model.net)._forward_hooks))
        if hasattr(torch.jit, "script"):  # There is no TorchScript on Python 3.15.
            assert torch.jit.script(model.net)(torch.ones(1)) == 1

    found, exporter = [], Callback()
    setattr(exporter, hook, export)
    (run := trainer(monitor(preds="module.net", targets="batch.1"), exporter)).fit(
        Closed(), loader(DATA)
    )
    assert found and all(each == (False, {}) for each in found)
    assert logged(run.logger, "train") == approx(truth(*DATA))


def test_a_copy_that_is_made_within_the_step_is_not_listened_to():
    def with_teacher(net, x):
        taught.append(weakref.ref(copy.deepcopy(net)(x.detach() * 2)))
        return net(x)

    taught, run = [], trainer(monitor(preds="module.net", targets="batch.1"))
    run.fit(Closed(with_teacher), loader(DATA))
    assert logged(run.logger, "train") == approx(truth(*DATA))
    assert [output() for output in taught] == [None] * 4


@pytest.mark.parametrize("width", [3, 100_000], ids=["small", "large"])
def test_compiled_code_that_ran_before_is_named_and_the_cure_works(width):
    class Previews(Callback):
        def on_test_batch_start(self, trainer, model, batch, batch_idx):
            model.compiled(batch[0])

    class Compiled(Echo):
        def step(self, batch, batch_idx):
            return self.compiled(batch[0]).sum()

    model, data = Compiled(), loader([torch.rand(16, width)])
    model.net = torch.nn.Hardtanh(-99, 99)
    model.compiled = torch.compile(lambda x: model.net(x) * 2, backend="eager")
    watch = MetricMonitor("mae", preds="module.net", targets="batch.0")
    torch.compiler.reset()
    trainer().test(model, data)
    with pytest.raises(ValueError, match=r"ran 0 times.*compiled.*torch\.compiler\.reset"):
        trainer(watch).test(model, data)
    torch.compiler.reset()
    assert trainer(watch, Previews()).test(model, data)[0]["test/mae"] == 0
    assert torch._dynamo.config.skip_nnmodule_hook_guards
