"""Trains a small network in JAX, with the weights and the place in the data in one checkpoint.

python examples/jax_training.py FOLDER [--stop-after STEP]

Stop or kill it at any point, and run it again: it goes on from its last checkpoint, to the same final weights.
"""

import argparse
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import feedline as fl
from feedline.integrations.jax import to_device

EPOCHS = 5
FEATURES = {"point": fl.FixedLenFeature((2,), np.float32), "label": fl.FixedLenFeature((), np.int64)}


class Model:
    """A Saver takes anything with a JSON state. A larger model would be saved apart, under the same step."""

    def __init__(self):
        first, second = jax.random.split(jax.random.key(0))
        self.weights = [jax.random.normal(first, (2, 32)), jnp.zeros(32), jax.random.normal(second, (32, 2)) / 6]

    def state_dict(self):
        return [array.tolist() for array in self.weights]

    def load_state_dict(self, state):
        self.weights = [jnp.array(values, jnp.float32) for values in state]


def make_points(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return {"point": points, "label": (np.linalg.norm(points, axis=1) > 1.2).astype(np.int64)}


def jitter(example, rng):
    return example["point"] + rng.normal(0, 0.02, 2).astype(np.float32), example["label"]


def predict(weights, points):
    return jax.nn.relu(points @ weights[0] + weights[1]) @ weights[2]


def loss(weights, points, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(predict(weights, points)), labels[:, None], axis=1).mean()


@jax.jit
def update(weights, points, labels):
    return jax.tree.map(lambda weight, slope: weight - 0.2 * slope, weights, jax.grad(loss)(weights, points, labels))


def main(folder, stop_after):
    path = folder / "points.tfrecord"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with fl.TFRecordWriter(path) as writer:
            for example in fl.Dataset.from_tensor_slices(make_points(4000, seed=0)):
                writer.write(fl.encode_example(example))

    examples = fl.TFRecordDataset(path).shuffle(1000, seed=0).parse_example(FEATURES).random_map(jitter, seed=0)
    # With one batch shape, `update` is compiled once. Batches move to the device ahead of the step.
    ds = examples.batch(64, drop_remainder=True).apply(to_device())

    model = Model()
    with iter(ds) as batches:
        saver = fl.Saver({"data": batches, "model": model})
        step = saver.restore(folder / "checkpoints") or 0
        print(f"Starting after step {step}, in epoch {batches.epoch}")
        while batches.epoch < EPOCHS:
            for points, labels in batches:
                model.weights = update(model.weights, points, labels)
                step += 1
                if step % 25 == 0:
                    saver.save(folder / "checkpoints", step)
                if step == stop_after:
                    return
            batches.next_epoch()

    test = make_points(1000, seed=1)
    accuracy = (predict(model.weights, test["point"]).argmax(axis=1) == test["label"]).mean()
    checksum = zlib.crc32(b"".join(np.asarray(array).tobytes() for array in model.weights))
    print(f"After {step} steps: weights {checksum:08x}, test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data and the checkpoints go")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="stop there without saving, as a crash would")
    main(**vars(parser.parse_args()))
