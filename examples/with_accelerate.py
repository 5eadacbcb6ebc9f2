"""Trains under Accelerate, stops in the middle of an epoch, and goes on to the weights of an unbroken run."""

import tempfile

import numpy as np
import torch
from accelerate import Accelerator

import feedline as fl
from feedline.integrations.accelerate import prepare

x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
rows = fl.Dataset.from_tensor_slices((x, x.sum(axis=1, keepdims=True)))


def train(folder, stop_at=None, resume=False):
    torch.manual_seed(0)
    accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    loader = prepare(accelerator, rows.shuffle(seed=0), 16, drop_remainder=True)
    if resume:
        accelerator.load_state(folder)
    for epoch in range(loader.epoch, 3):
        for step, (features, targets) in enumerate(loader):
            accelerator.backward(torch.nn.functional.mse_loss(model(features), targets))
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, step) == stop_at:
                accelerator.save_state(folder)
                return None
    return accelerator.unwrap_model(model).weight


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder)
    train(folder, stop_at=(1, 4))
    assert torch.equal(train(folder, resume=True), unbroken)
    print("The resumed run has the unbroken run's weights.")
