"""Fits a small network with Lightning, from this folder: python train.py --lr 0.01"""

import argparse

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from points import Points, SeededLoader
from torch import nn
from torch.utils.data import DataLoader


class Regressor(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        return self.loss(*batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))

    def loss(self, inputs, targets):
        return nn.functional.mse_loss(self.layers(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        # Lightning's checkpoints hold no random state, so a run resumes exactly only if each epoch is seeded.
        points = Points("data/points.csv", slice(8, None), noise=0.05)
        return SeededLoader(points, seed=self.global_step, batch_size=8, shuffle=True, num_workers=2)

    def val_dataloader(self):
        return DataLoader(Points("data/points.csv", slice(8)), batch_size=8, num_workers=2)


def train(lr, callbacks=(), resume_from=None):
    L.seed_everything(0, workers=True)
    model = Regressor(lr)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        logger=CSVLogger("."),
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        callbacks=list(callbacks),
    )
    trainer.fit(model, ckpt_path=resume_from)
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    train(parser.parse_args().lr)
