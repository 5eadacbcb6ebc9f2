"""Many cores: what the calling process spends on work that its workers do, which no number of cores can share."""

import time
from functools import partial
from itertools import islice

import numpy as np
from harness import Bound

import feedline as fl

SHAPE = (224, 224, 3)


def decode(number):
    return np.full(SHAPE, number % 256, np.uint8)


def normalize(image):
    return image * np.float32(1 / 255)


def augment(image):
    """About as long as a small photograph takes to decode, crop and resize."""
    deadline = time.thread_time() + 0.002
    while time.thread_time() < deadline:
        pass
    return image


def images(functions, batch_size):
    ds = fl.Dataset.counter()
    for function in functions:
        ds = ds.map(function, 2, executor="process")
    return ds.batch(batch_size)


def loaded(batch_size):
    return fl.DataLoader(fl.Dataset.range(10**9).map(decode).map(normalize), batch_size, num_workers=2)


def costs(batches, count):
    """For each batch after a warm-up: the CPU time of this process, that of the thread that iterates, and a batch."""
    it = iter(batches)
    for _ in islice(it, 12):
        pass
    began = time.process_time(), time.thread_time()
    for batch in islice(it, count):  # noqa: B007 - the last is returned
        pass
    return (time.process_time() - began[0]) / count, (time.thread_time() - began[1]) / count, batch


def copies_for_each_batch(batch_size, loader=False):
    batches = loaded(batch_size) if loader else images([decode, normalize], batch_size)
    seconds, _, batch = costs(batches, 4096 // batch_size)
    del batches
    began = time.process_time()
    for _ in range(20):
        batch.copy()
    return seconds / ((time.process_time() - began) / 20)


def serial_percent(whole_process):
    """The caller's CPU time over that of the functions. Threads other than the engine's mostly copy, in parallel."""
    functions = [decode, augment, normalize]
    began = time.process_time()
    for number in range(200):
        normalize(augment(decode(number)))
    work = (time.process_time() - began) / 200 * 64
    process, thread, _ = costs(images(functions, 64), 30)
    return 100 * (process if whole_process else thread) / work


BENCHMARKS = [
    *(
        Bound(f"copies_for_{n}_images", partial(copies_for_each_batch, n), at_most=2, unit="x")
        for n in (8, 32, 64, 128)
    ),
    Bound("copies_for_256_images", partial(copies_for_each_batch, 256), unit="x"),
    Bound("copies_in_a_loader", partial(copies_for_each_batch, 64, True), at_most=2, unit="x"),
    Bound("share_of_the_engine_thread", partial(serial_percent, False), unit="%"),
    Bound("share_of_the_calling_process", partial(serial_percent, True), unit="%"),
]
