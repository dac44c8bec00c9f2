import multiprocessing
import os

# Before torch loads: tests run side by side, and its idle threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings

from tests.startup import sitecustomize

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")])
)

# From Python 3.14 on, each worker of a loader would import these anew.
multiprocessing.set_forkserver_preload(["lightning.pytorch"])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that start processes go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/metrics"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Stores, logs and checkpoints default to the working directory."""
    monkeypatch.chdir(tmp_path)
