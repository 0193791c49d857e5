import os
import runpy
from pathlib import Path

import pytest
import ray

import trialyard as ty

EXAMPLES = Path(__file__).parents[2] / "examples"


def where(config):
    threads, devices = os.environ["OMP_NUM_THREADS"], os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return {"node": ty.get_context().node_name, "threads": threads, "devices": devices}


class Probe:
    def __init__(self, word=""):
        self.word = word

    def describe(self):
        held = ray.get_runtime_context().get_assigned_resources()
        return where({}) | {"word": self.word, "rank": ty.get_context().rank, "held": held}


def test_one_job_holds_several_shapes_and_each_runs_where_it_was_granted(cluster, either_path):
    shapes = [
        {"cpu": 2, "label_selector": {"zone": "east"}},
        {"a100": 1},
        {"GPU": 2},
        {"cpu": 3},
        {"a1OO": 1},
        {"gpu": 1.5},
    ]
    results = ty.run(where, param_space={"i": ty.grid_search(range(7))}, resources=lambda c: shapes[c["i"]])
    seen = [(t.metrics["node"], t.metrics["threads"], t.metrics["devices"]) for t in results.trials[:3]]
    assert seen == [("head", "2", ""), ("worker", "1", ""), ("worker", "1", "0,1")]
    for trial, cause in zip(results.trials[3:], ["largest", "a100", "fraction", "IndexError"], strict=True):
        assert trial.status == "failed" and cause in trial.error


def test_fractions_share_a_device_only_where_they_fit(cluster, tmp_path):
    def train(config):
        import time

        (tmp_path / f"in-{config['gpu']}").touch()
        while len(list(tmp_path.glob("in-*"))) < 3:
            time.sleep(0.05)
        return where(config)

    space = {"gpu": ty.grid_search([0.7, 0.6, 0.4]), "cpu": 0.5}
    large, middle, small = (t.metrics["devices"] for t in ty.run(train, param_space=space, resources=dict))
    assert middle == small != large


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"resources": {"cpu": 3}}, ty.InfeasibleError, "largest"),
        ({"resources": {"a1OO": 1}}, ty.InfeasibleError, "a100"),
        ({"resources": {"extra-gpu": 1}}, ty.TrialyardError, "extra_gpu"),
        ({"resources": ty.Bundles([{"CPU": 1}] * 3, "STRICT_SPREAD")}, ty.InfeasibleError, "STRICT_SPREAD"),
        ({"resources": ty.Learners((1, 2))}, ty.InvalidRequestError, "adaptive"),
        ({"options": {"queue": "haevy"}}, ty.InvalidRequestError, "heavy"),
        ({"options": {"queue": "capped", "priority": 6}}, ty.InvalidRequestError, "5"),
    ],
)
def test_what_can_never_run_is_refused_and_leaves_its_name_free(cluster, arguments, error, words):
    with pytest.raises(error, match=words):
        ty.validate(**arguments)
    with pytest.raises(error, match=words):
        ty.run(where, name="refused", storage_path="out", **arguments)
    assert not Path("out/refused").exists()


def test_validate_resolves_options_and_books_nothing(cluster):
    plan = ty.validate({"gpu": 0.5, "cpu": 0.25}, options={"priority": 3})
    assert plan.options == {"queue": "default", "priority": 3, "grace_period": 30, "node_wait_timeout": 0}
    assert (plan.max_concurrent, plan.nodes) == (4, ["worker"])
    with ty.reserve({"gpu": 2}):
        assert ty.validate({"gpu": 1}).nodes is None


def test_trials_with_children_take_turns_and_never_deadlock(cluster):
    def train(config):
        task = ray.remote(lambda: os.getpid())
        return {"children": len(ray.get([task.remote() for _ in range(4)]))}

    results = ty.run(train, num_samples=2, resources=ty.Resources(cpu=1, extra_cpu=2))
    assert [t.metrics["children"] for t in results.trials] == [4, 4]


def test_a_task_with_no_room_fails_at_once_and_names_extra_cpu(cluster):
    (trial,) = ty.run(lambda c: ray.get(ray.remote(lambda: 1).remote())).trials
    assert trial.status == "failed" and "extra_cpu" in trial.error


def test_the_learners_example_learns_with_each_actor_in_its_own_bundle(cluster):
    example = runpy.run_path(str(EXAMPLES / "learners.py"))
    layout = ty.Learners(2, gpus_per_learner=1, num_env_runners=2)
    results = ty.run(example["train"], param_space={"lr": 5}, resources=layout)
    (trial,) = results.trials
    assert trial.history[0]["reward"] < 0.5 and trial.metrics["reward"] > 0.8
    assert trial.metrics["learners"] == ["worker", "worker"]
    assert "head" in trial.metrics["env_runners"]


def test_each_learner_holds_its_whole_bundle(cluster):
    def train(config):
        learners = ty.start_learners(Probe, "hello")
        return {
            "seen": ray.get([each.describe.remote() for each in learners]),
            "runners": ty.start_env_runners(Probe),
        }

    (trial,) = ty.run(train, resources=ty.Learners(2, gpus_per_learner=1)).trials
    seen = trial.metrics["seen"]
    assert [(each["rank"], each["word"], each["held"]) for each in seen] == [
        (r, "hello", {"GPU": 1}) for r in (0, 1)
    ]
    assert sorted(each["devices"] for each in seen) == ["0", "1"]
    assert trial.metrics["runners"] == []


def test_a_trial_that_stops_while_its_actors_start_leaks_nothing(cluster):
    def train(config):
        ty.start_learners(Probe)
        ty.report({})

    (trial,) = ty.run(train, resources=ty.Learners(3), stop={"training_iteration": 1}).trials
    assert trial.status == "stopped"
    assert ty.available_resources() == ty.cluster_resources()


def test_reserve_starts_plain_actors_and_ends_them(cluster):
    with ty.reserve(ty.Bundles([{"CPU": 1}, {"CPU": 1, "a100": 2}], "STRICT_SPREAD")) as lease:
        first, second = lease.start(Probe), lease.start(Probe, "word", bundle=1)
        assert ray.get(first.describe.remote())["node"] == "head"
        assert ray.get(second.describe.remote())["held"] == {"CPU": 1, "a100": 2}
        assert "a100" not in ty.available_resources()
        with pytest.raises(ty.InvalidRequestError, match="holds bundle 1"):
            lease.start(Probe, bundle=1)
    assert ty.available_resources() == ty.cluster_resources()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(first.describe.remote())
