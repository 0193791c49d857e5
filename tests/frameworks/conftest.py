"""These tests import their frameworks as they run, so that they can be collected without them."""

from pathlib import Path

import pytest


@pytest.fixture
def tune():
    from ray import tune

    return tune


@pytest.fixture
def example(drivers):
    """Runs a file of examples/ as a driver, and returns what it printed."""

    def run(name, env):
        return drivers.start(env, (Path(__file__).parents[2] / "examples" / name).read_text()).finish()

    return run
