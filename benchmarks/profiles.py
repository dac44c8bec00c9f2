"""Where our own time goes in the cases that miss a target, by cProfile."""

import cProfile
import functools
import pstats
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks import cost, limits, tasks, trainer
from benchmarks.harness import Figure
from lightmeter.callbacks import MetricMonitor
from lightmeter.metrics.cost import empc_score

REPEATS = 10


def figures() -> Iterator[Figure]:
    yield _of_steps(50)
    yield _of_steps(1)
    for case in limits.cases():
        yield _of_calls(case.workload, case.runners["ours"], case.batches)
    data = tasks.weighted_batches()
    for names in tasks.STACKS:
        run = functools.partial(tasks.streamed, names, data)
        yield _of_calls(f"{' and '.join(names)} of weighted tasks", run, len(data))
    yield _of_calls("empc_score, 1,000 rows", functools.partial(empc_score, *cost.scored(1000)), 1)


def _of_calls(name: str, run: Callable[[], object], batches: int) -> Figure:
    run()
    with cProfile.Profile() as profile:
        for _ in range(REPEATS):
            run()
    return _summary(name, profile, REPEATS * batches)


def _of_steps(every: int) -> Figure:
    """Only the monitor's hook is profiled, with the loggers that it calls."""
    profile, hook = cProfile.Profile(), MetricMonitor.on_train_batch_end
    model, steps = trainer.TwoHeads(trainer.returned, 45), []
    model.go = threading.Semaphore(trainer.ROUNDS + 1)

    def profiled(monitor: Any, run: Any, *arguments: Any) -> None:
        if run.global_step <= 100 or run.is_last_batch:  # Those open and close things.
            return hook(monitor, run, *arguments)
        steps.append(run.global_step)
        return profile.runcall(hook, monitor, run, *arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(MetricMonitor, "on_train_batch_end", profiled),
    ):
        trainer.fit(model, every, folder)
    return _summary(f"a step, logging every {every}", profile, len(steps))


def _summary(name: str, profile: cProfile.Profile, batches: int) -> Figure:
    entries = pstats.Stats(profile).stats.items()
    own = [(seconds, calls, key[2]) for key, (calls, _, seconds, *_) in entries]
    own = sorted((each for each in own if "_lsprof" not in each[2]), reverse=True)
    total, calls = (sum(each[at] for each in own) for at in (0, 1))
    shares = (f"`{_short(function)}` {seconds / total:.0%}" for seconds, _, function in own[:3])
    return Figure(name, f"{calls / batches:.0f} calls a batch: {', '.join(shares)}")


def _short(function: str) -> str:
    return re.sub(r"<(?:built-in )?method '?(?:[\w.]+\.)?(\w+).*>", r"\1", function)
