"""What a trainer outside any trial says of things that would otherwise go wrong in silence."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def train_fit():
    from trialyard.executor import train_fit

    return train_fit


@pytest.mark.parametrize(("free_cpus", "warnings"), [([0, 1, 0, 1], 0), ([1, 0, 0.5, 0, 0], 1)])
def test_datasets_that_leases_leave_no_cpu_are_warned_of_once(
    train_fit, monkeypatch, capsys, free_cpus, warnings
):
    monkeypatch.setattr(train_fit, "_STALL_LOOK_SECONDS", 0)
    stall = train_fit._DataStall("run")
    for cpus in free_cpus:
        monkeypatch.setattr("trialyard.engine.ray_usage.left_by_groups", lambda cpus=cpus: [{"CPU": cpus}])
        stall.warn_if_due()
    assert capsys.readouterr().err.count("The datasets of run need a CPU") == warnings


def test_variables_that_the_workers_do_not_get_are_named(train_fit, monkeypatch, capsys):
    monkeypatch.setattr("trialyard.client.variables._changed_names", lambda: {"PATH", "TMPDIR"})
    for name in ("driver", "user_modules", "SharedVariables"):
        monkeypatch.setattr(train_fit, name, MagicMock())
    run = SimpleNamespace(worker_runtime_env={"env_vars": {"TMPDIR": "/scratch"}})
    train_fit._ship_code(SimpleNamespace(run_config=run, train_loop_per_worker=None), ExitStack())
    assert capsys.readouterr().err == (
        "The script has set PATH, but the trainer's workers do not get it. To set it for them, use "
        "RunConfig's worker_runtime_env={'env_vars': {...}}.\n"
    )
