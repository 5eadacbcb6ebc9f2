import numpy as np
import pytest
from pipelines import block_size
from shards import plain

import feedline as fl
from feedline.testing import assert_resumable, assert_same

D = fl.Dataset


def objects(*items):
    return np.fromiter(items, object)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], np.int16)


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([1, 2.5], np.array([1, 2.5])),
        ([True, False], np.array([True, False])),
        ([np.uint8(1), np.int8(-1)], np.array([1, -1], np.int16)),
        ([np.float32(1), np.float32(2)], np.array([1, 2], np.float32)),
        ([[1, 2], np.array([3, 4], np.int8)], np.array([[1, 2], [3, 4]])),
        ([[], np.zeros(0, np.int8)], np.zeros((2, 0), np.int8)),
        ([b"a\0", b"", b"\0\0"], objects(b"a\0", b"", b"\0\0")),
        ([np.str_("a"), "b\0"], objects("a", "b\0")),
        ([["a\0"], ["b"]], np.array([["a\0"], ["b"]], object)),
        ([np.array(["a"]), np.array(["bc"])], np.array([["a"], ["bc"]], object)),
        ([1, None], objects(1, None)),
        ([{1}, {2}], objects({1}, {2})),
        ([ArrayLike(), ArrayLike()], np.array([[1, 2], [1, 2]], np.int16)),
        ([np.ones((2, 3)).T] * 2, np.ones((2, 3, 2))),
        ([np.datetime64("2020-01-01")] * 2, np.array(["2020-01-01"] * 2, "M8[D]")),
    ],
)
def test_a_batch_has_numpys_promotion_and_belongs_to_its_receiver(elements, expected):
    (batch,) = D.from_sequence(elements).batch(9)
    assert_same(batch, expected)
    assert batch.flags.c_contiguous
    assert batch.flags.writeable


@pytest.mark.parametrize("rows", [1, 3, 1000])
def test_a_batchs_dtype_comes_from_its_own_elements(rows):
    mixed = D.from_tensor_slices(np.arange(3, dtype=np.int8)) + D.from_tensor_slices(np.ones(3, np.float32))
    with block_size(rows):
        assert [batch.dtype.name for batch in mixed.batch(2)] == ["int8", "float32", "float32"]
        assert sorted(x.dtype.name for x in mixed.shuffle(3)) == ["float32"] * 3 + ["int8"] * 3
        assert [type(x) for x in D.from_sequence([1, 2, 0.5]).map(lambda x: x, vectorized=True)] == [np.int64] * 2 + [
            np.float64
        ]


def test_trailing_zeros_survive_every_operator(tmp_path):
    data = [b"a\0", b"\0\0", b""]
    ds = D.from_tensor_slices(data).shuffle(1).batch(2).unbatch().padded_batch(2).unbatch().ragged_batch(2).unbatch()
    ds = D.from_tensor_slices(list(ds)).map(lambda x: x, vectorized=True).window(2).flat_map(lambda w: w).unique()
    for _ in range(2):
        assert list(ds.cache(tmp_path / "cache").prefetch()) == data
    assert_resumable(ds)


def test_unequal_shapes_fail_at_their_batch_and_name_the_leaf():
    it = iter(D.range(100).map(lambda x: {"a": (x, np.zeros(3 if x == 51 else 2))}).batch(2))
    for _ in range(25):
        next(it)
    with pytest.raises(
        fl.InvalidArgumentError, match=r"(?s)element\['a'\]\[1\].*\(2,\).*\(3,\).*padded_batch.*batch 25"
    ):
        next(it)


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([[np.zeros(3), 1]] * 2, r"use a tuple: \(image, label\)"),
        ([(1, 2), (1, 2, 3)], "tuple of 2.*tuple of 3"),
        ([{"a": 1}, {"b": 1}], r"\['a'\].*\['b'\]"),
        ([1, (1,)], "single int.*tuple of 1"),
    ],
)
def test_unlike_elements_are_refused(elements, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(D.from_sequence(elements).batch(2))


def test_the_order_of_a_dicts_keys_does_not_matter():
    assert plain(D.from_sequence([{"a": 1, "b": 2}, {"b": 4, "a": 3}]).batch(2)) == [{"a": [1, 3], "b": [2, 4]}]


def test_padding_by_leaf():
    ds = D.from_sequence(
        [
            {"ids": [1], "words": ["a"], "grid": np.ones((1, 2), int), "y": 0},
            {"ids": [], "words": ["b", "c"], "grid": np.ones((2, 1), int), "y": 1},
        ]
    )
    (batch,) = ds.padded_batch(2)
    assert plain([batch]) == [
        {"ids": [[1], [0]], "words": [["a", ""], ["b", "c"]], "grid": [[[1, 1], [0, 0]], [[1, 0], [1, 0]]], "y": [0, 1]}
    ]
    assert batch["ids"].dtype == np.int64
    shapes = {"ids": [3], "words": [None], "grid": (-1, 2), "y": ()}
    fixed = ds.padded_batch(2, shapes, {"ids": -1, "words": "?", "grid": 7, "y": 0}, drop_remainder=True)
    assert plain(fixed) == [
        {
            "ids": [[1, -1, -1], [-1, -1, -1]],
            "words": [["a", "?"], ["b", "c"]],
            "grid": [[[1, 1], [7, 7]], [[1, 7], [1, 7]]],
            "y": [0, 1],
        }
    ]
    assert fixed.output_shapes == {"ids": (2, 3), "words": (2, None), "grid": (2, None, 2), "y": (2,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padded_shapes": [1]}, r"\(2,\) to the smaller shape \(1,\)"),
        ({"padded_shapes": [2, 2]}, "rank is 1"),
        ({"padding_values": -1}, "-1 does not fit.*uint8"),
        ({"padding_values": 0.5}, "0.5 does not fit"),
    ],
)
def test_padding_never_cuts_or_wraps(options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(D.from_sequence([np.ones(1, np.uint8), np.ones(2, np.uint8)]).padded_batch(2, **options))


def test_ragged_batches_and_back():
    elements = [([1, 2], [[1], [2, 3]], np.ones((1, 2)), "a"), ([], [[4]], np.ones((2, 2)), "b")]
    ds = D.from_sequence(elements).ragged_batch(2)
    (batch,) = ds
    assert [type(leaf) for leaf in batch] == [fl.Ragged] * 3 + [np.ndarray]
    assert batch[0].dtype == np.int64
    assert plain(ds.unbatch()) == plain(elements)


def test_unbatch_needs_one_length():
    with pytest.raises(fl.InvalidArgumentError, match=r"has 2 rows and element\[1\] has 1"):
        list(D.from_tensors(([1, 2], [3])).unbatch())


def test_pack_keeps_a_dicts_keys_and_restarts_positions():
    ds = D.from_sequence(
        [{"ids": np.arange(5, dtype=np.int16), "mask": [True] * 5}, {"ids": np.int16([9]), "mask": [False]}]
    )
    rows = list(ds.pack(4, pad_value={"ids": -1}))
    assert plain(rows) == [
        {"ids": [0, 1, 2, 3], "mask": [True] * 4, "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
        {"ids": [4, 9, -1, -1], "mask": [True, False, False, False], "segment_ids": [1, 2, 0, 0], "positions": [0] * 4},
    ]
    assert {key: value.dtype for key, value in rows[1].items()} == ds.pack(4).output_types
    assert rows[1]["segment_ids"].dtype == np.int32
    with pytest.raises(fl.InvalidArgumentError, match="'a' has 1 values and 'b' has 2"):
        list(D.from_tensors({"a": [1], "b": [1, 2]}).pack(4))
    with pytest.raises(fl.InvalidArgumentError, match="rank 2"):
        list(D.from_tensors(np.eye(2)).pack(4))


def test_buckets_can_be_padded_to_their_boundary():
    ds = D.from_sequence([[1], [2, 2, 2], [3], [4] * 4])
    assert plain(ds.bucket_by_sequence_length(len, [3, 6], [2, 1, 1], pad_to_bucket_boundary=True)) == [
        [[2, 2, 2, 0, 0]],
        [[1, 0], [3, 0]],
        [[4, 4, 4, 4, 0]],
    ]
    assert plain(ds.bucket_by_sequence_length(len, [3], [2, 3], drop_remainder=True)) == [[[1], [3]]]
    with pytest.raises(fl.InvalidArgumentError, match="one is 4"):
        list(ds.bucket_by_sequence_length(len, [4], [1, 1], pad_to_bucket_boundary=True))


def test_windows_have_a_dataset_for_each_leaf():
    ds = D.from_tensor_slices({"a": [1, 2, 3], "b": ["x", "y", "z"]}).window(2)
    assert plain(ds) == [{"a": [1, 2], "b": ["x", "y"]}, {"a": [3], "b": ["z"]}]
    assert_resumable(ds)


def test_group_by_window_as_a_function_for_apply():
    grouped = D.range(7).apply(fl.group_by_window(lambda x: "odd" if x % 2 else "even", lambda _, w: w.batch(9), 3))
    assert plain(grouped) == [[0, 2, 4], [1, 3, 5], [6]]


def test_64_bit_hashes_keep_their_digits():
    large = 2**63 + 1
    assert (
        plain(D.from_tensor_slices([large, 1]).batch(2)) == plain(D.from_sequence([large, 1]).batch(2)) == [[large, 1]]
    )
    assert plain(D.from_sequence([[large], [-1]]).batch(2)) == [[[large], [-1]]]
    assert plain(D.from_sequence([[large, 1], [2]]).padded_batch(2)) == [[[large, 1], [2, 0]]]


def test_a_mask_is_not_lost_silently():
    with pytest.raises(fl.InvalidArgumentError, match="filled"):
        list(D.from_sequence([np.ma.array([1, 2], mask=[0, 1])]).batch(1))


def test_only_the_first_axis_is_padded_to_a_buckets_boundary():
    frames = D.range(1, 5).map(lambda n: np.ones((n, 3)))
    (batch,) = frames.bucket_by_sequence_length(len, [10], [4, 4], pad_to_bucket_boundary=True)
    assert batch.shape == (4, 9, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, bool, ">u2"])
@pytest.mark.parametrize("view", [np.s_[:, ::-1], np.s_[::-1, 70:6:-1], np.s_[3:, ::-2], np.s_[:, ::-1, ::-1]])
def test_mirrored_images_batch_as_they_look(dtype, view):
    image = np.random.default_rng(0).integers(256, size=(160, 96, 3)).astype(dtype)
    images = [image[view].copy(), image[view]]
    (batch,) = D.range(2).map(lambda x: image.copy()[view] if x else images[0]).batch(2)
    assert_same(batch, np.array(images))


@pytest.mark.parametrize(
    "chain",
    [
        lambda records: records.shuffle(9).decode_raw(np.uint8),
        lambda records: records.cache().decode_raw(np.uint8),
        lambda records: records.decode_raw(np.uint8).cache(),
        lambda records: records.window(256, 128, drop_remainder=True).flat_map(
            lambda w: w.decode_raw(np.uint8).repeat(2)
        ),
    ],
)
def test_large_decoded_batches_belong_to_their_receiver(tmp_path, chain):
    (tmp_path / "ones").write_bytes(b"\1" * 4096 * 2048)
    for batch in chain(fl.FixedLengthRecordDataset(tmp_path / "ones", 4096)).repeat(3).batch(64):
        assert batch.flags.c_contiguous
        assert (batch == 1).all()
        batch += 1


def test_buckets_do_not_start_a_generator_twice():
    rows = iter([np.ones(length, np.int64) for length in (1, 3, 2, 4, 1, 3)])
    ds = D.from_generator(lambda: rows).bucket_by_sequence_length(len, [3, 6], [3, 3, 3], pad_to_bucket_boundary=True)
    assert [(batch.shape, batch.sum()) for batch in ds] == [((3, 2), 4), ((3, 5), 10)]
