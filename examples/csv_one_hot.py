"""Features and one-hot labels from several CSV files, into a softmax classifier."""

import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

SPECIES = ["setosa", "versicolor", "virginica"]
CENTRES = np.array([[5.0, 3.4, 1.5, 0.2], [5.9, 2.8, 4.3, 1.3], [6.6, 3.0, 5.6, 2.0]])


def write_flowers(path, rng):
    labels = rng.integers(len(SPECIES), size=100)
    sizes = rng.normal(CENTRES[labels], 0.15)
    rows = [",".join([*map("{:.2f}".format, row), SPECIES[label]]) for row, label in zip(sizes, labels, strict=True)]
    path.write_text("\n".join(["sepal_length,sepal_width,petal_length,petal_width,species", *rows]))


def to_arrays(*columns):
    """Runs on whole batches: each column is an array."""
    *sizes, species = columns
    return np.stack(sizes, axis=1), (species[:, None] == SPECIES).astype(np.float32)


def flowers(filenames):
    # A dtype makes its column required. A value, such as 0.0, would fill empty cells.
    return fl.CsvDataset(filenames, [np.float32] * 4 + [str], header=True)


def main(folder):
    rng = np.random.default_rng(0)
    for name in "train-0", "train-1", "train-2", "test":
        write_flowers(folder / f"{name}.csv", rng)

    filenames = fl.train.string_input_producer(folder / "train-*.csv", num_epochs=20, seed=0)
    readers = [flowers(filenames) for _ in range(2)]
    batches = fl.train.shuffle_batch_join(readers, batch_size=30, capacity=200, min_after_dequeue=100, seed=0)

    weights, steps = np.zeros((4, len(SPECIES))), 0
    for features, one_hot in batches.map(to_arrays):
        scores = np.exp(features @ weights)
        weights -= 0.1 * features.T @ (scores / scores.sum(axis=1, keepdims=True) - one_hot) / len(features)
        steps += 1

    features, one_hot = next(iter(flowers(folder / "test.csv").batch(100).map(to_arrays)))
    accuracy = ((features @ weights).argmax(axis=1) == one_hot.argmax(axis=1)).mean()
    print(f"test accuracy after {steps} steps: {accuracy:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
