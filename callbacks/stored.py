"""Callback state in checkpoints."""

from collections.abc import Mapping
from typing import Any


def check_version(owner: object, state: Mapping[str, Any], newest: int) -> None:
    """Raise for state that a later release wrote."""
    if state["version"] > newest:
        raise ValueError(
            f"This checkpoint holds version {state['version']} of {type(owner).__name__}'s state, "
            f"but this lightmeter reads up to version {newest}. Upgrade lightmeter."
        )
