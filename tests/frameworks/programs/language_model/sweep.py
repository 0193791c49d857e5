"""Sweeps train.py, with a callback that reports."""

import shutil

import gate
from train import train
from transformers import TrainerCallback

import trialyard as ty


class Report(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.metrics = metrics

    def on_save(self, args, state, control, **kwargs):
        gate.wait(state.epoch, unless=ty.should_checkpoint)
        ty.report(self.metrics, checkpoint=args.output_dir)


def trial(config):
    if saved := ty.get_checkpoint():
        shutil.copytree(saved, "out")
    train(config["lr"], callbacks=[Report()], resume=bool(saved))


ty.run(
    trial,
    param_space={"lr": ty.grid_search([0.01, 0.03])},
    metric="eval_loss",
    mode="min",
    adaptive=True,
    chdir_to_trial_dir=True,
    name="sweep",
)
