"""A trainer's lease on a real cluster, without Ray Train, which takes seconds to start."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import trialyard as ty
from support.cluster import job, wait_until
from trialyard.client import connection
from trialyard.executor import train_in_trial
from trialyard.executor.train_lease import OwnLease
from trialyard.model.job_updates import Change
from trialyard.model.options import Options
from trialyard.model.resources import layout_of
from trialyard.model.slots import Order
from trialyard.model.specs import JobSpec
from trialyard.model.training import Standing
from trialyard.rpc import manager_pb2 as pb
from trialyard.trial.session import Session


@contextmanager
def lease_of(resources, adaptive, **options):
    cluster = connection.current()
    spec = JobSpec(uuid.uuid4().hex, "trainer", Options(**options), adaptive, driver_node=cluster.attach())
    lease = OwnLease(cluster.client, spec, layout_of(resources).request)
    try:
        yield lease
    finally:
        lease.finish("finished")


@contextmanager
def paused(lease):
    """The manager waits for the job to confirm each command, so they are given on another thread."""
    steer(lease, Change(paused=True))
    yield
    steer(lease, Change(paused=False))


def steer(lease, change):
    with ThreadPoolExecutor(1) as pool:
        steering = pool.submit(connection.current().client.steer, lease.job.id, change)
        wait_until(lambda: lease.job.follow() or steering.done(), "the job to confirm the command")
        steering.result()


def test_workers_that_outstay_the_grace_period_lose_their_lease_which_explains_their_failure(cluster):
    with lease_of(ty.Replicas(2, cpu=2), adaptive=True, grace_period=0) as lease:
        first = lease.room()
        with ty.reserve({"cpu": 1}, options={"priority": 1}):
            assert lease.explains_failure(raised=False)
        second = lease.room()
        assert second.placement_group.id != first.placement_group.id
        assert (second.bundles, lease.standing()) == ([0, 1], Standing())


def test_workers_that_fail_by_themselves_start_again_in_the_same_lease(cluster):
    with lease_of(ty.Replicas(1), adaptive=False) as lease:
        first = lease.room()
        assert not lease.explains_failure(raised=True)
        assert lease.room().placement_group.id == first.placement_group.id


@pytest.mark.parametrize("adaptive", [True, False])
def test_a_pause_asks_only_the_workers_of_an_adaptive_trainer_to_leave(cluster, adaptive):
    with lease_of(ty.Replicas(1), adaptive) as lease:
        lease.room()
        with paused(lease):
            wait_until(lambda: lease.job.follow() or lease.job.order >= Order.RETURN, "the recall")
            assert bool(lease.standing().give_way_by) == adaptive
            assert job(cluster, "trainer")["state"] == "paused"


def test_a_range_of_workers_shrinks_for_a_higher_priority(cluster):
    with lease_of(ty.Replicas((1, 8)), adaptive=True) as lease:
        assert len(lease.room().bundles) == 4
        with lease_of(ty.Replicas(1), adaptive=False, priority=1) as urgent:
            wait_until(lambda: lease.standing().give_way_by, "the request to give way")
            assert (len(lease.room().bundles), len(urgent.room().bundles)) == (3, 1)


def test_a_cancel_ends_the_trainer(cluster):
    with lease_of(ty.Replicas(1), adaptive=False) as lease:
        lease.room()
        connection.current().client.cancel(lease.job.id)
        with pytest.raises(ty.TrialyardError, match=r"\(trainer\) was cancelled"):
            wait_until(lambda: lease.standing() and False, "the cancel to arrive")


def test_commands_that_need_a_sweep_say_that_the_job_is_a_trainer(cluster):
    with lease_of(ty.Replicas(1), adaptive=False) as lease:
        lease.room()
        client = connection.current().client
        with pytest.raises(ty.InvalidRequestError, match="since it is a trainer of Ray Train"):
            client.steer(lease.job.id, Change(add_samples=1))
        with pytest.raises(ty.TrialyardError, match="under its RunConfig's storage_path"):
            list(client.read_log(pb.LogRequest(job=lease.job.id)))


def ask_for_room(config):
    """What `fit` does in a trial, as far as the point at which the workers would start."""
    session, request = Session.current, layout_of(ty.Bundles([config["worker"]] * 2)).request
    with train_in_trial.client_of(session.setup) as client:
        parent = train_in_trial.job_of(client, session.setup)
        source = train_in_trial.TrialRoom(client, session, parent, "inner", request, reads_data=False)
        try:
            room = source.room()
        finally:
            source.finish("finished")
    return {"bundles": room.bundles, "holds_cpu": "CPU" in room.resources}


@pytest.mark.slow
def test_the_workers_of_a_trials_trainer_go_into_its_spare_bundle(cluster):
    resources = ty.Resources(extra_cpu=2)
    (trial,) = ty.run(
        ask_for_room, param_space={"worker": {"CPU": 1}}, resources=resources, name="spare"
    ).trials
    assert (trial.metrics["bundles"], trial.metrics["holds_cpu"]) == ([1, 1], True)
    assert not job(cluster, f"inner@{job(cluster, 'spare')['id']}")


class Idle:
    pass


def ask_beside_an_actor(config):
    import ray

    from trialyard.engine import ray_private

    actor = ray.remote(num_cpus=1)(Idle).remote()
    ray.get(actor.__ray_ready__.remote())
    # Ray has chosen the actor's bundle, and must tell which.
    shares = {name for _, held in ray_private.actors_of_this_job() for name in held}
    group = ray.util.get_current_placement_group().id.hex()
    return ask_for_room(config) | {"knows_bundle": f"CPU_group_1_{group}" in shares}


@pytest.mark.slow
def test_workers_get_a_lease_if_the_trials_actors_leave_too_little_of_its_spare_bundle(cluster, monkeypatch):
    monkeypatch.setattr("trialyard.executor.experiment._MAY_FORK", False)
    resources = ty.Resources(cpu=0.5, extra_cpu=1.5)
    (trial,) = ty.run(
        ask_beside_an_actor, param_space={"worker": {"CPU": 0.5}}, resources=resources, name="crowded"
    ).trials
    assert (trial.metrics["bundles"], trial.metrics["knows_bundle"]) == ([0, 1], True)
    assert job(cluster, f"inner@{job(cluster, 'crowded')['id']}")["state"] == "finished"


@pytest.mark.slow
def test_trials_that_hold_what_their_trainers_need_do_not_hang(cluster, capfd):
    """The queue has room for 3 CPUs, of which each trial takes 2."""
    space = {"worker": ty.grid_search([{"CPU": 1}, {"CPU": 1, "GPU": 1}])}
    shared, refused = ty.run(
        ask_for_room, param_space=space, resources={"cpu": 2}, options={"queue": "capped"}, max_failures=0
    ).trials
    assert (shared.metrics["bundles"], shared.metrics["holds_cpu"]) == ([0, 0], False)
    assert "its workers share the trial's own bundle" in capfd.readouterr().err
    assert refused.status == "failed" and "max_concurrent_trials" in refused.error
