"""Queues that change while jobs run."""

from dataclasses import replace

import pytest

import trialyard as ty
from support.core import FakeCluster, node, request
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.options import Options
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec, Submission
from trialyard.scheduler import events
from trialyard.scheduler.job_table import DRIVER_RECONNECT_SECONDS, REJOIN_SECONDS

either_limit = pytest.mark.parametrize("setting", ["limit", "user_limit"])
TOO_TIGHT = [
    {"default": {"limit": {"CPU": 1}}},
    {"default": {"user_limit": {"CPU": 1}}},
    {"other": {"guarantee": {"CPU": 3}}},
]
too_tight = pytest.mark.parametrize("queues", TOO_TIGHT, ids=["limit", "user_limit", "guarantee"])


def test_a_file_that_drops_a_queue_with_active_jobs_changes_nothing():
    cluster = FakeCluster(node("a", 2), queues={"old": {"weight": 3}})
    sweep = cluster.run("sweep", queue="old")
    before = {name: (each.config, each.retired) for name, each in cluster.ledger.queues.items()}
    with pytest.raises(InvalidRequestError, match=r"'old' still has active jobs \(job-1\)"):
        cluster.configure({"new": {}, "default": {"limit": {"CPU": 1}}}, max_drivers=1, half_life=5)
    assert {name: (each.config, each.retired) for name, each in cluster.ledger.queues.items()} == before
    assert (cluster.ledger.max_drivers, cluster.ledger.half_life) == (8, 0)
    sweep.finish()
    cluster.configure()
    with pytest.raises(InvalidRequestError, match="There is no queue 'old'"):
        cluster.submit("late", queue="old")
    cluster.configure({"old": {}})
    assert cluster.run("again", queue="old").held == 1


def test_a_driver_that_was_given_up_cannot_come_back_into_a_queue_that_has_been_removed():
    cluster = FakeCluster(node("a", 2), queues={"old": {"limit": {"CPU": 1}}})
    sweep = cluster.run("sweep", trials=2, queue="old")
    cluster.send(events.JobAbsent(sweep.number))
    cluster.wait(DRIVER_RECONNECT_SECONDS)
    cluster.clean()
    cluster.configure()
    sweep.reconnect()
    cluster.tick()
    assert (sweep.job.outcome, sweep.held) == ("failed", 0)
    assert "its queue, old, has since been removed" in sweep.job.outcome_reason


@either_limit
@pytest.mark.parametrize("adaptive", [False, True])
def test_above_a_lowered_limit_trials_finish_and_none_starts_until_it_holds(setting, adaptive):
    cluster = FakeCluster(node("a", 4))
    sweep = cluster.run("sweep", trials=100, adaptive=adaptive, user="ada")
    cluster.configure({"default": {setting: {"CPU": 2}}})
    cluster.pass_time(2)
    cluster.restart()
    assert (len(sweep.running), set(sweep.orders)) == (4, {Order.RETURN})
    sweep.finish()
    assert (len(sweep.running), set(sweep.orders)) == (3, {Order.RETURN})
    sweep.finish()
    sweep.finish()
    assert (len(sweep.running), set(sweep.orders), len(sweep.endings)) == (2, {Order.KEEP}, 2)


def test_a_lowered_user_limit_holds_up_only_the_user_and_the_resource_that_are_above_it():
    cluster = FakeCluster(node("a", 8, 4))
    gpus = cluster.run("gpus", {"gpu": 1}, trials=3, user="ada")
    cpus, other = cluster.run("cpus", user="ada"), cluster.run("other", {"gpu": 1}, user="ben")
    cluster.configure({"default": {"user_limit": {"GPU": 1}}})
    assert (gpus.orders, cpus.orders, other.orders) == ([Order.RETURN] * 3, [Order.KEEP], [Order.KEEP])


@either_limit
def test_a_lowered_limit_neither_shrinks_an_elastic_trial_nor_ends_a_reservation(setting):
    cluster = FakeCluster(node("a", 6))
    shell = cluster.run("shell", {"cpu": 2}, pinned=True)
    elastic = cluster.run("elastic", ty.Replicas((1, 4)), adaptive=True)
    cluster.configure({"default": {setting: {"CPU": 1}}})
    cluster.pass_time(10)
    assert (shell.held, elastic.amounts, elastic.endings) == (1, {"CPU": 4}, [])


@too_tight
def test_a_waiting_job_that_no_longer_fits_waits_and_holds_nobody_up(queues):
    cluster = FakeCluster(node("a", 4))
    first, large = cluster.run("first", {"cpu": 4}), cluster.run("large", {"cpu": 2})
    cluster.configure(queues)
    first.finish()
    cluster.restart()
    cluster.wait(1000)
    assert (large.held, large.refusal, cluster.run("small").held) == (0, "", 1)
    assert cluster.run("new", {"cpu": 2}).refusal
    cluster.configure()
    assert large.held == 1


@either_limit
def test_a_job_that_waits_for_nodes_is_not_refused_by_a_restart_under_a_lowered_limit(setting):
    cluster = FakeCluster(node("a", 1))
    large = cluster.run("large", {"cpu": 2}, node_wait_timeout=100)
    cluster.configure({"default": {setting: {"CPU": 1}}})
    cluster.restart()
    assert not large.refusal


@too_tight
@pytest.mark.parametrize("is_known", [True, False], ids=["one request", "requests by trial"])
def test_a_submitted_job_that_no_longer_fits_outlives_a_restart_of_its_driver(queues, is_known):
    cluster = FakeCluster(replace(node("head", 4), head_id="ray-head"))
    spec, large = JobSpec("key", "name", Options(), trials=1), request({"cpu": 2})
    cluster.send(events.JobSubmitted(spec, Submission("", request=large if is_known else None)))

    def drive(shape):
        job = cluster.core.by_key["key"]
        if not job.needs_driver:
            cluster.send(events.JobConnected(replace(spec, driver=job.hosting.drivers)))
            demands = (events.Demand(shape, large, 1),)
            cluster.send(events.JobUpdated(job.number, 1, demands, pending=1, driver=job.hosting.drivers))
        return job

    job = drive(shape=0)
    cluster.configure(queues)
    cluster.send(events.DriverExited(job.number, 1, "was killed."))
    cluster.clean()
    cluster.restart()
    job = drive(shape=1)
    cluster.wait(REJOIN_SECONDS + 1)
    assert (job.outcome, [ask.refusal for ask in job.asks.values()], job.leases) == ("", [""], {})


def test_what_fitted_in_one_queue_is_judged_anew_in_another():
    cluster = FakeCluster(node("a", 4), queues={"small": {"limit": {"CPU": 1}}})
    sweep = cluster.run("sweep", {"cpu": 2})
    sweep.trials = 0
    sweep.update(returned=[sweep.leases[0].id])
    cluster.clean()
    sweep.trials, sweep.request = 1, request({"cpu": 1})
    cluster.send(events.JobUpdated(sweep.number, 100, (events.Demand(1, sweep.request, 1),)))
    cluster.send(events.JobSteered(sweep.number, Change(options={"queue": "small"})))
    cluster.send(events.JobUpdated(sweep.number, 101, (events.Demand(0, request({"cpu": 2}), 1),)))
    assert "is limited to 1 CPU" in sweep.refusal
