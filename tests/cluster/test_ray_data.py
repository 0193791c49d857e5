"""Ray Data inside trials. Between them, these use each private name of Ray's that its placement leans on."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import trialyard as ty
from support.cluster import cli, job, wait_until
from trialyard import processes

pytestmark = pytest.mark.slow

WEST = {"label_selector": {"zone": "west"}}


@pytest.fixture(autouse=True)
def _no_shared_actors_left(cluster):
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
            assert "reader" in row and row.endswith("1 CPU")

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
        pid = ray.get(actor.__ray_call__.remote(lambda _: __import__("os").getpid()))
        assert processes.mark_of(pid).lease == 0
