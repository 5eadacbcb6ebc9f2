"""Where elements are read by position, `ignore_errors` drops the same errors as in a stream."""

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset
WAYS_TO_READ = {
    "in order": lambda ds: ds,
    "shuffled": lambda ds: ds.shuffle(seed=0),
    "split": lambda ds: ds.split([1.0])[0],
}
each_way = pytest.mark.parametrize("read", WAYS_TO_READ.values(), ids=WAYS_TO_READ)


@each_way
def test_a_record_that_cannot_be_decoded_is_dropped(read):
    records = [fl.encode_example({"a": n}) if n != 4 else b"\xff\xff\xff" for n in range(10)]
    parsed = D.from_sequence(records).parse_example({"a": fl.FixedLenFeature((), np.int64)})
    ds = read(parsed).ignore_errors()
    assert sorted(row["a"] for row in ds) == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    fl.testing.assert_resumable(ds)


@each_way
def test_a_file_that_vanishes_is_an_error(read, tmp_path):
    paths = [tmp_path / f"{n}.txt" for n in range(2)]
    for path in paths:
        path.write_text("x\n" * 50)
    iterator = iter(read(fl.TextLineDataset(paths, index=True)).ignore_errors())
    paths[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.txt"):
        list(iterator)


@each_way
def test_a_batch_of_unequal_shapes_is_an_error(read):
    batches = D.range(4).map(lambda n: np.zeros(1 + (n == 3))).batch(2)
    with pytest.raises(fl.InvalidArgumentError, match="shape"):
        list(read(batches).ignore_errors())


@pytest.mark.parametrize("workers", [None, 2])
def test_no_function_runs_twice_because_another_element_failed(workers):
    calls = []

    def fragile(n):
        calls.append(int(n))
        return n + 0 // int(n % 7)

    ds = D.zip(D.range(300).map(fragile, workers).map(int).enumerate(), D.range(300)).shuffle(seed=0).ignore_errors()
    assert sorted(ds) == [((n, n), n) for n in range(300) if n % 7]
    assert sorted(calls) == list(range(300))


def test_a_users_exception_is_left_as_it_was_raised():
    with pytest.raises(ZeroDivisionError) as caught:
        list(D.range(9).map(lambda n: 1 // int(n)).shuffle(seed=0))
    assert vars(caught.value) == {"__notes__": ["while running map(<lambda>) on element 0"]}


def test_errors_may_be_ignored_after_joined_readers(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("1\nx\n")
    files = fl.train.string_input_producer(str(tmp_path / "*.txt"), num_epochs=1, seed=0)
    joined = fl.train.batch_join([fl.TextLineDataset(files).map(int) for _ in range(2)], 2)
    assert [batch.tolist() for batch in joined.ignore_errors()] == [[1, 1]]
