import os

import pytest

import trialyard as ty
from support.cluster import SHARED_NODES, SHARED_QUEUES, Drivers, wait_until

# A Ray call with no cluster attached would start a stock head, which calls cloud metadata addresses.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slower suites too.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "_shared_cluster" in item.fixturenames:
            item.add_marker("shared_cluster")
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def _no_cluster_of_the_developer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIALYARD_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("TRIALYARD_ADDRESS", "TRIALYARD_TOKEN", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def _shared_cluster():
    with ty.LocalCluster(SHARED_NODES, SHARED_QUEUES) as shared:
        yield shared


@pytest.fixture
def cluster(_shared_cluster, tmp_path, monkeypatch):
    """The cluster of `support.cluster.SHARED_NODES`. A test must leave it as it found it."""
    monkeypatch.chdir(tmp_path)
    yield _shared_cluster
    wait_until(lambda: ty.available_resources() == ty.cluster_resources(), "everything to be free again")


@pytest.fixture
def drivers(tmp_path):
    """Starts scripts as drivers of their own, and ends those that are left."""
    with Drivers(tmp_path) as started:
        yield started


@pytest.fixture(params=["forked", pytest.param("actors", marks=pytest.mark.slow)])
def either_path(request, monkeypatch):
    """Runs a test with trials in forked processes, and again with each in an actor."""
    monkeypatch.setattr("trialyard.executor.experiment._MAY_FORK", request.param == "forked")
    return request.param
