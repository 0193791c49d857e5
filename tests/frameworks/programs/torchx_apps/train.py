"""Fits y = 3x with DDP. It waits half way until the file of its first argument exists."""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import trialyard as ty

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weight, first = torch.zeros(1), 0
if saved := ty.get_checkpoint():
    weight, first = torch.load(saved / "state.pt")
model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.copy_(weight)
parallel = torch.nn.parallel.DistributedDataParallel(model)
print(f"rank {rank} of {size} on {ty.get_context().node_name} from step {first}")

for step in range(first, 30):
    if step == 10:
        print(f"half way with {size}")
        while not (os.path.exists(sys.argv[1]) or ty.should_checkpoint()):
            time.sleep(0.05)
    x = torch.tensor([[1.0 + rank]])
    (parallel(x) - 3 * x).square().sum().backward()
    model.weight.data -= 0.15 * model.weight.grad
    model.zero_grad()
    if rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.weight.data, step + 1), f"{folder}/state.pt")
            ty.report({"step": step}, checkpoint=folder)
print(f"weight {model.weight.item():.2f}")
dist.destroy_process_group()
