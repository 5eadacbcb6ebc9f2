"""92 x 112 raw face images from TFRecords, read as TensorFlow 1's queues did, with `shuffle_batch`."""

import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

HEIGHT, WIDTH, PEOPLE, PHOTOS_EACH = 112, 92, 8, 10


def write_faces(folder):
    """One file for each person. A random pattern stands for the face, and each photo adds noise to it."""
    rng = np.random.default_rng(0)
    for person in range(PEOPLE):
        face = rng.integers(0, 200, (HEIGHT, WIDTH), np.uint8)
        with fl.TFRecordWriter(folder / f"person-{person}.tfrecord") as writer:
            for _ in range(PHOTOS_EACH):
                photo = face + rng.integers(0, 56, face.shape, np.uint8)
                writer.write(fl.encode_example({"image_raw": photo.tobytes(), "label": person}))


def decode(example):
    image = fl.decode_raw(example["image_raw"], np.uint8).reshape(HEIGHT, WIDTH)
    return image.astype(np.float32) / 255 - 0.5, example["label"]


def inputs(folder, num_epochs):
    filenames = fl.train.string_input_producer(folder / "*.tfrecord", num_epochs=num_epochs, seed=0)
    features = {"image_raw": fl.FixedLenFeature((), bytes), "label": fl.FixedLenFeature((), np.int64)}
    examples = fl.TFRecordDataset(filenames).parse_example(features).map(decode)
    return fl.train.shuffle_batch(examples, batch_size=16, capacity=100, min_after_dequeue=50, num_threads=2, seed=0)


def main(folder):
    write_faces(folder)
    batches = iter(inputs(folder, num_epochs=3))
    sums, steps = np.zeros((PEOPLE, HEIGHT, WIDTH)), 0
    try:
        while True:
            images, labels = batches.get_next()
            np.add.at(sums, labels, images)
            steps += 1
    except fl.OutOfRangeError:
        print(f"done after {steps} steps of shape {images.shape}")

    guesses = np.tensordot(images, sums, axes=([1, 2], [1, 2])).argmax(axis=1)
    print(f"accuracy of the nearest mean face on the last batch: {(guesses == labels).mean():.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
