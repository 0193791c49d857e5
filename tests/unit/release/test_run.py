"""Running tests, with real shell commands and a stand-in for the cluster."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
from trialyard.release.batch import run_batch
from trialyard.release.runner import Cluster
from trialyard.release.selection import named

SHOW_SURROUNDINGS = """
import json, os, sys
with open(os.environ["TEST_OUTPUT_JSON"], "w") as output:
    json.dump({"prefix": sys.prefix, "arguments": sys.argv[1:], **os.environ}, output)
"""


class FakeClusters:
    def __init__(self):
        self.events = []
        self.node_counts = [2]
        self.errors = []

    @contextmanager
    def open(self, form, variables):
        if self.errors:
            raise self.errors.pop(0)
        self.variables = variables
        self.events.append("up")
        try:
            yield Cluster("a stand-in", {"TRIALYARD_ADDRESS": "here"}, self.alive_nodes)
        finally:
            self.events.append("down")

    def alive_nodes(self):
        return self.node_counts.pop(0) if len(self.node_counts) > 1 else self.node_counts[0]


@pytest.fixture
def clusters():
    return FakeClusters()


@pytest.fixture
def said():
    return []


@pytest.fixture
def run(suite_of, clusters, said):
    def run(*tests, smoke_test=False, output="out"):
        defaults = {"name": "DEFAULTS", "cluster": {"cluster_compute": "compute.yaml"}}
        suite = suite_of(json.dumps([defaults, *({"name": "t"} | test for test in tests)]))
        assert suite.errors == []
        forms = [test.smoke if smoke_test else test.full for test in suite.tests]
        return run_batch(
            forms, clusters.open, Path(output), suite_name="s", smoke_test=smoke_test, say=said.append
        )

    return run


def assert_ends(pid_file):
    deadline = time.monotonic() + 10
    try:
        process = psutil.Process(int(Path(pid_file).read_text()))
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"the process in {pid_file} is still running"
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass


@pytest.mark.parametrize(
    ("section", "status", "stage", "exit_code"),
    [
        ({"script": "exit 0"}, "passed", "script", 0),
        ({"script": "exit 3"}, "failed", "script", 3),
        ({"script": "kill -KILL $$"}, "failed", "script", -9),
        ({"script": "sleep 60", "timeout": 0.1}, "timeout", "script", None),
        ({"script": "sleep 60", "timeout": 0.1, "long_running": True}, "passed", "script", None),
        ({"script": "exit 3", "long_running": True}, "failed", "script", 3),
        ({"script": "exit 0", "prepare": "exit 4"}, "failed", "prepare", 4),
        ({"script": "exit 0", "prepare": "sleep 60", "prepare_timeout": 0.1, "long_running": True},
         "timeout", "prepare", None),
        ({"script": "exit 0", "wait_for_nodes": {"num_nodes": 3, "timeout": 0.1}},
         "cluster-failed", "cluster", None),
    ],
)  # fmt: skip
def test_each_way_to_end_is_told_apart_and_the_cluster_goes_down(
    run, clusters, section, status, stage, exit_code
):
    (result,) = run({"run": section})
    assert (result.status, result.stage, result.exit_code) == (status, stage, exit_code)
    assert clusters.events == ["up", "down"]


def test_the_script_starts_once_the_nodes_are_there(run, clusters):
    clusters.node_counts = [1, 2, 3]
    (result,) = run({"run": {"script": "exit 0", "wait_for_nodes": {"num_nodes": 3}}})
    assert (result.status, clusters.node_counts) == ("passed", [3])


def test_the_script_runs_in_its_folder_with_the_cluster_and_its_variables(run, clusters, write, monkeypatch):
    monkeypatch.setenv("FROM_CALLER", "given")
    write("sub/show.py", SHOW_SURROUNDINGS)
    byod = {"runtime_env": ["A=x=y", "FROM_CALLER", "B=$NOT_SET_ANYWHERE:${A}:$FROM_CALLER"]}
    test = {
        "working_dir": "sub",
        "cluster": {"cluster_compute": "../compute.yaml", "byod": byod},
        "run": {"script": "exit 1"},
        "smoke_test": {"run": {"script": "python show.py\n"}},
    }
    (result,) = run(test, smoke_test=True)
    expected = {"A": "x=y", "B": ":x=y:given", "FROM_CALLER": "given", "IS_SMOKE_TEST": "1"}
    expected |= {"TRIALYARD_ADDRESS": "here", "prefix": sys.prefix, "arguments": ["--smoke-test"]}
    assert {key: result.output[key] for key in expected} == expected
    assert clusters.variables["A"] == "x=y"


def test_a_timeout_ends_children_that_ignore_sigterm_or_left_the_group(run):
    script = "trap '' TERM; sleep 600 & echo $! > child; setsid sleep 600 & echo $! > leaver; wait"
    (result,) = run({"run": {"script": script, "timeout": 2}})
    assert result.status == "timeout"
    assert_ends("child")
    assert_ends("leaver")


def test_what_prepare_starts_lives_through_the_script_and_no_longer(run):
    (result,) = run({"run": {"prepare": "sleep 600 & echo $! > server", "script": "kill -0 $(cat server)"}})
    assert result.status == "passed"
    assert_ends("server")


def test_a_retry_gets_a_fresh_cluster_and_none_of_the_failed_attempts_figures(run, clusters):
    clusters.errors = [TrialyardError("no head.")]
    script = "test -e tried && exit 0; touch tried; echo 1 > $TEST_OUTPUT_JSON; echo first try; exit 1"
    (result,) = run({"run": {"script": script, "num_retries": 5}})
    assert [attempt.status for attempt in result.attempts] == ["cluster-failed", "failed", "passed"]
    assert (result.status, result.output, clusters.events) == ("passed", None, ["up", "down"] * 2)
    assert "\nfirst try\n" in result.log.read_text()


def test_retries_run_out(run):
    (result,) = run({"run": {"script": "exit 1", "num_retries": 2}})
    assert (result.status, len(result.attempts)) == ("failed", 3)


def test_a_refused_test_is_not_retried_and_the_next_still_runs(run, clusters):
    clusters.errors = [InfeasibleError("too large.")]
    big, small = run(
        {"run": {"script": "exit 0", "num_retries": 2}}, {"name": "u", "run": {"script": "exit 0"}}
    )
    assert (big.status, big.message, len(big.attempts), small.status) == (
        "refused",
        "too large.",
        1,
        "passed",
    )


@pytest.mark.parametrize(
    ("written", "output", "message"),
    [
        ('{"a": 1.5, "b": NaN, "c": 1e999}', {"a": 1.5, "b": None, "c": None}, ""),
        ("{oops", None, "not valid JSON"),
    ],
)
def test_figures_reach_the_report_as_strict_json(run, written, output, message):
    run({"run": {"script": f"echo '{written}' > $TEST_OUTPUT_JSON"}})
    (reported,) = json.loads(Path("out/results.json").read_text())["tests"]
    assert (reported["status"], reported["output"]) == ("passed", output)
    assert message in reported["message"]


def test_the_artifact_is_kept_and_a_missing_one_is_mentioned(run):
    kept, missing = run(
        {"run": {"script": "echo picture > a.jpg", "artifact_path": "a.jpg"}},
        {"name": "u", "run": {"script": "exit 0", "artifact_path": "b.jpg"}},
    )
    assert kept.artifact.read_text() == "picture\n"
    assert "b.jpg was not kept" in missing.message


def test_names_and_logs_stay_text_in_paths_xml_and_the_terminal(run, said):
    script = r"printf '\033[2J <b> ]]> \0 \377\n'; exit 1"
    names = ["../<größe> & co", "../<größe> ? co", "..", "junit.xml"]
    results = run(*({"name": name, "run": {"script": script}} for name in names))
    assert len({result.log for result in results}) == 4
    assert {result.log.resolve().parents[1] for result in results} == {Path("out").resolve()}
    cases = ElementTree.parse("out/junit.xml").findall("testsuite/testcase")
    assert [case.get("name") for case in cases] == names
    assert r"\x1b[2J <b> ]]> \x00 " + "\N{REPLACEMENT CHARACTER}" in cases[0].find("failure").text
    assert all(line.isprintable() for line in said)


def test_junit_counts_failures_apart_from_errors(run, clusters):
    clusters.errors = [TrialyardError("no head.")]
    sections = [
        {"script": "exit 0"},
        {"script": "exit 0"},
        {"script": "exit 1"},
        {"script": "sleep 60", "timeout": 0.1},
    ]
    run(*({"name": f"t{number}", "run": section} for number, section in enumerate(sections)))
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "2", "1"]
    assert [(problem.tag, problem.get("type")) for case in suite for problem in case] == [
        ("error", "cluster-failed"),
        ("failure", "failed"),
        ("failure", "timeout"),
    ]


def test_sigterm_tears_down_and_still_writes_the_reports(run, clusters):
    script = f"echo $$ > script; kill -TERM {os.getpid()}; sleep 600"
    run({"run": {"script": script, "num_retries": 1}}, {"name": "u", "run": {"script": "exit 0"}})
    assert json.loads(Path("out/results.json").read_text())["counts"] == {"interrupted": 1, "not-run": 1}
    assert clusters.events == ["up", "down"]
    assert_ends("script")


def test_an_output_folder_that_cannot_be_made_is_refused_before_anything_starts(run, clusters):
    with pytest.raises(InvalidRequestError, match="cannot write to"):
        run({"run": {"script": "exit 0"}}, output="compute.yaml/out")
    assert clusters.events == []


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ([], ["a.x", "a.y", "b", "b.z"]),
        (["a"], ["a.x", "a.y"]),
        (["b"], ["b"]),
        (["*.z", "a.x"], ["a.x", "b.z"]),
    ],
)
def test_a_name_is_exact_or_else_a_bare_name_or_a_pattern(suite_of, names, chosen):
    tests = suite_of("[{name: a.x}, {name: a.y}, {name: b}, {name: b.z}]").tests
    assert [test.name for test in named(tests, names)] == chosen


def test_an_unknown_name_gets_a_suggestion(suite_of):
    with pytest.raises(InvalidRequestError, match="Did you mean 'chaos'"):
        named(suite_of("- name: chaos").tests, ["choas"])
