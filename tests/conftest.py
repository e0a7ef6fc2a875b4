import os

import pytest
import servers
from fleets import Fleet
from hypothesis import settings

# Flower and MLflow would call home.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")

# Idle threads of these libraries spin, in thousands of short processes that share a few cores.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")

# Nothing on loopback goes through the machine's own proxy.
os.environ["NO_PROXY"] = os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The longest file starts first, so that the others run beside it.
    items.sort(key=lambda item: item.path.name != "test_install.py")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    """A Redis of the test's own, to fill, stop or kill."""
    with servers.Server() as server:
        yield server


@pytest.fixture(scope="session")
def shared_server():
    with servers.Server() as server:
        yield server


@pytest.fixture(scope="session")
def cluster():
    with servers.Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["directory", "redis", "cluster"])
def store(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "directory":
        return servers.Directory(tmp_path / "store")
    found = request.getfixturevalue("shared_server" if request.param == "redis" else "cluster")
    found.flush()
    return found


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright keeps an event loop running in the test's thread."""
    from browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def fleet(in_an_empty_folder):
    """A manager of the test's own, without workers."""
    with Fleet() as fleet:
        yield fleet.start_manager()
