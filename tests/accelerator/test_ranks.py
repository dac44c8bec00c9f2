"""States on an accelerator, exchanged between real gloo ranks."""

import sys
from pathlib import Path

import pytest

from tests import commands
from tests.callbacks.test_ranks import assert_all_agree


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_agree_with_one_process(device):
    commands.run(sys.executable, Path(__file__).with_name("ranks_job.py"), device)
    assert_all_agree(2)
