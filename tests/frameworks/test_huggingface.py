"""`Dataset.from_huggingface`, against the library's own rows.

`PYTHONPATH=tests/support python tests/frameworks/test_huggingface.py` stores its checkpoints again.
"""

import json
import pickle
from itertools import islice
from pathlib import Path

import datasets
import golden_cases
import model
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import ARGUMENTS, block_size, build, pipelines

import feedline as fl

GOLDEN = Path(__file__).with_name("huggingface_states.json")
read = fl.Dataset.from_huggingface
pytestmark = pytest.mark.filterwarnings("ignore:This seeded dataset")


def table(count=12):
    """In several Arrow batches."""
    rows = [{"n": n, "text": "ab" * n, "ids": list(range(n % 3)), "more": {"half": n / 2}} for n in range(count)]
    whole = datasets.Dataset.from_list(rows)
    return datasets.concatenate_datasets([whole.select(range(at, min(at + 5, count))) for at in range(0, count, 5)])


def plain(rows):
    return golden_cases.plain(list(rows))


def numbers(rows):
    return [int(row["n"]) for row in rows]


@pytest.mark.parametrize(
    "change",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.select([7, 7, 8, 9, 0]),
        lambda ds: ds.filter(lambda row: row["n"] % 3).rename_column("n", "m"),
        lambda ds: ds.select([]),
        lambda ds: ds.with_format("numpy", columns=["n", "ids"]),
        lambda ds: ds.with_transform(lambda batch: {"twice": [2 * n for n in batch["n"]]}),
    ],
)
def test_a_table_gives_the_librarys_rows(change):
    source = change(table())
    ds, expected = read(source), plain(source)
    assert plain(ds) == plain(ds[n] for n in range(len(ds))) == expected
    assert plain(ds.shuffle(seed=0)) == [expected[n] for n in fl.Dataset.range(len(ds)).shuffle(seed=0)]
    fl.testing.assert_resumable(ds)


def test_columns_keep_their_types_and_shapes():
    features = {
        "small": datasets.Value("int8"),
        "label": datasets.ClassLabel(names=["a", "b"]),
        "grid": datasets.Array2D((2, 2), "float32"),
        "points": datasets.Array2D((None, 2), "int32"),
    }
    rows = [{"small": n, "label": "b", "grid": np.eye(2) * n, "points": np.full((n, 2), n)} for n in (1, 2, 3)]
    source = datasets.Dataset.from_dict(
        {key: [row[key] for row in rows] for key in features}, datasets.Features(features)
    )
    ds = read(source.select([2, 0]))
    expected = {
        "small": np.int8(1),
        "label": np.int64(1),
        "grid": np.eye(2, dtype=np.float32),
        "points": np.ones((1, 2), np.int32),
    }
    fl.testing.assert_same(ds[1], expected)
    assert ds.element_spec["points"] == fl.TensorSpec((None, 2), np.int32)
    assert ds.padded_batch(2)[0]["grid"].shape == (2, 2, 2)


def test_pictures_are_decoded_unless_the_feature_says_not_to():
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    features = datasets.Features({"image": datasets.Image()})
    source = datasets.Dataset.from_dict({"image": [pixels]}, features)
    assert np.asarray(read(source)[0]["image"]).tolist() == pixels.tolist()
    stored = read(source.cast_column("image", datasets.Image(decode=False)))[0]["image"]["bytes"]
    assert fl.decode_image(stored).tolist() == pixels.tolist()


def test_files_are_pickled_by_name_and_later_changes_do_not_reach_the_dataset(tmp_path):
    table(2000).save_to_disk(tmp_path)
    source = datasets.load_from_disk(tmp_path)
    ds = read(source)
    source.set_format("numpy", ["text"])
    assert len(pickle.dumps(ds)) < 10_000
    assert numbers(pickle.loads(pickle.dumps(ds))) == list(range(2000))


@pytest.mark.parametrize("kind", [lambda ds: ds, lambda ds: ds.to_iterable_dataset(3)])
def test_a_state_is_refused_after_another_shuffle_in_the_library(kind):
    first, second = (iter(read(kind(table()).shuffle(seed=seed))) for seed in (0, 1))
    next(first)
    with pytest.raises(fl.CheckpointError):
        second.load_state_dict(first.state_dict())


def test_what_is_not_one_dataset_of_rows_is_refused():
    with pytest.raises(fl.InvalidArgumentError, match=r"ds\['train'\]"):
        read(datasets.DatasetDict(train=table()))
    with pytest.raises(fl.InvalidArgumentError, match="with_format"):
        read(table().to_iterable_dataset().with_format("arrow"))


def counting(shards):
    for shard in shards:
        counting.opened.append(shard)
        yield from ({"n": n} for n in range(4 * shard, 4 * shard + 4))


def generated():
    counting.opened = []
    return datasets.IterableDataset.from_generator(counting, gen_kwargs={"shards": [0, 1, 2]})


STREAMS = {
    "plain": lambda ds: ds,
    "numpy": lambda ds: ds.with_format("numpy").select_columns("n"),
    "map": lambda ds: ds.map(lambda row, at: {"n": 100 * at + row["n"]}, with_indices=True),
    "batched map": lambda ds: ds.map(lambda b: {k: v * 2 for k, v in b.items()}, batched=True, batch_size=3),
    "filter": lambda ds: ds.filter(lambda row: row["n"] % 3).map(lambda row: row),
    "shuffle": lambda ds: ds.shuffle(seed=0, buffer_size=4).map(lambda row: row),
    "take": lambda ds: ds.skip(1).take(7),
    "interleave": lambda ds: datasets.interleave_datasets([ds, ds.filter(lambda row: row["n"])], [0.5, 0.5], seed=0),
}


@pytest.mark.parametrize("start", [generated, lambda: table().to_iterable_dataset(3)], ids=["generator", "arrow"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_has_the_librarys_epochs_and_resumes_exactly(start, name):
    source = STREAMS[name](start())
    ds = read(source)
    found = [numbers(ds.with_epoch(epoch)) for epoch in range(3)]
    assert source.epoch == 0
    for epoch in range(3):
        source.set_epoch(epoch)
        assert found[epoch] == numbers(source)
    fl.testing.assert_resumable(ds.with_epoch(1))


def test_a_stream_without_a_buffer_is_not_replayed():
    ds = read(generated())
    first, second = iter(ds), iter(ds)
    assert numbers(islice(first, 9)) == list(range(9))
    counting.opened.clear()
    second.load_state_dict(first.state_dict())
    assert (numbers(second), counting.opened) == ([9, 10, 11], [2])


def test_each_pass_of_a_stream_has_a_new_order_which_lanes_share():
    ds = read(generated().shuffle(seed=0, buffer_size=6))
    first, second = ds.map(lambda row: row["n"]).repeat(2).batch(12)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first.tolist() != second.tolist()
    with pytest.warns(UserWarning, match="lane"):
        assert sorted(numbers(fl.Dataset.from_lanes(lambda lane: lane.share(ds), 3))) == list(range(12))


@pytest.mark.filterwarnings("ignore")
def test_torchs_workers_do_not_divide_a_stream_twice():
    import torch

    import feedline.torch

    loader = torch.utils.data.DataLoader(feedline.torch.iterable(read(generated())), None, num_workers=2)
    assert sorted(numbers(loader)) == list(range(12))


@settings(max_examples=20)
@given(pipeline=pipelines(depth=2, names=tuple(ARGUMENTS)), rows=st.sampled_from([1, 3, 1000]))
def test_pipelines_over_a_table_match_the_model(pipeline, rows):
    def source(name, folder, length, *_):
        return read(table(41)).take(length).map(lambda row: row["n"])

    with block_size(rows), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines._source", source)
        patch.setattr("model._source", lambda name, place, length, *_: iter(range(length)))
        assert [int(x) for x in build(pipeline, None)] == list(model.run(pipeline))


@pytest.mark.parametrize("name", golden_cases.HUGGING_FACE)
def test_a_stored_state_gives_the_recorded_continuation(name):
    state, expected = json.loads(GOLDEN.read_text())[name]
    iterator = iter(golden_cases.HUGGING_FACE[name](table()))
    iterator.load_state_dict(state)
    assert numbers(iterator) == expected != []


if __name__ == "__main__":
    stored = {}
    for name, make in golden_cases.HUGGING_FACE.items():
        iterator = iter(make(table()))
        numbers(islice(iterator, 5))
        stored[name] = [iterator.state_dict(), numbers(iterator)]
    GOLDEN.write_text(json.dumps(stored) + "\n")
