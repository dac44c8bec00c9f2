"""Stands in for a signal handler, which Python may run between any two lines."""

import contextlib
import sys


@contextlib.contextmanager
def at_every_line(action):
    """Run `action` before each line of lightmeter's own code."""

    def trace(frame, event, _):
        if "lightmeter" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line":
            action()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
