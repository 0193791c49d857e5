import os

import pytest

# A Ray call with no cluster attached would start a stock head, which calls cloud metadata addresses.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slower suites too.")


def pytest_collection_modifyitems(config, items):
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
