"""Ray Data inside trials, and the private names of Ray's that its placement leans on."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import trialyard as ty
from support.cluster import cli, job, wait_until
from trialyard import processes
from trialyard.engine import ray_private

pytestmark = pytest.mark.slow

WEST = {"label_selector": {"zone": "west"}}


@pytest.fixture(scope="module", autouse=True)
def _no_shared_actors_left(_shared_cluster):
    yield
    for actor in shared_actors().values():
        ray.kill(actor)


def shared_actors():
    return {each["name"]: ray.get_actor(**each) for each in ray.util.list_named_actors(all_namespaces=True)}


def in_lease(batch):
    return batch | {"group": [str(ray.get_runtime_context().get_placement_group_id())] * len(batch["id"])}


class InLease:
    def __call__(self, batch):
        return in_lease(batch)


def test_tasks_pools_and_shuffles_finish_in_spare_bundles_while_the_cluster_is_full(cluster, tmp_path, capfd):
    def train(config):
        import pandas as pd

        pd.DataFrame({"id": range(20), "key": [0, 1] * 10}).to_parquet(tmp_path / "rows.parquet")
        rows = ray.data.read_parquet(str(tmp_path / "rows.parquet")).map_batches(in_lease).materialize()
        # Each pool holds the only spare CPU, which the tasks that feed it need too.
        pool = ray.data.ActorPoolStrategy(size=1)
        pooled = [ray.data.range(4).map_batches(InLease, compute=pool).take_all() for _ in range(2)]
        # This one is executed by an actor of Ray Data's, and not by the trial's process.
        (shard,) = ray.data.range(4).map_batches(in_lease).streaming_split(1)
        seen = [*rows.take_all(), *pooled[0], *pooled[1], *shard.iter_rows()]
        return {
            "in_lease": [row["group"] == ray.get_runtime_context().get_placement_group_id() for row in seen],
            "sorted": [row["id"] for row in rows.repartition(2).random_shuffle().sort("id").take_all()],
            "sums": sorted(
                row["sum(id)"] for row in rows.groupby("key", num_partitions=2).sum("id").take_all()
            ),
        }

    with ty.reserve({"cpu": 2} | WEST):
        (trial,) = ty.run(train, resources=ty.Resources(cpu=1, extra_cpu=1)).trials
    assert trial.status == "completed", trial.error
    assert trial.metrics["in_lease"] == [True] * 32
    assert (trial.metrics["sorted"], trial.metrics["sums"]) == (list(range(20)), [90, 100])
    printed = capfd.readouterr()
    assert "outside the trial's lease" not in printed.err and "tqdm_magic_token" not in printed.out
    # Ray Data's log of its progress gives the CPUs that it plans with.
    assert set(re.findall(r"resources: \S+/(\S+) CPU", printed.out)) == {"1"}


def test_work_without_room_runs_outside_as_the_jobs_and_shared_actors_outlive_it(cluster, tmp_path, capfd):
    release = tmp_path / "release"

    def hold(batch):
        while not release.exists():
            time.sleep(0.05)
        return in_lease(batch)

    def train(config):
        # The trial's own actor holds its only spare bundle.
        holder = ray.remote(num_cpus=1)(InLease).remote()
        ray.get(holder.__ray_ready__.remote())
        (row,) = ray.data.range(1).map_batches(hold, num_cpus=1).take_all()
        from ray.train.v2._internal.state.state_actor import get_or_create_state_actor

        ray.get(get_or_create_state_actor().__ray_ready__.remote())
        return {"group": row["group"]}

    said = []

    def log():
        said.append(capfd.readouterr().err)
        return "".join(said)

    resources = ty.Resources(cpu=1, extra_cpu=1)
    with ThreadPoolExecutor() as threads:
        try:
            with ty.reserve({"cpu": 2} | WEST):
                run = threads.submit(ty.run, train, resources=resources, name="reader")
                wait_until(lambda: "leases leave that on no node" in log(), "the warning of the wait")
            assert "spare bundles have no room" in log() and "extra_cpu" in log()

            wait_until(lambda: job(cluster, "reader")["outside"] == {"CPU": 1}, "the job's outside use")
            (row,) = [line for line in cli(cluster.env, "status").stdout.splitlines() if " running " in line]
            assert "reader" in row and " attached  1 CPU " in row

            late = threads.submit(ty.run, lambda c: {}, resources={"cpu": 2} | WEST, name="late")
            wait_until(
                lambda: (
                    "Ray Data tasks of reader" in ((job(cluster, "late") or {}).get("waiting_reason") or "")
                ),
                "the other job's reason",
            )
        finally:
            release.touch()
        assert run.result().trials[0].metrics["group"] == "None"
        assert late.result().trials[0].status == "completed"
    wait_until(lambda: not job(cluster, "reader")["outside"], "the outside use to end")

    actors = shared_actors()
    assert {"AutoscalingCoordinator", "datasets_stats_actor", "train_v2_state_actor"} <= set(actors)
    for actor in actors.values():
        pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
        assert processes.mark_of(pid).lease == 0


def test_our_wrapper_sees_each_task_and_actor_and_can_replace_its_options(cluster, monkeypatch):
    for kind in (ray.remote_function.RemoteFunction, ray.actor.ActorClass):
        monkeypatch.setattr(kind, "_remote", kind._remote)
    seen = []

    def with_a_seat(module, is_actor, options, start):
        seen.append((module, is_actor, options["num_cpus"]))
        return start(resources={"seat": 1})

    @ray.remote(num_cpus=0.5)
    def held():
        main = ray_private.held_by_this_worker()
        # The thread goes on into the time between tasks.
        threading.Thread(target=note_when_idle, daemon=True).start()
        return main

    def note_when_idle():
        while ray_private.held_by_this_worker():
            time.sleep(0.01)
        ray_private.store_in_head("idle", b"", "test")

    ray_private.around_remote_calls(with_a_seat)
    assert ray.get(held.remote()) == {"CPU": 0.5, "seat": 1}
    assert wait_until(lambda: ray_private.take_keys_from_head("test"), "an idle worker") == ["idle"]
    assert ray_private.keys_in_head("test") == []

    @ray.remote(num_cpus=0.25)
    class Holder:
        """A local class is pickled whole. A plain Ray worker could not import it from the tests."""

    actor = Holder.remote()
    try:
        ray.get(actor.__ray_ready__.remote())
        assert (__name__, {"CPU": 0.25, "seat": 1}) in ray_private.actors_of_this_job()
    finally:
        ray.kill(actor)
    assert seen == [(__name__, False, 0.5), (__name__, True, 0.25)]
