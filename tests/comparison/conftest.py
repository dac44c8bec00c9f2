from tests.loggers.conftest import (  # noqa: F401
    client,
    experiment,
    make_logger,
    proxy,
    server,
    server_port,
    store,
)
