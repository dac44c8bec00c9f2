"""Gives each stored state to the statistic that it belongs to, and says what found none."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from lightmeter.metrics.engine.head import Head, Name, States
from lightmeter.metrics.engine.plan import Plan
from lightmeter.metrics.engine.statistic import Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.storage import migration
from lightmeter.metrics.storage.settings import Settings, difference, either, settings_of

# Before 4 there are no bins of rounded scores. In 2 and 3 a lone lane may have no axis. 1 and 2
# have other names, and no settings.
STATE_VERSION = 4
_INCOMPLETE = ""  # the name of an empty state that says: there were rows, and some states lack them
_COUNTS = {"zeros", "minus_ones"}  # Like counts of wrong values, they have no lanes.


class UnmatchedStateWarning(UserWarning):
    """A stored state and the metrics that load it do not fit together."""


def settings(plan: Plan) -> dict[Name, dict[str, Settings]]:
    """For each statistic that runs a user's code, its metric's settings: at first, and now."""
    return {
        name: {
            key: either(plan.first_settings.get(name, {}).get(key, {}), settings_of(owner.metric))
            for key, owner in head.owners.items()
        }
        for name, head in plan.heads.items()
    }


def mismatch(ours: Plan, theirs: Plan) -> str | None:
    """Why the states of two plans cannot be merged, if they cannot."""
    keys = [
        {k: sorted(head.statistics) for k, head in plan.heads.items()} for plan in (ours, theirs)
    ]
    if keys[0] != keys[1]:
        return "they gather different things"
    other = settings(theirs)
    for name, own in settings(ours).items():
        for key, setting in _differences(own, other[name]).items():
            return f"their {ours.heads[name].owners[key].label!r} differ in {setting}"
    return None


def stored(plan: Plan, states: Mapping[Name, States]) -> dict[str, Any]:
    """States as plain data, which shares no memory with them."""
    heads: dict[str, States] = {}
    for name, head in plan.heads.items():
        own = {key: state for key, state in states.get(name, {}).items() if key in head.own_keys}
        whole = {key: state for key, state in own.items() if state is not None}
        heads["/".join(name)] = whole if len(whole) == len(own) else whole | {_INCOMPLETE: {}}
    return {
        "version": STATE_VERSION,
        "heads": arrays.map_arrays(lambda array: arrays.as_tensor(array).clone(), heads),
        "settings": {"/".join(name): own for name, own in settings(plan).items()},
    }


def matched(state: Mapping[str, Any], plan: Plan) -> dict[Name, States]:
    """Each head's states, copied out of what `stored` gave in this or an earlier release."""
    if (version := state.get("version", 0)) not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"This state has version {state.get('version')!r}, but this lightmeter reads up to "
            f"{STATE_VERSION}. Upgrade lightmeter, or pass what state_dict() returned."
        )
    found: dict[Name, States] = {}
    notes: list[str] = []
    unclaimed = dict(state["heads"])
    unknown: States = {_INCOMPLETE: {}} if any(unclaimed.values()) else {}
    for name, own in settings(plan).items():
        head, label = plan.heads[name], "/".join(name)
        if not (old := unclaimed.pop(label, unknown)):
            continue
        if version < 3:
            names, changed = migration.current_names(head, old), {}
        else:
            changed = _differences(own, state["settings"].get(label, {}))
            names = {key: key for key in old.keys() & head.own_keys - changed.keys()}
        states = {key: _copied(old[names[key]], head.statistics[key]) for key in names}
        found[name] = dict.fromkeys(head.statistics) | states
        notes += _without_state(head, states, changed)
        if spare := sorted(old.keys() - {*names.values(), *changed, _INCOMPLETE}):
            notes.append(f"{head.prefix}No metric is known to gather {'; '.join(spare)}.")
    notes += [f"There is no head {name!r} now." for name, states in unclaimed.items() if states]
    if notes:
        warnings.warn(
            f"The stored state does not fit these metrics. {' '.join(notes)} A metric without its "
            "state is NaN until the next reset (in a Trainer, for the interrupted epoch), and a "
            "state without its metric is dropped. To keep both, load it with the metrics, names "
            "and options that it was saved with.",
            UnmatchedStateWarning,
            stacklevel=4,
        )
    return found


def _copied(state: dict[str, Any], statistic: Statistic) -> dict[str, Any]:
    found: dict[str, Any] = arrays.map_arrays(lambda array: arrays.as_tensor(array).clone(), state)
    for entry in found.keys() - statistic.faults.keys() - _COUNTS if statistic.reader else ():
        if getattr(found[entry], "ndim", None) == 0:
            found[entry] = found[entry].reshape(1)
    return found


def _differences(ours: Mapping[str, Settings], theirs: Mapping[str, Settings]) -> dict[str, str]:
    """By key, a setting in which two users' metrics of that key differ."""
    found = {key: difference(own, theirs.get(key, {})) for key, own in ours.items()}
    return {key: setting for key, setting in found.items() if setting}


def _without_state(head: Head, states: States, changed: Mapping[str, str]) -> Iterator[str]:
    for member in head.members:
        needs, grouped = head.needs[member.name], head.grouped_needs[member.name]
        if setting := next((changed[key] for key in needs if key in changed), None):
            yield (
                f"The state of {member.label!r} was saved with another {setting}. (If that changes "
                "no value, have the metric's state_settings() return only those that do.)"
            )
        elif not states.keys() >= {*needs}:
            yield f"No state is known to belong to {member.label!r}."
        elif not states.keys() >= {*grouped}:
            yield f"There is no state of {member.label!r} for these groups."
