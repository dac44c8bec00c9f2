import pytest

from tests.loggers.conftest import client, experiment, make_logger, store  # noqa: F401


@pytest.fixture(autouse=True)
def no_swallowed_errors(caplog):
    """The report logs its errors instead of raising them, which a test must not miss."""
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]
