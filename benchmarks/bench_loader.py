"""`feedline.torch.DataLoader` beside torch's and torchdata's, on the same unchanged datasets with default arguments."""

import statistics
import time

import numpy as np
from harness import Ratio, rate


def small_samples():
    import torch

    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            rng = np.random.default_rng(0)
            self.features, self.labels = rng.random((60_000, 32), np.float32), rng.integers(10, size=60_000).tolist()

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return self.features[index], self.labels[index]

    return Rows()


def small_tensors():
    import torch

    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.features, self.labels = torch.rand(60_000, 32), [number % 10 for number in range(60_000)]

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return self.features[index], self.labels[index]

    return Rows()


def small_tensor_pairs():
    """Nearly all the time goes on the dataset's own indexing of tensors, which no loader can speed up."""
    import torch

    dataset = small_tensors()
    dataset.labels = torch.tensor(dataset.labels)
    return dataset


def images(dtype):
    import torch

    class Crops(torch.utils.data.Dataset):
        def __init__(self):
            self.photos = np.random.default_rng(0).integers(256, size=(64, 256, 256, 3), dtype=np.uint8)

        def __len__(self):
            return 2048

        def __getitem__(self, index):
            top, left = index % 32, index // 32 % 32
            return self.photos[index % 64, top : top + 224, left : left + 224].astype(dtype), index % 1000

    return Crops()


def loader_class(library):
    if library == "feedline":
        from feedline.torch import DataLoader
    elif library == "torch":
        from torch.utils.data import DataLoader
    else:
        from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
    return DataLoader


def epoch_rate(library, make_dataset, workers):
    dataset = make_dataset()
    loader = loader_class(library)(dataset, batch_size=32, shuffle=True, num_workers=workers)
    return rate(lambda: loader, len(dataset))


def resume_rate(library, make_dataset, workers):
    """Resumes a second: from building a loader to its first batch, at 90% of an epoch."""
    dataset = make_dataset()

    def build():
        return loader_class(library)(dataset, batch_size=32, shuffle=True, num_workers=workers)

    loader = build()
    batches = iter(loader)
    for _ in range(len(loader) * 9 // 10):
        next(batches)
    state, expected = loader.state_dict(), next(batches)
    del batches, loader
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        loader = build()
        loader.load_state_dict(state)
        batches = iter(loader)
        first = next(batches)
        seconds.append(time.perf_counter() - start)
        if not first[0].equal(expected[0]):
            raise SystemExit(f"{library} resumed at another batch")
        del batches, loader
    return 1 / statistics.median(seconds)


def first_batch_rate(library, make_dataset, workers):
    """What the medians above leave out: from building a program's first loader to its first batch."""
    dataset, kind = make_dataset(), loader_class(library)
    start = time.perf_counter()
    batches = iter(kind(dataset, batch_size=32, shuffle=True, num_workers=workers))
    next(batches)
    return 1 / (time.perf_counter() - start)


def compared(name, measure, make_dataset, workers, peer, at_least):
    def measurement(library):
        def run():
            return measure(library, make_dataset, workers)

        # The harness calls it by name, in a process of its own.
        run.__name__ = f"{name}_{workers}_{library}"
        globals()[run.__name__] = run
        return run

    return Ratio(f"{name}_{workers}_workers", measurement("feedline"), {peer: measurement(peer)}, at_least)


BENCHMARKS = [
    *[
        compared(name, measure, make_dataset, workers, peer, at_least)
        for name, measure, make_dataset, peer, at_least in [
            ("loader_small", epoch_rate, small_samples, "torch", 1.2),
            ("loader_tensors", epoch_rate, small_tensors, "torch", 1.2),
            ("loader_tensor_pairs", epoch_rate, small_tensor_pairs, "torch", 1.2),
            ("loader_images", epoch_rate, lambda: images(np.uint8), "torch", 1.0),
            ("loader_floats", epoch_rate, lambda: images(np.float32), "torch", 1.0),
            ("loader_resume", resume_rate, small_samples, "torchdata", 1.0),
        ]
        for workers in (0, 2)
    ],
    # Within 1.5 times torch's time.
    compared("loader_first_batch", first_batch_rate, small_samples, 2, "torch", 0.667),
]
