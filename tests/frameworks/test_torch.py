"""DistributedDataParallel over gloo, in `ty.Replicas`."""

import itertools
import tempfile
import time

import pytest

import trialyard as ty
from support.urgent import history, urgent_work

pytestmark = pytest.mark.slow


def test_the_example_fits_its_line_on_two_replicas(cluster, example):
    assert "Slope: 3.000, on 2 replicas" in example("torch_replicas.py", cluster.env)


def test_ddp_goes_from_two_replicas_to_one_and_back_with_its_steps_and_weights(cluster, tmp_path):
    import torch
    import torch.distributed as dist

    def new_model():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 1).double()

    def take_step(model, step, rank=0, size=1):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).double()[rank::size]
        model.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        with torch.no_grad():
            for weights in model.parameters():
                # Slow enough that it never converges, which would hide a lost step.
                weights -= 1e-3 * weights.grad

    def train(config):
        dist.init_process_group("gloo")
        rank, size, model, first = dist.get_rank(), dist.get_world_size(), new_model(), 0
        if saved := ty.get_checkpoint():
            first, state = torch.load(saved / "state.pt")
            model.load_state_dict(state)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for step in itertools.count(first):
            take_step(parallel, step, rank, size)
            is_last = size == 2 and (tmp_path / "may-end").exists()
            with tempfile.TemporaryDirectory() as folder:
                torch.save((step + 1, model.state_dict()), f"{folder}/state.pt")
                metrics = {"step": step, "size": size, "weights": model.weight[0], "is_last": is_last}
                ty.report(metrics, checkpoint=folder)
            time.sleep(0.1)

    def has_run_on(size):
        return lambda: any(each["size"] == size for each in history(tmp_path / "ddp"))

    urgent = ty.Resources(label_selector={"zone": "east"})
    with urgent_work(urgent, has_run_on(2), has_run_on(1), (tmp_path / "may-end").touch):
        # One replica on each node, so that the gradients cross between them.
        resources = ty.Replicas((1, 2), cpu=2)
        results = ty.run(
            train, resources=resources, adaptive=True, stop={"is_last": 1}, name="ddp", storage_path="."
        )
    (trial,) = results.trials
    assert (trial.status, trial.failures) == ("stopped", 0), trial.error
    assert [size for size, _ in itertools.groupby(each["size"] for each in trial.history)] == [2, 1, 2]
    alone = new_model()
    for step, report in enumerate(trial.history):
        take_step(alone, step)
        assert (report["step"], report["weights"]) == (
            step,
            pytest.approx(alone.weight[0].tolist(), abs=1e-9),
        )
