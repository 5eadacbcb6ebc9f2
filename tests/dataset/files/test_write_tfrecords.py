import os

import numpy as np
import pytest

import feedline as fl
from feedline._files import write_tfrecords as _write_tfrecords

RECORDS = [b"%d\0" % number for number in range(23)]
DATASET = fl.Dataset.from_tensor_slices(RECORDS)


@pytest.fixture(params=[128, 2], ids=["at_once", "in_groups"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(_write_tfrecords, "_MAX_OPEN_SHARDS", request.param)


@pytest.mark.parametrize(("shards", "compression"), [(1, None), (5, "GZIP"), (3, "ZSTD"), (2, "XZ"), (25, "BZ2")])
def test_records_are_dealt_in_turn(tmp_path, either_way, shards, compression):
    paths = DATASET.write_tfrecords(tmp_path / "new" / "train", shards, compression_type=compression)
    assert paths == sorted(map(str, (tmp_path / "new").iterdir()))
    assert [list(fl.TFRecordDataset(path, compression)) for path in paths] == [
        RECORDS[n::shards] for n in range(shards)
    ]
    assert list(fl.TFRecordDataset(paths, num_parallel_reads=shards)) == RECORDS


def test_dicts_become_examples(tmp_path):
    columns = {"x": np.arange(12, dtype=np.float32).reshape(4, 3), "y": np.arange(4)}
    [path] = fl.Dataset.from_tensor_slices(columns).write_tfrecords(tmp_path / "train", compression_type="gzip")
    assert os.path.basename(path) == "train-00000-of-00001.tfrecord.gz"
    fl.testing.assert_same(fl.parse_example(list(fl.TFRecordDataset(path)), fl.infer_features(path)), columns)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_interrupted_write_leaves_the_earlier_files(tmp_path, either_way, error):
    def failing():
        yield from RECORDS[::-1]
        raise error

    paths = DATASET.write_tfrecords(tmp_path / "train", 3)
    with pytest.raises(error):
        fl.Dataset.from_generator(failing).write_tfrecords(tmp_path / "train", 3)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert list(fl.TFRecordDataset(paths, num_parallel_reads=3)) == RECORDS


def test_a_shard_that_cannot_be_written_takes_the_others_with_it(tmp_path, either_way):
    (tmp_path / "train-00002-of-00003.tfrecord").mkdir()
    with pytest.raises(fl.InvalidArgumentError, match="is a folder"):
        DATASET.write_tfrecords(tmp_path / "train", 3)
    assert os.listdir(tmp_path) == ["train-00002-of-00003.tfrecord"]


def test_a_killed_write_leaves_nothing_to_read(tmp_path, run_python):
    script = """
        import os, feedline as fl
        fl.Dataset.range(9000).map(lambda n: bytes(100) if n < 8000 else os._exit(9)).write_tfrecords("out/train", 2)
    """
    assert run_python(script, check=False).returncode == 9
    for name in "out", "out/*":
        with pytest.raises(FileNotFoundError):
            fl.TFRecordDataset(tmp_path / name)


def test_shards_of_an_earlier_write_are_pointed_out(tmp_path):
    DATASET.write_tfrecords(tmp_path / "train", 2)
    DATASET.write_tfrecords(tmp_path / "train-small", 1)
    with pytest.warns(UserWarning, match="train-00000-of-00002.tfrecord"):
        DATASET.write_tfrecords(tmp_path / "train", 3)


@pytest.mark.parametrize(
    ("ds", "name", "shards", "message"),
    [
        (DATASET.repeat(), "a", 1, "endless"),
        (DATASET, "a", 0, "num_shards"),
        (DATASET, "", 1, "prefix"),
        (DATASET.enumerate(), "a", 1, "element 0 is tuple"),
        (fl.Dataset.from_sequence([{"a": 1}, {"a": 1j}]), "a", 1, "element 1: feature 'a'"),
    ],
)
def test_refusals(tmp_path, ds, name, shards, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        ds.write_tfrecords(f"{tmp_path}/{name}", shards)
    assert not os.listdir(tmp_path)
