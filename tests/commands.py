"""Runs commands as a user would, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests import warm

ROOT = Path(__file__).parents[1]
PYTHONPATH = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])  # as conftest.py set it
LIGHTMETER = str(Path(sys.executable).with_name("lightmeter"))


def environment(**variables):
    ours = {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "100"}
    return os.environ | ours | variables


@contextlib.contextmanager
def ending(process):
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def started(*command, **variables):
    return ending(
        subprocess.Popen(
            list(map(str, command)),
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    )


def started_warm(*arguments, **variables):
    """Like `started(sys.executable, ...)`, but torch and Lightning are loaded already."""
    return ending(warm.Process(arguments, environment(**variables), subprocess.STDOUT))


def output_of(process, fails=False):
    output, _ = process.communicate(timeout=400)
    assert bool(process.returncode) == fails, output[-6000:]
    return output


def run(*command, fails=False, **variables):
    with started(*command, **variables) as process:
        return output_of(process, fails)


def run_warm(*arguments, fails=False, **variables):
    with started_warm(*arguments, **variables) as process:
        return output_of(process, fails)
