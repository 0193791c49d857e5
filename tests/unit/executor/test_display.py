"""What a driver prints and logs, also when nobody reads it."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trialyard.executor import events
from trialyard.executor.display import Display
from trialyard.executor.interrupts import catching_interrupts
from trialyard.model.messages import Outcome

FLOOD = """
import pathlib, sys
from support.driving import Driven
from trialyard.executor.display import Display
from trialyard.model.messages import Output

sweep = Driven(pathlib.Path(sys.argv[1]))
display = Display(sweep.settings, sweep.path)
for line in range(12_000):
    display.show([Output(0, f"{line:1000}")])
display.close(sweep.controller.trials)
raise KeyboardInterrupt
"""


def displayed(sweep):
    display = Display(sweep.settings, sweep.path)
    display.show(sweep.actions)
    display.close(sweep.controller.trials)


@pytest.mark.parametrize("verbose", [0, 1])
def test_with_unlimited_retries_each_distinct_error_is_shown_once(drive, capsys, verbose):
    sweep = drive(max_failures=-1, verbose=verbose)
    slot = sweep.grant()
    for error in ("KeyError: 1", "KeyError: 1", "OSError: 2", "KeyError: 1"):
        slot.start().end(Outcome.FAILED, error)
        sweep.handle(after=2)
    displayed(sweep)
    shown = capsys.readouterr().err
    assert (shown.count("KeyError: 1"), shown.count("OSError: 2")) == (1, 1)


@pytest.mark.parametrize(
    ("shell", "again", "resume"),
    [
        (SimpleNamespace(kernel=object()), "Interrupt the kernel again", "ty.resume('{}')"),
        (None, "Press Ctrl-C again", "trialyard resume {}"),
    ],
    ids=["notebook", "script that has imported IPython"],
)
def test_an_interrupt_says_what_it_waits_for_and_how_to_load_and_carry_on(
    drive, capsys, monkeypatch, shell, again, resume
):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    sweep = drive(num_samples=3, verbose=0)
    slot = sweep.grant()
    slot.start().report(1).end()
    slot.start()
    sweep.handle(events.Interrupted(True))
    assert sweep.exit is None
    display = Display(sweep.settings, sweep.path)
    display.show(sweep.actions)
    display.show_unfinished(sweep.controller.trials)
    display.close(sweep.controller.trials)
    assert capsys.readouterr().err.splitlines() == [
        f"Stopping: waiting up to 30 s for 1 running trial to checkpoint or end. {again} to stop now.",
        f"1 of 3 trials have ended and are stored. To carry on: {resume.format(sweep.path)}",
        f"To load what is done: ty.load('{sweep.path}')",
    ]


def test_the_drivers_log_has_each_change_with_its_reason_as_plain_text(drive):
    sweep = drive(max_failures=1)
    slot = sweep.grant("a")
    slot.start().end(Outcome.FAILED, "Traceback (most recent call last):\nValueError: \x1b[2J")
    slot.start().end()
    displayed(sweep)
    lines = [line.split(" ", 2)[2] for line in (sweep.path / "driver.log").read_text().splitlines()]
    assert [line.removeprefix("trial-00000: ") for line in lines if line.startswith("trial")] == [
        "pending -> assigned: to slot 1",
        "assigned -> running: attempt 1 on a",
        r"running -> pending: retried after: ValueError: \x1b[2J",
        "pending -> assigned: to slot 1",
        "assigned -> running: attempt 2 on a",
        "running -> completed: the trainable returned",
    ]
    assert lines[-1] == "slot 1: idle -> closed: it is not needed"


def test_with_a_pipe_that_nobody_reads_the_log_is_whole_and_the_driver_can_still_exit(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", FLOOD, tmp_path], env=env, text=True, **pipes) as driver:
        try:
            assert driver.wait(120) != 0
        finally:
            driver.kill()
        printed = driver.stdout.read()
    assert f"It is all in {tmp_path / 'output.log'}" in printed
    assert printed.endswith("KeyboardInterrupt\n")
    logged = (tmp_path / "output.log").read_text().splitlines()
    assert [int(line.split()[1]) for line in logged] == list(range(12_000))


def test_a_reader_that_comes_back_after_the_end_gets_all_of_a_modest_backlog():
    source = """
from trialyard.executor.terminal import Terminal
terminal = Terminal(False, "output.log")
for number in range(3000):
    terminal.write(f"{number:099}\\n", to_stderr=False)
terminal.close()
"""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as driver:
        try:
            assert driver.wait(120) == 0
        finally:
            driver.kill()
        assert list(map(int, driver.stdout)) == list(range(3000))


@pytest.mark.parametrize(("before", "expected"), [(signal.SIG_DFL, [False]), (signal.SIG_IGN, [])])
def test_a_closing_terminal_interrupts_unless_the_driver_runs_under_nohup(before, expected):
    seen, own = [], signal.signal(signal.SIGHUP, before)
    try:
        with catching_interrupts(seen.append):
            signal.raise_signal(signal.SIGHUP)
        assert (seen, signal.getsignal(signal.SIGHUP)) == (expected, before)
    finally:
        signal.signal(signal.SIGHUP, own)
