"""Gives each stored state to the statistic that it belongs to, and says what found none."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from lightmeter.metrics.core.head import Head, States
from lightmeter.metrics.storage import migration
from lightmeter.metrics.storage.settings import Settings, difference

# 1 and 2 have other names, and no settings. In 1, a lone lane always has its axis.
STATE_VERSION = 3
INCOMPLETE = ""  # the name of an empty state that says: there were rows, and some states lack them

HeadSettings: TypeAlias = Mapping[str, Settings]  # by the key of a statistic with a user's code


class UnmatchedStateWarning(UserWarning):
    """A stored state and the metrics that load it do not fit together."""


def matched(
    state: Mapping[str, Any], heads: Sequence[Head], settings: Sequence[HeadSettings]
) -> list[States]:
    """Each head's states, out of what `Running.state_dict` gave in this or an earlier release."""
    if (version := state.get("version", 0)) not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"This state has version {state.get('version')!r}, but this lightmeter reads up to "
            f"{STATE_VERSION}. Upgrade lightmeter, or pass what state_dict() returned."
        )
    found: list[States] = []
    notes: list[str] = []
    unclaimed = dict(state["heads"])
    unknown: States = {INCOMPLETE: {}} if any(unclaimed.values()) else {}
    for head, own in zip(heads, settings, strict=True):
        stored = unclaimed.pop(head.name, unknown)
        if version < 3:
            names, changed = migration.current_names(head, stored), {}
        else:
            changed = differences(own, state["settings"].get(head.name, {}))
            names = {key: key for key in stored.keys() & head.statistics.keys() - changed.keys()}
        states = {key: stored[name] for key, name in names.items()}
        found.append({INCOMPLETE: {}} | states if stored else {})
        if stored:
            notes += _without_state(head, states, changed)
        if spare := sorted(stored.keys() - {*names.values(), *changed, INCOMPLETE}):
            notes.append(f"{head.prefix}No metric is known to gather {'; '.join(spare)}.")
    notes += [f"There is no head {name!r} now." for name, states in unclaimed.items() if states]
    if notes:
        warnings.warn(
            f"The stored state does not fit these metrics. {' '.join(notes)} A metric without its "
            "state is NaN until the next reset (in a Trainer, for the interrupted epoch), and a "
            "state without its metric is dropped. To keep both, load it with the metrics, names "
            "and options that it was saved with.",
            UnmatchedStateWarning,
            stacklevel=3,
        )
    return found


def differences(ours: HeadSettings, theirs: HeadSettings) -> dict[str, str]:
    """By key, a setting in which two users' metrics of that key differ."""
    found = {key: difference(own, theirs.get(key, {})) for key, own in ours.items()}
    return {key: setting for key, setting in found.items() if setting}


def _without_state(head: Head, states: States, changed: Mapping[str, str]) -> Iterator[str]:
    for member, needs, grouped in zip(head.members, head.needs, head.grouped_needs, strict=True):
        if setting := next((changed[key] for key in needs if key in changed), None):
            yield (
                f"The state of {member.name!r} was saved with another {setting}. (If that changes "
                "no value, have the metric's state_settings() return only those that do.)"
            )
        elif not states.keys() >= {*needs}:
            yield f"No state is known to belong to {member.name!r}."
        elif not states.keys() >= {*grouped}:
            yield f"There is no state of {member.name!r} for these groups."
