"""Models that cannot be edited."""

import collections
import dataclasses

import pytest
import torch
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
