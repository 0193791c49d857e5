import json
import time
from contextlib import closing

import pytest

from support.cluster import wait_until
from support.manager import LiveManager
from trialyard.manager.store import Store
from trialyard.manager.usage_table import Span
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.userfiles.cluster_file import read_config


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text("queues:\n  lab: {limit: {CPU: 1}}\n")
    return path


@pytest.fixture
def live(tmp_path, file):
    with LiveManager(tmp_path, **read_config(file), config_path=str(file), family=2) as started:
        yield started


def queues(live):
    return {each["name"]: each for each in json.loads(live.cli("status", "--json"))["queues"]}


def test_a_raised_limit_lets_waiting_work_start_and_each_change_is_named(live, file):
    live.node("a", cpu=3)
    driver = live.job("sweep", trials=3, queue="lab")
    wait_until(lambda: len(driver.leases) == 1, "the first lease")
    file.write_text("queues:\n  lab: {limit: {CPU: 3}, users: [ada], max_trial_time: 1h 30m}\n  new:\n")

    shown = live.cli("reload")

    assert shown.splitlines()[:5] == [
        f"Reloaded {file}.",
        "Queue lab: limit is now {CPU: 3}.",
        "Queue lab: users is now [ada].",
        "Queue lab: max_trial_time is now 1h 30m.",
        "Queue new is added.",
    ]
    assert "names ada, whom" in shown
    assert (queues(live)["lab"]["users"], queues(live)["lab"]["max_trial_time"]) == (["ada"], 5400)
    wait_until(lambda: len(driver.leases) == 3, "the other leases")
    assert "Nothing has changed" in live.cli("reload")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("users: [Ben]", "Did you mean 'ben'?"),
        ("user_limit: {ben: 1}", "its user_limit names ben, a resource that no node has"),
        ("limit: {memory: 64}", "memory is in bytes"),
        ("guarantee: {CPU: 4}", "add up to 4 CPU"),
        ("guarantee: {CPU: 3}, limit: {memory: 64GiB, GPU: 0}, users: [ben]", None),
    ],
)
def test_a_setting_that_is_likely_a_slip_is_taken_with_a_warning(live, file, settings, words):
    live.node("a", cpu=3)
    live.client.add_user("ben")
    file.write_text(f"queues:\n  lab: {{{settings}}}\n")
    shown = live.cli("reload")
    assert words in shown if words else "Warning" not in shown


@pytest.mark.parametrize("flags", [[], ["--config"]])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("queues:\n  lab: {wieght: 2}", "cluster.yaml:2"),
        ("queues:\n  lab: {max_trial_time: 48}", "with its unit"),
        ("fair_share_half_life: 1M\nqueues: {lab: }", "could be months"),
        ("queues:\n  lab: {users: ada}", "a list such as"),
        ("queues:\n  lab:\n    users:\n    # - ada", "cluster.yaml:3: queues.lab.users"),
        ("queues:\n  lab: {users: [1001]}", "in quotes"),
        ("queues:\n  lab: {user_limit: {gpus: 1}}", "Write GPU"),
        ("fair_share_half_life: 0d\nqueues: {lab: }", "longer than"),
        ("storage_path: /proc/none\nqueues: {lab: }", "storage_path"),
        ("max_drivers: 3\nqueues: {other: }", "'lab' still has active jobs (job-1)"),
        ("", "cluster.yaml has no settings"),
        ("# Our queues\nqueues:\n", "cluster.yaml has no settings"),
        (None, "cluster.yaml"),
    ],
)
def test_a_bad_file_changes_nothing(live, file, flags, text, words):
    live.job("sweep", queue="lab", node_wait_timeout=99)
    before = queues(live), live.manager.core.ledger.max_drivers
    file.unlink() if text is None else file.write_text(text)
    assert words in live.cli("reload", *flags, *[file] * len(flags), status=2)
    assert (queues(live), live.manager.core.ledger.max_drivers) == before
    assert live.manager.store.record("config") is None


def test_a_queue_goes_once_its_jobs_have_ended(live, file):
    live.client.cancel(live.job("sweep", queue="lab", node_wait_timeout=99) and "sweep")
    file.write_text("queues: {}")
    assert "Queue lab is removed" in live.cli("reload")
    assert list(queues(live)) == ["default"]


def test_what_was_reloaded_outlives_the_manager_but_not_the_head(tmp_path, file):
    with LiveManager(tmp_path, family=2) as live:
        assert "no file" in live.cli("reload", status=2)
        assert f"reads {file} from now on" in live.cli("reload", "--config", file)
    with LiveManager(tmp_path, family=2) as live:
        assert "lab" in queues(live)
        file.write_text("queues: {next: }")
        assert "Queue next is added" in live.cli("reload")
    with LiveManager(tmp_path, family=4) as live:
        assert list(queues(live)) == ["default"]


def test_a_file_from_another_machine_has_its_storage_path_relative_to_the_heads(live, file):
    answer = live.client.reload(json.dumps(read_config(file) | {"storage_path": "kept"}), "/laptop/c.yaml")
    spec = convert.job_spec_to(JobSpec("key", "name"))
    job = live.client.submit(iter([pb.Upload(header={"spec": spec, "is_script": True}, last=True)]))
    assert answer.path == str(file) and job.spec.path.startswith(str(file.parent / "kept"))


@pytest.mark.parametrize(("setting", "first"), [("", "heavy"), ("fair_share_half_life: 7d", "new")])
def test_a_half_life_counts_the_use_from_before_it_was_set(tmp_path, file, setting, first):
    start = time.time() - 5 * 86400
    with closing(Store(tmp_path / "manager.db")) as store:
        store.commit([], [Span(1, "heavy", "default", "old", start, start + 86400, 86400, 0, None)])
    file.write_text(setting)
    with LiveManager(tmp_path) as live:
        live.cli("reload", "--config", file)
        clients = {name: Client(live.address, live.client.add_user(name)) for name in ("heavy", "new")}
        drivers = {name: live.job(name, client=each, node_wait_timeout=99) for name, each in clients.items()}
        wait_until(lambda: all(live.client.job(name).pending for name in drivers), "both to wait")
        live.node("a")
        assert wait_until(lambda: [name for name, each in drivers.items() if each.leases], "a lease") == [
            first
        ]
