import pytest

from support.driving import Driven


@pytest.fixture
def drive(tmp_path):
    """Starts a sweep with no cluster. A second call kills the first one's driver, and resumes."""
    started = []

    def start(**arguments):
        while started:
            started.pop().store.close()
        started.append(Driven(tmp_path, **arguments))
        return started[-1]

    yield start
    while started:
        started.pop().store.close()
