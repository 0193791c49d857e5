"""A slot's processes are forks of the node's zygotes, and nothing but their speed tells."""

import multiprocessing
import os
import sys
import tempfile
import time

import psutil
import pytest

import trialyard as ty
from support.cluster import wait_until


def result_of(trainable, **env_vars):
    """On the head, whose launcher is also a driver of Ray."""
    (trial,) = ty.run(trainable, runtime_env={"env_vars": env_vars}, resources={"seat": 1}).trials
    assert trial.status == "completed", trial.error
    return trial.metrics


@pytest.fixture
def look():
    """A forked trial's view of the two processes of its slot."""

    def look(config):
        server = psutil.Process().parent()
        processes = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "ray::Worker")
        (worker,) = [each for each in processes if os.getpgid(each.pid) == os.getpgid(server.pid)]
        return {
            "worker": worker.pid,
            "server": server.pid,
            "group": os.getpgid(server.pid),
            "parents": [each.parent().cmdline()[-1] for each in (worker, server)],
            "zygotes": [worker.ppid(), server.ppid()],
            "niceness": [worker.nice(), server.nice()],
            "worker_has_numpy": any("numpy" in each.path for each in worker.memory_maps()),
            "has_ray": "ray" in sys.modules,
        }

    return look


def test_a_slot_starts_from_the_zygotes_and_ends_with_its_lease(cluster, look):
    seen = result_of(look)
    assert seen["parents"] == ["workers", "forks"]
    assert seen["group"] == seen["worker"], "Ray would not end the trial when its driver is killed"
    assert seen["niceness"][0] == seen["niceness"][1]
    assert not seen["worker_has_numpy"] and not seen["has_ray"]
    wait_until(lambda: not any(map(psutil.pid_exists, (seen["worker"], seen["server"]))), "both to be reaped")


def test_one_jobs_variables_and_keys_do_not_reach_the_next(cluster, either_path):
    def train(config):
        key = bytes(multiprocessing.current_process().authkey).hex()
        return {"secret": os.environ.get("SECRET"), "key": key, "path": sys.path}

    first, second = result_of(train, SECRET="first"), result_of(train)
    assert (first["secret"], second["secret"]) == ("first", None)
    assert first["key"] != second["key"]
    assert first["path"] == second["path"]


def test_variables_that_python_reads_as_it_starts_take_effect(cluster, either_path, tmp_path):
    def train(config):
        return {"random": sys.flags.hash_randomization, "zone": time.tzname[0], "tmp": tempfile.gettempdir()}

    assert result_of(train, PYTHONHASHSEED="0")["random"] == 0
    assert result_of(train, TZ="XYZ3")["zone"] == "XYZ"
    assert result_of(train, TMPDIR=str(tmp_path))["tmp"] == str(tmp_path)


def test_the_other_thread_variables_give_way_to_the_jobs_omp_num_threads(cluster, either_path):
    def train(config):
        return {"set": {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}}

    chosen = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "3"}
    assert result_of(train, **chosen)["set"] == chosen


@pytest.mark.slow
def test_an_own_module_that_rays_imports_hide_in_an_actor_gets_a_warning(cluster, drivers, tmp_path):
    (tmp_path / "tqdm.py").write_text("def tqdm(): ...")
    source = """
        import sys, tqdm, trialyard as ty

        ty.run(lambda config: {"file": tqdm.__file__}, resources={"cpu": 1, "extra_cpu": 1})
    """
    assert "Your module tqdm is not imported in this trial" in drivers.start(cluster.env, source).finish()


def test_what_a_trial_inherits_does_not_count_as_set_by_it(cluster, monkeypatch):
    """A sweep that it submitted would otherwise store its driver's secrets on the head."""

    def train(config):
        from trialyard.client.variables import set_by_script

        os.environ["OWN"] = "1"
        return {"has": "SECRET" in os.environ, "stored": sorted({"OWN", "SECRET"} & set_by_script().keys())}

    monkeypatch.setenv("SECRET", "exported")
    assert result_of(train) == {"has": True, "stored": ["OWN"], "training_iteration": 1}


def test_trials_run_while_the_zygotes_are_dead_and_the_node_starts_others(cluster, look):
    seen = result_of(look)
    assert seen["parents"] == ["workers", "forks"]
    for zygote in map(psutil.Process, seen["zygotes"]):
        zygote.kill()
        zygote.wait(30)
    assert set(result_of(look)["zygotes"]).isdisjoint(seen["zygotes"])
    wait_until(lambda: result_of(look)["parents"] == ["workers", "forks"], "new zygotes")
