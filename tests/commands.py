"""Runs commands as a user would, and leaves none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHONPATH = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])  # as conftest.py set it
LIGHTMETER = str(Path(sys.executable).with_name("lightmeter"))


@contextlib.contextmanager
def started(*command, **variables):
    environment = {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "100"}
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def output_of(process, fails=False):
    output, _ = process.communicate(timeout=400)
    assert bool(process.returncode) == fails, output[-6000:]
    return output


def run(*command, fails=False, **variables):
    with started(*command, **variables) as process:
        return output_of(process, fails)
