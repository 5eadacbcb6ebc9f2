"""Trains a PyTorch classifier on a folder of pictures.

python examples/classify_folder.py [FOLDER]

FOLDER holds one folder of pictures for each class, as in cat/1.jpg and dog/2.jpg. Without one, pictures are made up.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import feedline as fl
from feedline.image import CenterCrop, ChannelsFirst, ColorJitter, Normalize, RandomFlip, RandomResizedCrop, Resize

SIDE, EPOCHS = 32, 4
FOR_THE_MODEL = Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]), ChannelsFirst()
AUGMENT = RandomResizedCrop(SIDE, scale=(0.3, 1)), RandomFlip(), ColorJitter(brightness=0.2, contrast=0.2)
CENTRE = Resize(SIDE + 4), CenterCrop(SIDE)


def write_pictures(folder):
    """Each class is a colour, under noise. The pictures differ in size."""
    rng = np.random.default_rng(0)
    for name, colour in {"forest": (20, 110, 30), "sand": (170, 150, 90), "sea": (20, 70, 160)}.items():
        Path(folder, name).mkdir()
        for number in range(60):
            pixels = colour + rng.integers(80, size=(*rng.integers(40, 90, size=2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{number}.jpg"))


def tensors(batch):
    return torch.from_numpy(batch["image"]), torch.from_numpy(batch["label"])


def main(folder):
    pictures = fl.ImageFolder(folder)
    train, test = pictures.split([0.8, 0.2], seed=0)
    train = train.shuffle(seed=0).decode_images(*AUGMENT, *FOR_THE_MODEL, seed=0).batch(16).prefetch()
    test = test.decode_images(*CENTRE, *FOR_THE_MODEL).batch(64).prefetch()

    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(64, len(pictures.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(EPOCHS):
        for images, labels in map(tensors, train.with_epoch(epoch)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    with torch.no_grad():
        correct = torch.cat([model(images).argmax(1) == labels for images, labels in map(tensors, test)])
    print(f"Test accuracy over {len(pictures.classes)} classes: {correct.float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            write_pictures(scratch)
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
