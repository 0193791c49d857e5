import json
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.cluster import wait_until
from support.manager import LiveManager, SteppedManager
from trialyard.manager import past_jobs
from trialyard.manager.after_stop import note_stopped
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import ForbiddenError
from trialyard.rpc.client import Client
from trialyard.scheduler import events, job_table

FIXTURES = Path(__file__).parents[2] / "fixtures"


def run(live, name, client=None):
    driver = live.job(name, trials=0, client=client)
    driver.send(outcome="finished")
    wait_until(lambda: live.client.job(name).over, "its end")


def submit(live, name, key=None):
    spec = convert.job_spec_to(JobSpec(key or name, name))
    return live.client.submit(iter([pb.Upload(header={"spec": spec, "is_script": True}, last=True)]))


def listed(live, *flags):
    return [(each["name"], each["state"]) for each in json.loads(live.cli("jobs", "--json", *flags))]


def test_after_a_stop_status_has_no_ended_job_and_the_history_has_them_all(tmp_path):
    with LiveManager(tmp_path) as live:
        ada, ben = (live.client.add_user(name) for name in ("ada", "ben"))
        live.node("a")
        run(live, "finished", Client(live.address, ada))
        live.job("attached")
        live.client.cancel(submit(live, "cancelled").id)
        submit(live, "waits")
    note_stopped(tmp_path / "manager.db")
    stopped_by = time.time()
    note_stopped(tmp_path / "manager.db")

    for _ in range(2):
        with LiveManager(tmp_path) as live:
            assert (listed(live), list(live.client.status().nodes)) == ([("waits", "waiting")], [])
            ended = [("finished", "finished"), ("attached", "failed"), ("cancelled", "cancelled")]
            assert listed(live, "--all") == [*ended, ("waits", "waiting")]

    with LiveManager(tmp_path) as live:
        assert submit(live, "next").id == "job-5"
        assert live.client.job("job-2").submitted < live.client.job("job-2").ended <= stopped_by
        assert "the cluster was stopped" in live.cli("why", "job-2")
        assert "Did you mean 'job-2'?" in live.cli("why", "2", status=2)
        assert "has ended" in live.cli("pause", "finished", status=2)
        assert "had ended already" in live.cli("cancel", "finished")
        with pytest.raises(ForbiddenError):
            Client(live.address, ben).delete("finished")
        assert Client(live.address, ada).delete("finished").user == "ada"
        assert "There is no job" in live.cli("why", "finished", status=2)


def script_with_sweep(live, name):
    """Both have ended. The sweep has the script's name."""
    script = submit(live, name)
    (experiment := Path(script.spec.path, "experiment")).mkdir(parents=True)
    spec = JobSpec(
        f"{name}'s", name, path=str(experiment), script=script.id, num_samples=1, grid_size=1, trials=1
    )
    sweep = next(iter(live.client.run_job(pb.JobReport(spec=convert.job_spec_to(spec))))).job_id
    live.client.cancel(script.id)
    return script, sweep


def test_a_submitted_job_in_the_history_is_read_resumed_and_deleted_with_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(past_jobs, "KEPT", 1)
    with LiveManager(tmp_path) as live:
        (deleted, its_sweep), (script, sweep) = (script_with_sweep(live, name) for name in "ab")
        Path(script.spec.path).with_name("terminal.log").write_text("printed")
    note_stopped(tmp_path / "manager.db")

    with LiveManager(tmp_path, storage_path=str(tmp_path / "elsewhere")) as live:
        assert not live.manager.core.ledger.jobs
        assert (live.client.job("b").id, live.client.job("b").sweeps) == (script.id, [sweep])
        assert "printed" in live.cli("logs", "b")
        assert "belongs to the script" in live.cli("delete", its_sweep, status=2)
        live.cli("delete", "a")
        live.cli("resume", sweep)
        assert not Path(deleted.spec.path).parent.exists()
    note_stopped(tmp_path / "manager.db")

    with LiveManager(tmp_path) as live:
        assert listed(live) == [("b", "waiting")]
        assert listed(live, "--all") == [("b", "cancelled"), ("b", "waiting")]
        live.client.cancel(sweep)
    note_stopped(tmp_path / "manager.db")
    with LiveManager(tmp_path) as live:
        assert submit(live, "b").id == script.id and Path(script.spec.path).is_dir()
        assert not live.manager.core.ledger.jobs and len(listed(live, "--all")) == 2


def test_a_name_means_the_users_own_job_even_if_that_is_in_the_history(live, monkeypatch):
    monkeypatch.setattr(job_table, "HISTORY", 0)
    ada = Client(live.address, live.client.add_user("ada"))
    run(live, "train", ada)
    submit(live, "train", "another key")
    theirs = submit(live, "train")
    assert ada.job("train").user == "ada"
    live.client.cancel("job-2")
    assert (ada.job("train").user, ada.job(theirs.id).id, live.client.job("train").id) == (
        "ada",
        *[theirs.id] * 2,
    )


def test_a_name_finds_the_active_job_and_is_refused_where_it_is_ambiguous(live):
    first, second = submit(live, "twin", "a"), submit(live, "twin", "b")
    assert "Give an id: job-1, job-2" in live.cli("why", "twin", status=2)
    live.client.cancel(second.id)
    assert (live.client.job("twin").id, live.client.job("job-2").id) == (first.id, second.id)
    assert "Did you mean 'twin'" in live.cli("why", "twine", status=2)
    script, _ = script_with_sweep(live, "both")
    assert live.client.job("both").id == script.id


def test_an_id_in_the_history_comes_before_a_name(live, monkeypatch):
    monkeypatch.setattr(job_table, "HISTORY", 0)
    run(live, "old")
    submit(live, "job-1")
    assert live.client.job("job-1").spec.name == "old"


def test_a_name_still_means_the_newest_job_after_an_older_one_has_left_the_history(tmp_path):
    with LiveManager(tmp_path) as live:
        _, sweep = script_with_sweep(live, "train")
        newest = live.client.cancel(submit(live, "train", "another key").id)
    note_stopped(tmp_path / "manager.db")
    with LiveManager(tmp_path) as live:
        assert "belongs to the script" in live.cli("delete", sweep, status=2)
        assert live.client.job("train").id == newest.id
        assert live.state()["jobs"] == []


def test_deleting_an_old_job_spares_the_new_one_that_its_driver_came_back_to(tmp_path, monkeypatch):
    monkeypatch.setattr(job_table, "HISTORY", 0)
    with SteppedManager(tmp_path) as stepped:
        manager, driver = stepped.manager, stepped.driver("x", trials=0)
        stepped.step()
        driver.break_off()
        stepped.step()
        stepped.step(job_table.DRIVER_RECONNECT_SECONDS + 1)
        stepped.driver("x", trials=0, revision=2)
        stepped.step()
        manager.post(events.JobsUnarchived([manager.store.past_jobs.with_id("job-1")]))
        manager.post(events.JobDeleted(1))
        stepped.tick()
        assert [job.id for job in manager.core.by_key.values()] == ["job-2"]


def test_a_stop_keeps_the_copy_of_a_lost_store_and_renews_a_damaged_copy(tmp_path, caplog):
    path = tmp_path / "manager.db"
    for name in ("ada", "ben"):
        path.unlink(missing_ok=True)
        with LiveManager(tmp_path) as live:
            live.client.add_user(name)
        note_stopped(path)
    assert "copy earlier-manager.db over it" in caplog.text
    (tmp_path / "last-stop-manager.db").write_bytes(b"x" * 8192)
    note_stopped(path)
    for copy, name in (("earlier-manager.db", "ada"), ("last-stop-manager.db", "ben")):
        shutil.copy(tmp_path / copy, path)
        with LiveManager(tmp_path) as live:
            assert [each.name for each in live.client.users()] == [name]


def test_a_stop_leaves_a_copy_that_brings_a_deleted_store_back(tmp_path):
    for name in ("ada", "ben"):
        with LiveManager(tmp_path) as live:
            live.client.add_user(name)
        note_stopped(tmp_path / "manager.db")
    for each in tmp_path.glob("manager.db*"):
        each.unlink()
    shutil.copy(tmp_path / "last-stop-manager.db", tmp_path / "manager.db")
    with LiveManager(tmp_path) as live:
        assert [each.name for each in live.client.users()] == ["ada", "ben"]


def test_the_history_takes_the_jobs_that_status_drops_and_is_bounded(live, monkeypatch):
    monkeypatch.setattr(job_table, "HISTORY", 2)
    monkeypatch.setattr(past_jobs, "KEPT", 5)
    monkeypatch.setattr(past_jobs, "_PAGE", 2)
    for number in range(9):
        run(live, f"n{number}")
    assert [name for name, _ in listed(live)] == ["n7", "n8"]
    assert [name for name, _ in listed(live, "--all")] == [f"n{number}" for number in range(2, 9)]


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURES.glob("manager-[4-9]-busy.db")), ids=lambda path: path.name
)
def test_a_stored_format_gives_back_its_users_owners_and_usage(fixture, tmp_path):
    shutil.copy(fixture, tmp_path / "manager.db")
    with LiveManager(tmp_path) as live:
        assert [(each.name, each.admin) for each in live.client.users()] == [("ada", True)]
        assert all(job.user and job.submitted for job in live.client.all_jobs())
        report = live.client.usage("job")
    assert {"running", "replicas"} <= {each.name for each in report.entries if each.cpu_hours}
    assert not report.damaged


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURES.glob("manager-[123]-busy.db")), ids=lambda path: path.name
)
def test_jobs_from_before_owners_are_kept_and_only_admins_may_change_them(fixture, tmp_path):
    shutil.copy(fixture, tmp_path / "manager.db")
    with LiveManager(tmp_path) as live, Client(live.address, live.client.add_user("ada")) as ada:
        records = json.loads(live.cli("jobs", "--all", "--json"))
        assert len(records) >= 8 and {(each["user"], each["submitted"]) for each in records} == {(None, None)}
        with pytest.raises(ForbiddenError, match="has no owner"):
            ada.cancel("replicas")
        assert live.client.cancel("replicas").state == "cancelled"
        assert sum(each.cpu_hours for each in live.client.usage("user").entries) == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_folder_of_a_job_that_could_not_be_stored_is_removed_by_the_next_manager(tmp_path):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    dying = LiveManager(tmp_path).__enter__()
    dying.manager.store.commit = full
    with ThreadPoolExecutor() as pool, dying.client:
        pool.submit(submit, dying, "lost")
        wait_until(lambda: not dying._thread.is_alive(), "the manager to end")
    assert list(dying.jobs.glob("lost-*"))
    with LiveManager(tmp_path) as live:
        assert not listed(live, "--all") and not list(live.jobs.glob("lost-*"))
