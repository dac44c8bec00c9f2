"""Keeps a parent run true to its children. It holds nothing that cannot be worked out from them.

So runs may arrive in any order, from any machine, and long after the sweep.
"""

import json
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock
from mlflow.entities import Metric, Param, Run, ViewType

from lightmeter.loggers.inputs import storable
from lightmeter.loggers.mlflow import summary, tags
from lightmeter.loggers.mlflow.keys import mlflow_key
from lightmeter.loggers.mlflow.records import Record, now
from lightmeter.loggers.mlflow.store import Store
from lightmeter.loggers.mlflow.sweeps import description
from lightmeter.loggers.mlflow.sweeps.ranking import Ranking, Trial

_SLOW, _REST = 1.0, 10  # After an update of so many seconds, a sweep rests so many times as long.
_rests_until: dict[str, float] = {}  # by the sweep's key


def join(store: Store, run_id: str, record: Record) -> None:
    """Nest the run under the parent with a record's key, which the first child creates."""
    key, name, began = record["key"], record["name"], record.get("began", record["time"])
    experiment = store.run(run_id).info.experiment_id
    with _lock(key):
        parent = next(iter(_parents(store, experiment, key)), None)
        parent = parent or store.client.create_run(
            experiment, began, {tags.GROUP: key}, storable(name)
        )
        store.set_tags(run_id, [(tags.SWEEP, key), (tags.PARENT, parent.info.run_id)])
        if parent.info.status != "RUNNING":
            store.client.update_run(parent.info.run_id, "RUNNING")


def update(store: Store, run_id: str) -> None:
    """Bring the parent of a run up to date."""
    run = store.run(run_id)
    if not (key := run.data.tags.get(tags.SWEEP)):
        return
    # Each update reads all children. One that the sweep's end will repeat can be left out.
    trial = Trial.of(run)
    will_come = trial.jobs and tags.SWEEP_END not in run.data.tags
    if will_come and run.info.status != "KILLED" and time.monotonic() < _rests_until.get(key, 0):
        return
    with _lock(key):
        started, seen = time.monotonic(), None
        while parents := _parents(store, run.info.experiment_id, key):
            children = store.tagged(run.info.experiment_id, tags.SWEEP, key, ViewType.ALL)
            # Again until nothing changes: another machine may have written in between.
            if seen == (seen := [_news(each) for each in children]):
                break
            _adopt(store, parents, children)
            has_ended = _write(store, parents[0], children)
            took = time.monotonic() - started
            _rests_until[key] = time.monotonic() + took * _REST * (took > _SLOW and not has_ended)
            if trial.job is None:  # A loop has one machine, where the lock keeps others out.
                break


def _lock(key: str) -> BaseFileLock:
    return FileLock(Path(tempfile.gettempdir(), f"lightmeter-{key}.lock"))


def _parents(store: Store, experiment: str, key: str) -> list[Run]:
    found = store.tagged(experiment, tags.GROUP, key, ViewType.ACTIVE_ONLY)
    return sorted(found, key=lambda run: run.info.run_id)


def _news(run: Run) -> tuple[Any, ...]:
    ending = None if run.info.status == "RUNNING" else run.info.end_time
    return run.info.run_id, ending, run.data.tags.get(tags.SWEEP_END)


def _adopt(store: Store, parents: Sequence[Run], children: Sequence[Run]) -> None:
    """Two machines may each have made a parent at the same moment. The first gets all."""
    first = parents[0].info.run_id
    for child in filter(_is_active, children):
        if child.data.tags.get(tags.PARENT) != first:
            store.set_tags(child.info.run_id, [(tags.PARENT, first)])
    for twin in parents[1:]:
        store.client.delete_run(twin.info.run_id)


def _is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage != "deleted")


def _write(store: Store, parent: Run, children: Sequence[Run]) -> bool:
    """Says whether the sweep has ended, and all of it has arrived."""
    run_id, ranking = parent.info.run_id, Ranking(list(filter(_is_active, children)))
    ends = [json.loads(text) for run in children if (text := run.data.tags.get(tags.SWEEP_END))]
    is_whole = bool(ends) and len(children) >= max(end["runs"] for end in ends)
    status = _status(ranking.runs, is_whole)
    has_ended = is_whole and status != "RUNNING"
    if status == "RUNNING":
        store.client.update_run(run_id, status)
    else:
        store.client.set_terminated(run_id, status, max(r.info.end_time or 0 for r in children))
    text = description.description(ranking, has_ended, ends[0]["lost"] if ends else 0)
    leader = ranking.leader.name if ranking.leader else ""
    store.set_tags(run_id, [(tags.DESCRIPTION, summary.marked(text)), (tags.LEADER, leader)])
    store.client.log_batch(run_id, _changed_metrics(parent, ranking), synchronous=True)
    if has_ended and ranking.leader:
        params = ranking.leader.params().items()
        new = [Param(key, value) for key, value in params if key not in parent.data.params]
        store.client.log_batch(run_id, params=new, synchronous=True)
    store.client.log_dict(run_id, description.table(ranking), description.TABLE)
    store.list_tables(run_id, [description.TABLE])
    return has_ended


def _status(runs: Sequence[Run], is_whole: bool) -> str:
    endings, trials = [run.info.status for run in runs], list(map(Trial.of, runs))
    if "RUNNING" in endings:
        return "RUNNING"
    if not runs or max(runs, key=lambda run: run.info.end_time or 0).info.status == "KILLED":
        return "KILLED"
    if not is_whole and len({each.job for each in trials}) < max(each.jobs for each in trials):
        return "RUNNING"
    return "FINISHED" if "FINISHED" in endings else "FAILED"


def _changed_metrics(parent: Run, ranking: Ranking) -> list[Metric]:
    """The leader's. No point can be deleted, so NaN replaces any that an earlier leader had."""
    values = dict.fromkeys(parent.data.metrics, math.nan)
    for key in ranking.headlines() if ranking.leader else ():
        mean, std, _ = ranking.settings[0].spread(key)
        values |= {key: mean, mlflow_key(f"{key}_std"): std}
    latest = max((each.timestamp for each in parent.data.to_proto().metrics), default=0)
    when = max(now(), latest + 1)  # The store shows the latest, by whichever machine's clock.
    return [
        Metric(key, value, when, 0)
        for key, value in values.items()
        if repr(value) != repr(parent.data.metrics.get(key, math.nan))
    ]
