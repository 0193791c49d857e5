"""Real nodes whose NVML is a stand-in."""

import json
import os
import time
from contextlib import ExitStack
from pathlib import Path

import pynvml
import pytest

import trialyard as ty
from support.cluster import cli, status, wait_until
from support.hosts import Host
from support.nvml import A100_40, A100_80, GIB, T4, Card, Nvml, uuid_of
from trialyard.rpc.client import Client

pytestmark = pytest.mark.slow

LABEL = "ray.io/accelerator-type"
ON_PAIR = {"label_selector": {"kind": "pair"}}


@pytest.fixture(scope="module")
def _lab(tmp_path_factory):
    """`pair` has two cards of 40 GiB. `mixed` has a T4, a card of 80 GiB, and one that is cut into slices."""
    folder = tmp_path_factory.mktemp("lab")
    pair = Nvml(folder / "pair", Card(), Card())
    slices = dict.fromkeys([0, 3], Card(f"{A100_40} MIG 1g.5gb", 5))
    mixed = Nvml(folder / "mixed", Card(T4, 15, 11), Card(A100_80, 80, 77), Card(slices=slices))
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in pair.env.items():
                patch.setenv(name, value)
            head = {"name": "pair", "num_cpus": 16, "num_gpus": None, "labels": {"kind": "pair"}}
            cluster = stack.enter_context(ty.LocalCluster([head], {"strict": {"idle_gpu_timeout": "3s"}}))
            for name, value in mixed.env.items():
                patch.setenv(name, value)
            cluster.add_node(name="mixed", num_cpus=16, num_gpus=None, labels={"kind": "mixed"})
        cluster.nvml = pair
        yield cluster


@pytest.fixture
def lab(_lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield _lab
    _lab.nvml.cards = [Card(), Card()]
    _lab.nvml.save()
    wait_until(lambda: ty.available_resources() == ty.cluster_resources(), "everything to be free again")


def node(name):
    return next(each for each in ty.nodes() if each["name"] == name)


def problem_of(index):
    return node("pair")["gpus"][index]["problem"]


def devices(config):
    return {"seen": os.environ["CUDA_VISIBLE_DEVICES"], "order": os.environ["CUDA_DEVICE_ORDER"]}


def test_status_shows_each_device_and_a_label_selects_the_model(lab):
    pair, mixed = status(lab.env)["nodes"]
    assert pair["gpus"] == [
        {"id": n, "model": A100_40, "memory_bytes": 40 * GIB, "problem": ""} for n in "01"
    ]
    assert (pair["labels"][LABEL], LABEL in mixed["labels"], mixed["total"]["GPU"]) == ("A100", False, 4)
    assert [gpu["id"] for gpu in mixed["gpus"]] == [uuid_of(0), uuid_of(1), uuid_of(2, 0), uuid_of(2, 3)]
    shown = " ".join(cli(lab.env, "status").stdout.split())
    assert f"pair {A100_40} 40 GiB 0 1" in shown and "MIG 1g.5gb 5 GiB MIG-00020001 MIG-00020004" in shown
    (trial,) = ty.run(devices, resources={"gpu": 2, "label_selector": {LABEL: "A100"}})
    assert (trial.metrics["seen"], trial.metrics["order"]) == ("0,1", "PCI_BUS_ID")


def test_a_request_by_memory_gets_a_device_that_is_large_enough_and_that_one_is_measured(lab):
    def train(config):
        time.sleep(1.5)
        return devices(config)

    assert ty.validate({"cpu": 0.1, "gpu_memory": "10GiB"}).max_concurrent == 4 + 4 + 1 + 8
    (trial,) = ty.run(train, resources={"gpu_memory": "60GiB"})
    assert trial.metrics["seen"] == uuid_of(1)
    with ty.reserve({"gpu_memory": "60GiB"}):
        assert node("mixed")["reserved"]["GPU"] == 0.75
    assert (trial.attempts[0].gpu_percent, trial.attempts[0].peak_gpu_memory_bytes) == (77, GIB // 2)
    (small,) = ty.run(devices, resources={"gpu_memory": "4GiB", "label_selector": {"kind": "mixed"}})
    assert small.metrics["seen"] == uuid_of(2, 0)


@pytest.mark.parametrize("crashes", [True, False], ids=["crashes", "hangs"])
def test_a_trial_whose_gpu_falls_off_the_bus_moves_without_spending_a_retry(lab, crashes):
    nvml = lab.nvml

    def train(config):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            nvml.change(0, error=pynvml.NVML_ERROR_GPU_IS_LOST)
            time.sleep(0 if crashes else 1000)
            raise RuntimeError("CUDA error: unspecified launch failure")
        return devices(config)

    (trial,) = ty.run(train, resources={"gpu": 1, **ON_PAIR})
    assert (trial.status, trial.failures, trial.metrics["seen"]) == ("completed", 0, "1")
    assert [each.outcome for each in trial.attempts] == ["lost", "completed"]
    assert (
        "GPU 0 of node pair gets no work: it is lost: it has fallen off the bus"
        in cli(lab.env, "status").stdout
    )
    assert (node("pair")["problem"], node("pair")["available"]["GPU"]) == ("", 1)


def test_trials_avoid_a_device_that_a_stranger_has_filled_and_a_wait_names_that(lab, drivers):
    lab.nvml.change(0, processes={os.getpid(): 38 * GIB})
    assert f"outside trialyard (pid {os.getpid()})" in wait_until(lambda: problem_of(0), "the problem")
    results = ty.run(devices, num_samples=4, resources={"gpu": 0.5, **ON_PAIR})
    assert {trial.metrics["seen"] for trial in results} == {"1"}
    both = drivers.start(
        lab.env, f"import trialyard as ty; ty.run(lambda _: {{}}, resources={ {'gpu': 2, **ON_PAIR} })"
    )
    wait_until(lambda: "GPU 0 has its memory filled by a process outside" in both.output, "the reason")
    lab.nvml.change(0, processes={})
    assert "1 completed" in both.finish()


def test_a_trial_that_passes_its_gpu_memory_is_killed_only_where_that_is_enforced(lab):
    nvml, request = lab.nvml, {"gpu_memory": "10GiB", **ON_PAIR}

    def train(config):
        nvml.change(0, processes={os.getpid(): 12 * GIB})
        time.sleep(config["seconds"])

    (spared,) = ty.run(train, param_space={"seconds": 3}, resources=request)
    assert (spared.status, spared.attempts[0].peak_gpu_memory_bytes) == ("completed", 12 * GIB)
    config = {"queues": {"strict": {"idle_gpu_timeout": "3s"}}}
    config |= dict.fromkeys(["storage_path", "max_drivers", "fair_share_half_life"])
    with Client(lab.address, lab.env["TRIALYARD_TOKEN"]) as client:
        client.reload(json.dumps(config | {"enforce_memory": True}), "")
        try:
            (killed,) = ty.run(train, param_space={"seconds": 1000}, resources=request)
        finally:
            client.reload(json.dumps(config), "")
    assert "it used 12 GiB and had asked for 10 GiB of gpu_memory" in killed.error


def test_an_idle_trial_is_warned_checkpoints_and_gives_its_gpus_to_one_that_waits(lab, drivers):
    source = f"""
        import os, time, trialyard as ty
        def train(config):
            open({str(Path("started").absolute())!r}, "w").close()
            while not ty.get_checkpoint():
                time.sleep(0.1)
                if ty.should_checkpoint():
                    ty.report({{}}, checkpoint=ty.get_context().trial_dir)
        resources, options = { {"gpu": 2, **ON_PAIR} }, {{"queue": "strict", "priority": 9}}
        (trial,) = ty.run(train, resources=resources, options=options, adaptive=True, verbose=0)
        print("outcomes", [each.outcome for each in trial.attempts])
    """
    idle = drivers.start(lab.env, source)
    wait_until(Path("started").exists, "the idle trial")
    assert ty.run(devices, resources={"gpu": 1, **ON_PAIR}).trials[0].status == "completed"
    printed = idle.finish()
    assert "has left its GPUs on pair idle for 3s" in printed and "['preempted', 'completed']" in printed


def test_an_idle_shell_is_warned_and_ended_but_never_while_its_gpu_cannot_be_measured(lab, drivers, tmp_path):
    lab.nvml.change(1, percent=-1)
    (host := Host(tmp_path / "client")).env |= lab.env
    command = ["--gpu", 1, "-cfg", "queue=strict,grace_period=1", "--", "sh", "-c", "echo on; sleep 60"]
    cli(lab.env, "drain", "mixed")
    try:
        with (
            ty.reserve({"gpu": 1}),
            host.popen("-m", "trialyard", "exec", *command) as shell,
        ):
            assert shell.stdout.readline() == "on\n"
            waiting = drivers.start(
                lab.env, "import trialyard as ty; ty.run(lambda _: {}, resources={'gpu': 1})"
            )
            wait_until(lambda: "GPUs held by" in waiting.output, "the wait")
            time.sleep(7)  # Longer than the timeout, a report and the grace period together.
            assert shell.poll() is None
            lab.nvml.change(1, percent=0)
            warning, error = shell.communicate(timeout=90)[1].splitlines()[-2:]
            assert "Unless they are used" in warning and "idle_gpu_timeout of its queue, 3s" in error
            waiting.finish()
    finally:
        cli(lab.env, "drain", "mixed", "--undo")


def test_a_node_whose_driver_and_library_mismatch_says_so_and_still_runs_other_work(tmp_path):
    nvml = Nvml(tmp_path / "driver", Card())
    nvml.init_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    nvml.save()
    with Host(tmp_path / "host") as host:
        host.env |= nvml.env
        host.address = host.cli("start", "--head", "--port", 0).split()[5].rstrip(".")
        assert "mismatch" in host.last_stderr and "mismatch" in host.nodes()["head"]["problem"]
        assert "Node head gets no GPU work" in (shown := host.cli("status")) and "gets no work" not in shown
        assert "mismatch" in host.cli("exec", "--gpu", 1, "true", status=2)
        assert host.cli("exec", "echo", "ran") == "ran\n"


OTHER_VENDORS = """
from trialyard.worker.imports import after_import
def find_devices():
    from ray._private import accelerators
    found = {"AMDGPU": (2, "AMD-Instinct-MI300X-OAM"), "Neuron": (4, None), "TPU": (4, None)}
    manager, (count, model) = getattr(accelerators, "%(vendor)sAcceleratorManager"), found["%(vendor)s"]
    manager.get_current_node_num_accelerators = lambda: count
    if model:
        manager.get_current_node_accelerator_type = lambda: model
after_import("ray._private.accelerators", find_devices)
"""


@pytest.mark.parametrize(
    ("vendor", "resource", "total", "variable", "label"),
    [
        ("AMDGPU", "GPU", 2, "HIP_VISIBLE_DEVICES", "AMD-Instinct-MI300X-OAM"),
        ("Neuron", "neuron_cores", 4, "NEURON_RT_VISIBLE_CORES", "aws-neuron-core"),
        ("TPU", "TPU", 4, "TPU_VISIBLE_CHIPS", None),
    ],
)
def test_other_accelerators_that_ray_finds_are_offered_and_assigned_under_its_names(
    tmp_path, vendor, resource, total, variable, label
):
    (tmp_path / "sitecustomize.py").write_text(OTHER_VENDORS % {"vendor": vendor})
    script = f"""
import json, os, trialyard as ty
def see(config):
    return {{"seen": os.environ["{variable}"]}}
with ty.LocalCluster([{{"num_gpus": None}}]), ty.reserve({{"cpu": 0, "{resource}": 1}}):
    (trial,) = ty.run(see, resources={{"{resource}": 1}}, verbose=0)
    print(json.dumps([ty.nodes()[0], trial.metrics]))
"""
    (host := Host(tmp_path / "host")).env["PYTHONPATH"] = str(tmp_path)
    record, metrics = json.loads(host.python("-c", script))
    assert (record["total"][resource], record["labels"].get(LABEL), metrics["seen"]) == (total, label, "1")
    assert record["usage"]["gpus"] == []
