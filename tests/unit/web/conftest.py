import pytest

from support.browser import chromium, complaints, emulate
from support.manager import LiveManager

QUEUES = {"research": {"guarantee": {"GPU": 1}, "limit": {"GPU": 3}, "weight": 2}}


@pytest.fixture
def live(tmp_path):
    with LiveManager(tmp_path, QUEUES) as started:
        yield started


@pytest.fixture(scope="module")
def _chromium():
    with chromium() as started:
        yield started


@pytest.fixture
def browser(_chromium):
    """A test fails if a script has thrown, or the page's policy has blocked anything."""
    emulate(_chromium)
    yield _chromium
    _chromium.get("about:blank")
    _chromium.execute_cdp_cmd("Network.clearBrowserCookies", {})
    assert [each for each in complaints(_chromium) if "Failed to load resource" not in each] == []
