"""A driver that is suspended, that nobody listens to, or whose manager or nodes go bad under it."""

import os
import shutil
import signal
from contextlib import suppress

import pytest

import trialyard as ty
from support.cluster import wait_until
from support.hosts import Host, Namespace
from support.stepping import Stepping, assert_whole

pytestmark = pytest.mark.slow

UNTIL_TOLD = """
import os, time
import trialyard as ty

def train(config):
    print("x" * {noise})
    time.sleep(0.1)
    return {{"node": ty.get_context().node_name}}

ty.run(train, num_samples=10**6, name="endless", storage_path=".")
"""


@pytest.fixture(scope="module")
def _started(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("driver")) as host:
        host.start_head("--port", 0, "--num-cpus", 0)
        for name in "ab":
            host.join(name, "--num-cpus", 1)
        yield host


@pytest.fixture
def host(_started):
    wait_until(
        lambda: all(n["state"] == "alive" and not n["problem"] for n in _started.nodes().values()), "nodes"
    )
    yield _started
    _started.await_free()


@pytest.fixture
def endless(host):
    """Starts a sweep of short trials whose output goes to a pipe that nobody reads."""
    drivers = []

    def start(noise=0):
        drivers.append(host.popen("-c", UNTIL_TOLD.format(noise=noise)))
        wait_until(
            lambda: {trial.metrics["node"] for trial in completed(host)} == set("ab"), "both nodes to work"
        )
        return drivers[-1]

    yield start
    for driver in drivers:
        with driver:
            driver.kill()
    shutil.rmtree(host.folder / "endless")


def completed(host):
    with suppress(ty.InvalidRequestError):
        return [trial for trial in ty.load(host.folder / "endless") if trial.status == "completed"]
    return []


def await_more(host, count=20):
    goal = len(completed(host)) + count
    wait_until(lambda: len(completed(host)) >= goal, "more trials")


def test_a_suspended_drivers_slots_go_to_whoever_waits_and_it_carries_on_with_nothing_lost(host, tmp_path):
    with Stepping(host, tmp_path / "suspended", held=[True, True, False]) as suspended:
        suspended.await_stored(2)
        os.kill(suspended.driver.pid, signal.SIGSTOP)
        with Stepping(host, tmp_path / "waiting", held=[True, True], options={"priority": -1}) as waiting:
            wait_until(lambda: "suspended" in (host.job("suspended")["waiting_reason"] or ""), "the manager")
            assert not waiting.notes("start")
            suspended.release()
            waiting.await_held(2)
            waiting.finish()
        os.kill(suspended.driver.pid, signal.SIGCONT)
        suspended.finish()
    assert_whole(ty.load(suspended.path).trials)
    assert len(suspended.notes("start")) == 3


def test_trials_go_on_and_ctrl_c_works_when_nobody_reads_the_output(host, endless):
    driver = endless(noise=50_000)
    await_more(host)
    driver.send_signal(signal.SIGINT)
    assert driver.wait(90) != 0
    logged = (host.folder / "endless" / "output.log").read_text()
    assert logged.count("x" * 50_000) >= len(completed(host))
    assert not any(trial.failures for trial in ty.load(host.folder / "endless"))


def test_trials_are_fed_and_stored_while_the_manager_stalls(host, endless):
    endless()
    os.kill(manager := host.status()["manager_pid"], signal.SIGSTOP)
    try:
        # A driver that waited for the manager in each tick would not get there before it gave up on it.
        await_more(host, 120)
    finally:
        os.kill(manager, signal.SIGCONT)


def test_work_leaves_a_node_whose_raylet_hangs_and_comes_back(host, endless):
    endless()
    os.kill(raylet := host.program("a", "raylet"), signal.SIGSTOP)
    try:
        wait_until(
            lambda: (a := host.nodes()["a"])["problem"] and not a["reserved"], "the node to be emptied"
        )
        await_more(host)
    finally:
        os.kill(raylet, signal.SIGCONT)
    wait_until(lambda: completed(host)[-1].metrics["node"] == "a", "the node to work again")
    assert not any(trial.failures for trial in ty.load(host.folder / "endless"))


def test_a_trial_whose_nodes_folder_is_removed_goes_on_and_spends_no_retry(host, tmp_path):
    with Stepping(host, tmp_path / "aged") as sweep:
        sweep.await_stored()
        for folder in host.home.record(sweep.await_held()["node"]).folders:
            shutil.rmtree(folder, ignore_errors=True)
        sweep.finish()
    assert_whole(ty.load(sweep.path).trials)


def test_a_trial_on_a_full_disk_waits_for_room_and_spends_no_retry(tmp_path):
    with Namespace(tmp_path / "head", tmp_path / "disk", "32m") as head:
        head.start_head("--num-cpus", 1, "--temp-dir", tmp_path / "disk")
        with Stepping(head, tmp_path / "full") as sweep:
            sweep.await_stored()
            with suppress(OSError), (head.disk / "filler").open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(2**12))
            sweep.release()
            wait_until(lambda: "No space left" in (head.job("full")["waiting_reason"] or ""), "the reason")
            (head.disk / "filler").unlink()
            sweep.finish()
    (trial,) = ty.load(sweep.path)
    assert_whole([trial])
    assert [each.outcome for each in trial.attempts] == ["lost", "completed"]


def test_a_module_that_hangs_at_import_on_the_node_times_out(cluster, either_path, tmp_path, monkeypatch):
    source = (
        "import os, signal\nif 'TRIALYARD_NODE_NAME' in os.environ: signal.pause()\ndef train(config): pass"
    )
    (tmp_path / f"hangs_{either_path}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    (trial,) = ty.run(__import__(f"hangs_{either_path}").train, trial_timeout=1)
    assert trial.status == "failed" and "trial_timeout is 1 s" in trial.error
