import pytest

from trialyard.model import limits
from trialyard.trial.session import AttemptFailedError
from trialyard.worker.command_reports import ReportFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reports"


def test_a_line_counts_once_and_only_when_it_is_whole(path):
    reports = ReportFile(path)
    path.write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n\n{"a": 2}\n{"a": 3}')
    assert list(reports.read()) == [({"a": 1}, False), ({"a": 2}, True)]
    assert list(reports.read()) == []
    assert list(reports.read(finished=True)) == [({"a": 3}, True)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"a": .5}', "one JSON object"),
        (b"0.5", "one JSON object"),
        (b" " * 2 * limits.REPORT_BYTES, "limit"),
    ],
    ids=["not JSON", "no object", "too long"],
)
def test_a_bad_line_is_named(path, line, words):
    path.write_bytes(b"{}\n" + line + b"\n")
    with pytest.raises(AttemptFailedError, match=f"Line 2 of .*{words}"):
        list(ReportFile(path).read())


def test_overwriting_the_file_is_noticed_even_at_the_same_length(path):
    reports = ReportFile(path)
    path.write_text('{"a": 1}\n')
    list(reports.read())
    path.write_text('{"a": 2}\n')
    with pytest.raises(AttemptFailedError, match="Append to it"):
        list(reports.read())
