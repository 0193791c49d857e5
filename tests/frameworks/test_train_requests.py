"""What a trainer asks for, and what is refused before anything starts."""

import subprocess
import sys

import pytest

import trialyard as ty
from support.cluster import job
from trialyard.model.options import Options
from trialyard.model.resources import layout_of

pytestmark = pytest.mark.slow


def request_of(adaptive=False, resource_names=(), **scaling):
    from ray.train import ScalingConfig

    from trialyard.interop import train_scaling

    return train_scaling.request_of(ScalingConfig(**scaling), adaptive, resource_names)


@pytest.mark.parametrize(
    ("scaling", "resources"),
    [
        ({"num_workers": 2}, ty.Replicas(2)),
        ({"use_gpu": True}, ty.Replicas(1, cpu=0, gpu=1)),
        (
            {"use_gpu": True, "resources_per_worker": {"CPU": 2, "GPU": 0.5, "memory": 2**30, "seat": 1}},
            ty.Replicas(1, cpu=2, gpu=0.5, memory="1GiB", custom_resources={"seat": 1}),
        ),
        ({"num_workers": (1, 4), "adaptive": True}, ty.Replicas((1, 4))),
        (
            {"num_workers": 2, "placement_strategy": "STRICT_SPREAD"},
            ty.Bundles([{"CPU": 1}] * 2, "STRICT_SPREAD"),
        ),
        ({"label_selector": {"zone": "west"}}, ty.Replicas(1, label_selector={"zone": "west"})),
        ({"num_workers": 2, "label_selector": [{"a": "b"}] * 2}, ty.Replicas(2, label_selector={"a": "b"})),
        (
            {"use_gpu": True, "accelerator_type": "A100"},
            ty.Replicas(1, cpu=0, gpu=1, label_selector={"ray.io/accelerator-type": "A100"}),
        ),
        (
            {"use_gpu": True, "accelerator_type": "A100", "resource_names": ["accelerator_type:A100"]},
            ty.Replicas(1, cpu=0, gpu=1, custom_resources={"accelerator_type:A100": 0.001}),
        ),
    ],
)
def test_a_scaling_config_becomes_a_request(scaling, resources):
    assert request_of(**scaling) == layout_of(resources).request


@pytest.mark.parametrize(
    ("scaling", "words"),
    [
        ({"num_workers": (1, 4)}, "must be adaptive"),
        ({"num_workers": (1, 4), "adaptive": True, "placement_strategy": "SPREAD"}, "placement_strategy"),
        ({"num_workers": 2, "label_selector": [{"a": "b"}, {"a": "c"}]}, "label_selector that differs"),
        ({"use_tpu": True, "topology": "2x2", "accelerator_type": "TPU-V6E"}, "TPU slice"),
    ],
)
def test_what_a_lease_cannot_give_is_refused_by_name(scaling, words):
    with pytest.raises(ty.InvalidRequestError, match=words):
        request_of(**scaling)


def test_an_infeasible_trainer_is_refused_before_it_has_a_job_or_a_folder(cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from trialyard.executor import train_fit

    run = RunConfig(name="too-large", storage_path=str(tmp_path))
    trainer = DataParallelTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=4), run_config=run)
    with pytest.raises(ty.InfeasibleError, match=r"ScalingConfig of too-large.* limited to 3 CPU"):
        train_fit.fit(trainer, DataParallelTrainer.fit, False, Options(queue="capped"))
    assert not job(cluster, "too-large") and not (tmp_path / "too-large").exists()


def test_a_trainer_of_train_v1_is_refused(monkeypatch):
    from ray.train.base_trainer import BaseTrainer
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from trialyard.executor import train_jobs

    class Old(BaseTrainer):
        def training_loop(self):
            pass

    # So that what `patch_train` changes is put back.
    for kind in (BaseTrainer, DataParallelTrainer):
        monkeypatch.setattr(kind, "fit", kind.fit)
    monkeypatch.setattr(train_jobs, "_settings", None)
    train_jobs.patch_train(False, None)
    with pytest.raises(ty.InvalidRequestError, match="This Old is of Ray Train V1"):
        Old.__new__(Old).fit()


def test_patching_imports_no_ray():
    source = (
        "import sys, trialyard.executor.train_jobs as t; t.patch_train(True, {}); print('ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"
