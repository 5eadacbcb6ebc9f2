"""Trains a PyTorch model that gives each pixel a class.

python examples/segmentation.py [FOLDER]

FOLDER holds images/NAME.jpg and masks/NAME.png. As in Pascal VOC, a mask's values are classes below 21, or 255 for a
pixel that does not count. Without a folder, pictures are made up.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import feedline as fl
from feedline.image import CenterCrop, ChannelsFirst, Normalize, RandomFlip, RandomResizedCrop, Resize

SIDE, EPOCHS, CLASSES, IGNORED = 32, 8, 21, 255
FOR_THE_MODEL = Normalize(mean=0.5, std=0.25), ChannelsFirst()


def write_pictures(folder):
    """A red and a blue patch on grey. Their ids, 5 and 20, would blend into others in a bilinear resize."""
    rng, colours = np.random.default_rng(0), np.full((CLASSES, 3), 100)
    colours[[5, 20]] = (200, 30, 30), (30, 30, 200)
    Path(folder, "images").mkdir()
    Path(folder, "masks").mkdir()
    for number in range(60):
        mask = np.zeros((60, 80), np.uint8)
        for label, (top, left) in zip((5, 20), rng.integers(45, size=(2, 2)), strict=True):
            mask[top : top + 30, left : left + 30] = label
        pixels = colours[mask] + rng.integers(40, size=(60, 80, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, "images", f"{number}.jpg"))
        Image.fromarray(mask).save(Path(folder, "masks", f"{number}.png"))


def read_pair(mask_path):
    mask = Path(mask_path)
    return mask.parent.with_name("images").joinpath(f"{mask.stem}.jpg").read_bytes(), mask.read_bytes()


def tensors(batch):
    images, masks = batch
    return torch.from_numpy(images), torch.from_numpy(masks).long()


def batches(paths, *steps):
    pairs = paths.map(read_pair).decode_images(*steps, *FOR_THE_MODEL, key=0, masks=[1], seed=0)
    return pairs.batch(8).prefetch()


def main(folder):
    train, test = fl.Dataset.list_files(f"{folder}/masks/*.png", shuffle=False).split([0.8, 0.2], seed=0)
    train = batches(train.shuffle(seed=0), RandomResizedCrop(SIDE, scale=(0.3, 1)), RandomFlip())
    test = batches(test, Resize(SIDE), CenterCrop(SIDE))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, CLASSES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(EPOCHS):
        for images, masks in map(tensors, train.with_epoch(epoch)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), masks, ignore_index=IGNORED).backward()
            optimizer.step()
    with torch.no_grad():
        correct = torch.cat(
            [(model(images).argmax(1) == masks)[masks != IGNORED] for images, masks in map(tensors, test)]
        )
    print(f"Share of test pixels in the right class: {correct.float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            write_pictures(scratch)
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
