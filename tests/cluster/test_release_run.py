"""`trialyard release run` on real clusters."""

import json
import socket
import textwrap
from pathlib import Path

import psutil
import pytest

from support.cluster import cli
from trialyard.processes import is_running

OUR_TESTS = Path(__file__).resolve().parents[2] / "release_tests/release_tests.yaml"

LOOK_AROUND = """
    import json, os, ray
    import trialyard as ty

    ray.init()
    on_a_node = ray.get(ray.remote(lambda: os.environ.get("GREETING")).remote())
    seen = {"ray": ray.cluster_resources(), "nodes": ty.nodes(), "on_a_node": on_a_node}
    json.dump(seen, open(os.environ["TEST_OUTPUT_JSON"], "w"))
"""


@pytest.fixture
def release(tmp_path):
    def release(tests, *arguments, compute="head_node: {resources: {CPU: 1}}", env=None):
        (tmp_path / "compute.yaml").write_text(textwrap.dedent(compute))
        (tmp_path / "look.py").write_text(textwrap.dedent(LOOK_AROUND))
        cluster = {"cluster_compute": "compute.yaml", "byod": {"runtime_env": ["GREETING=hello"]}}
        entries = [{"name": name, "cluster": cluster, "run": run} for name, run in tests.items()]
        (tmp_path / "tests.yaml").write_text(json.dumps(entries))
        command = ["release", "run", "tests.yaml", "--output", "out", *arguments]
        done, report = cli(env or {}, *command, cwd=tmp_path, check=False), tmp_path / "out/results.json"
        results = json.loads(report.read_text())["tests"] if report.exists() else []
        return done, {result["name"]: result for result in results}

    return release


def with_variable(name, value):
    """The processes that descend from a command that was given this variable."""
    found = psutil.process_iter(["environ", "cmdline"])
    return [each.info["cmdline"] for each in found if (each.info["environ"] or {}).get(name) == value]


def test_a_local_cluster_is_shaped_like_the_compute_file_and_nothing_outlives_it(release, tmp_path):
    compute = """
        head_node_type: {instance_type: m5.large, resources: {cpu: 1}}
        worker_node_types:
          - name: gpu
            instance_type: g4dn.xlarge
            max_workers: 3
            resources: {cpu: 1, custom_resources: {key: 2}}
    """
    daemon = (
        "(setsid env -i sh -c 'echo $$ > daemon; exec sleep 600' &); until [ -s daemon ]; do sleep 0.1; done"
    )
    run = {"prepare": daemon, "script": "python look.py", "wait_for_nodes": {"num_nodes": 2}}
    done, results = release({"shaped": run}, compute=compute, env={"STARTED_BY": str(tmp_path)})
    assert done.returncode == 0, done.stdout
    seen = results["shaped"]["output"]
    assert [seen["ray"][name] for name in ("CPU", "GPU", "key")] == [2, 1, 2]
    assert sorted(node["name"] for node in seen["nodes"]) == ["gpu-1", "head"]
    assert seen["on_a_node"] == "hello"
    assert not is_running(int((tmp_path / "daemon").read_text()))
    assert with_variable("STARTED_BY", str(tmp_path)) == []


def test_on_a_given_cluster_each_end_is_told_apart_and_the_cluster_stays(cluster, release):
    tests = {
        "fails": {"script": "exit 3"},
        "hangs": {"script": "sleep 600", "timeout": 0.2},
        "short": {"script": "true", "wait_for_nodes": {"num_nodes": 3, "timeout": 0.2}},
        "passes": {"script": "python look.py"},
    }
    compute = "{head_node: {}, worker_nodes: [{name: a, resources: {CPU: 1}}]}"
    token = {"TRIALYARD_TOKEN": cluster.env["TRIALYARD_TOKEN"]}
    done, results = release(tests, "--address", cluster.address, compute=compute, env=token)
    assert done.returncode == 1
    assert [each["status"] for each in results.values()] == ["failed", "timeout", "cluster-failed", "passed"]
    assert "2 of 3 nodes" in results["short"]["message"]
    assert results["passes"]["output"]["ray"]["a100"] == 2


def test_a_cluster_that_does_not_answer_is_not_the_scripts_failure(release):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done, results = release({"a": {"script": "true"}}, "--address", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (done.returncode, results["a"]["status"]) == (1, "cluster-failed")


def test_a_shape_too_large_for_this_machine_is_refused_with_its_memory(release):
    compute = "{head_node: {}, worker_nodes: [{name: a, min_nodes: 99999, max_nodes: 99999}]}"
    done, results = release({"a": {"script": "true"}}, compute=compute)
    assert (done.returncode, results["a"]["status"]) == (1, "refused")
    assert "GiB of memory" in results["a"]["message"]


def test_an_error_in_a_chosen_test_starts_nothing(release):
    done, results = release(
        {"a": {"script": "true"}, "b": {"script": "true", "wait_for_nodes": {"num_nodes": 2}}}
    )
    assert (done.returncode, results) == (1, {})
    assert "[wait-unreachable]" in done.stderr


def test_our_own_release_tests_have_no_findings():
    assert json.loads(cli({}, "release", "validate", OUR_TESTS, "--json").stdout)["findings"] == []
