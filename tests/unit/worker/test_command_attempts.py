"""Real commands in a real slot, with the test as their driver and no Ray."""

import json
import sys
import textwrap

import pytest

from support.cluster import wait_until
from trialyard import processes
from trialyard.model import messages as m
from trialyard.model.messages import Outcome
from trialyard.worker.command import Command

LOSS = {"loss": r"loss=(\S+)"}


class Run:
    """One attempt. It is asked to give way at its first report, or stopped early at `stop_at`."""

    def __init__(self, open_slot, folder, command, give_way=False, stop_at=None, **rules):
        def answer(report):
            instruction = m.Instruction.STOP if report.score == stop_at else m.Instruction.GO_ON
            decisions = [m.Decision(7, 1, instruction)] * report.awaits_decision
            return decisions + [m.GiveWay(7, 1)] * give_way

        slot = open_slot(command, {"n": 3}, metric="loss", judged=stop_at is not None, **rules)
        self.end, reports = slot.run(7, answer=answer)
        self.losses = [each.score for each in reports if each.metrics]
        self.states = {each.score: folder / each.checkpoint for each in reports if each.checkpoint}
        self.output = "".join(each.text for each in slot.of_kind(m.Output))


@pytest.fixture
def run(open_slot, tmp_path, monkeypatch):
    monkeypatch.setenv("HERE", str(tmp_path))
    return lambda command, **given: Run(open_slot, tmp_path, command, **given)


def shell(script, patterns=LOSS):
    return Command(["sh", "-c", script], b"", patterns)


def python(folder, source, *arguments, behind_shell=False):
    (script := folder / "train.py").write_text(textwrap.dedent(source))
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh"] * behind_shell
    return Command([*wrapper, sys.executable, str(script), *arguments], b"", LOSS)


def test_both_streams_report_in_order_to_the_last_byte_and_an_idle_pattern_is_named(run):
    script = "echo {trial_id} {args}; seq -f loss=%g 3000; echo loss=0.5 >&2; printf loss=0.25"
    done = run(shell(script, LOSS | {"acc": "acc=(.*)"}))
    assert (done.end.outcome, done.losses) == (Outcome.COMPLETED, [*range(1, 3001), 0.5, 0.25])
    assert done.output.startswith("trial-00007 --n 3\n")
    assert done.output.count("Warning") == 1 and "'acc=(.*)' matched no line" in done.output


def test_a_failed_command_keeps_its_reports_but_not_a_line_that_a_signal_cut(run):
    done = run(shell("echo loss=1; printf loss=0.; kill -KILL $$"))
    assert (done.end.outcome, done.losses) == (Outcome.FAILED, [1])


def test_only_rank_0_reads_its_output(run):
    done = run(shell("echo loss=1", LOSS | {"acc": "acc=(.*)"}), rank=1)
    assert (done.end.outcome, done.losses, done.output) == (Outcome.COMPLETED, [], "loss=1\n")


def test_a_command_that_was_stored_without_patterns_still_runs(run):
    stored = b"ctrialyard.jobs.command\nCommand\n((Vecho\nVloss=1\ntC\x00tR."
    done = run(stored)
    assert (done.end.outcome, done.losses, done.output) == (Outcome.COMPLETED, [], "loss=1\n")


@pytest.mark.parametrize("rules", [{"stop": {"loss": 2}}, {"stop_at": 2}], ids=["stop", "early stopping"])
def test_a_printed_report_can_stop_the_command_and_carries_its_state(run, rules):
    script = "echo loss=1; echo 2 > $TRIALYARD_CHECKPOINT_DIR/step; echo loss=2; sleep 600"
    done = run(shell(script), **rules)
    assert (done.end.outcome, done.losses) == (Outcome.STOPPED, [1, 2])
    assert [(each / "step").read_text() for each in done.states.values()] == ["2\n"]


@pytest.mark.slow
def test_a_stopped_command_has_its_grace_period(run, tmp_path):
    script = "trap 'sleep 4; touch $HERE/cleaned; exit' TERM; echo loss=1; sleep 600 & wait"
    done = run(shell(script), stop={"loss": 1}, grace_period=60)
    assert (done.end.outcome, (tmp_path / "cleaned").exists()) == (Outcome.STOPPED, True)


def test_a_stopped_command_that_outlasts_its_grace_period_is_killed(run, tmp_path):
    done = run(
        shell("trap '' TERM; echo $$ > $HERE/pid; echo loss=1; sleep 600"), stop={"loss": 1}, grace_period=0.5
    )
    assert done.end.outcome == Outcome.STOPPED
    wait_until(lambda: not processes.is_running(int((tmp_path / "pid").read_text())), "the command's end")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [{}, {"loss": 1}])
def test_what_a_command_left_running_does_not_get_the_grace_period(run, stop):
    done = run(shell("trap '' TERM; sleep 600 & printf loss=1"), stop=stop, grace_period=600)
    assert (done.losses, done.end.seconds < 30) == ([1], True)


FAMILY = """
    import multiprocessing, os, signal, subprocess, sys, time

    def work(ready):
        ready.set()
        time.sleep(600)

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        worker = context.Process(target=work, args=[ready := context.Event()])
        worker.start()
        ready.wait()
        program = subprocess.Popen(["sleep", "600"])
        if not (fork := os.fork()):
            time.sleep(600)
        asked = []
        if sys.argv[2] == "handles":
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        print("loss=1")
        while not asked:
            time.sleep(0.01)
        print("ends:", program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), worker.is_alive())
        os._exit(0)  # It leaves the worker behind.
"""


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("spawn", "forkserver"))]
)
@pytest.mark.parametrize("signal_is", ["handles", "default"])
def test_sigterm_spares_only_the_workers_of_a_process_that_handles_it(run, tmp_path, method, signal_is):
    done = run(python(tmp_path, FAMILY, method, signal_is), give_way=True)
    assert done.end.outcome == Outcome.PAUSED, done.output
    assert ("ends: -15 -15 True" in done.output) == (signal_is == "handles")


TORCH = """
    import json, os, pathlib, signal, sys, time
    import torch

    if __name__ == "__main__":
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        loader = torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context=sys.argv[1])
        after = 0
        for step, batch in enumerate(loader):
            if step == 4:
                print("loss=1")
            time.sleep(0.05)
            if (after := after + bool(asked)) == 20:
                break
        pathlib.Path(os.environ["TRIALYARD_CHECKPOINT_DIR"], "state").write_text(json.dumps(after))
        sys.exit(143)
"""


@pytest.mark.slow
@pytest.mark.parametrize("behind_shell", [False, True])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_preempted_torch_command_keeps_its_loader_until_it_has_saved(run, tmp_path, method, behind_shell):
    done = run(python(tmp_path, TORCH, method, behind_shell=behind_shell), give_way=True)
    assert done.end.outcome == Outcome.PAUSED, done.output
    assert json.loads((done.states[None] / "state").read_text()) == 20
