"""A bound stops real trials, and a resume carries a sweep on that had ended."""

import time

import pytest
import ray

import trialyard as ty
from support.cluster import wait_until
from trialyard.client import connection


def bounded(folder, wait, ranks=1, **given):
    """The second trial fails once every rank of the first is in `wait`."""

    def train(config):
        rank = ty.get_context().rank
        if config["n"]:
            while len(list(folder.glob("waiting-*"))) < ranks:
                time.sleep(0.02)
            raise ValueError("a bug")
        try:
            wait(lambda: (folder / f"waiting-{rank}").touch())
        finally:
            (folder / f"unwound-{rank}").touch()

    results = ty.run(
        train,
        param_space={"n": ty.grid_search(range(4))},
        max_failed_trials=1,
        max_concurrent_trials=2,
        options={"grace_period": 1000},
        name="bounded",
        verbose=0,
        **given,
    )
    assert [each.status for each in results] == ["stopped", "failed"]
    assert len(list(folder.glob("unwound-*"))) == ranks
    return results


def test_a_failure_ends_the_sweep_and_mended_code_retries_it_and_runs_the_rest(cluster, tmp_path, capfd):
    def sleep(announce):
        announce()
        time.sleep(1000)

    path = bounded(tmp_path, sleep, 2, resources=ty.Replicas(2, cpu=0.5)).path
    assert "max_failed_trials=1" in capfd.readouterr().err
    client = connection.current().client
    wait_until(lambda: any("max_failed_trials=1" in job.reason for job in client.status().jobs), "the reason")

    with pytest.raises(ty.InvalidRequestError):
        ty.resume(path, "not a trainable", retry_failed=True)
    assert [each.status for each in ty.resume(path)] == ["stopped", "failed"]
    results = ty.resume(path, lambda config: {"n": config["n"]}, retry_failed=True, add_samples=1)
    assert [each.metrics.get("n") for each in results] == [None, 1, 2, 3, 0, 1, 2, 3]


def test_points_run_first_with_any_value_and_samples_are_added_after_them(cluster):
    results = ty.run(
        lambda config: {"y": config["f"](config["x"])},
        param_space={"x": ty.uniform(0, 1), "f": abs},
        points_to_evaluate=[{"x": -2}, {"x": 3, "f": lambda x: x * x}],
    )
    first, second, drawn = (each.metrics["y"] for each in ty.resume(results.path, add_samples=1))
    assert (first, second, 0 <= drawn <= 1) == (2, 9, True)


@pytest.mark.slow
def test_a_trial_in_an_actor_unwinds_while_it_waits_for_ray(cluster, tmp_path, monkeypatch):
    def wait_for_ray(announce):
        ray.get(ray.remote(num_cpus=0)(lambda: (announce(), time.sleep(1000))).remote())

    monkeypatch.setattr("trialyard.executor.experiment._MAY_FORK", False)
    bounded(tmp_path, wait_for_ray)
