import os
import signal
import socket
import subprocess
import sys
import uuid

import pytest

from tests.loggers.proxy import Proxy, free_port
from tests.loggers.support import eventually, start_script


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One SQLite store for all tests, each of which has an experiment of its own."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture(scope="session")
def client(store):
    from lightmeter.loggers.mlflow.store import connect

    return connect(store)


@pytest.fixture
def experiment():
    return f"experiment {uuid.uuid4().hex[:8]}"


@pytest.fixture
def make_logger(store, client, experiment):
    from lightmeter.loggers import MLflowLogger

    def make(**options):
        return MLflowLogger(**{"experiment_name": experiment, "tracking_uri": store} | options)

    return make


@pytest.fixture(scope="session")
def server_port(store, client, tmp_path_factory):
    """A real `mlflow server`. LIGHTMETER_TEST_BACKEND names another database to put behind it."""
    port, folder = free_port(), tmp_path_factory.mktemp("server")
    backend = os.environ.get("LIGHTMETER_TEST_BACKEND", store)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", backend]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def listens():
        assert server.poll() is None, (folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listens, seconds=180)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="session")
def server(server_port):
    """A client that reaches the server directly."""
    from mlflow import MlflowClient

    client = MlflowClient(f"http://127.0.0.1:{server_port}")
    client.search_experiments()
    return client


@pytest.fixture
def proxy(server_port, server):
    proxy = Proxy(server_port)
    yield proxy
    proxy.released.set()
    proxy.stop()


@pytest.fixture
def script():
    """Starts scripts, and ends any that a failing test leaves running."""
    started = []

    def start(code, **options):
        started.append(start_script(code, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
