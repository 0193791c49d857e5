"""The TorchX plugin, under TorchX's release and its nightly. No node has either, or the plugin."""

import json
import re
import shutil
from pathlib import Path

import pytest

import trialyard as ty
from cluster.test_laptop import GATEWAY, HEAD, WORKER, hosts  # noqa: F401
from support.cluster import cli, status, wait_until
from support.torchx_versions import CLI, VERSIONS, env_of, python

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "programs/torchx_apps"
FOR_THE_ATTEMPT = "static --rdzv_endpoint $$TORCHX_RANK0_HOST:$$TORCHX_RANK0_PORT"


@pytest.fixture(scope="module", params=VERSIONS)
def dry_runs(request, _shared_cluster, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("workspace"), _shared_cluster.env
    for name in ("train.py", "a [1].log", "keep.log", "data/large.bin", "lib/data"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
    # To TorchX, but not to git, `data` names only the one at the top.
    (folder / ".torchxignore").write_text("*.log\n!keep.log\ndata")
    before = [job["id"] for job in status(env)["jobs"]]
    found = json.loads(python(request.param, env, PROGRAMS / "dry_runs.py", cwd=folder).stdout)
    assert [job["id"] for job in status(env)["jobs"]] == before
    return found


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("echo", ["1 CPU", "1 GiB", "starts now", "adaptive false", "echo 'hello world'", "ships nothing"]),
        ("options", ["queue=capped, priority=5, grace_period=2.5", "adaptive true"]),
        ("whole seconds", ["grace_period=3"]),
        ("ddp", [FOR_THE_ATTEMPT, "--nnodes $$TORCHX_NUM_REPLICAS --nproc_per_node 2", "retries 2"]),
        ("workers", ["OMP_NUM_THREADS=1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=90"]),
        ("one node", [FOR_THE_ATTEMPT, "--node_rank ${replica_id} train.py"]),
        ("static", ["$$TORCHX_RANK0_HOST:1234", "--node_rank ${replica_id} train.py"]),
        ("range", ["adaptive true", "1 to 3"]),
        ("named", ["512 MiB"]),
        ("labels", ["1 GPU", "a100", "zone", "now, on worker"]),
        ("workspace", ["(3 files, 3 B)"]),
    ],
)
def test_a_dry_run_shows_the_request_and_stores_nothing(dry_runs, case, parts):
    assert [part for part in parts if part not in dry_runs[case]["shown"]] == [], dry_runs[case]
    assert dry_runs[case]["warnings"] == []


def test_a_placeholder_for_an_image_and_a_port_get_a_warning_each(dry_runs):
    image, port = dry_runs["placeholder"]["warnings"]
    assert "'dummy' is not used" in image and "board (6006) is not reserved" in port


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("misspelt option", "Did you mean 'priority'"),
        ("not a flag", "adaptive is true or false"),
        ("queue", "no queue 'nowhere'"),
        ("priority", "capped"),
        ("limit", "capped"),
        ("too large", "8 GPU"),
        ("fixed range", "adaptive"),
        ("roles", "2 roles: main, server"),
        ("mounts", "has mounts"),
        ("image", "'python:3.11'"),
        ("image under a workspace", "'python:3.11'"),
        ("policy", "retry_policy REPLICA"),
        ("capability", "fast is True"),
        ("backend", "rdzv_backend is etcd"),
        ("devices", "cannot set CUDA_VISIBLE_DEVICES"),
        ("remote workspace", "memory://project"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dry_runs, case, named):
    assert re.match(f"(InvalidRequest|Infeasible)Error: .*{re.escape(named)}", dry_runs[case]["shown"], re.S)


@pytest.mark.parametrize("version", VERSIONS)
def test_torchx_keeps_its_own_schedulers_and_its_default(version, tmp_path):
    source = """
from torchx.cli.main import main
from torchx.runner import get_runner
from torchx.schedulers import DEFAULT_SCHEDULER_MODULES as own, get_default_scheduler_name
from torchx.util.entrypoints import metadata

assert get_default_scheduler_name() == next(iter(own))
assert own.items() <= {(e.name, e.module) for e in metadata.entry_points(group="torchx.schedulers")}
main(["runopts"])
main(["run", "-s", "local_cwd", "utils.touch", "--file", "touched"])
get_runner().dryrun_component("utils.echo", [], "trialyard")
"""
    done = python(version, {}, "-c", source, status=1, cwd=tmp_path)
    assert "Higher goes first" in done.stdout and (tmp_path / "touched").exists()
    assert "No cluster is running" in done.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_apps_run_fail_wait_and_are_cancelled(cluster, version, tmp_path):
    (tmp_path / "left-out.txt").touch()
    (tmp_path / ".torchxignore").write_text("*.txt")
    app_id = python(version, cluster.env | {"PASSWORD": "hunter2"}, PROGRAMS / "lives.py").stdout.strip()

    cli(cluster.env, "pull", app_id, "pulled")
    code = {path.name: path.read_bytes() for path in (tmp_path / "pulled/code/1").iterdir()}
    assert b"greeter" in code["trainable.pickle"] and not any(b"hunter2" in each for each in code.values())


def test_a_range_shrinks_for_a_higher_priority_and_goes_on_from_its_checkpoint(cluster, tmp_path):
    shutil.copy(PROGRAMS / "train.py", tmp_path)
    ddp = ("dist.ddp", "-j", "1:2x1", "--memMB", 100, "--script", "train.py", "--", tmp_path / "gate")
    handle = python("release", cluster.env, *CLI, "run", "-s", "trialyard", *ddp).stdout.strip()
    job = ty.get_job(handle.rpartition("/")[2])
    try:
        wait_until(lambda: [len(trial.history) for trial in job.results()] == [10], "half of the steps")
        with ty.reserve({"cpu": 2}, options={"priority": 1}):
            (tmp_path / "gate").touch()
            (trial,) = job.wait(200)
    finally:
        job.cancel()

    assert (trial.status, trial.failures, trial.preemptions) == ("completed", 0, 1), trial.error
    assert [report["step"] for report in trial.history] == list(range(30))
    log = python("nightly", cluster.env, *CLI, "log", "--regex", r"\]:(rank|weight)", f"{handle}/train/0")
    assert re.findall(r"of \d|step \d+|weight .*", log.stdout) == [
        *("of 2", "step 0", "of 1", "step 11", "weight 3.00")
    ]


def test_a_laptop_trains_two_ddp_apps_at_once_on_the_same_two_nodes(hosts, tmp_path):  # noqa: F811
    head, worker, laptop = hosts
    head.start_head("--node-ip-address", HEAD, "--num-cpus", 3)
    worker.address, worker.env["TRIALYARD_TOKEN"] = head.address, head.home.token()
    worker.join("worker", "--node-ip-address", WORKER, "--num-cpus", 3)
    laptop.env |= {"TRIALYARD_ADDRESS": f"{GATEWAY}:7400", "TRIALYARD_TOKEN": head.home.token()}
    (laptop.disk / "project").mkdir()
    shutil.copy(PROGRAMS / "train.py", laptop.disk / "project")

    def torchx(version, *arguments):
        laptop.env |= env_of(version)
        return laptop.python(*CLI, *arguments)

    # The first has no room for both replicas on one node, and leaves the second one CPU on each.
    handles = {}
    for version, cpus in zip(VERSIONS, (2, 1), strict=True):
        run = ("run", "-s", "trialyard", "-cfg", f"priority={cpus}", "--workspace", "project", "dist.ddp")
        ddp = ("-j", "2x1", "--cpu", cpus, "--memMB", 100, "--script", "train.py", "--", tmp_path / "gate")
        handles[version] = torchx(version, *run, *ddp).strip()
    logs = lambda: [path.read_text() for path in head.disk.glob("home/jobs/*/experiment/output.log")]  # noqa: E731
    wait_until(lambda: [log.count("half way") for log in logs()] == [2, 2], "both to be half way", 200)
    assert [job["priority"] for job in head.status()["jobs"] if job["state"] == "running"] == [2, 1]
    (tmp_path / "gate").touch()

    for version, handle in handles.items():
        log = torchx(version, "log", "--tail", handle)
        places = sorted(re.findall(r"train/(\d)\S* \[0\]:rank (\d) of 2 on (\w+)", log))
        assert [place[:2] for place in places] == [("0", "0"), ("1", "1")], log
        assert {node for *_, node in places} == {"head", "worker"} and log.count("weight 3.00") == 2
    assert torchx("release", "list", "-s", "trialyard").count("SUCCEEDED") == 2
