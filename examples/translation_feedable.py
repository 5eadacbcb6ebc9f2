"""Padded translation pairs, with one feedable iterator that alternates between training and validation."""

import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

ENGLISH = ["<pad>", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GERMAN = ["<pad>", "eins", "zwei", "drei", "vier", "fuenf", "sechs", "sieben", "acht", "neun"]


def write_corpus(prefix, count, rng):
    sentences = [rng.integers(1, len(ENGLISH), rng.integers(1, 5)) for _ in range(count)]
    for suffix, words in (".en", ENGLISH), (".de", GERMAN):
        prefix.with_suffix(suffix).write_text("".join(" ".join(words[n] for n in ids) + "\n" for ids in sentences))


def pairs(prefix):
    def word_ids(suffix, words):
        return fl.TextLineDataset(prefix.with_suffix(suffix)).map(lambda line: [words.index(w) for w in line.split()])

    return fl.Dataset.zip(word_ids(".en", ENGLISH), word_ids(".de", GERMAN))


def main(folder):
    rng = np.random.default_rng(0)
    write_corpus(folder / "train", 200, rng)
    write_corpus(folder / "validation", 30, rng)

    training = iter(pairs(folder / "train").shuffle(100, seed=0).repeat().padded_batch(2))
    validation = pairs(folder / "validation").padded_batch(8).make_initializable_iterator()
    training_handle, validation_handle = training.string_handle("train"), validation.string_handle("validation")
    handle = fl.placeholder(str)
    batches = fl.Iterator.from_string_handle(handle)

    # The model translates each word as the one that it was most often seen beside.
    counts = np.zeros((len(ENGLISH), len(GERMAN)))
    for round_number in range(1, 5):
        # Training goes on from where it stopped, and validation starts over.
        for _ in range(3):
            source, target = batches.get_next({handle: training_handle})
            np.add.at(counts, (source, target), 1)

        validation.initialize()
        right = words = 0
        while (batch := batches.get_next_as_optional({handle: validation_handle})).has_value():
            source, target = batch.get_value()
            real = target != 0
            right += (counts.argmax(axis=1)[source] == target)[real].sum()
            words += real.sum()
        print(f"round {round_number}: validation accuracy {right / words:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
