"""Trains under Lightning, stops in the middle of an epoch, and goes on to the weights of an unbroken run."""

import tempfile

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl
from feedline.integrations.lightning import DataModule

x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
rows = fl.Dataset.from_tensor_slices((x, x.sum(axis=1, keepdims=True)))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        features, targets = batch
        return torch.nn.functional.mse_loss(self.layer(features), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train(folder, steps, checkpoint=None):
    torch.manual_seed(0)
    model, data = Regression(), DataModule(rows.shuffle(seed=0), batch_size=16)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=5)
    trainer = lightning.Trainer(max_steps=steps, devices=1, callbacks=saving, logger=False, enable_progress_bar=False)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model.layer.weight


with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
    unbroken = train(one, 40)
    train(other, 20)
    assert torch.equal(train(other, 40, f"{other}/step=20.ckpt"), unbroken)
    print("The resumed run has the unbroken run's weights.")
