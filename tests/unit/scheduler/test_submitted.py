"""Jobs whose drivers the head runs, and changes to jobs that are active."""

from dataclasses import replace

import pytest

import trialyard as ty
from support.core import FakeCluster, node, request
from trialyard.model.errors import InfeasibleError, InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.options import resolve_options
from trialyard.model.queues import parse_queues
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec, Owner, Submission
from trialyard.rpc.waits import wait_text
from trialyard.scheduler import events
from trialyard.scheduler.hosting import CRASHES, IDLE_SECONDS, REBOOT_SECONDS, StaleDriverError
from trialyard.scheduler.job_table import HISTORY, REJOIN_SECONDS
from trialyard.scheduler.state import DriverState


def head(cpu=1, ray_id="ray-head"):
    return replace(node("head", cpu), ray_id=ray_id, head_id=ray_id)


def submit(cluster, name, resources=None, script=False, user="", **options):
    size = {} if script else {"num_samples": 3, "grid_size": 2, "trials": 6}
    spec = JobSpec(name, name, resolve_options(options), **size)
    submission = Submission("", script, None if script else request(resources))
    cluster.send(events.JobSubmitted(spec, submission, Owner(user)))
    return cluster.core.by_key[name]


def driven(cluster):
    return [job.spec.name for job in cluster.ledger.with_driver]


def connect(cluster, job):
    cluster.send(events.JobConnected(replace(job.spec, driver=job.hosting.drivers)))


def exits(cluster, job, **how):
    cluster.send(events.DriverExited(job.number, job.hosting.drivers, "was killed by SIGSEGV.", **how))
    cluster.clean()


def finish(cluster, job):
    connect(cluster, job)
    cluster.send(events.JobEnded(job.number, "finished", "", 0, job.hosting.drivers, job.controls.revision))
    exits(cluster, job)


def steer(cluster, job, **change):
    cluster.send(events.JobSteered(job.number, Change(**change)))


def why(cluster, job):
    return wait_text(job.spec, cluster.core.explainer().explain(job))


def test_a_waiting_job_has_no_driver_and_keeps_its_place_among_attached_ones():
    cluster = FakeCluster(head())
    first = cluster.run("first")
    second, third, fourth = submit(cluster, "second"), cluster.run("third"), submit(cluster, "fourth")
    assert (driven(cluster), second.state, second.pending) == ([], "waiting", 6)
    assert "3rd in line" in why(cluster, fourth)
    cluster.restart()
    first.finish()
    assert (driven(cluster), third.held) == (["second"], 0)
    finish(cluster, cluster.core.by_key["second"])
    assert (driven(cluster), third.held) == ([], 1)


def test_a_repeated_submit_makes_no_second_job():
    cluster = FakeCluster(head())
    assert submit(cluster, "once") is submit(cluster, "once")
    assert len(cluster.ledger.jobs) == 1


def test_scripts_wait_for_a_driver_by_priority_and_then_in_order():
    cluster = FakeCluster(head())
    cluster.ledger.max_drivers = 1
    jobs = [submit(cluster, name, script=True, priority=5 * (name == "d")) for name in "abcd"]
    assert "3rd in line. The head runs 1 such jobs, which is max_drivers" in why(cluster, jobs[2])
    order = []
    while running := list(cluster.ledger.with_driver):
        order += driven(cluster)
        finish(cluster, *running)
    assert order == ["a", "d", "b", "c"]


def test_max_drivers_holds_sweeps_back_too_but_neither_for_scripts_nor_for_lower_priorities():
    cluster = FakeCluster(head(cpu=8))
    cluster.ledger.max_drivers = 2
    for name in ("s1", "s2"):
        submit(cluster, name, script=True)
    held_back = [submit(cluster, name) for name in "abc"][-1]
    submit(cluster, "urgent", priority=1)
    assert driven(cluster) == ["s1", "s2", "a", "b", "urgent"]
    assert "max_drivers" in why(cluster, held_back)
    assert not held_back.leases


def test_max_drivers_keeps_no_queue_from_its_guarantee():
    cluster = FakeCluster(head(cpu=4), queues={"owner": {"guarantee": {"CPU": 1}}})
    cluster.ledger.max_drivers = 1
    for name, queue in (("a", "default"), ("b", "default"), ("own", "owner"), ("beyond", "owner")):
        submit(cluster, name, queue=queue)
    assert driven(cluster) == ["a", "own"]


def test_a_script_that_outlives_its_head_waits_for_the_nodes_to_come_back():
    cluster = FakeCluster(head())
    script = submit(cluster, "script", script=True)
    assert not script.spec.options.node_wait_timeout
    cluster.send(events.NodeAbsent("ray-head"))
    cluster.send(events.NodeJoined(head(ray_id="ray-new")))
    assert script.spec.options.node_wait_timeout == REBOOT_SECONDS


def test_a_driver_that_keeps_crashing_fails_its_job_with_the_cause_but_a_power_cut_does_not_count():
    cluster = FakeCluster(head())
    job = submit(cluster, "fragile")
    for _ in range(2 * CRASHES):
        exits(cluster, job, with_head=True)
    for _ in range(CRASHES):
        assert not job.outcome
        connect(cluster, job)
        cluster.wait(1000)
        exits(cluster, job)
    assert (job.outcome, job.exit_status, job.is_over) == ("failed", 1, True)
    assert job.outcome_reason.endswith("The last was killed by SIGSEGV.")


def test_a_driver_that_gets_on_between_its_crashes_is_started_again_and_again():
    cluster = FakeCluster(head())
    job = submit(cluster, "unlucky")
    for left in range(CRASHES, -1, -1):
        connect(cluster, job)
        cluster.send(events.JobUpdated(job.number, 1, pending=left, driver=job.hosting.drivers))
        exits(cluster, job)
    assert (job.outcome, driven(cluster)) == ("", ["unlucky"])


def test_a_driver_that_has_exited_cannot_leave_its_job_suspended():
    cluster = FakeCluster(head())
    job = submit(cluster, "stopped")
    connect(cluster, job)
    cluster.handle(events.DriverExited(job.number, 1, "was killed by SIGKILL."))
    cluster.send(events.JobSuspended(job.number))
    cluster.clean()
    assert (job.suspended, driven(cluster)) == (False, ["stopped"])


def test_an_earlier_driver_is_refused_and_what_it_says_changes_nothing():
    cluster = FakeCluster(head())
    job = submit(cluster, "replaced")
    exits(cluster, job)
    with pytest.raises(StaleDriverError):
        cluster.send(events.JobConnected(replace(job.spec, driver=1)))
    cluster.send(events.JobEnded(job.number, "failed", driver=1))
    assert (job.state, job.hosting.drivers) == ("running", 2)


def test_a_script_that_has_started_is_never_run_again_and_its_sweep_can_be_resumed():
    cluster = FakeCluster(head())
    script = submit(cluster, "script", script=True)
    exits(cluster, script)
    connect(cluster, script)
    cluster.send(
        events.JobConnected(JobSpec("k", "script", num_samples=1, grid_size=1, trials=1, script=script.id))
    )
    sweep = cluster.core.by_key["k"]
    exits(cluster, script, with_head=True)
    assert (script.outcome, sweep.outcome, driven(cluster)) == ("failed", "failed", [])
    cluster.send(events.JobReopened(sweep.number, "its-folder"))
    assert (sweep.outcome, list(cluster.ledger.with_driver)) == ("", [sweep])
    with pytest.raises(InvalidRequestError, match="has not ended"):
        cluster.send(events.JobDeleted(script.number))


def test_a_job_whose_queue_has_gone_is_resumed_in_another():
    cluster = FakeCluster(head(), queues={"old": {}})
    job = submit(cluster, "moved", queue="old")
    finish(cluster, job)
    cluster.queues = parse_queues({"new": {}})
    cluster.restart()
    with pytest.raises(InvalidRequestError, match="no queue 'old'"):
        cluster.send(events.JobReopened(job.number, ""))
    cluster.send(events.JobReopened(job.number, "", options={"queue": "new"}))
    assert (cluster.core.by_key["moved"].queue.name, driven(cluster)) == ("new", ["moved"])


def test_a_cancel_catches_a_job_whose_driver_is_just_starting():
    cluster = FakeCluster(head())
    job = submit(cluster, "regretted")
    cluster.send(events.JobEnded(job.number, "cancelled"))
    connect(cluster, job)
    assert (job.state, job.hosting.driver, job.is_over) == ("cancelled", DriverState.KILLED, False)
    exits(cluster, job)
    assert job.is_over
    assert cluster.all_free()


def test_a_paused_job_loses_its_driver_and_gets_one_again_to_stop_a_trial():
    cluster = FakeCluster(head())
    job = submit(cluster, "paused")
    connect(cluster, job)
    steer(cluster, job, paused=True)
    cluster.send(events.JobUpdated(job.number, 1, returned=tuple(job.leases), applied=1, driver=1))
    cluster.clean()
    cluster.wait(IDLE_SECONDS + 1)
    exits(cluster, job)
    assert (job.state, driven(cluster), job.hosting.crashes) == ("paused", [], 0)
    steer(cluster, job, stop_trial=5)
    assert (driven(cluster), job.leases) == (["paused"], {})


def test_samples_that_a_finishing_driver_missed_get_another_driver():
    cluster = FakeCluster(head())
    job = submit(cluster, "late")
    connect(cluster, job)
    steer(cluster, job, add_samples=2)
    assert (job.trials, job.pending) == (10, 10)
    cluster.send(events.JobEnded(job.number, "finished", driver=1))
    exits(cluster, job)
    assert (job.outcome, driven(cluster)) == ("", ["late"])


def test_a_new_head_starts_the_drivers_of_the_old_one_again():
    cluster = FakeCluster(head())
    job = submit(cluster, "survivor")
    connect(cluster, job)
    cluster.send(events.NodeAbsent("ray-head"))
    assert job.hosting.driver == DriverState.KILLED
    exits(cluster, job)
    assert "head's own node is not up" in why(cluster, job)
    cluster.send(events.NodeJoined(head(ray_id="ray-new")))
    assert (driven(cluster), job.hosting.crashes) == (["survivor"], 0)


def test_a_waiting_job_whose_nodes_never_come_fails_as_its_driver_would_have():
    cluster = FakeCluster(head())
    job = submit(cluster, "hopeful", {"gpu": 1}, node_wait_timeout=5)
    cluster.wait(6)
    assert (job.outcome, job.exit_status) == ("failed", 2)
    assert "no node has any 'GPU'" in job.outcome_reason


def test_a_submitted_job_goes_into_the_history_and_comes_back_to_be_deleted():
    cluster = FakeCluster(head())
    finish(cluster, job := submit(cluster, "kept"))
    for number in range(HISTORY + 1):
        cluster.core.handle(events.JobConnected(JobSpec(f"{number}", "other")), 0)
        cluster.core.handle(events.JobEnded(cluster.core.by_key[f"{number}"].number, "finished"), 0)
    assert job in cluster.tick().archived and ("job", str(job.number)) not in cluster.store
    assert cluster.send(events.JobsUnarchived([job])).unarchived == [job]
    assert not cluster.send(events.JobsUnarchived([job]))
    assert cluster.core.job_with_id(job.id) is job and list(cluster.ledger.jobs) == sorted(
        cluster.ledger.jobs
    )
    assert job not in cluster.core.recent_jobs()
    assert not cluster.send(events.JobDeleted(job.number)).archived
    assert ("job", str(job.number)) not in cluster.store


@pytest.mark.parametrize(("adaptive", "order"), [(True, Order.EVICT), (False, Order.RETURN)])
def test_a_move_to_a_smaller_queue_recalls_what_that_has_no_room_for(adaptive, order):
    cluster = FakeCluster(head(cpu=3), queues={"small": {"limit": {"CPU": 1}}})
    sweep = cluster.run("moved", trials=9, adaptive=adaptive)
    steer(cluster, sweep.job, options={"queue": "small"})
    cluster.restart()
    assert sweep.orders == [Order.KEEP, order, order]


def test_a_higher_priority_preempts_and_a_change_is_validated_as_a_new_job_is():
    queues = {"small": {"limit": {"CPU": 1}, "max_priority": 3}}
    cluster = FakeCluster(head(cpu=2), queues=queues)
    holder = cluster.run("holder", {"cpu": 2}, adaptive=True)
    job = submit(cluster, "promoted", {"cpu": 2})
    for change, error, says in [
        ({"options": {"queue": "smal"}}, InvalidRequestError, "Did you mean 'small'"),
        ({"options": {"queue": "small", "priority": 4}}, InvalidRequestError, "above the maximum"),
        ({"options": {"queue": "small"}}, InfeasibleError, "limited to 1 CPU"),
        ({"stop_trial": 6}, InvalidRequestError, "its last is trial-00005"),
        ({"add_samples": 10**9}, InvalidRequestError, "too many"),
    ]:
        with pytest.raises(error, match=says):
            steer(cluster, job, **change)
    with pytest.raises(InvalidRequestError, match="older trialyard"):
        steer(cluster, holder.job, paused=True)
    assert not job.controls.revision
    steer(cluster, job, options={"priority": 1})
    cluster.settle()
    assert (holder.held, driven(cluster)) == (0, ["promoted"])


def test_a_restarted_drivers_wait_for_nodes_ends_even_if_the_manager_restarts_meanwhile():
    cluster = FakeCluster(head())
    job = submit(cluster, "hopeful")
    exits(cluster, job)
    connect(cluster, job)
    demand = events.Demand(1, request({"gpu": 1}), 1)
    cluster.send(events.JobUpdated(job.number, 1, demands=(demand,), driver=job.hosting.drivers))
    cluster.restart()
    connect(cluster, job := cluster.core.by_key["hopeful"])
    assert not job.asks[1].refusal
    cluster.wait(REJOIN_SECONDS + 1)
    assert "no node has any 'GPU'" in job.asks[1].refusal


@pytest.mark.parametrize("script", [False, True])
def test_a_user_with_no_driver_always_gets_one_and_users_take_turns_for_the_rest(script):
    cluster = FakeCluster(head(cpu=8))
    cluster.configure(max_drivers=4)
    names = [*(f"ada{n}" for n in range(6)), *(f"ben{n}" for n in range(3))]
    jobs = {name: submit(cluster, name, script=script, user=name[:3]) for name in names}
    assert driven(cluster) == ["ada0", "ada1", "ada2", "ada3", "ben0"]
    for name in ("ada0", "ada1", "ada2"):
        finish(cluster, jobs[name])
    assert driven(cluster) == ["ada3", "ben0", "ben1", "ada4"]


def test_a_users_sweeps_do_not_put_their_scripts_behind_in_line():
    cluster = FakeCluster(head(cpu=8))
    cluster.configure(max_drivers=3)
    submit(cluster, "sweep", user="ada")
    names = ["cy0", "ada0", "ben0", "ada1", "ben1"]
    jobs = [submit(cluster, name, script=True, user=name[:-1]) for name in names]
    finish(cluster, jobs[0])
    assert driven(cluster)[-1] == "ada1"


def test_a_lowered_max_drivers_ends_no_driver():
    cluster = FakeCluster(head())
    jobs = [submit(cluster, name, script=True) for name in "ab"]
    cluster.configure(max_drivers=1)
    submit(cluster, "c", script=True)
    assert driven(cluster) == ["a", "b"]
    finish(cluster, jobs[0])
    assert driven(cluster) == ["b"]


def test_a_sweep_that_a_script_begins_belongs_to_the_scripts_owner():
    cluster = FakeCluster(head())
    script = submit(cluster, "script", script=True, user="ada")
    cluster.send(events.JobConnected(JobSpec("inner", "inner", script=script.id), Owner("root")))
    cluster.restart()
    assert cluster.core.by_key["inner"].owner == Owner("ada")


def test_after_a_stop_only_unfinished_submitted_jobs_go_on():
    cluster = FakeCluster(head(cpu=4), node("b", 2), node("gone"))
    cluster.send(events.NodeAbsent("ray-gone"))
    finish(cluster, submit(cluster, "kept"))
    cluster.run("ended").finish()
    cluster.run("attached", ty.Bundles([{"CPU": 1}] * 2, "STRICT_SPREAD"))
    for name, is_script in (("running", False), ("script", True)):
        connect(cluster, submit(cluster, name, script=is_script))
    submit(cluster, "waiting", {"cpu": 4})
    cluster.restart(reconnect=False)
    decisions = cluster.send(events.ClusterStopped(1.0))
    outcomes = {"kept": "finished", "ended": "finished", "attached": "failed", "script": "failed"}
    assert {job.spec.name: job.outcome for job in decisions.archived} == outcomes
    for _ in range(2):
        ledger = cluster.ledger
        assert not (ledger.nodes or ledger.leases or ledger.with_driver or ledger.head)
        assert [job.spec.name for job in ledger.jobs.values()] == ["running", "waiting"]
        cluster.restart(reconnect=False)
    cluster.wait(10 * REBOOT_SECONDS)
    cluster.send(events.NodeJoined(head(cpu=5, ray_id="ray-new")))
    assert driven(cluster) == ["running", "waiting"]
    cluster.send(events.JobsUnarchived([kept := decisions.archived[0]]))
    assert kept not in cluster.core.recent_jobs()
    cluster.send(events.JobReopened(kept.number, "", 1))
    assert kept in cluster.core.recent_jobs()


def test_a_job_whose_driver_dies_before_it_hears_of_a_refusal_fails_and_does_not_wait_for_ever():
    cluster = FakeCluster(head())
    job = submit(cluster, "large", {"cpu": 2}, node_wait_timeout=10)
    steer(cluster, job, stop_trial=0)
    connect(cluster, job)
    cluster.wait(10)
    exits(cluster, job)
    assert job.outcome == "failed" and "each trial needs 2 CPU" in job.outcome_reason
