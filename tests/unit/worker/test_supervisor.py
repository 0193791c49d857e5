"""A slot's real supervisor, fork server and trial processes, with the test as their driver and no Ray."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import trialyard as ty
from support.cluster import wait_until
from trialyard.model import messages as m
from trialyard.model.messages import Outcome
from trialyard.worker import loading
from trialyard.worker.pieces import pieces_of


def metrics(reports):
    return [json.loads(each.metrics) for each in reports]


def test_each_way_of_failing_has_its_own_error_and_the_slot_goes_on(open_slot):
    def train(config):
        ty.report({"began": 1})
        ways = [
            lambda: 1 / 0,
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            lambda: os._exit(3),
            signal.pause,
            dict,
        ]
        return ways[config["n"]]()

    slot = open_slot(train, timeout=2)
    raised, killed, exited, hung, fine = (slot.run(n)[0] for n in range(5))
    assert (
        "in train" in raised.error
        and "ZeroDivisionError" in raised.error
        and "trialyard/" not in raised.error
    )
    assert ("memory" in killed.error, "status 3" in exited.error) == (True, True)
    assert "trial_timeout is 2 s" in hung.error
    assert [each.outcome for each in (raised, killed, exited, hung, fine)] == ["failed"] * 4 + ["completed"]


def test_a_stop_condition_ends_the_trial_at_that_report(open_slot):
    def train(config):
        for step in range(10**9):
            ty.report({"eval": {"accuracy": step * config["n"] / 2}})

    slot = open_slot(train, stop={"eval/accuracy": 1, "training_iteration": 5})
    assert [(end.outcome, len(reports)) for end, reports in map(slot.run, (1, 0))] == [
        ("stopped", 3),
        ("stopped", 5),
    ]


def test_metrics_may_be_numpy_or_nested_and_have_names_of_any_length(open_slot):
    given = {"m": np.float32(0.5), "n": {"k": np.arange(2)}, "x" * 500: 1}
    _, reports = open_slot(lambda config: given, metric="m").run()
    assert metrics(reports) == [{"m": 0.5, "n": {"k": [0, 1]}, "x" * 500: 1, "training_iteration": 1}]
    assert reports[0].score == 0.5


@pytest.mark.parametrize("reuse", [False, True])
def test_process_wide_state_is_seen_only_with_reuse(open_slot, reuse):
    def train(config):
        seen, sys.left_behind = hasattr(sys, "left_behind"), "yes"
        return {"seen": seen}

    slot = open_slot(train, reuse=reuse)
    assert [metrics(slot.run(n)[1])[0]["seen"] for n in range(2)] == [False, reuse]


def test_a_request_to_give_way_that_comes_with_the_checkpoint_and_the_task_is_not_missed(open_slot, tmp_path):
    def train(config):
        ty.report({"asked": ty.should_checkpoint()}, checkpoint=ty.get_checkpoint())
        ty.report({"went on": True})

    (tmp_path / "saved").mkdir()
    pieces = list(pieces_of(0, tmp_path / "saved"))
    ended, reports = open_slot(train).run(before=pieces, after=[m.GiveWay(0, 1)], checkpoint="saved")
    assert (ended.outcome, len(reports)) == (Outcome.PAUSED, 1)


def test_a_checkpoint_keeps_its_dangling_links_and_never_follows_them_later(open_slot, tmp_path):
    def train(config):
        if saved := ty.get_checkpoint():
            return {"link": os.readlink(saved / "latest"), "copy": (saved / "模型").read_text()}
        (folder := Path("state")).mkdir()
        Path("weights").write_text("7")
        (folder / "模型").symlink_to("../weights")
        (folder / "latest").symlink_to(tmp_path / "not yet")
        (folder / "loop").symlink_to("loop")
        (folder / "here").symlink_to(".")
        ty.report({}, checkpoint=folder)

    slot = open_slot(train)
    ended, (report,) = slot.run()
    assert ended.outcome == Outcome.COMPLETED, ended.error
    assert (tmp_path / report.checkpoint / "here").is_symlink()
    (tmp_path / "weights").unlink()
    (tmp_path / "not yet").write_text("a file of the driver's machine")
    _, reports = slot.run(1, before=pieces_of(1, tmp_path / report.checkpoint), checkpoint=report.checkpoint)
    assert metrics(reports) == [{"link": str(tmp_path / "not yet"), "copy": "7", "training_iteration": 1}]


@pytest.mark.parametrize("fate", ["saves", "raises"])
def test_a_scratch_folder_that_is_gone_is_the_nodes_fault_whatever_the_trial_makes_of_it(open_slot, fate):
    def train(config):
        shutil.rmtree(os.environ["TRIALYARD_SCRATCH"])
        if fate == "raises":
            open(os.environ["TRIALYARD_SCRATCH"] + "/file", "w")  # noqa: SIM115
        os.mkdir(folder := tempfile.mktemp(dir="."))
        # The copy makes the folder again, but the slot's own files stay missing.
        ty.report({}, checkpoint=folder)
        raise OSError

    ended, _ = open_slot(train).run()
    assert (ended.outcome, "removed" in ended.error) == (Outcome.NODE_FAULT, True)


def test_a_module_that_hangs_at_import_times_out_and_one_that_is_only_slow_does_not(
    open_slot, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "_LEAST_STALL_SECONDS", 2)
    (tmp_path / "hangs.py").write_text("import signal; signal.pause()")
    for number in range(5):
        (tmp_path / f"slow{number}.py").write_text("import time; time.sleep(0.6)")
    (tmp_path / "slow.py").write_text("import slow0, slow1, slow2, slow3, slow4; train = dict")

    # These are pickles of `hangs.train` and `slow.train`.
    hung, slow = (open_slot(f"c{name}\ntrain\n.".encode(), timeout=1).run()[0] for name in ("hangs", "slow"))

    assert (hung.outcome, slow.outcome) == (Outcome.FAILED, Outcome.COMPLETED)
    assert "trial_timeout is 1 s" in hung.error and "import" in hung.error


def test_what_a_suspended_driver_may_have_missed_is_kept_for_it(open_slot):
    supervisor = open_slot(lambda config: {"x": 1}).supervisor
    supervisor.obey([m.Task(0, 1, '{"n": 0}', 0, None, {})])
    first = supervisor.outbox.take()

    def all_said():
        left = supervisor.outbox.undelivered(0)
        return isinstance(left.after(0)[-1], m.Ended) and left

    left = wait_until(all_said, "the trial's end")
    assert [type(each) for each in left.after(0)] == [m.Started, m.Reported, m.Ended]
    assert (first + left.after(1), left.after(2)) == (left.after(0), [])
    assert supervisor.is_idle and not supervisor.outbox.undelivered(3600)


@pytest.mark.parametrize("waits_for", ["a decision", "room for its checkpoints"])
def test_time_spent_waiting_for_the_driver_does_not_count_towards_the_timeout(open_slot, waits_for):
    def train(config):
        Path("state").mkdir()
        Path("state/weights").write_bytes(bytes(5 * 2**20 * (waits_for != "a decision")))
        for _ in range(3):
            ty.report({"m": 1}, checkpoint="state")

    slot = open_slot(train, timeout=2, metric="m", judged=waits_for == "a decision")
    slot.supervisor.obey([m.Task(0, 1, '{"n": 0}', 0, None, {})])
    time.sleep(3)  # The driver is suspended for longer than the timeout.
    while not isinstance((seen := slot.supervisor.outbox.take())[-1], m.Ended):
        asking = [each for each in seen if isinstance(each, m.Reported) and each.awaits_decision]
        slot.supervisor.obey([m.Decision(0, 1, m.Instruction.GO_ON) for _ in asking])
    assert seen[-1].outcome == Outcome.COMPLETED, seen[-1].error
