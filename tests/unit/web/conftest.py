import pytest

from support.manager import LiveManager

QUEUES = {"research": {"guarantee": {"GPU": 1}, "limit": {"GPU": 3}, "weight": 2}}


@pytest.fixture
def live(tmp_path):
    with LiveManager(tmp_path, QUEUES) as started:
        yield started
