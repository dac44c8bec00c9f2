"""lightmeter's part of a run's description, which it shares with what people type there."""

import re

# Markdown shows nothing of a link's definition.
_START, _END = "[//]: # (lightmeter rewrites from here)", "[//]: # (to here)"
_MARKED = re.compile(rf"{re.escape(_START)}.*?(?:{re.escape(_END)}\s*|\Z)", re.DOTALL)


def marked(summary: str) -> str:
    """A description that will replace only the last summary."""
    return f"{_START}\n\n{summary}\n\n{_END}"


def is_marked(description: str) -> bool:
    """Whether `marked` gave this."""
    return description.startswith(_START)


def joined(stored: str, summary: str) -> str:
    """What was typed, and then the marked summary, which alone suffers if the tag is cut short."""
    return f"{_MARKED.sub('', stored).strip()}\n\n{summary}".lstrip()
