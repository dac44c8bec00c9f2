"""Each optimiser step's gradients: measured on the device, and read many steps at a time."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightmeter.callbacks.health.norms import Norms
from lightmeter.metrics.maths import to_host


class Layout:
    """The parameters that had a gradient after some backward pass, and whose they are."""

    def __init__(
        self,
        parameters: list[Tensor],
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        model: Any,
    ) -> None:
        self.parameters = parameters  # Held, so that no others come to have their ids.
        self.norms = Norms(parameters, [each.grad for each in parameters], model)  # type: ignore[misc]
        names = {id(each): _plain(name) for name, each in module.named_parameters()}
        ids = [id(parameters[at]) for at in self.norms.order]
        self.names = np.array([names.get(each, "") for each in ids], dtype=object)
        children = [name.partition(".")[0] for name in self.names]
        self.children, self.child = np.unique(np.array(children, str), return_inverse=True)
        held = list(map(parameters_of, optimizers))
        self.is_of = [
            np.isin(ids, [*map(id, own)]) for own in held
        ]  # by optimiser, as are the next
        self.trainable = [
            {names[id(each)] for each in own if _can_learn(each) and id(each) in names}
            for own in held
        ]


class Measured(NamedTuple):
    """The state after a backward pass, on the device."""

    layout: Layout
    numbers: Tensor  # the norms, then the loss scaler's scale and the loss, if there are those
    is_scaled: bool


class Step(NamedTuple):
    """One step of one optimiser."""

    step: int  # as the loggers count
    optimizer: int
    measured: Measured


class Reading(NamedTuple):
    """Some steps on the host. Those of all ranks `merge` into the whole model's."""

    steps: list[int]
    squares: list[float]  # of each step's total norm
    measured: set[int]  # the places of the steps that had any gradient
    bad_losses: set[int]  # the places of the steps whose loss was not finite
    scales: list[float]  # of the loss scaler, at each step; none without one
    by_child: dict[tuple[int, str], float]  # by its place, each optimiser's last step's squares
    first_bad: tuple[float, set[str]]  # the first gradient that was not finite, and in what
    with_gradient: set[str]  # the names of those parameters
    trainable: set[str]

    def merge(self, other: "Reading") -> "Reading":
        """With another rank's part of the same steps."""
        longer, shorter = sorted([self, other], key=lambda each: -len(each.steps))
        squares = np.array(longer.squares)
        squares[: len(shorter.steps)] += shorter.squares
        keys, first = self.by_child | other.by_child, min(self.first_bad[0], other.first_bad[0])
        names = (names for at, names in (self.first_bad, other.first_bad) if at == first)
        return longer._replace(
            squares=squares.tolist(),
            measured=self.measured | other.measured,
            bad_losses=self.bad_losses | other.bad_losses,
            by_child={k: self.by_child.get(k, 0) + other.by_child.get(k, 0) for k in keys},
            first_bad=(first, set().union(*names)),
            with_gradient=self.with_gradient | other.with_gradient,
            trainable=self.trainable | other.trainable,
        )


class Gradients:
    """Measures the gradients of all optimisers' parameters."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def measure(self, trainer: Any, loss: Tensor | None, scaler: Any = None) -> Measured:
        """As they are now, with the loss that they came from."""
        optimizers, device = trainer.optimizers, trainer.strategy.root_device
        every = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        every = list({id(each): each for each in every}.values()) if optimizers[1:] else every
        parameters = [each for each in every if each.grad is not None and each.requires_grad]
        grads: list[Any] = [each.grad for each in parameters]
        key = (*map(id, optimizers), *map(id, parameters), *[each.is_sparse for each in grads])
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= 64:  # Experts may be chosen anew in every step.
                self._layouts = {}
            module, model = trainer.lightning_module, trainer.strategy.model
            layout = self._layouts[key] = Layout(parameters, module, optimizers, model)
        # The scaler's `get_scale` would wait for the device.
        more = [] if scaler is None else [scaler.scale(torch.ones((), device=device))]
        more += [] if loss is None else [loss]
        return Measured(layout, layout.norms.of(grads, device, *more), scaler is not None)


class Witness:
    """Tells whether an optimiser's gradients are still the tensors that they were.

    Clipping keeps them, while a backward pass that Lightning did not see makes new ones.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._grads = {id(each): weakref.ref(each.grad) for each in parameters}

    def knows(self, optimizer: Optimizer) -> bool:
        """Whether it has seen all that the optimiser has now."""
        own = (each for each in parameters_of(optimizer) if each.requires_grad)
        return all(self._grads.get(id(each), type(None))() is each.grad for each in own)

    def __reduce__(self) -> tuple[Any, ...]:
        return Witness, ([],)


def read(steps: Sequence[Step]) -> Reading:
    """This rank's part of some steps. It waits for the device, once."""
    found = Reading(
        [each.step for each in steps], [], set(), set(), [], {}, (math.inf, set()), set(), set()
    )
    if not steps:
        return found
    numbers = to_host(torch.cat([each.measured.numbers for each in steps])).astype(float)
    last, start, seen = {each.optimizer: at for at, each in enumerate(steps)}, 0, set()
    for at, (_, optimizer, (layout, own, is_scaled)) in enumerate(steps):
        row, is_own = numbers[start : (start := start + own.shape[0])], layout.is_of[optimizer]
        norms, rest = row[: len(is_own)], row[len(is_own) :].tolist()
        if is_scaled:
            found.scales.append(scale := rest.pop(0))
            norms = norms / (scale or math.nan)
        squares = (norms * norms * layout.norms.shares)[is_own]
        found.squares.append(total := float(squares.sum()))
        if len(squares):
            found.measured.add(at)
        if not all(map(math.isfinite, rest)):
            found.bad_losses.add(at)
        if not math.isfinite(total) and at < found.first_bad[0]:
            found = found._replace(first_bad=(at, {*layout.names[is_own][~np.isfinite(squares)]}))
        if last[optimizer] == at:
            sums = np.bincount(child := layout.child[is_own], squares)
            found.by_child.update({(at, str(layout.children[c])): float(sums[c]) for c in {*child}})
        if (layout, optimizer) not in seen:
            seen.add((layout, optimizer))
            found.with_gradient.update(layout.names[is_own])
            found.trainable.update(layout.trainable[optimizer])
    return found


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of all its groups."""
    return [each for group in optimizer.param_groups for each in group["params"]]


def trainable_in(module: nn.Module) -> set[str]:
    """The names of its parameters that are not frozen."""
    return {_plain(name) for name, each in module.named_parameters() if each.requires_grad}


def _can_learn(parameter: Tensor) -> bool:
    return parameter.requires_grad and not is_lazy(parameter) and parameter.numel() > 0


def _plain(name: str) -> str:
    """A parameter's name, without the wrappers that compiling and sharding put in it."""
    wrappers = "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
    return ".".join(part for part in name.split(".") if part not in wrappers)
