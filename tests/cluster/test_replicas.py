"""Gangs of replicas, with plain sockets where real ones would use torch."""

import json
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import optuna

import trialyard as ty
from support.cluster import wait_until
from support.urgent import history, urgent_work

VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def gather(value):
    """Rank 0 gets every rank's value, through the rendezvous address."""
    address, size = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), int(os.environ["WORLD_SIZE"])
    if os.environ["RANK"] == "0":
        with socket.create_server(address) as server:
            return [value, *(json.load(server.accept()[0].makefile()) for _ in range(size - 1))]
    while True:
        try:
            with socket.create_connection(address) as link:
                return link.sendall(json.dumps(value).encode())
        except ConnectionRefusedError:
            time.sleep(0.05)


def report_saving(metrics, step):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        ty.report(metrics, checkpoint=folder)


def saved_step():
    return int((ty.get_checkpoint() / "step").read_text()) if ty.get_checkpoint() else 0


def test_each_replica_gets_torchruns_variables_with_ranks_contiguous_per_node(cluster, either_path):
    def train(config):
        context = ty.get_context()
        own = {name: os.environ[name] for name in VARIABLES}
        return {
            "ranks": gather(own | {"node": context.node_name, "context": [context.rank, context.world_size]})
        }

    (trial,) = ty.run(train, resources=ty.Replicas(4), adaptive=True).trials
    ranks = sorted(trial.metrics["ranks"], key=lambda each: each["RANK"])
    assert [(each["RANK"], each["LOCAL_RANK"]) for each in ranks] == list(zip("0123", "0101", strict=True))
    assert {(each["WORLD_SIZE"], each["LOCAL_WORLD_SIZE"]) for each in ranks} == {("4", "2")}
    assert [each["context"] for each in ranks] == [[rank, 4] for rank in range(4)]
    assert ranks[0]["node"] == ranks[1]["node"] != ranks[2]["node"] == ranks[3]["node"]
    assert len(trial.history) == 1


def test_two_gangs_that_start_together_on_one_node_meet_on_distinct_ports(cluster, tmp_path):
    def train(config):
        (tmp_path / f"started-{config['gang']}").touch()
        while len(list(tmp_path.glob("started-*"))) < 2:
            time.sleep(0.05)
        return {"met": gather(config["gang"]), "port": os.environ["MASTER_PORT"]}

    resources = ty.Replicas(2, cpu=0.5, label_selector={"zone": "east"})
    first, second = ty.run(train, param_space={"gang": ty.grid_search([0, 1])}, resources=resources).trials
    assert (first.metrics["met"], second.metrics["met"]) == ([0, 0], [1, 1])
    assert first.metrics["port"] != second.metrics["port"]


def test_one_ranks_death_restarts_the_gang_from_rank_0s_checkpoint(cluster, tmp_path):
    def train(config):
        if saved_step():
            return {"steps": gather(saved_step())}
        if ty.get_context().rank == 1:
            wait_until(lambda: history(tmp_path / "gang"), "rank 0's checkpoint to be stored")
            os.kill(os.getpid(), signal.SIGKILL)
        report_saving({}, 7)
        time.sleep(600)

    results = ty.run(train, resources=ty.Replicas(2), max_failures=1, name="gang", storage_path=tmp_path)
    (trial,) = results.trials
    assert (trial.status, trial.failures, trial.metrics["steps"]) == ("completed", 1, [7, 7])


def test_with_no_retry_left_the_error_names_the_rank_that_failed(cluster):
    def train(config):
        if ty.get_context().rank == 1:
            raise ValueError("bad shard")
        time.sleep(600)

    (trial,) = ty.run(train, resources=ty.Replicas(2)).trials
    assert trial.status == "failed"
    assert trial.error.startswith("Rank 1: ") and trial.error.endswith("ValueError: bad shard")


def test_an_early_stop_of_rank_0_ends_ranks_that_would_wait_for_ever(cluster, either_path):
    def train(config):
        if ty.get_context().rank == 0:
            ty.report({"loss": config["loss"]})
        if config["loss"] > 1:
            time.sleep(600)

    results = ty.run(
        train,
        param_space={"loss": ty.grid_search([5, 0])},
        metric="loss",
        mode="min",
        resources=ty.Replicas(2),
        early_stopping=optuna.pruners.ThresholdPruner(upper=1),
    )
    assert [(trial.status, trial.failures) for trial in results.trials] == [("stopped", 0), ("completed", 0)]


def test_a_range_shrinks_for_urgent_work_and_grows_back_without_losing_a_step(cluster, tmp_path):
    def train(config):
        step, size = saved_step(), ty.get_context().world_size
        while not (size == 2 and (tmp_path / "may-end").exists()):
            step += 1
            report_saving({"step": step, "size": size}, step)
            time.sleep(0.1)
        return {"step": step + 1, "size": size}

    def has_run_on(size):
        return lambda: any(each["size"] == size for each in history(tmp_path / "elastic"))

    east = {"zone": "east"}
    with urgent_work(
        ty.Resources(label_selector=east), has_run_on(2), has_run_on(1), (tmp_path / "may-end").touch
    ):
        resources = ty.Replicas((1, 2), label_selector=east)
        (trial,) = ty.run(
            train, resources=resources, adaptive=True, name="elastic", storage_path=tmp_path
        ).trials
    assert [each["step"] for each in trial.history] == list(range(1, len(trial.history) + 1))
    assert (trial.status, trial.failures, trial.preemptions, trial.metrics["size"]) == ("completed", 0, 2, 2)
