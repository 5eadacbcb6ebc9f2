"""Batches by a budget: `pack(split=False)`, `batch_by_size`, `max_wait`, and a vectorized map's `batch_size`."""

import json
from itertools import islice

import numpy as np
import pytest
from pipelines import block_size

import feedline as fl

D = fl.Dataset
LENGTHS = np.random.default_rng(0).lognormal(3, 0.9, 2000).astype(int).clip(1, 128).tolist()
NUMBERED = [np.full(length, number + 1) for number, length in enumerate(LENGTHS)]


def segments(row, key="tokens"):
    return [row[key][row["segment_ids"] == n].tolist() for n in range(1, row["segment_ids"].max() + 1)]


def test_whole_sequences_fill_rows_that_are_in_no_order_of_length():
    rows = list(D.from_sequence(sorted(NUMBERED, key=len)).pack(128, split=False, window=2000))
    assert sorted(part for row in rows for part in segments(row)) == [sequence.tolist() for sequence in NUMBERED]
    assert all(part == list(range(len(part))) for row in rows for part in segments(row, "positions"))
    assert sum(LENGTHS) / (128 * len(rows)) > 0.99
    assert abs(np.corrcoef(range(len(rows)), [max(map(len, segments(row))) for row in rows])[0, 1]) < 0.2


def test_a_dict_is_packed_whole_with_its_dtypes_and_fills():
    chats = [{"ids": np.uint16(ids), "labels": ids} for ids in ([1, 2], [], [3])]
    ds = D.from_sequence(chats).pack(4, split=False, pad_value={"labels": -100})
    (row,) = ds
    assert {key: (value.tolist(), value.dtype) for key, value in row.items()} == {
        "ids": ([1, 2, 3, 0], np.uint16),
        "labels": ([1, 2, 3, -100], np.int64),
        "segment_ids": ([1, 1, 2, 0], np.int32),
        "positions": ([0, 1, 0, 0], np.int32),
    }
    assert ds.element_spec["ids"] == fl.TensorSpec((4,), np.uint16)


@pytest.mark.parametrize("split", [True, False])
def test_tokens_beyond_int64_are_kept(split):
    (row,) = D.from_sequence([[2**63, 1]]).pack(2, split=split)
    assert row["tokens"].tolist() == [2**63, 1]


@pytest.mark.parametrize(
    ("too_long", "kept", "counts"),
    [
        ("truncate", [[1, 2, 3], [8, 8, 8], [9]], (0, 1, 4)),
        ("split", [[1, 2, 3], [4, 5, 6], [7], [8, 8, 8], [9]], (0, 1, 0)),
        ("drop", [[8, 8, 8], [9]], (1, 0, 7)),
    ],
)
@pytest.mark.parametrize("window", [1, 1000])
def test_what_is_too_long_is_counted(too_long, kept, counts, window):
    sequences = D.from_sequence([[1, 2, 3, 4, 5, 6, 7], [8, 8, 8], [9]])
    it = iter(sequences.pack(3, split=False, window=window, too_long=too_long))
    assert sorted(part for row in it for part in segments(row)) == kept
    assert tuple(it.stats()[-1][name] for name in ("dropped", "cut", "dropped_tokens")) == counts


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (lambda ds: ds.pack(3, split=False), "4 tokens does not fit a row of 3.*too_long"),
        (lambda ds: ds.batch_by_size(3), "size 4 is too large for max_size=3"),
        (lambda ds: ds.batch_by_size(5, multiple_of=3), "size 4, which is padded to 6, is too large"),
    ],
)
def test_an_element_that_cannot_fit_is_named(tmp_path, group, message):
    (tmp_path / "a.jsonl").write_text('{"ids": [1]}\n{"ids": [1, 2, 3, 4]}\n{"ids": [1]}\n')
    with pytest.raises(fl.InvalidArgumentError, match=rf"(?s){message}.*element 1 \(.*a.jsonl, line 2\)"):
        list(group(fl.JsonLinesDataset(tmp_path / "a.jsonl")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.pack(4, split=False, too_long="cut"), "too_long must be one of"),
        (lambda ds: ds.pack(4, too_long="drop"), "needs split=False"),
        (lambda ds: ds.pack(4, split=False, window=0), "window must be at least 1"),
        (lambda ds: ds.pack(4, split=False, drop_remainder=True), "Leave out drop_remainder"),
        (lambda ds: ds.batch_by_size(0), "max_size must be above 0"),
        (lambda ds: ds.batch_by_size(float("nan")), "max_size must be a number"),
        (lambda ds: ds.batch_by_size(4, 4), "size_func must be a function"),
        (lambda ds: ds.batch_by_size(4, multiple_of=0), "multiple_of must be at least 1"),
        (lambda ds: ds.batch_by_size(4, max_batch_size=0), "max_batch_size must be at least 1"),
        (lambda ds: ds.bucket_by_sequence_length(len, [2], [2, 2], max_wait=-1), "max_wait must be at least 0"),
        (lambda ds: ds.bucket_by_sequence_length(len, [2], [2, 2], drop_remainder=True, max_wait=9), "only one"),
        (lambda ds: ds.bucket_by_sequence_length(len, [2.5], [2, 2], pad_to_bucket_boundary=True), "an integer"),
        (lambda ds: ds.bucket_by_sequence_length(len, [float("nan")], [2, 2]), "must be a number"),
        (lambda ds: ds.map(abs, batch_size=4), "needs vectorized=True"),
        (lambda ds: ds.map(abs, vectorized=True, batch_size=0), "batch_size must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(build, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        build(D.from_sequence([[1]]))


@pytest.mark.parametrize(
    "group", [lambda ds: ds.pack(128, split=False, window=100), lambda ds: ds.batch_by_size(256, window=100)]
)
def test_a_restore_reads_its_window_at_once_and_nothing_else(group):
    read = []
    ds = group(D.range(300).map(lambda n: read.append(int(n)) or NUMBERED[n]))
    in_first = len(list(group(D.from_sequence(NUMBERED[:100]))))
    for count, window in (1, range(100)), (in_first, range(100)), (in_first + 1, range(100, 200)):
        it = iter(ds)
        list(islice(it, count))
        state = it.state_dict()
        read.clear()
        iter(ds).load_state_dict(state)
        assert read == list(window)


def test_a_window_that_has_changed_is_refused():
    sequences = [[1, 1]] * 8
    ds = D.from_sequence(sequences).pack(2, split=False, window=4)
    it = iter(ds)
    list(islice(it, 3))
    sequences[:4] = [[1]] * 4
    with pytest.raises(fl.CheckpointError, match="fewer outputs of the window at element 0"):
        iter(ds).load_state_dict(it.state_dict())


@pytest.mark.parametrize("multiple", [1, 8])
def test_batches_keep_to_their_budget_with_little_padding(multiple):
    ds = D.from_sequence([(sequence, number) for number, sequence in enumerate(NUMBERED)])
    batches = list(ds.batch_by_size(512, max_batch_size=40, multiple_of=multiple, padding_values=-1))
    assert all(ids.size <= 512 and len(ids) <= 40 and ids.shape[1] % multiple == 0 for ids, _ in batches)
    found = {int(number): row[row != -1].tolist() for batch in batches for row, number in zip(*batch, strict=True)}
    assert found == {number: sequence.tolist() for number, sequence in enumerate(NUMBERED)}
    assert sum(LENGTHS) / sum(ids.size for ids, _ in batches) > (0.95 if multiple == 1 else 0.85)


def test_batches_after_even_shards_are_warned_of():
    with pytest.warns(UserWarning, match="batch_by_size after shard"):
        D.from_sequence(NUMBERED).shard(2, 0, drop_remainder=True).batch_by_size(256)


def test_a_window_may_join_unlike_sources():
    ds = D.from_tensor_slices(np.int32([[1, 1], [2, 2]])) + D.from_sequence([[3]])
    assert [batch.tolist() for batch in ds.batch_by_size(6)] == [[[1, 1], [2, 2], [3, 0]]]
    assert [row["tokens"].tolist() for row in ds.pack(6, split=False)] == [[1, 1, 2, 2, 3, 0]]


def test_sizes_may_be_seconds():
    clips = D.from_sequence([{"name": f"{n}", "audio": np.ones((n, 2), np.float32)} for n in (5, 10, 3, 4)])
    ds = clips.batch_by_size(1.5, lambda clip: np.float32(len(clip["audio"]) / 10), multiple_of=4)
    found = sorted((batch["name"].tolist(), batch["audio"].shape) for batch in ds)
    assert found == [(["10"], (1, 12, 2)), (["5", "3", "4"], (3, 8, 2))]
    with pytest.raises(fl.InvalidArgumentError, match=r"a single str\. Pass size_func"):
        list(clips.batch_by_size(9))
    for size in (float("nan"), -1, "1", [1]):
        with pytest.raises(fl.InvalidArgumentError, match="An element's size must be"):
            list(clips.batch_by_size(9, lambda _, size=size: size))


def test_the_spec_leaves_a_rounded_length_open():
    ds = D.from_tensor_slices(np.ones((4, 3, 2))).batch_by_size(8, multiple_of=4)
    assert ds.element_spec == fl.TensorSpec((None, None, 2), np.float64)
    assert [batch.shape for batch in ds] == [(2, 4, 2)] * 2


def test_boundaries_may_be_floats():
    ds = D.from_sequence([[1], [1, 2], [3]]).bucket_by_sequence_length(lambda x: len(x) / 2, [0.75], [2, 2])
    assert [batch.tolist() for batch in ds] == [[[1], [3]], [[1, 2]]]


def test_max_wait_bounds_what_a_restore_reads():
    read = []
    rare_first = D.range(1000).map(lambda n: read.append(n) or [n] * (1 if n else 9))
    ds = rare_first.bucket_by_sequence_length(len, [5], [7, 7], max_wait=20)
    assert [len(batch) for batch in islice(ds, 4)] == [7, 7, 1, 7]
    it = iter(ds)
    list(islice(it, 100))
    read.clear()
    iter(ds).load_state_dict(it.state_dict())
    assert len(read) <= 20


PADDERS = [
    lambda ds, values: ds.padded_batch(2, padding_values=values),
    lambda ds, values: ds.bucket_by_sequence_length(lambda _: 0, [], [2], padding_values=values),
    lambda ds, values: ds.batch_by_size(9, padding_values=values),
]


@pytest.mark.parametrize("padded", PADDERS)
def test_padding_values_may_leave_keys_out_and_not_misspell_them(padded):
    ds = D.from_sequence([{"ids": [7] * n, "more": {"labels": [7] * n, "words": ["w"] * n}} for n in (1, 2)])
    (batch,) = padded(ds, {"more": {"labels": -100}})
    assert [leaf[0].tolist() for leaf in (batch["ids"], *batch["more"].values())] == [[7, 0], [7, -100], ["w", ""]]
    with pytest.raises(fl.InvalidArgumentError, match=r"has \['lables'\], but element\['more'\] is a dict with keys"):
        list(padded(ds, {"more": {"lables": -100}}))
    (batch,) = padded(ds.map(lambda row: {"ids": row["ids"]}), {"ids": 1, "unused": 2})
    assert batch["ids"][0].tolist() == [7, 1]


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("rows", [1, 7, 1000])
@pytest.mark.parametrize(
    ("source", "after"),
    [
        (D.range(50), lambda ds: ds),
        (D.range(100).filter(lambda x: x % 2), lambda ds: ds),
        (D.from_generator(lambda: range(50)), lambda ds: ds),
        (D.range(50), lambda ds: ds.shuffle(seed=0)),
        (D.range(50), lambda ds: ds.batch(2).shard(1, 0).unbatch()),
    ],
)
def test_a_vectorized_map_gets_its_batch_size(source, after, rows, workers):
    with block_size(rows):
        sizes = after(source.map(lambda x: [len(x)] * len(x), workers, vectorized=True, batch_size=16))
        assert sorted(sizes) == [2] * 2 + [16] * 48


def test_a_batch_size_holds_across_files_and_missing_text(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text('{"text": "x", "meta": {"url": null}}\n{"text": "y", "meta": {"url": "u"}}\n')
    calls = []
    ds = fl.JsonLinesDataset(tmp_path).map(lambda rows: calls.append(rows) or rows, vectorized=True, batch_size=5)
    assert list(ds) == list(fl.JsonLinesDataset(tmp_path))
    assert [rows["meta"]["url"].tolist() for rows in calls] == [[None, "u", None, "u", None], ["u"]]


def test_text_becomes_the_tokenizers_own_ids(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    except Exception as error:
        pytest.skip(f"GPT-2's tokenizer cannot be fetched: {error}")
    texts = [f"Document {n}, naïve 😀 " * (n % 7) for n in range(100)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def tokenize(rows):
        return [encoding.ids for encoding in tokenizer.encode_batch(rows["text"].tolist())]

    rows = fl.JsonLinesDataset(tmp_path / "a.jsonl").map(tokenize, vectorized=True, batch_size=32).pack(64)
    found = [token for row in rows for token in row["tokens"][row["segment_ids"] > 0].tolist()]
    assert found == [token for text in texts for token in tokenizer.encode(text).ids]
