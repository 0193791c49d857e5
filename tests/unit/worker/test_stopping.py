"""A `Stop` for a real trial process, whatever its code is doing."""

import signal
import threading
import time

import pytest

import trialyard as ty
from trialyard.model import messages as m
from trialyard.model.messages import Outcome
from trialyard.worker.command import Command


def stop(report):
    return [m.Stop(report.trial, report.attempt)]


@pytest.mark.parametrize("rules", [{}, {"reuse": True}, {"judged": True, "metric": "m"}], ids=str)
def test_the_code_unwinds_and_keeps_its_files_and_the_slot_goes_on(open_slot, rules):
    def sleep():
        ty.report({"m": 1})
        time.sleep(1000)

    def report_for_ever():
        while True:
            ty.report({"m": 1})

    def report_from_a_thread():
        threading.Thread(target=report_for_ever, daemon=True).start()
        time.sleep(1000)

    def train(config):
        if config["n"] == 3:
            return {"m": 0}
        try:
            [sleep, report_for_ever, report_from_a_thread][config["n"]]()
        except Exception:
            time.sleep(1000)
        finally:
            (ty.get_context().trial_dir / "last").write_text("words")

    slot = open_slot(train, grace_period=1000, **rules)
    for n in range(3):
        assert slot.run(n, answer=stop)[0].outcome == Outcome.STOPPED
        assert (slot.files(n) / "last").read_text() == "words"
    assert slot.run(3)[0].outcome == Outcome.COMPLETED
    assert slot.run(0, attempt=2, after=[m.Stop(0, 2)])[0].outcome == Outcome.ABORTED


def test_code_that_does_not_unwind_is_killed_after_the_grace_period(open_slot):
    def train(config):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ty.report({"m": 1})
        time.sleep(1000)

    slot = open_slot(train, grace_period=0)
    assert slot.run(answer=stop)[0].outcome == Outcome.STOPPED
    assert "grace_period" in slot.of_kind(m.Warned)[-1].text


def test_a_command_gets_sigterm_and_time_to_clean_up(open_slot):
    script = "trap 'sleep 0.2; echo words > last; exit 1' TERM; echo m=1; while :; do sleep 0.05; done"
    slot = open_slot(Command(["sh", "-c", script], b"", {"m": r"m=(\S+)"}), grace_period=1000)
    assert slot.run(answer=stop)[0].outcome == Outcome.STOPPED
    assert (slot.files() / "last").read_text() == "words\n"
