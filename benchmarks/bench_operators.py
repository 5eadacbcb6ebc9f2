"""Workers that wait, prefetch, and the operators that make many small pieces."""

import time
from functools import partial

import numpy as np
from harness import Bound, Ratio, rate

import feedline as fl

D = fl.Dataset
CHILDREN, CHILD_LENGTH = 100_000, 4
SEQUENCES, BOUNDARIES, BUCKET_SIZES, ROW = 50_000, [32, 64, 96], [64] * 4, 512


def wait(x):
    time.sleep(0.01)
    return x


def share_of_the_ideal_rate(workers):
    """Of 32 threads that each finish an element every 10 ms."""
    return rate(D.range(6400).map(wait, workers).batch(32).__iter__, 6400) / 3200


def busy(x):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    return x


def share_of_the_input_hidden(computes):
    """The input and the training step each take 10 ms."""

    def seconds(ds, step):
        start = time.perf_counter()
        for x in ds:
            step(x)
        return time.perf_counter() - start

    ds = D.range(200).map(busy if computes else wait)
    input_alone, step_alone = seconds(ds, int), seconds(range(200), wait)
    return 1 - (seconds(ds.prefetch(), wait) - max(step_alone, input_alone)) / input_alone


def autotune_against_no_workers():
    """For a function that holds the GIL, where threads cannot help."""

    def measure(workers):
        return rate(D.range(10_000).map(lambda x: sum(range(5000)), workers).batch(64).__iter__, 10_000)

    return np.median([measure(fl.AUTOTUNE) / measure(None) for _ in range(5)])


def grain_source(items):
    import grain

    return grain.MapDataset.source(items).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def tiny_children(library, operator):
    rows = np.arange(CHILDREN * CHILD_LENGTH).reshape(CHILDREN, -1)
    if library == "grain":
        ds = grain_children(rows, operator)
    else:
        if library == "tf":
            import tensorflow as tf
        kind = tf.data.Dataset if library == "tf" else D
        options = {"cycle_length": 16} if operator == "interleave" else {}
        ds = getattr(kind.from_tensor_slices(rows), operator)(kind.from_tensor_slices, **options)
    ds = ds.batch(256)
    return rate(
        ds.__iter__ if library == "grain" else ds.as_numpy_iterator, rows.size, epochs=1 if library == "grain" else 3
    )


def grain_children(rows, operator):
    import grain

    class Rows(grain.experimental.FlatMapTransform):
        max_fan_out = CHILD_LENGTH

        def flat_map(self, row):
            return row

    if operator == "flat_map":
        return grain.experimental.FlatMapIterDataset(grain_source(rows), Rows())
    return grain.experimental.InterleaveIterDataset(grain.MapDataset.source(rows).map(grain_source), cycle_length=16)


def sequences():
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 129, SEQUENCES)
    return fl.Ragged(rng.integers(1, 32_000, lengths.sum()), np.concatenate([[0], np.cumsum(lengths)]))


def tf_sequences(rows):
    import tensorflow as tf

    values, offsets = tf.constant(rows.values), rows.offsets
    return tf.data.Dataset.from_tensor_slices((offsets[:-1], offsets[1:])).map(lambda start, stop: values[start:stop])


def buckets(library):
    rows = sequences()
    if library == "feedline":
        return rate(
            D.from_tensor_slices(rows).bucket_by_sequence_length(len, BOUNDARIES, BUCKET_SIZES).__iter__, SEQUENCES
        )
    import tensorflow as tf

    ds = tf_sequences(rows).bucket_by_sequence_length(lambda row: tf.shape(row)[0], BOUNDARIES, BUCKET_SIZES)
    return rate(ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, SEQUENCES)


def packing(library):
    """In tokens. tf.data has no such operator, so it gets the easier job of cutting rows without segments."""
    rows = sequences()
    if library == "feedline":
        epoch = D.from_tensor_slices(rows).pack(ROW).batch(32).__iter__
    elif library == "tf":
        epoch = (
            tf_sequences(rows).rebatch(ROW).padded_batch(32).map(lambda x: {"tokens": x}).prefetch(-1).as_numpy_iterator
        )
    else:
        import grain

        source = grain_source([{"tokens": row} for row in rows])
        epoch = grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"tokens": ROW}).batch(32).__iter__
    return rate(epoch, len(rows.values), lambda batch: np.count_nonzero(batch["tokens"]))


def against(name, measure, peers, *arguments, **options):
    others = {peer: partial(measure, peer, *arguments) for peer in peers}
    return Ratio(name, partial(measure, "feedline", *arguments), others, 1.0, **options)


BENCHMARKS = [
    Bound("waiting_map_32_threads", partial(share_of_the_ideal_rate, 32), at_least=0.9, unit=" of ideal"),
    Bound("waiting_map_autotune", partial(share_of_the_ideal_rate, fl.AUTOTUNE), at_least=0.7, unit=" of ideal"),
    Bound("autotune_under_the_gil", autotune_against_no_workers, unit="x no workers"),
    Bound("prefetch_waiting_input", partial(share_of_the_input_hidden, False), at_least=0.95, unit=" hidden"),
    Bound("prefetch_busy_input", partial(share_of_the_input_hidden, True), at_least=0.95, unit=" hidden"),
    against("flat_map", tiny_children, ["tf", "grain"], "flat_map"),
    against("interleave", tiny_children, ["tf", "grain"], "interleave"),
    against("bucket", buckets, ["tf"]),
    against("pack", packing, ["tf", "grain"], unit=" tokens/s"),
]
