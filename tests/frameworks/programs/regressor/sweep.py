"""Sweeps train.py, with a callback that reports."""

import tempfile

import gate
import lightning as L
from train import train

import trialyard as ty


class Report(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        gate.wait(trainer.current_epoch + 1, unless=ty.should_checkpoint)
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            ty.report(trainer.callback_metrics, checkpoint=folder)


def trial(config):
    saved = ty.get_checkpoint()
    train(config["lr"], callbacks=[Report()], resume_from=saved and saved / "last.ckpt")


ty.run(
    trial,
    param_space={"lr": ty.grid_search([0.01, 0.03])},
    metric="val_loss",
    mode="min",
    adaptive=True,
    runtime_env={"working_dir": "."},
    name="sweep",
)
