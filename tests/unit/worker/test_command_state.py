"""Which report a command's state is saved with, when the command runs on just before it is frozen."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from trialyard.trial.command_side import Exchange
from trialyard.trial.session import AttemptFailedError
from trialyard.worker.command import _Attempt


def outrun(folder, later_lines, passed):
    """Step 1 has been reported. By the time that the command is frozen, it has done step 2 too."""
    exchange = Exchange(folder)
    exchange.state.mkdir()

    def report(metrics, checkpoint, pause):
        passed.append((metrics["step"], checkpoint and (checkpoint / "step").read_text()))

    def take_step(step, lines):
        (exchange.state / "step").write_text(step)
        with exchange.reports.open("a") as file:
            file.write(lines)

    @contextmanager
    def frozen():
        take_step("2", later_lines)
        yield

    attempt = _Attempt(SimpleNamespace(report=report, would_stop=lambda _: False), exchange, {})
    attempt._group = SimpleNamespace(frozen=frozen)
    take_step("1", '{"step": 1}\n')
    attempt._pass_reports()


@pytest.mark.parametrize(
    ("later", "expected"), [('{"step": 2}\n', [(1, None), (2, "2")]), ('{"step": ', [(1, None)])]
)
def test_state_is_never_saved_with_a_report_that_it_has_outrun(tmp_path, later, expected):
    outrun(tmp_path, later, passed := [])
    assert passed == expected


def test_the_reports_before_a_bad_line_still_count(tmp_path):
    with pytest.raises(AttemptFailedError, match="Line 3"):
        outrun(tmp_path, '{"step": 2}\noops\n', passed := [])
    assert passed == [(1, None), (2, None)]
