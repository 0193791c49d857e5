"""Fits a line with DistributedDataParallel, on one or two replicas as the cluster has room. Needs torch."""

import tempfile

import torch
import torch.distributed as dist

import trialyard as ty

STEPS, BATCH = 100, 32


def train(config):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model, first = torch.nn.Linear(1, 1), 0
    if saved := ty.get_checkpoint():
        first, weights = torch.load(saved / "state.pt")
        model.load_state_dict(weights)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for step in range(first, STEPS):
        # The batch is the same for any number of replicas; each takes its share.
        x = torch.randn(BATCH, 1, generator=torch.Generator().manual_seed(step))[rank::size]
        loss = torch.nn.functional.mse_loss(parallel(x), 3 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        metrics = {"loss": loss, "slope": model.weight, "replicas": size}
        if rank == 0 and (ty.should_checkpoint() or (step + 1) % 20 == 0):
            with tempfile.TemporaryDirectory() as folder:
                torch.save((step + 1, model.state_dict()), f"{folder}/state.pt")
                ty.report(metrics, checkpoint=folder)
        else:
            ty.report(metrics)
    dist.destroy_process_group()


if __name__ == "__main__":
    results = ty.run(
        train,
        param_space={"lr": 0.1},
        metric="loss",
        mode="min",
        resources=ty.Replicas((1, 2)),
        adaptive=True,
    )
    print("Slope: {slope:.3f}, on {replicas} replicas".format(**results.best.metrics))
