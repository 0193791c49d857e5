"""The data set, which loader workers read."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    def __init__(self, path, rows, noise=0.0):
        self.rows = torch.from_numpy(np.loadtxt(path, delimiter=",", skiprows=1, dtype="float32"))[rows]
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        # The noise comes from the worker's own generator, so the result depends on how workers are seeded.
        return self.rows[index, :2] + self.noise * torch.randn(2), self.rows[index, 2:]


class SeededLoader(DataLoader):
    """Every pass is the same. Lightning starts two after it reloads a loader, but one when it resumes."""

    def __init__(self, dataset, seed, **options):
        super().__init__(dataset, generator=torch.Generator(), **options)
        self.seed = seed

    def __iter__(self):
        self.generator.manual_seed(self.seed)
        return super().__iter__()
