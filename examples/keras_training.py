"""Trains a small network in Keras, on the backend that KERAS_BACKEND names.

python examples/keras_training.py FOLDER [--stop-after STEP]

Stop or kill it at any point, and run it again: it goes on from its last checkpoint, to the same final weights.
"""

import argparse
import sys
import zlib

import keras
import numpy as np

import feedline as fl
from feedline.integrations.keras import Checkpoint, dataset


class Crash(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.step:
            sys.exit()


def make_points(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return fl.Dataset.from_tensor_slices((points, (np.linalg.norm(points, axis=1) > 1.2).astype(np.float32)))


def main(folder, stop_after):
    train = dataset(make_points(2000, seed=0).shuffle(seed=0).batch(50))
    validation = dataset(make_points(500, seed=1).batch(250))

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["accuracy"])

    callbacks = [Checkpoint(train, folder, save_freq=25), Crash(stop_after)]
    model.fit(train, epochs=3, validation_data=validation, callbacks=callbacks, verbose=2)

    _, accuracy = model.evaluate(validation, verbose=0)
    checksum = zlib.crc32(b"".join(array.tobytes() for array in model.get_weights()))
    print(f"Weights {checksum:08x}, validation accuracy {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="stop there without saving, as a crash would")
    main(**vars(parser.parse_args()))
