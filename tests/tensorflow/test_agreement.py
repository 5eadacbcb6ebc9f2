"""Seeded random pipelines give the same elements and cardinalities in tf.data and in Feedline.

Every step takes a dataset of integers and is written once, for both libraries. A pipeline is a source, some steps that
give integers again, and perhaps one that gives structures. The deliberate differences are kept out: text is read as
bytes, floats and `cycle_length` are explicit, functions return tuples, and random orders are compared sorted.
"""

import inspect
import warnings
from functools import partial
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

import feedline as fl

with warnings.catch_warnings(action="ignore"):
    tf = pytest.importorskip("tensorflow")

# AutoGraph warns about every lambda that shares a line with another.
pytestmark = pytest.mark.filterwarnings("ignore")
tf.autograph.set_verbosity(0)

I64 = np.int64
ROUNDS = settings().max_examples // 12
OURS = SimpleNamespace(
    data=fl,
    io=fl,
    D=fl.Dataset,
    int64=I64,
    arange=np.arange,
    sum=np.sum,
    length=len,
    spec=fl.TensorSpec,
    text={"encoding": None},
    decode_raw=lambda ds: ds.decode_raw(np.uint8).map(lambda x: x.astype(I64)),
    parse=lambda ds, features: ds.parse_example(features),
    unless_zero=lambda x: x + 0 * (1 // int(x)),
)
THEIRS = SimpleNamespace(
    data=tf.data,
    io=tf.io,
    D=tf.data.Dataset,
    int64=partial(tf.constant, dtype=tf.int64),
    arange=tf.range,
    sum=tf.reduce_sum,
    length=lambda x: tf.shape(x)[0],
    spec=tf.TensorSpec,
    text={},
    decode_raw=lambda ds: ds.map(lambda x: tf.cast(tf.io.decode_raw(x, tf.uint8), tf.int64)),
    parse=lambda ds, features: ds.map(lambda x: tf.io.parse_single_example(x, features)),
    unless_zero=lambda x: x + tf.cast(0 * tf.debugging.check_numerics(1 / tf.cast(x, tf.float32), "zero"), tf.int64),
)


def tokens(L, ds):
    return ds.map(lambda x: L.arange(x % 5) + x)


def child(L, x):
    return L.D.range(10 * x, 10 * x + x % 4)


def flag(r):
    return r.random() < 0.5


def other(L, r):
    return integers(L, r, r.randint(0, 1))


def tfrecords(L, r):
    records = L.data.TFRecordDataset(L.files("tfrecord", r), num_parallel_reads=r.choice([None, 2, 3]))
    features = {"x": L.io.FixedLenFeature((), I64), "absent": L.io.FixedLenFeature((), I64, default_value=3)}
    return L.parse(records, features).map(lambda row: row["x"] + row["absent"])


def lines(L, r):
    ds = L.data.TextLineDataset(L.files("txt", r), num_parallel_reads=r.choice([None, 2]), **L.text)
    return L.decode_raw(ds).map(lambda x: L.sum(x))


def fixed_length(L, r):
    ds = L.data.FixedLengthRecordDataset(L.files("bin", r), r.choice([1, 2]), header_bytes=3, footer_bytes=1)
    return L.decode_raw(ds).map(lambda x: L.sum(x))


def csv(L, r):
    columns = r.choice([[0, 2], [0, 3], [2, 3]])
    source = getattr(L.data, "experimental", L.data).CsvDataset
    defaults = [L.int64(r.randint(0, 9)), L.int64(1)]
    rows = source(L.files("csv", r), defaults, header=True, select_cols=columns, na_value="NA")
    return rows.map(lambda a, b: a + 2 * b)


def generator(L, r):
    return L.D.from_generator(partial(range, r.randint(0, 20)), output_signature=L.spec((), I64))


# `r` draws the arguments. They are drawn here and now, never inside a function that a library calls.
SOURCES = {
    "range": lambda L, r: L.D.range(r.randint(0, 30)),
    "range with a step": lambda L, r: L.D.range(r.randint(-5, 30), r.randint(-5, 30), r.choice([-3, -1, 1, 2])),
    "counter": lambda L, r: L.D.counter(r.randint(0, 5), r.randint(1, 3)).take(r.randint(0, 20)),
    "from_tensors": lambda L, r: L.D.from_tensors(I64(r.randint(0, 9))),
    "from_tensor_slices": lambda L, r: L.D.from_tensor_slices(np.array(r.choices(range(12), k=r.randint(0, 25)), I64)),
    "from_generator": generator,
    "TFRecordDataset": tfrecords,
    "TextLineDataset": lines,
    "CsvDataset": csv,
    "FixedLengthRecordDataset": fixed_length,
}


def map_(L, r, ds):
    k = r.randint(0, 9)
    return ds.map(lambda x: (3 * x + k) % 37, num_parallel_calls=r.choice([None, 2, fl.AUTOTUNE]))


def filter_(L, r, ds):
    k = r.randint(1, 4)
    return ds.filter(lambda x: x % k != 0)


def take_while(L, r, ds):
    k = r.randint(0, 20)
    return ds.take_while(lambda x: x != k)


def interleave(L, r, ds):
    cycle, block, calls = r.randint(1, 4), r.randint(1, 3), r.choice([None, 1, fl.AUTOTUNE])
    return ds.interleave(lambda x: child(L, x), cycle, block, calls)


def group_by_window(L, r, ds):
    k = r.randint(1, 4)
    size = {"window_size": r.randint(1, 4)} if flag(r) else {"window_size_func": lambda key: key + 1}
    return ds.group_by_window(
        lambda x: x % k, lambda key, window: window.batch(3).map(lambda x: L.sum(x) + key), **size
    )


def choose(L, r, ds):
    choices = L.D.from_tensor_slices(np.array(r.choices([0, 1], k=r.randint(0, 30)), I64))
    return L.D.choose_from_datasets([ds, other(L, r)], choices, flag(r))


def window(L, r, ds):
    return ds.window(r.randint(1, 4), r.choice([None, 1, 2, 5]), r.randint(1, 3), flag(r))


def padded_batch(L, r, ds):
    pairs = tokens(L, ds).map(lambda x: (x, {"total": L.sum(x)}))
    shapes = r.choice([None, ([6], {"total": []}), ([None], {"total": []}), ([-1], {"total": []})])
    values = r.choice([None, I64(-1), (I64(7), {"total": I64(0)})])
    return pairs.padded_batch(r.randint(1, 4), shapes, values, flag(r))


def bucket(L, r, ds):
    boundaries = [*sorted(r.sample(range(1, 5), r.randint(1, 3))), 6]
    sizes = [r.randint(1, 4) for _ in range(len(boundaries) + 1)]
    return tokens(L, ds).bucket_by_sequence_length(
        lambda x: L.length(x), boundaries, sizes, pad_to_bucket_boundary=flag(r), drop_remainder=flag(r)
    )


KEEP_INTEGERS = {
    "map": map_,
    "filter": filter_,
    "take": lambda L, r, ds: ds.take(r.randint(-1, 20)),
    "skip": lambda L, r, ds: ds.skip(r.randint(-1, 8)),
    "take_while": take_while,
    "shard": lambda L, r, ds: ds.shard(count := r.randint(1, 4), r.randrange(count)),
    "repeat": lambda L, r, ds: ds.repeat(r.randint(0, 3)),
    "repeat for ever": lambda L, r, ds: ds.repeat(r.choice([None, -1])).take(r.randint(0, 40)),
    "shuffle of one": lambda L, r, ds: ds.shuffle(1, seed=1, reshuffle_each_iteration=False),
    "prefetch": lambda L, r, ds: ds.prefetch(r.choice([1, 3, fl.AUTOTUNE])),
    "cache": lambda L, r, ds: ds.cache(),
    "unique": lambda L, r, ds: ds.unique(),
    "scan": lambda L, r, ds: ds.scan(I64(r.randint(0, 5)), lambda total, x: ((total + x) % 41, total)),
    "unbatch": lambda L, r, ds: ds.batch(r.randint(1, 4), flag(r)).unbatch(),
    "flat_map": lambda L, r, ds: ds.flat_map(lambda x: child(L, x)),
    "interleave": interleave,
    "concatenate": lambda L, r, ds: ds.concatenate(other(L, r)),
    "zip": lambda L, r, ds: L.D.zip(ds, other(L, r)).map(lambda a, b: 5 * a + b),
    "choose_from_datasets": choose,
    "group_by_window": group_by_window,
    "window and flat_map": lambda L, r, ds: window(L, r, ds).flat_map(lambda w: w),
    "ignore_errors": lambda L, r, ds: ds.map(L.unless_zero).ignore_errors(),
    "apply": lambda L, r, ds: ds.apply(lambda d: d.skip(1)),
}
MAKE_STRUCTURES = {
    "batch": lambda L, r, ds: ds.map(lambda x: {"a": x, "b": (x, -x)}).batch(r.randint(1, 5), flag(r)),
    "batch twice": lambda L, r, ds: ds.batch(r.randint(1, 3), True).batch(r.randint(1, 3), flag(r)),
    "padded_batch": padded_batch,
    "ragged_batch": lambda L, r, ds: tokens(L, ds).ragged_batch(r.randint(1, 4), flag(r)),
    "unbatch of varying rows": lambda L, r, ds: tokens(L, ds).unbatch(),
    "bucket_by_sequence_length": bucket,
    "enumerate": lambda L, r, ds: ds.enumerate(r.randint(-2, 5)),
    "window": window,
    "window of tuples": lambda L, r, ds: window(L, r, ds.map(lambda x: (x, {"y": x + 1}))),
    "zip of a structure": lambda L, r, ds: L.D.zip({"a": ds, "b": (other(L, r), L.D.counter())}),
}
ANY_ORDER = {
    "shuffle": lambda L, r, ds: ds.shuffle(r.randint(1, 40), seed=r.randint(1, 9)),
    "sample_from_datasets": lambda L, r, ds: L.D.sample_from_datasets([ds, other(L, r)], [0.3, 0.7], seed=1),
}
STEPS = KEEP_INTEGERS | MAKE_STRUCTURES | ANY_ORDER


def integers(L, r, depth):
    ds = SOURCES[r.choice(list(SOURCES))](L, r)
    for _ in range(depth):
        ds = KEEP_INTEGERS[r.choice(list(KEEP_INTEGERS))](L, r, ds)
    return ds


def plain(value):
    """The same nested lists for an element of either library, with each leaf's dtype and shape."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, fl.Dataset | tf.data.Dataset):
        return [plain(element) for element in value]
    if isinstance(value, fl.Ragged | tf.RaggedTensor):
        return ("ragged", value.to_list())
    array = np.asarray(value)
    return (array.dtype.name, array.shape, array.tolist())


@pytest.fixture(scope="module", autouse=True)
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    for count in range(6):
        values = range(10 * count, 12 * count)
        (folder / f"{count}.txt").write_bytes(b"\n".join(b"%d" % value * (value % 3) for value in values))
        (folder / f"{count}.bin").write_bytes(b"top" + bytes(values) + b".")
        rows = [f'{value},"a,""b\n",{value % 3 or ""},{value % 4 or "NA"}\n' for value in values]
        (folder / f"{count}.csv").write_text("".join(["w,x,y,z\n", *rows]))
        with fl.TFRecordWriter(folder / f"{count}.tfrecord") as writer:
            for value in values:
                writer.write(fl.encode_example({"x": value}))
    OURS.files = THEIRS.files = lambda kind, r: [f"{folder}/{n}.{kind}" for n in r.sample(range(6), r.randint(1, 4))]
    return folder


def both(build, seed):
    return build(OURS, Random(seed)), build(THEIRS, Random(seed))


def assert_agree(ours, theirs, arrange=list):
    elements = plain(ours)
    assert arrange(elements) == arrange(plain(theirs)), ours
    allowed = {int(theirs.cardinality())}
    if allowed == {fl.UNKNOWN}:
        # We may know more, if it is true.
        allowed.add(len(elements))
    assert ours.cardinality() in allowed, ours


@pytest.mark.parametrize("source", SOURCES)
def test_sources(source):
    for seed in range(ROUNDS):
        assert_agree(*both(SOURCES[source], f"{source} {seed}"))


@pytest.mark.parametrize("step", STEPS)
def test_pipelines_that_end_in(step):
    for seed in range(ROUNDS):
        depth = seed % 4
        pair = both(lambda L, r, depth=depth: STEPS[step](L, r, integers(L, r, depth)), f"{step} {seed}")
        assert_agree(*pair, sorted if step in ANY_ORDER else list)


def test_reduce():
    for seed in range(ROUNDS):
        ours, theirs = both(lambda L, r: integers(L, r, 2).reduce(I64(1), lambda total, x: (3 * total + x) % 997), seed)
        assert plain(ours) == plain(theirs)


def test_list_files(files):
    ours, theirs = both(lambda L, r: L.D.list_files([f"{files}/*.txt", f"{files}/[12].bin"], shuffle=False), 0)
    assert [path.encode() for path in ours] == list(theirs.as_numpy_iterator())
    assert ours.cardinality() == int(theirs.cardinality())


SOURCE_CLASSES = ["TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"]
METHODS = [name for name in dir(tf.data.Dataset) if name[0] != "_" and callable(getattr(fl.Dataset, name, None))]
# tf.data's parameters that Feedline need not take.
NOT_TAKEN = {
    "counter": {"dtype"},
    "ragged_batch": {"row_splits_dtype"},
    "sample_from_datasets": {"rerandomize_each_iteration"},
}


# tf.data's `range` declares only `*args` and `**kwargs`.
@pytest.mark.parametrize("name", [name for name in METHODS + SOURCE_CLASSES if name != "range"])
def test_parameters_have_the_same_names_and_order(name):
    ours, theirs = (
        inspect.signature(getattr(L.D if name in METHODS else L.data, name)).parameters for L in (OURS, THEIRS)
    )
    positional = [key for key, parameter in ours.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)]
    assert theirs.keys() - ours.keys() <= NOT_TAKEN.get(name, set())
