"""Where Ray Data's work goes, given what Ray says of the lease, and whose it is shown as."""

import json
import sys
from types import SimpleNamespace

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from trialyard.engine import outside_work, ray_data, ray_private, spare
from trialyard.model.messages import Rules, Setup

DATA, BUNDLES = "ray.data._internal.operator", [{"CPU": 1}, {"CPU": 2, "GPU": 1}]


class Started:
    def __init__(self, **changed):
        self.changed = changed
        self.is_inside = isinstance(changed.get("scheduling_strategy"), PlacementGroupSchedulingStrategy)


@pytest.fixture
def trial(monkeypatch):
    """Makes a function that starts work as a trial's process would. `held` is what its own actors hold."""

    def begin(bundles=BUNDLES, held=0, world_size=1, env_runners=0, learners=0, pinned=()):
        setup = Setup(1, 0, world_size, bundles, env_runners, learners, Rules(), "", [], "")
        for name, value in spare.variable(setup).items():
            monkeypatch.setenv(name, value)
        group = SimpleNamespace(bundle_specs=bundles, id=SimpleNamespace(hex=lambda: "ab"))
        actors = [("trialyard", {"CPU_group_ab": 1}), ("train", {"CPU_group_ab": held}), ("x", {"CPU": 9})]
        actors += [("train", {"CPU_group_ab": 1, f"CPU_group_{index}_ab": 1}) for index in pinned]
        monkeypatch.setattr(ray.util, "get_placement_group", lambda name: group)
        monkeypatch.setattr(ray_private, "actors_of_this_job", lambda: actors)
        monkeypatch.setattr(ray_data._Placer, "_check_for_stall", lambda *_: None)
        placer = ray_data._Placer()
        return lambda module=DATA, actor=False, **options: placer.start(module, actor, options, Started)

    monkeypatch.delitem(sys.modules, "ray.rllib.algorithms", raising=False)
    return begin


@pytest.mark.parametrize(
    "layout", [{"bundles": BUNDLES[:1]}, {"world_size": 2}, {"env_runners": 1}, {"learners": 1}]
)
def test_bundles_of_replicas_env_runners_and_learners_are_not_spare(trial, layout, capsys):
    assert trial(**layout)().changed == {"scheduling_strategy": "DEFAULT"}
    assert not capsys.readouterr().err


def test_rllibs_bundles_are_not_spare_even_before_its_env_runners_have_started(trial, monkeypatch):
    start = trial()
    assert start().is_inside
    monkeypatch.setitem(sys.modules, "ray.rllib.algorithms", None)
    assert not start().is_inside


def test_what_the_spare_bundles_cannot_hold_runs_outside_with_one_warning(trial, capsys):
    start = trial(held=1)
    assert start(num_gpus=1, memory=10**12, scheduling_strategy="SPREAD").is_inside
    assert [start(num_cpus=2).is_inside for _ in range(2)] == [False, False]
    assert capsys.readouterr().err.count("needs 2 CPU") == 1
    assert not trial([{"CPU": 1}] * 3)(num_cpus=2).is_inside


def test_work_that_fits_only_the_sum_of_what_actors_leave_of_the_bundles_runs_outside(trial, capsys):
    start = trial([{"CPU": 1}, {"CPU": 2}, {"CPU": 2}], pinned=[1, 2])
    assert spare.room_left() == {1: spare.units({"CPU": 1}), 2: spare.units({"CPU": 1})}
    assert start().is_inside and not start(num_cpus=2).is_inside
    assert "needs 2 CPU" in capsys.readouterr().err


def test_tasks_share_the_cpus_of_a_pool_that_holds_them_all_until_it_ends(trial):
    start = trial()
    pool = [start(actor=True, num_cpus=1, num_gpus=0.5) for _ in range(3)]
    assert [each.is_inside for each in pool] == [True, True, False]
    assert start().is_inside and start().changed["num_cpus"] == 0
    assert not start(num_gpus=1).is_inside
    pool.clear()
    assert start(num_gpus=1).is_inside and "num_cpus" not in start().changed


@pytest.mark.parametrize(
    "work",
    [
        {"module": "train"},
        {"module": "train", "actor": True, "name": "mine", "lifetime": "detached"},
        {"num_cpus": 0},
        {"label_selector": {"zone": "east"}},
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)},
        {"scheduling_strategy": PlacementGroupSchedulingStrategy(None)},
    ],
)
def test_the_users_own_work_and_work_that_must_run_in_a_certain_place_is_left_alone(trial, work):
    assert trial()(**work).changed == {}


def test_notes_claim_no_more_than_a_node_has_in_use_and_lapse():
    def note(pid, lease):
        return json.dumps(["a", pid, lease, {"CPU": 10, "GPU": 5}])

    notes = outside_work.Notes()
    notes.add([note(1, 7), note(2, 7)], now=0)
    notes.add([note(2, 7)], now=1)
    notes.add([note(3, 8)], now=2)
    assert notes.shares({"a": {"CPU": 25}, "b": {"CPU": 5}}) == [("a", 7, {"CPU": 15}), ("a", 8, {"CPU": 10})]
    assert notes.shares({}) == []
    notes.add([], now=4.5)
    assert notes.shares({"a": {"CPU": 25}}) == [("a", 8, {"CPU": 10})]
