"""Spam classification from a tab-separated file, with a map-style dataset and `fl.DataLoader`. It needs no torch.

python examples/spam_classifier.py [FILE]

Each line of FILE is "ham" or "spam", a tab and a message, as in the SMS Spam Collection. Without one, messages are
made up.
"""

import re
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

import feedline as fl

FEATURES = 4096


class Messages(fl.MapDataset):
    def __init__(self, lines):
        self.lines = lines

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        label, text = self.lines[index].split("\t", 1)
        words = np.zeros(FEATURES, np.float32)
        words[[zlib.crc32(word.encode()) % FEATURES for word in re.findall(r"\w+", text.lower())]] = 1
        return words, label == "spam"


def write_messages(path):
    rng = np.random.default_rng(0)
    topics = {"ham": "lunch home later mum sorry", "spam": "free prize claim winner cash"}
    with open(path, "w") as file:
        for label in rng.choice(list(topics), 1000):
            print(label, " ".join(rng.choice(f"{topics[label]} call you now".split(), 8)), sep="\t", file=file)


def main(path):
    # Read as lines, and not as CSV: messages hold stray quotes.
    training, test = fl.TextLineDataset(path).split([0.8, 0.2])
    loader = fl.DataLoader(Messages(list(training)), batch_size=32, shuffle=True, num_workers=2, seed=0)
    weights, bias = np.zeros(FEATURES), 0.0
    for _ in range(5):
        for words, is_spam in loader:
            error = 1 / (1 + np.exp(-(words @ weights + bias))) - is_spam
            weights -= error @ words / len(error)
            bias -= error.mean()
    results = [(words @ weights + bias > 0) == is_spam for words, is_spam in fl.DataLoader(Messages(list(test)), 256)]
    print(f"Test accuracy after {loader.epoch} epochs: {np.concatenate(results).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) == 1:
            write_messages(Path(folder, "messages.tsv"))
        main(sys.argv[1] if len(sys.argv) > 1 else Path(folder, "messages.tsv"))
