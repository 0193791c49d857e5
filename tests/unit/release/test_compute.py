import pytest

from trialyard.model.errors import InfeasibleError
from trialyard.release.compute import read_compute
from trialyard.release.shape import local_nodes
from trialyard.release.templates import Renderer

PLENTY = 2**40
HEAD = "head_node_type: {instance_type: m5.large}\n"


@pytest.fixture
def read(write):
    with Renderer() as renderer:
        yield lambda content: read_compute(write("c.yaml", content), renderer)


def test_both_forms_give_the_same_nodes(read):
    older, older_findings = read("""
        max_workers: 0
        head_node_type: {instance_type: m5.xlarge, resources: {cpu: 0}}
        worker_node_types:
          - name: GPU pool
            instance_type: g4dn.12xlarge
            min_workers: "1"
            max_workers: 10
            use_spot: false
            labels: {zone: west}
            resources: {gpu: 2, object_store_memory: 1000, custom_resources: {license: 3}}
    """)
    newer, newer_findings = read("""
        head_node: {instance_type: m5.xlarge, resources: {CPU: 0}}
        worker_nodes:
          - name: GPU pool
            instance_type: g4dn.12xlarge
            min_nodes: 1
            labels: {zone: west}
            resources: {GPU: 2, memory: 4Gi, license: 3}
    """)
    assert older_findings == newer_findings == []
    assert (older.min_nodes, older.max_nodes) == (newer.min_nodes, newer.max_nodes) == (2, 11)
    worker = {"num_cpus": 48, "num_gpus": 2, "resources": {"license": 3}, "labels": {"zone": "west"}}
    for compute in older, newer:
        assert local_nodes(compute, 0, PLENTY) == [
            {"name": "head", "num_cpus": 0, "num_gpus": 0, "resources": {}, "labels": {}},
            {"name": "GPU-pool-1", **worker},
        ]


def test_groups_grow_in_file_order_to_meet_the_wait(read):
    compute, _ = read("worker_nodes: [{name: a, max_nodes: 1}, {name: b}, {name: c, min_nodes: 1}]")
    assert [node["name"] for node in local_nodes(compute, 5, PLENTY)] == ["head", "a-1", "b-2", "b-3", "c-4"]


def test_a_shape_too_large_is_refused_with_the_memory_that_it_needs(read):
    compute, _ = read("worker_nodes: [{min_nodes: 999999999, max_nodes: 999999999}]")
    with pytest.raises(InfeasibleError, match=r"1,000,000,000 nodes would need about [\d,.]+ GiB.* 8.0 GiB"):
        local_nodes(compute, 0, 8 * 2**30)


def test_templates_see_the_environment_and_an_unset_name_is_empty(read, monkeypatch):
    monkeypatch.setenv("WORKERS", "4")
    compute, _ = read(
        HEAD + "worker_node_types:\n"
        "- name: w{{ env['NOT_SET_ANYWHERE'] }}\n"
        "  min_workers: {{ env.WORKERS }}\n"
        "  max_workers: {{ env.get('NOT_SET_ANYWHERE', 6) }}\n"
    )
    assert (compute.workers[0].name, compute.min_nodes, compute.max_nodes) == ("w", 5, 7)


def test_an_unknown_instance_type_is_a_warning_unless_resources_size_it(read):
    compute, (finding,) = read("head_node_type:\n  name: h\n  instance_type: mystery\n")
    assert (finding.level, finding.code, finding.line) == ("warning", "instance-type-unknown", 3)
    assert (compute.head.cpus, compute.head.gpus) == (1, 0)
    assert read("head_node_type: {instance_type: mystery, resources: {cpu: 2, gpu: 0}}")[1] == []
    assert read("head_node_type: {resources: {cpu: 2}}")[1] == []


@pytest.mark.parametrize(
    ("content", "code", "line", "part"),
    [
        ("", "compute-malformed", 1, "the file is empty"),
        ("region: x", "compute-malformed", 1, "describes no nodes"),
        (HEAD + "worker_nodes: []", "compute-malformed", 1, "mixes the two forms"),
        (HEAD + "a: b: c\n", "compute-malformed", 2, "not valid YAML"),
        (HEAD + "a: {{ env[ }}\n", "compute-malformed", 2, "does not render"),
        (HEAD + "a: {{ 1 / 0 }}\n", "compute-malformed", 2, "division by zero"),
        (HEAD + "a: {{ env.__class__.__name__ }}\n", "compute-malformed", 2, "unsafe"),
        (HEAD + "{% include 'compute.yaml' %}\n", "compute-malformed", 2, "does not render"),
        ((HEAD + "# größe").encode("cp1252"), "compute-malformed", 2, "Save it as UTF-8"),
        (HEAD + HEAD, "duplicate-key", 2, "already given on line 1"),
        ("worker_node_types: []", "missing-key", 1, "'head_node_type'"),
        (HEAD + "worker_node_types:\n- min_workers: two", "wrong-type", 3, "expected a whole number"),
        (HEAD + "worker_node_types:\n- min_workers: -1", "invalid-value", 3, "greater than or equal to 0"),
        ("head_node:\n  resources: {CPU: 1, license: 0.5}", "wrong-type", 2, "expected a whole number"),
        ("head_node: {resources: {CPU: 1}}\nworker_nodes:\n- {instance_type: m5.large, min_nodes: 11}",
         "min-above-max", 3, "min_nodes is 11, above max_nodes, which is 10"),
    ],
)  # fmt: skip
def test_a_faulty_file_gives_an_error_at_its_line(read, content, code, line, part):
    compute, (finding,) = read(content)
    assert (compute, finding.level, finding.code, finding.line) == (None, "error", code, line)
    assert part in finding.message


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1 s of CPU time"),
        ("{{ 'x' * 10**10 }}", "512 MiB of memory"),
        ("{{ 'x' * 2000000 }}", "1,000,000 characters"),
    ],
    ids=["loops", "memory", "output"],
)
def test_a_runaway_template_is_refused_and_the_next_file_still_renders(read, template, limit):
    _, (finding,) = read(template)
    assert limit in finding.message
    assert read(HEAD)[0].head.cpus == 2
