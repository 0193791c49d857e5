import json
import math

import pytest

from trialyard.worker.output_metrics import OutputMetrics, number_in

PATTERNS = {"loss": r"loss=(\S+)", "acc": r"acc=(\S+)"}


@pytest.fixture
def reports_from(tmp_path):
    def reports_from(*chunks, patterns=PATTERNS):
        (path := tmp_path / "reports").write_text("")
        printed = OutputMetrics(patterns, path)
        for chunk in chunks:
            printed.feed(chunk)
        printed.end_line()
        return [json.loads(line) for line in path.read_text().splitlines()]

    return reports_from


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[
            (text, 0.5)
            for text in ("0.5", ".5", "0.5,", "0.5.", "0.5]", "0.5},", "'0.5',", "0.5,acc=1", "5E-1")
        ],
        *[(text, 0.5) for text in ("tensor(0.5)", "tensor(0.5000,", "tensor([0.5])", "np.float32(0.5)")],
        *[
            ("3", 3),
            ("3.", 3),
            ("-1e-3", -0.001),
            ("93.5%", 93.5),
            ("-inf", -math.inf),
            ("Infinity,", math.inf),
        ],
        *[
            (text, None)
            for text in ("0,5", "1,000", "3/10", "12ms", "[0.5,", "1.2.3", "00:12", "info", "N/A")
        ],
    ],
)
def test_only_what_is_plainly_one_number_becomes_one(text, number):
    assert (number_in(text), type(number_in(text))) == (number, type(number))


def test_each_matching_line_is_one_report_however_the_output_is_cut(reports_from):
    output = b"start \xff\nloss=2 acc=0.1\r\nloss=2 acc=0.1\r\nnothing\n"
    output += b"\x1b[1mloss\x1b[0m=\x1b[32m1\x1b[0m\nacc=.9"
    expected = [{"loss": 2, "acc": 0.1}, {"loss": 2, "acc": 0.1}, {"loss": 1}, {"acc": 0.9}]
    assert reports_from(output) == expected
    assert reports_from(*(bytes([each]) for each in output)) == expected


def test_nan_is_reported(reports_from):
    assert [math.isnan(each["loss"]) for each in reports_from(b"loss=nan\nloss=-NaN,")] == [True, True]


def test_a_progress_bar_reports_only_when_its_values_change(reports_from):
    bar = b"".join(b"\r%d%%|# [loss=%d]" % (percent, percent // 50) for percent in range(101))
    assert reports_from(bar, b"\n") == [{"loss": 0}, {"loss": 1}, {"loss": 2}]


def test_the_value_is_the_group_of_the_metrics_name_or_else_the_first_that_matched(reports_from):
    patterns = {"a": r"(train|test) (?P<a>\d+)", "b": r"x=(\d+)|y=(\d+(\.\d+)?)"}
    assert reports_from(b"test 1 y=2.5", patterns=patterns) == [{"a": 1, "b": 2.5}]


@pytest.mark.parametrize(
    ("pattern", "line", "value", "words"),
    [
        (r"loss=(\S+)", b"loss=0,5", "0,5", "not a number"),
        (r"loss=([\d.]+)", b"loss=1.5e-05", 1.5, "only a part"),
        (r"loss\D*(\d+)", b"loss: -2", 2, "only a part"),
        (r"loss=(\S+)", b"loss=2 loss=1", 2, "more than once"),
        (r"loss=(\S+)", b"val_loss=2", 2, "longer name"),
    ],
)
def test_a_doubtful_match_is_said_once(reports_from, capsys, pattern, line, value, words):
    assert reports_from(line, b"\n", line, patterns={"loss": pattern}) == [{"loss": value}] * 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert words in warning
