import io

import pytest
from tqdm import tqdm

from trialyard.worker import output


def logged(data, piece=7):
    lines = output.Lines()
    text = "".join(lines.add(data[start : start + piece]) for start in range(0, len(data), piece))
    return (text + lines.flush()).splitlines()


@pytest.mark.parametrize("piece", [1, 7, 10**6])
def test_a_bar_costs_one_line_and_printed_lines_stay(piece):
    stream = io.StringIO()
    stream.write("before\r\n\n")
    for _ in tqdm(range(500), file=stream, mininterval=0):
        pass
    stream.write("after é")
    before, empty, bar, after = logged(stream.getvalue().encode(), piece)
    assert (before, empty, "500/500" in bar, after) == ("before", "", True, "after é")


def test_nested_bars_cost_a_few_lines_and_hide_nothing_that_was_printed():
    stream = io.StringIO()
    for epoch in tqdm(range(3), file=stream, mininterval=0):
        for step in tqdm(range(200), file=stream, mininterval=0, leave=False):
            if step == 100:
                print(f"loss of epoch {epoch}", file=stream)
    lines = logged(stream.getvalue().encode())
    assert len(lines) < 15 and "3/3" in lines[-1] and "\x1b" not in "".join(lines)
    assert sum("loss of epoch" in line for line in lines) == 3


def test_a_long_bar_is_shown_now_and_then(monkeypatch):
    lines, shown = output.Lines(), ""
    for second in range(100):
        monkeypatch.setattr(output.time, "monotonic", lambda: second)  # noqa: B023
        shown += lines.add(b"\r%d%%" % second)
    assert shown.splitlines() == ["30%", "60%", "90%"]
