"""PBT on a score that grows by a trial's rate at each step. If its experiment exists, it restores that.

Trials wait at each step from GATE/limit on, so that a test can strike at a known moment.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

GATE = Path(sys.argv[1])


def train(config):
    step, score = 0, 0.0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step, score = json.loads(Path(folder, "state").read_text())
    while True:
        step, score = step + 1, score + config["rate"]
        while step >= int((GATE / "limit").read_text()):
            (GATE / f"{os.environ['TRIALYARD_NODE_NAME']}-{step}").touch()
            time.sleep(0.05)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(json.dumps([step, score]))
            metrics = {"score": score, "step": step, "node": os.environ["TRIALYARD_NODE_NAME"]}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


random.seed(0)
path = os.path.abspath("results/pbt")
if tune.Tuner.can_restore(path):
    tuner = tune.Tuner.restore(path, train)
else:
    mutations = {"rate": tune.uniform(0.5, 1)}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations, quantile_fraction=0.5
    )
    tuner = tune.Tuner(
        train,
        param_space={"rate": tune.grid_search([0.01, 0.02, 0.9, 1.0])},
        tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=scheduler),
        run_config=tune.RunConfig(
            "pbt",
            os.path.dirname(path),
            stop={"training_iteration": 20},
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        ),
    )
columns = ["training_iteration", "step", "score", "node"]
ends = [[bool(each.error), each.metrics_dataframe[columns].to_dict("list")] for each in tuner.fit()]
Path("ends.json").write_text(json.dumps(ends))
