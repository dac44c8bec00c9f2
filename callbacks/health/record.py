"""What is known of a run's health so far, as plain data; and what that says."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lightmeter.callbacks.health.clock import Times
from lightmeter.callbacks.health.gradients import Reading

MAX_POINTS = 256  # of the history, which is thinned as it grows
_STALLED_SCALE = 2**-8  # A scaler starts at 2**16, and halves at each step that it skips.
_MOST_NAMED = 3


class Record(NamedTuple):
    """A new one replaces it whole, so a checkpoint may be saved at any moment."""

    norms: tuple[float, float, int] = (0.0, 0.0, 0)  # since the last point: sum, largest, count
    is_spoilt: bool = False  # whether a step since then was not finite
    by_child: Mapping[str, float] = {}
    nonfinite_steps: int = 0
    first_step: int | None = None  # that was not finite
    alarm: str = ""
    is_announced: bool = False
    with_gradient: Collection[str] = ()
    trainable: Collection[str] = ()
    times: tuple[Any, ...] = tuple(Times())  # of the latest `fit`
    history: Collection[tuple[int, dict[str, float]]] = ()
    span: int = 1  # the steps that one point of the history stands for

    def with_steps(self, reading: Reading) -> "Record":
        """With further optimiser steps."""
        found, (total, largest, count), routine = self, self.norms, set()
        for at, (step, square) in enumerate(zip(reading.steps, reading.squares, strict=True)):
            is_loss_bad = at in reading.bad_losses
            if math.isfinite(square) and not is_loss_bad:
                total, largest = total + square**0.5, max(largest, square**0.5)
                count += at in reading.measured
            elif not is_loss_bad and reading.scales and reading.scales[at] >= _STALLED_SCALE:
                routine.add(at)
            else:
                found = found._replace(is_spoilt=True, nonfinite_steps=found.nonfinite_steps + 1)
                if not found.alarm:
                    found = found._replace(first_step=step, alarm=_alarm(reading, at))
        squares: dict[str, float] = {}
        for (at, child), square in reading.by_child.items():
            if child and at not in routine:
                squares[child] = squares.get(child, 0) + square
        return found._replace(
            norms=(total, largest, count),
            by_child={**self.by_child, **{k: squares[k] ** 0.5 for k in sorted(squares)}},
            with_gradient=sorted({*self.with_gradient, *reading.with_gradient}),
            trainable=sorted({*self.trainable, *reading.trainable}),
        )

    def values(self) -> dict[str, float]:
        """Those of the gradients, since the last logging point."""
        (total, largest, count), found = self.norms, {}
        if count or self.is_spoilt:
            found["grad_norm"] = total / count if count else math.nan
            found["grad_norm_max"] = largest if count else math.nan
        found |= {f"grad_norm_by_module/{name}": norm for name, norm in self.by_child.items()}
        return found | {"nonfinite_steps": float(self.nonfinite_steps)}

    def logged(self, step: int, values: dict[str, float]) -> "Record":
        """After a logging point."""
        history, span = [*self.history, (step, values)], self.span
        while len(history := _thinned(history, span)) > MAX_POINTS:
            span *= 2
        return self._replace(
            norms=(0.0, 0.0, 0), is_spoilt=False, by_child={}, history=history, span=span
        )

    def diagnoses(self) -> Iterator[str]:
        """A sentence for each fault of the whole run that is clear."""
        if self.nonfinite_steps:
            count = f"{self.nonfinite_steps:,} optimiser step{'s' * (self.nonfinite_steps > 1)}"
            yield f"The loss or the gradients became non-finite in {count}. {self.alarm}"
        times = Times(*self.times)
        if times.starved > max(times.seconds / 2, 0.2) and times.steps >= 5:
            yield (
                f"Training waited for data {times.waited / times.seconds:.0%} of the time. Give "
                "the DataLoader more num_workers, with persistent_workers=True, or less to do "
                "for each row."
            )
        if self.with_gradient and (unused := {*self.trainable} - {*self.with_gradient}):
            yield (
                f"{_listed(unused, {*self.trainable, *self.with_gradient})} never had a gradient, "
                "although trainable. Check that the loss depends on it, or freeze it."
            )


def _alarm(reading: Reading, at: int) -> str:
    step, is_loss_bad = reading.steps[at], at in reading.bad_losses
    if reading.scales and not is_loss_bad:
        return (
            f"By step {step}, the loss scaler was skipping every step: the gradients are "
            "non-finite at any scale, although the loss is finite."
        )
    names = reading.first_bad[1] if reading.first_bad[0] == at else set()
    where = _listed(names, reading.with_gradient)
    if not is_loss_bad:
        whose = f" of {where}" if where else ""
        return (
            f"The gradient{whose} was first non-finite at step {step}, while the loss was finite."
        )
    # Such a loss spoils every gradient, unless it has a term that only some modules feed.
    also = (
        f", and so was the gradient of {where}" if where and names < reading.with_gradient else ""
    )
    return f"The loss was first non-finite at step {step}{also}."


def _listed(names: Collection[str], every: Iterable[str]) -> str:
    """Some parameters, as the outermost modules that hold no others."""
    shared = {stem for name in {*every} - {*names} for stem in _stems(name)}
    found = sorted({next((s for s in _stems(n) if s not in shared), n) for n in names if n})
    more = f" and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else ""
    return ", ".join(map(repr, found[:_MOST_NAMED])) + more


def _stems(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _thinned(history: Iterable[Any], span: int) -> list[tuple[int, dict[str, float]]]:
    """The last point of each span of steps, which keeps the span's largest norm."""
    found: dict[int, tuple[int, dict[str, float]]] = {}
    for step, values in history:
        earlier = found.get(step // span, (0, {}))[1].get("grad_norm_max", math.nan)
        is_lower = earlier == earlier and not values.get("grad_norm_max", math.nan) >= earlier
        found[step // span] = step, values | {"grad_norm_max": earlier} if is_lower else values
    return list(found.values())
