"""Fits a line, configured by Hydra: python train.py optimizer.lr=0.01"""

import json
import logging
import os
import pickle
from pathlib import Path

import gate
import hydra
import numpy as np
from hydra.utils import instantiate, to_absolute_path

log = logging.getLogger(__name__)


def report(epoch, loss):
    if path := os.environ.get("TRIALYARD_REPORT_FILE"):
        with open(path, "a") as reports:
            print(json.dumps({"loss": loss}), file=reports)
        gate.wait(epoch)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    x, y = np.loadtxt(to_absolute_path(cfg.data), delimiter=",", skiprows=1, unpack=True)
    inputs = np.column_stack([x, np.ones_like(x)])
    done, weights, optimizer, rng = 0, np.zeros(2), instantiate(cfg.optimizer), np.random.default_rng(0)
    checkpoint = Path(cfg.checkpoint_dir, "state.pickle")
    if checkpoint.exists():
        done, weights, optimizer, rng = pickle.loads(checkpoint.read_bytes())
    for epoch in range(done + 1, cfg.epochs + 1):
        for batch in rng.permutation(len(y)).reshape(-1, 4):
            weights = optimizer.step(weights, (inputs[batch] @ weights - y[batch]) @ inputs[batch] / 4)
        loss = float(np.mean((inputs @ weights - y) ** 2))
        log.info("epoch %d: loss %r", epoch, loss)
        partial = checkpoint.with_suffix(".partial")
        partial.write_bytes(pickle.dumps((epoch, weights, optimizer, rng)))
        partial.replace(checkpoint)
        report(epoch, loss)
    np.save("weights.npy", weights)


if __name__ == "__main__":
    main()
