"""Trains a small classifier from TFRecord shards twice: once unbroken, and once killed and resumed in a new process.

    python examples/train_and_resume.py [MNIST_FOLDER | IMAGES_FILE LABELS_FILE]

Without an argument it makes its own pictures.
"""

import argparse
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl

SHARDS, BATCH_SIZE, EPOCHS = 8, 64, 4
FEATURES = {"image": fl.FixedLenFeature((), bytes), "label": fl.FixedLenFeature((), np.int64)}


def pipeline(folder):
    return (
        fl.Dataset.list_files(folder / "*.tfrecord", seed=0)
        .interleave(fl.TFRecordDataset, cycle_length=4)
        .shuffle(2_000, seed=0)
        .parse_example(FEATURES)
        .batch(BATCH_SIZE)
        .repeat(EPOCHS)
        .prefetch()
    )


class Classifier:
    """Softmax regression. With `state_dict` and `load_state_dict`, a Saver keeps it together with the iterator."""

    def __init__(self, pixels):
        self.weights = np.zeros((pixels, 10), np.float32)

    def step(self, images, labels):
        inputs = images * np.float32(1 / 255)
        scores = inputs @ self.weights
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        self.weights -= np.float32(0.1 / len(labels)) * inputs.T @ errors

    def state_dict(self):
        return {"weights": self.weights.tolist()}

    def load_state_dict(self, state):
        self.weights = np.array(state["weights"], np.float32)


def train(folder, checkpoints, save_every, die_at):
    """Goes on from the newest checkpoint, if there is one."""
    dataset = pipeline(folder)
    batches, model = iter(dataset), Classifier(len(next(iter(dataset))["image"][0]))
    saver = fl.Saver({"data": batches, "model": model})
    first_step = step = saver.restore(checkpoints) or 0
    start, examples = time.perf_counter(), 0
    for batch in batches:
        model.step(fl.decode_raw(batch["image"], np.uint8), batch["label"])
        step, examples = step + 1, examples + len(batch["label"])
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % save_every == 0:
            saver.save(checkpoints, step)
    report = {"first_step": first_step, "steps": step, "rate": examples / (time.perf_counter() - start)}
    print(json.dumps(report | {"weights": model.weights.tolist()}))


def train_in_new_process(folder, name, save_every, die_at=-1):
    command = [sys.executable, __file__, "--train", folder, folder / name, str(save_every), str(die_at)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode != (0 if die_at < 0 else -signal.SIGKILL):
        sys.exit(f"The {name} run ended with status {done.returncode}")
    return json.loads(done.stdout or "{}")


def made_up_pictures():
    rng = np.random.default_rng(0)
    patterns, labels = rng.random((10, 196)) < 0.2, rng.integers(0, 10, 8_000)
    return ((patterns[labels] ^ (rng.random((len(labels), 196)) < 0.25)) * 255).astype(np.uint8), labels


def read_mnist(paths):
    if len(paths) == 1:
        paths = [max(paths[0].glob(f"*{kind}*"), default=None) for kind in ("images", "labels")]
    if len(paths) != 2 or not all(path and path.is_file() for path in paths):
        sys.exit("Give a folder with MNIST's images and labels files, or those two files")
    images, labels = map(read_idx, paths)
    return images.reshape(len(images), -1), labels


def read_idx(path):
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if not data.startswith(b"\0\0\x08"):
        sys.exit(f"{path} is not an IDX file of bytes")
    shape = np.frombuffer(data, ">u4", data[3], 4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def write_shards(folder, images, labels):
    for shard in range(SHARDS):
        with fl.TFRecordWriter(folder / f"train-{shard}.tfrecord") as writer:
            for image, label in zip(images[shard::SHARDS], labels[shard::SHARDS], strict=True):
                writer.write(fl.encode_example({"image": image.tobytes(), "label": int(label)}))


def compare_runs(folder, images, labels):
    write_shards(folder, images, labels)
    print(f"Wrote {len(labels):,} examples to {SHARDS} TFRecord shards.")
    steps_per_epoch = -(-len(labels) // BATCH_SIZE)
    save_every, die_at = max(1, steps_per_epoch * 2 // 3), steps_per_epoch * 3 // 2 + 1

    unbroken = train_in_new_process(folder, "unbroken", save_every)
    print(f"Unbroken run: {unbroken['steps']} steps at {unbroken['rate']:,.0f} examples/s, with training and saving.")
    train_in_new_process(folder, "broken", save_every, die_at)
    print(f"Second run: killed at step {die_at}, in the middle of epoch 2 of {EPOCHS}.")

    batches = iter(pipeline(folder))
    fl.Saver({"data": batches}).restore(folder / "broken")
    size = len(json.dumps(batches.state_dict()))
    start = time.perf_counter()
    examples = sum(len(batch["label"]) for batch in batches)
    rate = examples / (time.perf_counter() - start)
    print(f"The input's checkpoint is {size:,} bytes. The input alone gives {rate:,.0f} examples/s.")

    resumed = train_in_new_process(folder, "broken", save_every)
    print(f"New process: resumed at step {resumed['first_step']} and went on to step {resumed['steps']}.")
    for name, run in {"unbroken": unbroken, "resumed": resumed}.items():
        weights = np.array(run["weights"], np.float32)
        accuracy = ((images @ weights).argmax(axis=1) == labels).mean()
        print(f"{name:>10}: weights {hashlib.sha256(weights).hexdigest()[:16]}, training accuracy {accuracy:.1%}")
    if unbroken["weights"] != resumed["weights"]:
        sys.exit("The final weights differ.")
    print("The final weights are identical.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", nargs="*", type=Path)
    parser.add_argument("--train", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        folder, checkpoints, save_every, die_at = arguments.train
        train(Path(folder), checkpoints, int(save_every), int(die_at))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare_runs(Path(folder), *(read_mnist(arguments.mnist) if arguments.mnist else made_up_pictures()))


if __name__ == "__main__":
    main()
