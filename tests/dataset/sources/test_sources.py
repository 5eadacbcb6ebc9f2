import array
import pickle
from collections import UserList, deque, namedtuple
from functools import partial
from itertools import islice

import numpy as np
import pytest
from shards import plain, values, write_shards

import feedline as fl
from feedline.testing import assert_resumable, assert_same

D = fl.Dataset
Point = namedtuple("Point", "x y")


@pytest.mark.parametrize("arguments", [(5,), (0,), (-3,), (2, 9), (9, 2), (9, 2, -3), (2, 9, 4), (2**62, 2**62 + 3)])
def test_range_is_the_builtin(arguments):
    ds = D.range(*arguments)
    assert_same(list(ds), [np.int64(x) for x in range(*arguments)])
    assert len(ds) == len(range(*arguments))
    assert plain(D.range(1).flat_map(lambda _: ds)) == list(range(*arguments))


def test_counter_is_endless():
    assert plain(D.counter(5, -2).take(3)) == [5, 3, 1]
    assert D.counter().cardinality() == fl.INFINITE
    with pytest.raises(TypeError, match="infinite"):
        len(D.counter())


def test_slices_keep_the_structure():
    data = {"a": Point(np.eye(2), ["p", "q"]), "b": ([b"x\0", b""], ())}
    assert plain(D.from_tensor_slices(data)) == [
        {"a": ([1.0, 0.0], "p"), "b": (b"x\0", ())},
        {"a": ([0.0, 1.0], "q"), "b": (b"", ())},
    ]
    assert type(next(iter(D.from_tensor_slices(data).batch(2)))["a"]) is Point


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros(3), np.zeros(4)), r"element\[0\] has 3 rows and element\[1\] has 4"),
        (7, "single int"),
        ([[1], [2, 3]], "from_sequence"),
    ],
)
def test_slices_refuse_what_cannot_be_cut(data, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        D.from_tensor_slices(data)


SHARING = {
    "slices": D.from_tensor_slices,
    "sequence": D.from_sequence,
    "tensors": D.from_tensors,
    "generator": lambda array: D.from_generator(lambda: array),
    "batch": lambda array: D.from_tensor_slices(array).batch(4),
    "padded": lambda array: D.from_tensor_slices(array).shuffle(1).padded_batch(4),
    "unbatch": lambda array: D.from_tensors(array).unbatch(),
    "cache": lambda array: D.from_tensor_slices(array).map(lambda row: row + 0).cache(),
    "small cache": lambda array: D.from_tensor_slices(array).take(1).map(lambda row: row + 0).cache(),
    "windows": lambda array: D.from_sequence(array).window(2, 1).flat_map(lambda window: window),
}


@pytest.mark.parametrize("make", SHARING.values(), ids=SHARING)
def test_changing_an_element_corrupts_nothing(make):
    array = np.ones((4, 3))
    ds = make(array)
    for _ in range(3):
        for element in ds:
            assert (element == 1).all()
            element += 1
    assert (array == 1).all()


def test_a_memory_map_is_not_copied_and_pickles_by_path(tmp_path):
    np.save(tmp_path / "big.npy", np.arange(400_000).reshape(-1, 4))
    mapped = np.load(tmp_path / "big.npy", mmap_mode="r")[10::2, 1:3]
    pickled = pickle.dumps(D.from_tensor_slices({"x": mapped}).map(lambda row: row["x"]).batch(2))
    assert len(pickled) < 5000
    for ds in (pickle.loads(pickled), pickle.loads(pickle.dumps(pickle.loads(pickled)))):
        assert_same(next(iter(ds)), np.array([[41, 42], [49, 50]]))


def test_a_sequence_is_read_only_where_needed():
    class Squares:
        asked = []  # noqa: RUF012

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.asked.append(index)
            return index * index

    assert list(D.from_sequence(Squares()).skip(90).shard(4, 1)) == [91**2, 95**2, 99**2]
    assert_same(Squares.asked, [91, 95, 99])


@pytest.mark.parametrize(
    ("chain", "pulled"),
    [
        (lambda ds: ds, 3),
        (lambda ds: ds.map(int).batch(4), 12),
        (lambda ds: ds.filter(lambda x: x % 2).batch(2), 12),
        (lambda ds: ds.shuffle(10, seed=0), 12),
        (lambda ds: ds.skip(5).shard(2, 0), 10),
        (lambda ds: ds.batch(2).unbatch(), 4),
        (lambda ds: ds.flat_map(lambda x: D.range(2)), 2),
        (lambda ds: D.range(1).flat_map(lambda _: ds).batch(2), 6),
        (lambda ds: D.zip(D.counter(), ds), 3),
        (lambda ds: D.range(2) + ds, 1),
        (lambda ds: ds.window(2), 6),
    ],
)
def test_a_generator_is_pulled_only_as_far_as_asked(chain, pulled):
    seen = []
    it = iter(chain(D.from_generator(lambda: (seen.append(x) or x for x in range(1000)))))
    assert not seen
    for _ in range(3):
        next(it)
    assert len(seen) == pulled


def test_a_generator_may_reuse_its_buffer():
    def reusing(count):
        buffer = np.zeros(2)
        for buffer[:] in range(count):
            yield buffer

    assert plain(D.from_generator(reusing, args=(3,)).batch(3)) == [[[0, 0], [1, 1], [2, 2]]]


def test_declared_types_convert_and_check():
    ds = D.from_generator(lambda: [(1, [2, 3])], (np.float32, np.int16), ((), (None,)))
    assert_same(list(ds), [(np.float32(1), np.array([2, 3], np.int16))])
    assert ds.element_spec == (fl.TensorSpec((), np.float32), fl.TensorSpec((None,), np.int16))
    for value, message in [([1, 2, 3], r"shape \(3,\)"), ([0.5, 1], "does not fit"), ([1, 300], "does not fit")]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            list(D.from_generator(lambda v=value: [v], output_signature=fl.TensorSpec((2,), np.uint8)))
    with pytest.raises(fl.InvalidArgumentError, match="without calling it"):
        D.from_generator(x for x in range(3))


def test_a_stateful_iterator_is_restored_without_replay():
    pulled = []

    class Counting:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            if self.at == 30:
                raise StopIteration
            pulled.append(self.at)
            self.at += 1
            return self.at

        def state_dict(self):
            return {"at": self.at, 7: (np.arange(2), b"\0")}

        def load_state_dict(self, state):
            assert_same(state[7], (np.arange(2), b"\0"))
            self.at = state["at"]

    ds = D.from_generator(Counting)
    assert_resumable(ds.shuffle(4).prefetch(2))
    first, second = iter(ds.batch(20)), iter(ds.batch(20))
    next(first)
    pulled.clear()
    second.load_state_dict(first.state_dict())
    assert plain(second) == [list(range(21, 31))]
    assert pulled == list(range(20, 30))


def test_list_files(tmp_path):
    paths = write_shards(tmp_path, [1] * 12)
    assert list(D.list_files(tmp_path / "*.tfrecord", shuffle=False)) == paths
    shuffled = D.list_files([tmp_path / "part-001*", tmp_path / "part-000*"], seed=3)
    assert list(shuffled) == list(D.list_files(tmp_path, seed=3)) != paths
    assert sorted(shuffled.with_epoch(1)) == paths != list(shuffled.with_epoch(1))
    with pytest.raises(fl.InvalidArgumentError, match=r"\*\.csv"):
        D.list_files(tmp_path / "*.csv")


def test_file_sources_take_keys_parallel_reads_and_datasets_of_paths(tmp_path):
    paths = write_shards(tmp_path, [3, 0, 1, 2])
    assert list(values(fl.TFRecordDataset(paths, num_parallel_reads=2))) == [0, 1, 3, 2, 4, 5]
    assert list(values(fl.TFRecordDataset(D.from_tensor_slices(paths[::-1])))) == [4, 5, 3, 0, 1, 2]
    keyed = fl.TFRecordDataset(paths, with_keys=True)
    assert [key for key, _ in keyed][2:4] == [f"{paths[0]}:3", f"{paths[2]}:1"]
    assert keyed.element_spec == (fl.TensorSpec((), str), fl.TensorSpec((), bytes))
    assert_resumable(keyed)


def test_a_decoder_after_a_shuffle_names_the_file_record_and_feature(tmp_path):
    write_shards(tmp_path, [40, 40])
    with fl.TFRecordWriter(tmp_path / "odd.tfrecord") as writer:
        for value in (1, 2, 2.5):
            writer.write(fl.encode_example({"x": value}))
    ds = values(D.list_files(tmp_path).interleave(fl.TFRecordDataset).shuffle(30))
    with pytest.raises(fl.InvalidArgumentError, match=r"odd\.tfrecord, record 3.*'x'"):
        list(ds)


def test_damage_comes_after_the_good_records_or_is_skipped_and_counted(tmp_path, caplog):
    paths = write_shards(tmp_path, [5, 5])
    data = bytearray((tmp_path / "part-0000.tfrecord").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "part-0000.tfrecord").write_bytes(data)
    it = iter(values(fl.TFRecordDataset(paths)).prefetch())
    assert [next(it), next(it)] == [0, 1]
    for _ in range(2):
        with pytest.raises(fl.DataLossError, match=r"part-0000\.tfrecord, record 3"):
            next(it)
    lenient = values(fl.TFRecordDataset(paths, on_corrupt="skip"))
    it = iter(lenient)
    assert list(it) == [0, 1, 3, 4, 5, 6, 7, 8, 9]
    assert [(stage["stage"], stage["dropped"]) for stage in it.stats() if stage["dropped"]] == [("TFRecordDataset", 1)]
    assert "part-0000.tfrecord" in caplog.text
    assert_resumable(lenient)


def test_text_and_fixed_length_sources_resume(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"head\r\none\ntwo\0\n\nlast!")
    lines = fl.TextLineDataset(tmp_path, skip_header_lines=1)
    assert list(lines) == ["one", "two\0", "", "last!"] * 2
    records = fl.FixedLengthRecordDataset(tmp_path, 5, 6, 5)
    assert list(records) == [b"one\nt", b"wo\0\n\n"] * 2
    for ds in (lines, records):
        assert_resumable(ds.shuffle(3).batch(2))


def test_every_sample_tfrecord_runs_through_a_pipeline(samples):
    counts = [len(list(fl.TFRecordDataset(path).shuffle(50))) for path in sorted((samples / "tfrecord").iterdir())]
    assert counts == [3, 4, 4, 10, 200, 2, 1, 234, 424, 4500, 3]


def test_torchs_tensors_are_copied_and_compared_by_value():
    torch = pytest.importorskip("torch")
    buffer, data = torch.zeros(1), torch.ones(3, 1)
    assert plain(D.from_generator(lambda: (buffer.fill_(x) for x in range(3))).batch(3)) == [[[0], [1], [2]]]
    assert plain(D.range(3).map(lambda x: buffer.fill_(int(x))).batch(3)) == [[[0], [1], [2]]]
    assert plain(D.from_sequence(data).map(lambda x: x.mul_(2)).repeat(2)) == [[2]] * 6
    assert len(list(D.range(4).map(lambda x: torch.tensor(x % 2)).unique())) == 2
    assert plain(D.range(4).group_by_window(lambda x: torch.tensor(x % 2), lambda _, w: w.batch(2), 2)) == [
        [0, 2],
        [1, 3],
    ]


class Rewinding:
    """Its own iterator, which `__iter__` takes back to the beginning."""

    def __iter__(self):
        self.rest = iter(range(7))
        return self

    def __next__(self):
        return next(self.rest)


def test_an_iterator_is_started_once():
    assert list(D.from_generator(Rewinding).take(20)) == list(range(7))
    assert_resumable(D.from_generator(Rewinding))
    loader = fl.DataLoader(np.arange(7), 3, sampler=Rewinding())
    assert [batch.tolist() for batch in islice(loader, 9)] == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_generators_mistakes_are_named():
    with pytest.raises(fl.InvalidArgumentError, match=r"such as \(5,\)"):
        D.from_generator(range, args=5)
    with pytest.raises(fl.InvalidArgumentError, match="returned None"):
        list(D.from_generator(lambda: None))


@pytest.mark.parametrize("kind", [tuple, deque, partial(array.array, "b"), bytearray, lambda _: range(2), UserList])
def test_declared_types_take_any_sequence_that_numpy_takes(kind):
    ds = fl.Dataset.from_generator(lambda: [(kind([0, 1]), deque([kind([0, 1])]))], (np.int32, np.float32))
    fl.testing.assert_same(list(ds), [(np.int32([0, 1]), np.float32([[0, 1]]))])
