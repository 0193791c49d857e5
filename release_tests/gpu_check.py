"""Checks trialyard on this machine's NVIDIA GPUs, in about a minute, and says what it skipped.

    python release_tests/gpu_check.py

It starts a cluster of its own on loopback, and needs only NVIDIA's driver. Nothing else should use the GPUs
meanwhile. It exits with status 1 if a check fails.
"""

import ctypes
import os
import sys
import tempfile
import threading
import time
import uuid

import trialyard as ty
from trialyard.node.gpus import detect_gpus

MIB = 2**20
BLOCK = 512 * MIB
DEADLINE_SECONDS = 280


class SkippedError(Exception):
    pass


def expect(holds, problem):
    if not holds:
        raise AssertionError(problem)


def use_gpu(config):
    """Keeps the first visible device busy through CUDA's driver, and says which one that was."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if error := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {error}")

    device, count, context, block = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    name, size = ctypes.create_string_buffer(16), ctypes.c_size_t(BLOCK)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetUuid_v2", name, device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(block), size)
    began = time.time()
    while time.time() < began + config["seconds"]:
        for _ in range(20):
            call("cuMemsetD8_v2", block, ctypes.c_ubyte(1), size)
        call("cuCtxSynchronize")
    used = {"id": os.environ["CUDA_VISIBLE_DEVICES"], "uuid": str(uuid.UUID(bytes=name.raw))}
    return used | {"visible": count.value, "began": began, "ended": time.time()}


def run(resources, trials, seconds):
    with tempfile.TemporaryDirectory() as folder:
        space = {"seconds": seconds}
        results = ty.run(
            use_gpu,
            param_space=space,
            num_samples=trials,
            resources=resources,
            storage_path=folder,
            verbose=0,
        )
    for trial in results:
        expect(trial.status == "completed", str(trial.error).strip().rpartition("\n")[2])
    return results.trials


def check_detection(gpus):
    """Each trial's device, as CUDA knows it, is the one that the agent measures under that id."""
    measured = {gpu.id: gpu.uuid for gpu in detect_gpus(None).gpus}
    seen = [trial.metrics for trial in run({"cpu": 0.1, "gpu": 1}, len(gpus), 3)]
    for each in seen:
        expect(each["visible"] == 1, f"a trial with one GPU saw {each['visible']}")
        expect(measured[each["id"]].endswith(each["uuid"]), f"GPU {each['id']} is {each['uuid']} to CUDA")
    models = ", ".join(f"{gpu['model']} ({(gpu['memory_bytes'] or 0) // MIB:,} MiB)" for gpu in gpus)
    return f"{models}; trials ran on {len({each['id'] for each in seen})}"


def check_usage(gpus):
    (attempt,) = run({"gpu": 1}, 1, 8)[0].attempts
    memory, percent = attempt.peak_gpu_memory_bytes, attempt.gpu_percent
    if not gpus[0]["memory_bytes"]:
        raise SkippedError("the device does not tell its memory")
    expect((memory or 0) >= BLOCK, f"the trial held {BLOCK:,} bytes, and {memory} were recorded")
    if percent is None and gpus[0]["id"].startswith("MIG-"):
        return f"{memory // MIB:,} MiB; utilisation is skipped, since a MIG slice has none"
    expect((percent or 0) >= 30, f"the trial kept its GPU busy, and {percent}% was recorded")
    return f"{memory // MIB:,} MiB, {percent:.0f}% busy"


def ran_together(trials):
    first, second = (trial.metrics for trial in trials)
    expect(first["uuid"] == second["uuid"], "the two trials used different devices")
    expect(max(first["began"], second["began"]) < min(first["ended"], second["ended"]), "they took turns")
    return first["id"]


def check_sharing(gpus):
    return f"two trials ran on GPU {ran_together(run({'gpu': 0.5}, 2, 8))} at once"


def check_request_by_memory(gpus):
    if not (sizes := [gpu["memory_bytes"] for gpu in gpus if gpu["memory_bytes"]]):
        raise SkippedError("no device tells its memory")
    request = ty.Resources(cpu=0.01, gpu_memory=(size := max(sizes) // 4))
    fitting = ty.validate(request).max_concurrent
    expect(fitting >= 4 * sizes.count(max(sizes)), f"only {fitting} fit")
    run(request, 2, 3)
    return f"{size // MIB:,} MiB fits {fitting} times, and two such trials ran"


def check_idle_lease(gpus):
    if any(gpu["id"].startswith("MIG-") for gpu in gpus):
        raise SkippedError("a MIG slice has no utilisation, and so never counts as idle")
    with ty.reserve(ty.Bundles([{"GPU": len(gpus)}]), options={"queue": "strict", "grace_period": 2}):
        began = time.time()
        (trial,) = run({"gpu": 1}, 1, 1)
    waited = trial.metrics["began"] - began
    expect(waited >= 5, f"the reservation lost its GPUs after {waited:.0f} s, before its timeout")
    return f"a reservation gave its idle GPUs to a waiting trial after {waited:.0f} s"


CHECKS = {
    "detection": check_detection,
    "usage": check_usage,
    "two trials share a card": check_sharing,
    "a request by memory": check_request_by_memory,
    "an idle lease": check_idle_lease,
}


def outcome_of(check, gpus):
    try:
        if not gpus:
            raise SkippedError("this machine has no NVIDIA GPU that can take work")
        return "passed", check(gpus)
    except SkippedError as reason:
        return "skipped", reason
    except (AssertionError, ty.TrialyardError) as error:
        return "FAILED", error


def give_up():
    """The cluster ends with this process."""
    print(f"FAILED: the next check had not ended after {DEADLINE_SECONDS} s in all.", flush=True)
    os._exit(1)


def main():
    (timer := threading.Timer(DEADLINE_SECONDS, give_up)).daemon = True
    timer.start()
    outcomes, began = [], time.monotonic()
    with ty.LocalCluster([{"num_cpus": 64, "num_gpus": None}], {"strict": {"idle_gpu_timeout": "5s"}}):
        (node,) = ty.nodes()
        if node["problem"]:
            print(f"FAILED: {node['problem']}")
            return 1
        for gpu in (each for each in node["gpus"] if each["problem"]):
            print(f"skipped: GPU {gpu['id']}, which {gpu['problem']}")
        gpus = [gpu for gpu in node["gpus"] if gpu["model"] and not gpu["problem"]]
        for name, check in CHECKS.items():
            outcome, detail = outcome_of(check, gpus)
            outcomes.append(outcome)
            print(f"{outcome}: {name}: {detail}", flush=True)
    counts = ", ".join(f"{outcomes.count(each)} {each.lower()}" for each in ("passed", "skipped", "FAILED"))
    print(f"{counts} in {time.monotonic() - began:.0f} s.")
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
