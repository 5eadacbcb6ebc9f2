"""CIFAR-10's binary records into a PyTorch model.

python examples/cifar10_torch.py [FOLDER]

FOLDER holds data_batch_1.bin to data_batch_5.bin and test_batch.bin. Without one, images are made up.
"""

import sys
import tempfile

import numpy as np
import torch
from torch import nn

import feedline as fl
from feedline.torch import DataLoader

# One byte of label, then the red, green and blue planes.
RECORD_BYTES = 1 + 3 * 32 * 32


def write_images(folder):
    """Each class is a colour, under noise."""
    rng = np.random.default_rng(0)
    colours = rng.integers(200, size=(10, 3))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        labels = rng.integers(10, size=200)
        pixels = colours[labels].repeat(32 * 32, axis=1) + rng.integers(56, size=(200, RECORD_BYTES - 1))
        np.column_stack([labels, pixels]).astype(np.uint8).tofile(f"{folder}/{name}.bin")


def to_images(records):
    return records[:, 1:].reshape(-1, 3, 32, 32) / np.float32(128) - 1, records[:, 0].astype(np.int64)


def flipped(image, label, rng):
    return image[:, :, ::-1] if rng.random() < 0.5 else image, label


def images(files):
    return fl.FixedLengthRecordDataset(files, RECORD_BYTES).decode_raw(np.uint8).map(to_images, vectorized=True)


def main(folder):
    torch.manual_seed(0)
    loader = DataLoader(images(f"{folder}/data_batch_*.bin").random_map(flipped), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        for batch, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
    with torch.no_grad():
        test = DataLoader(images(f"{folder}/test_batch.bin"), batch_size=256)
        correct = torch.cat([model(batch).argmax(1) == labels for batch, labels in test])
    print(f"Test accuracy after {loader.epoch} epochs: {correct.float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            write_images(scratch)
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
