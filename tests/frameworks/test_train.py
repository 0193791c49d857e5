"""Ray Train's trainers on a real cluster. Each run takes many seconds to start, so each test checks much."""

import json
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import job, wait_until

pytestmark = pytest.mark.slow

QUICK_POLLS = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}

TORCH_SCRIPT = """
    import json, os, pathlib, tempfile, time
    import ray.train, torch
    from ray.train import Checkpoint, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from trialyard.executor.train_jobs import patch_train
    import own_module

    HERE = pathlib.Path.cwd()
    os.environ["SET_BY_SCRIPT"] = "3"

    def loop():
        step = total = 0
        if saved := ray.train.get_checkpoint():
            with saved.as_directory() as folder:
                step, total = json.loads(pathlib.Path(folder, "state").read_text())
        is_first = ray.train.get_context().get_world_rank() == 0
        if is_first:
            with open(HERE / "starts", "a") as log:
                print(step, file=log)
        while True:
            shared = torch.tensor([own_module.gain(), (HERE / "end").exists()])
            torch.distributed.all_reduce(shared)
            step, total = step + 1, total + int(shared[0])
            # After the first step it saves only when it is asked to leave, and at its end.
            if ray.train.get_preemption_info() or shared[1] or step == 1:
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, "state").write_text(json.dumps([step, total]))
                    checkpoint = Checkpoint.from_directory(folder) if is_first else None
                    ray.train.report({"step": step, "total": total}, checkpoint)
            # It waits until the controller has the first checkpoint, which must not count as the next.
            if step == 3 and ray.train.get_all_reported_checkpoints():
                (HERE / "trains").touch()
            if shared[1]:
                return
            time.sleep(0.05)

    patch_train(True, {"queue": "capped", "grace_period": 200})
    run = RunConfig(name="two-workers", storage_path=str(HERE))
    result = TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    (HERE / "result").write_text(json.dumps([result.metrics, result.checkpoint.filesystem.type_name]))
"""


def test_a_torch_trainer_waits_for_its_queues_limit_and_gives_way_to_a_higher_priority(cluster, drivers):
    def until(condition, what):
        wait_until(lambda: driver.poll() is not None or condition(), what, 200)
        assert driver.poll() is None, driver.output

    Path("own_module.py").write_text("import os\ndef gain(): return int(os.environ['SET_BY_SCRIPT'])")
    with ty.reserve({"cpu": 2}, options={"queue": "capped"}):
        driver = drivers.start(cluster.env | QUICK_POLLS, TORCH_SCRIPT)
        until(lambda: "queue capped is at its limit of 3 CPU" in driver.output, "the wait to be explained")
        assert (job(cluster, "two-workers")["state"], Path("starts").exists()) == ("waiting", False)
    until(Path("trains").exists, "training")
    assert job(cluster, "two-workers")["held"] == {"CPU": 2}
    assert not any(node["outside"] for node in ty.nodes())
    with ty.reserve(ty.Bundles([{"CPU": 2}] * 2), options={"priority": 10}):
        until(lambda: job(cluster, "two-workers")["state"] == "waiting", "the trainer to wait again")
        Path("end").touch()
    output = driver.finish()

    first, second = map(int, Path("starts").read_text().split())
    assert first == 0 and second >= 3
    assert json.loads(Path("result").read_text()) == [
        {"step": second + 1, "total": 6 * (second + 1)},
        "local",
    ]
    assert "gives its workers back" in output and "Traceback" not in output
    assert job(cluster, "two-workers")["state"] == "finished"


def train_until_stopped(config):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def loop():
        while True:
            ray.train.report({"group": ray.util.placement_group_table()[_group_id()]["name"]})

    def _group_id():
        return ray.util.get_current_placement_group().id.hex()

    run = ray.train.RunConfig(name="inner", storage_path=config["storage"], callbacks=[TuneReportCallback()])
    DataParallelTrainer(loop, scaling_config=ray.train.ScalingConfig(), run_config=run).fit()


def test_a_trainer_in_a_trial_has_a_lease_with_the_options_of_the_trials_job_until_the_trial_stops(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr("trialyard.executor.experiment._MAY_FORK", False)
    (trial,) = ty.run(
        train_until_stopped,
        param_space={"storage": str(tmp_path)},
        stop={"training_iteration": 3},
        adaptive=True,
        options={"queue": "capped", "priority": 4},
        runtime_env={"env_vars": QUICK_POLLS},
        name="outer",
    ).trials

    assert (trial.status, len(trial.history), trial.error) == ("stopped", 3, None)
    assert trial.metrics["group"].startswith("trialyard-lease-")
    inner = job(cluster, f"inner@{job(cluster, 'outer')['id']}")
    assert [inner[key] for key in ("queue", "priority", "adaptive", "state")] == [
        "capped",
        4,
        True,
        "finished",
    ]
