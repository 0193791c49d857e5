"""Fits y = 3x on all ranks together. It waits half way until the file of its first argument exists."""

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
print(f"rank {rank} of {size} on {ty.get_context().node_name} from step {first}")

for step in range(first, 30):
    if step == 10:
        print(f"half way with {size}")
        while not (os.path.exists(sys.argv[1]) or ty.should_checkpoint()):
            time.sleep(0.05)
    x = 1.0 + rank
    gradient = 2 * x * (weight * x - 3 * x)
    # As DistributedDataParallel would, which takes seconds more to import.
    dist.all_reduce(gradient)
    weight -= 0.15 * gradient / size
    if rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            torch.save((weight, step + 1), f"{folder}/state.pt")
            ty.report({"step": step}, checkpoint=folder)
print(f"weight {weight.item():.2f}")
dist.destroy_process_group()
