import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from trialyard.cli.main import main
from trialyard.release.suite import load_suite

DEFAULTS = "- {name: DEFAULTS, cluster: {cluster_compute: compute.yaml}, run: {script: exit 0}}\n"


def release(*arguments):
    return CliRunner().invoke(main, ["release", *map(str, arguments)], catch_exceptions=False)


def brief(suite):
    return [(finding.test, finding.level, finding.code, finding.line) for finding in suite.findings]


@pytest.mark.parametrize(
    ("num_nodes", "expected"),
    [
        (0, [("t", "warning", "wait-below-minimum", 2)]),
        (1, [("t", "warning", "wait-below-minimum", 2)]),
        (2, []),
        (4, []),
        (5, [("t", "error", "wait-unreachable", 2)]),
        ("'5'", [("t", "error", "wait-unreachable", 2)]),
        ("true", [("t", "error", "invalid-value", 2)]),
        (2.5, [("t", "error", "wrong-type", 2)]),
    ],
)
def test_a_wait_is_compared_with_the_compute_file_head_included(suite_of, num_nodes, expected):
    suite = suite_of(DEFAULTS + f"- {{name: t, run: {{wait_for_nodes: {{num_nodes: {num_nodes}}}}}}}")
    assert brief(suite) == expected


def test_one_mistake_does_not_hide_the_others(suite_of):
    suite = suite_of("""\
        - name: a
          frequncy: nightly
          cluster: {cluster_compute: compute.yaml}
          run:
            timeout: soon
            wait_for_nodes: {num_nodes: 9, timout: 5}
        - name: a
          cluster: {cluster_compute: compote.yaml}
          run: {script: x}
    """)
    assert [(finding.code, finding.line) for finding in suite.findings] == [
        ("unknown-key", 2),
        ("missing-key", 4),
        ("wrong-type", 5),
        ("unknown-key", 6),
        ("wait-unreachable", 6),
        ("compute-missing", 8),
        ("duplicate-name", 7),
    ]
    messages = " ".join(finding.message for finding in suite.findings)
    for fix in ["'frequency'?", "'timeout'?", "num_nodes to 4 or less", "'compute.yaml'?", "tests.yaml:1"]:
        assert fix in messages


def test_the_smoke_form_is_checked_without_repeating_the_full_forms_findings(suite_of, write):
    write("small.yaml", "head_node_type: {instance_type: m5.large}")
    suite = suite_of(
        DEFAULTS + "- {name: t, colour: red, run: {wait_for_nodes: {num_nodes: 2}},\n"
        "   smoke_test: {cluster: {cluster_compute: small.yaml}}}"
    )
    assert [finding.code for finding in suite.findings] == ["unknown-key", "wait-unreachable"]
    assert suite.findings[1].message.startswith("in the smoke form, it waits for 2 nodes")


def test_keys_for_cloud_providers_are_accepted(suite_of):
    suite = suite_of("""
        - {name: t, alert: default, env: gce, python: 3.9, repeated_run: 2, run: {script: x, type: job},
           cluster: {cluster_compute: compute.yaml, cluster_env: a, app_config: b, cloud_id: c, cloud_name: d,
                     project_id: e, autosuspend_mins: 1, ray_version: 2.0, anyscale_sdk_2026: true,
                     byod: {type: gpu, pip: [x]}}}
    """)
    assert (len(suite.tests), suite.findings) == (1, [])


def test_working_dir_is_relative_to_the_file_or_with_two_slashes_to_its_parent(suite_of, write, tmp_path):
    for folder in ("sub", "../doc"):
        write(f"{folder}/compute.yaml", Path("compute.yaml").read_bytes())
    suite = suite_of(DEFAULTS + "- {name: a, working_dir: sub}\n- {name: b, working_dir: //doc}")
    assert [test.full.working_dir.resolve() for test in suite.tests] == [
        tmp_path / "release/sub",
        tmp_path / "doc",
    ]


def test_a_missing_working_folder_is_only_a_warning(suite_of):
    suite = suite_of(DEFAULTS + "- {name: t, working_dir: gone, cluster: {cluster_compute: ../compute.yaml}}")
    assert brief(suite) == [("t", "warning", "working-dir-missing", 2)]


def test_names_must_differ_across_files_but_a_file_may_be_given_twice(write):
    one, two = (write(name, DEFAULTS + "- name: t") for name in ("one.yaml", "two.yaml"))
    assert brief(load_suite([one, one.absolute()])) == []
    assert brief(load_suite([one, two])) == [("t", "error", "duplicate-name", 2)]


def test_checking_stops_at_the_limit_of_findings(suite_of, write):
    write("compute.yaml", "worker_nodes:\n" + "- min_nodes: x\n" * 150)
    suite = suite_of(DEFAULTS + "".join(f"- name: t{number}\n" for number in range(100)))
    assert len(suite.tests) < 100
    assert "limit of 10,000 findings" in suite.findings[-1].message


CLEAN = """\
- name: größe
  cluster: {cluster_compute: compute.yaml}
  run:
    script: >
      python a.py
      --fast
    wait_for_nodes: {num_nodes: 5}
- name: 测试
  cluster: {cluster_compute: compute.yaml}
  run: {script: x, timeout: 60}
"""
WITH_ANCHOR = CLEAN.replace("cluster: {", "cluster: &c {", 1).replace(
    "cluster: {cluster_compute: compute.yaml}", "cluster: *c"
)


@pytest.mark.parametrize(
    "saved",
    [CLEAN.replace("5", '"5"').replace("60", "'60'"), CLEAN.replace("run:\n", "run:  # note\n"), WITH_ANCHOR],
    ids=["quoted-numbers", "comments", "anchors"],
)
def test_files_as_people_save_them_give_the_clean_result(suite_of, write, saved):
    clean = suite_of(CLEAN)
    write("compute.yaml", Path("compute.yaml").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert suite_of(saved.replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert brief(clean) == [("größe", "error", "wait-unreachable", 7)]


def test_validate_prints_json_and_exits_1_on_an_error(write):
    result = release("validate", write("t.yaml", CLEAN), "--json")
    report = json.loads(result.stdout)
    (finding,) = report["findings"]
    assert (result.exit_code, report["tests"]) == (1, 2)
    assert "allows at most 4" in finding.pop("message")
    assert finding == {
        "test": "größe",
        "level": "error",
        "code": "wait-unreachable",
        "file": "t.yaml",
        "line": 7,
    }


def test_tests_that_share_a_fault_share_a_line_and_warnings_exit_0(write):
    text = DEFAULTS.replace("exit 0", "x, wait_for_nodes: {num_nodes: 1}") + '- name: a\n- name: "b\\e[2J"'
    result = release("validate", write("t.yaml", text))
    fault, summary = result.stdout.splitlines()
    assert fault.startswith(r"t.yaml:1: warning: a, b\x1b[2J: it waits for 1 node,")
    assert (summary, result.exit_code) == ("2 tests, 0 errors, 2 warnings", 0)


def test_broken_yaml_is_a_finding_and_a_missing_file_is_bad_usage(write):
    broken = release("validate", write("t.yaml", "- name: a\n\trun: x\n"))
    assert broken.exit_code == 1
    assert broken.stdout.startswith("t.yaml:2: error: not valid YAML")
    assert release("validate", "gone.yaml").exit_code == 2


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ([], ["train.aws", "train.gce", "serve"]),
        (["--name", "rain"], ["train.aws", "train.gce"]),
        (["--name", "*.gce", "--name", "serve"], ["train.gce", "serve"]),
        (["--team", "ML", "--frequency", "nightly"], ["train.aws"]),
        (["--group", "web tests"], ["serve"]),
        (["--group", "web"], []),
    ],
)
def test_list_filters(write, filters, names):
    text = (
        "- {name: train, team: ml, frequency: nightly,\n"
        "   variations: [{__suffix__: aws}, {__suffix__: gce, frequency: manual}]}\n"
        "- {name: serve, group: Web tests, frequency: nightly-3x, run: {wait_for_nodes: {num_nodes: 9}}}\n"
    )
    result = release("list", write("t.yaml", DEFAULTS + text), *filters)
    assert ([line.split()[0] for line in result.stdout.splitlines()[1:]], result.exit_code) == (names, 0)


def test_list_prints_json(write):
    result = release("list", write("t.yaml", DEFAULTS + "- {name: t, team: ml, smoke_test: {}}"), "--json")
    labels = {"name": "t", "group": None, "team": "ml", "frequency": None}
    assert json.loads(result.stdout) == [labels | {"min_nodes": 2, "max_nodes": 4, "smoke_test": True}]


def test_list_says_when_an_error_kept_tests_out(write):
    result = release("list", write("t.yaml", DEFAULTS + "- {name: t, variations: [{}]}"))
    assert result.exit_code == 1
    assert "'__suffix__' is missing" in result.stderr


RLLIB_TESTS = [
    "rllib_learner_group_checkpointing_multinode",
    "rllib_learner_e2e_module_loading",
    "rllib_multi_node_e2e_training_smoke_test",
]
UNREACHABLE = [f"{name}.{cloud}" for name in RLLIB_TESTS for cloud in ("aws", "gce")]


@pytest.mark.parametrize(
    ("date", "tests", "unreachable", "below_minimum"),
    [("2023-06-30", 410, [*UNREACHABLE, "pipelined_ingestion_1500_gb.gce"], 20), ("2025-08-23", 367, [], 22)],
)
def test_rays_own_files_give_the_known_faults_and_no_other_error(
    real_files, date, tests, unreachable, below_minimum
):
    suite = load_suite(sorted((real_files / date / "release").glob("release*_tests.yaml")))
    assert len(suite.tests) == tests
    assert [(error.test, error.code) for error in suite.errors] == [
        (name, "wait-unreachable") for name in unreachable
    ]
    assert sum(finding.code == "wait-below-minimum" for finding in suite.findings) == below_minimum
