import pytest

from support.manager import LiveManager, SteppedManager


@pytest.fixture
def live(tmp_path):
    with LiveManager(tmp_path) as started:
        yield started


@pytest.fixture
def stepped(tmp_path):
    with SteppedManager(tmp_path) as started:
        yield started
