"""The ledger and the processes agree on devices, on real Ray with declared GPUs."""

import json
import os
import random
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import ray

import trialyard as ty
from support.cluster import wait_until
from trialyard.manager.store import Store
from trialyard.model.quantities import STEP

pytestmark = pytest.mark.slow

GPUS = 4
SWEEP = """
import json, os, sys, time, ray, trialyard as ty

def note(bundle):
    lease = os.environ["TRIALYARD_MARK"].split("/")[0]
    seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    own = [seen[int(os.environ["LOCAL_RANK"])]] if "LOCAL_RANK" in os.environ else seen
    with open(f"{FOLDER}/{lease}-{bundle}.draft", "w") as file:
        json.dump(own, file)
    os.rename(file.name, f"{FOLDER}/{lease}-{bundle}.seen")

class Learner:
    def note(self):
        note(1 + ty.get_context().rank)

def train(config):
    if KIND == "learners":
        ray.get([each.note.remote() for each in ty.start_learners(Learner)])
    elif KIND == "extra":
        ray.get(ray.remote(note).options(num_cpus=0, num_gpus=AMOUNT).remote(1))
    else:
        note(ty.get_context().rank)
    while not os.path.exists(END):
        time.sleep(0.1)

forms = {
    "trial": lambda: ty.Resources(0.1, AMOUNT),
    "extra": lambda: ty.Resources(0.1, extra_gpu=AMOUNT),
    "replicas": lambda: ty.Replicas(2, 0.1, min(AMOUNT, 1)),
    "learners": lambda: ty.Learners(2, gpus_per_learner=min(AMOUNT, 1), main_cpus=0.1),
}
(trial,) = ty.run(train, resources=forms[KIND](), verbose=0)
sys.exit(trial.error)
"""


def seer():
    """A class at the top of this module would be pickled by name, which a plain Ray worker cannot import."""

    class Seer:
        def devices(self):
            return os.environ["CUDA_VISIBLE_DEVICES"].split(","), list(map(str, ray.get_gpu_ids()))

    return Seer


@pytest.fixture(scope="module")
def _node():
    with ty.LocalCluster([{"num_cpus": 8, "num_gpus": GPUS}]) as cluster:
        yield cluster


@pytest.fixture
def node(_node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield _node
    wait_until(lambda: ty.available_resources() == ty.cluster_resources(), "everything to be free again")


def ledger(cluster):
    """By lease and bundle, the devices and the units of each, as the manager has stored them."""
    with closing(Store(cluster._nodes._home.manager_store)) as store, closing(store.reader()) as db:
        leases = [
            json.loads(text) for (text,) in db.execute("SELECT record FROM records WHERE kind = 'lease'")
        ]
    return {
        (lease["id"], bundle): (list(map(str, devices)), min(STEP, lease["gpu_amounts"][bundle]))
        for lease in leases
        for bundle, (_, devices) in enumerate(lease["pieces"])
        if devices and not lease["ending"]
    }


class Mix:
    """Holders of GPUs that come and go. Only what fits now is asked for, so nothing waits."""

    def __init__(self, cluster, drivers, folder, seed):
        self.cluster, self.drivers, self.folder, self.random = cluster, drivers, folder, random.Random(seed)
        self.holders, self.reserved, self.plain, self.count = [], {}, {}, 0

    def add(self, kind):
        amount, stack = self.random.choice([0.25, 0.5, 0.5, 0.75, 1, 1, 2]), ExitStack()
        is_gang = kind in ("replicas", "learners")
        if not ty.validate(
            ty.Replicas(2, 0.1, min(amount, 1)) if is_gang else {"cpu": 0.1, "gpu": amount}
        ).nodes:
            return
        before, self.count = set(ledger(self.cluster)), self.count + 1
        self.holders.append(stack)
        if kind == "plain":
            actor = ray.remote(seer()).options(num_cpus=0, num_gpus=amount).remote()
            self.plain[actor] = ray.get(actor.devices.remote())[0], min(STEP, amount * STEP)
            stack.callback(lambda: (ray.kill(actor), self.plain.pop(actor), self.await_outside()))
            return self.await_outside()
        if kind == "reservation":
            actor = stack.enter_context(ty.reserve({"cpu": 0.1, "gpu": amount})).start(seer())
            (key,) = set(ledger(self.cluster)) - before
            self.reserved[key], by_ray = ray.get(actor.devices.remote())
            assert by_ray == self.reserved[key]
            return
        end = self.folder / f"{self.count}.end"
        settings = f"KIND, AMOUNT, FOLDER, END = {kind!r}, {amount}, {str(self.folder)!r}, {str(end)!r}"
        driver = self.drivers.start(self.cluster.env, settings + SWEEP)
        stack.callback(lambda: (end.touch(), driver.finish()))
        wait_until(lambda: set(ledger(self.cluster)) - before or driver.poll(), "its lease")

    def await_outside(self):
        held = sum(len(ids) * units for ids, units in self.plain.values()) / STEP
        wait_until(
            lambda: ty.nodes()[0]["outside"].get("GPU", 0) == held, "the manager to count plain actors"
        )

    def check(self):
        booked = ledger(self.cluster)
        files = {key: self.folder / f"{key[0]}-{key[1]}.seen" for key in booked.keys() - self.reserved.keys()}
        wait_until(lambda: all(map(Path.exists, files.values())), "every process to say what it sees")
        seen = self.reserved | {key: json.loads(file.read_text()) for key, file in files.items()}
        assert {key: seen[key] for key in booked} == {key: ids for key, (ids, _) in booked.items()}
        load = Counter()
        for ids, units in (*booked.values(), *self.plain.values()):
            load.update(dict.fromkeys(ids, units))
        assert max(load.values(), default=0) <= STEP
        ranks = [(lease, *ids) for (lease, _), (ids, _) in booked.items()]
        assert len(set(ranks)) == len(ranks)
        return len(booked)


@pytest.mark.parametrize("seed", range(3))
def test_in_random_mixes_every_process_sees_the_devices_that_the_ledger_has_for_it(
    node, drivers, tmp_path, seed
):
    mix, checked = Mix(node, drivers, tmp_path, seed), 0
    kinds = ["trial", "extra", "replicas", "learners", "reservation", "plain"] * 2
    mix.random.shuffle(kinds)
    try:
        for step, kind in enumerate(kinds):
            mix.add(kind)
            if step % 2:  # Two at a time, so that they race to Ray.
                checked += mix.check()
                mix.holders.pop(mix.random.randrange(len(mix.holders))).close()
    finally:
        for holder in mix.holders:
            holder.close()
    assert checked >= 10


def test_tasks_divide_a_spare_bundle_and_a_worker_that_is_reused_lets_its_device_go(node):
    def train(config):
        @ray.remote(num_cpus=0, num_gpus=1, max_calls=0)
        def see(mark):
            Path(mark).touch()
            wait_until(lambda: len(list(Path(mark).parent.iterdir())) >= 2, "the other task")
            return os.environ["CUDA_VISIBLE_DEVICES"]

        (folder := ty.get_context().trial_dir).mkdir(exist_ok=True)
        first, later = (
            ray.get([see.remote(str(folder / name)) for name in names]) for names in ("ab", "cdef")
        )
        return {
            "own": os.environ["CUDA_VISIBLE_DEVICES"],
            "first": sorted(first),
            "later": sorted(set(later)),
        }

    with ty.reserve({"gpu": 0.5}):
        (trial,) = ty.run(train, resources=ty.Resources(gpu=1, extra_gpu=2))
    assert (trial.metrics["own"], trial.metrics["first"]) == ("1", ["2", "3"]), trial.error
    assert set(trial.metrics["later"]) <= {"2", "3"}


def test_a_plain_task_waits_while_what_is_free_is_split_over_devices(node):
    with ty.reserve(ty.Replicas(GPUS, 0.1, 0.5)):
        seen = ray.remote(lambda: ray.get_gpu_ids()).options(num_gpus=1).remote()
        wait_until(lambda: ty.nodes()[0]["outside"].get("GPU"), "Ray to admit the task")
        assert not ray.wait([seen], timeout=2)[0]
    assert ray.get(seen, timeout=90) == [0]


def test_a_worker_whose_python_lacks_trialyard_gets_its_devices_too(node, tmp_path):
    (tmp_path / "hidden" / "trialyard").mkdir(parents=True)
    (tmp_path / "hidden" / "trialyard" / "__init__.py").write_text("raise ImportError('not installed')")
    environment = {
        "py_executable": f"{sys.executable} -B",
        "env_vars": {"PYTHONPATH": str(tmp_path / "hidden")},
    }
    with ty.reserve({"gpu": 1}):
        see = ray.remote(lambda: ray.get_gpu_ids()).options(num_gpus=1, runtime_env=environment)
        assert ray.get(see.remote(), timeout=90) == [1]


def test_replicas_that_must_share_a_device_are_told_and_local_rank_still_names_theirs(node, capfd):
    def train(config):
        seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert seen[int(os.environ["LOCAL_RANK"])] == str(ty.get_context().rank // 2) and seen == list("012")

    assert ty.run(train, resources=ty.Replicas(GPUS + 1, 0.1, 0.5)).trials[0].error is None
    assert "NCCL refuses two ranks on one device" in capfd.readouterr().err
