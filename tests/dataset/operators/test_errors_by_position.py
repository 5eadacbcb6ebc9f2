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
