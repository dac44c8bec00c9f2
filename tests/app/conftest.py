import pytest
from hydra import compose, initialize_config_module

from tests.loggers.conftest import client, experiment, store  # noqa: F401


@pytest.fixture
def config():
    """Composes what `lightmeter train` would, from the same overrides."""

    def composed(*overrides):
        with initialize_config_module("lightmeter.app.configs", version_base="1.3"):
            return compose("train", list(overrides))

    return composed
