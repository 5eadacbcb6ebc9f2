"""`get_single_element`, `assert_cardinality`, `rejection_resample`, and what tf.data has and `Dataset` leaves out."""

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset


def odd():
    return D.range(10).filter(lambda x: x % 2)


def test_get_single_element_needs_exactly_one():
    assert odd().skip(4).get_single_element() == 9
    for ds, words in ((D.range(0), "is empty"), (D.counter(), "has more")):
        with pytest.raises(fl.InvalidArgumentError, match=words):
            ds.get_single_element()


def test_an_asserted_count_is_the_length():
    assert len(odd().assert_cardinality(5).batch(2)) == 3
    assert D.counter().filter(bool).assert_cardinality(fl.INFINITE).cardinality() == fl.INFINITE
    assert D.range(5).assert_cardinality(5)[4] == 4


@pytest.mark.parametrize(
    ("count", "given", "words"), [(3, 3, "has more"), (6, 5, "ended after 5"), (fl.INFINITE, 5, "ended after 5")]
)
def test_a_wrong_count_raises_after_the_elements_that_fit_it(count, given, words):
    found = []
    with pytest.raises(fl.FailedPreconditionError, match=words):
        found.extend(odd().assert_cardinality(count).ignore_errors())
    assert found == [1, 3, 5, 7, 9][:given]


def test_a_count_that_is_known_to_be_wrong_is_never_relied_on():
    wrong = D.range(5).assert_cardinality(4)
    for use in (len, lambda ds: ds[0], lambda ds: list(ds.shuffle(seed=0)), lambda ds: list(ds.shard(2, 0))):
        with pytest.raises(fl.FailedPreconditionError, match="has 5 elements"):
            use(wrong)


@pytest.mark.parametrize("initial", [None, [0.7, 0.2, 0.1]])
def test_resampling_reaches_the_target_and_keeps_the_rarest_class(initial):
    labels = np.random.default_rng(0).choice(3, 20_000, p=[0.7, 0.2, 0.1])
    ds = D.from_tensor_slices((np.arange(len(labels)), labels))
    resampled = ds.rejection_resample(lambda _, label: label, [0.25, 0.25, 0.5], initial, seed=0)
    classes, (rows, kept) = resampled.batch(len(labels)).get_single_element()
    assert classes.tolist() == kept.tolist() == labels[rows].tolist()
    assert np.allclose(np.bincount(classes) / len(classes), [0.25, 0.25, 0.5], atol=0.03)
    assert (np.diff(rows) > 0).all()
    assert (classes == 2).sum() == (labels == 2).sum()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([0, 0],), "not all 0"),
        ((0.5,), "must be a list"),
        (({0: 0.5, 1: 0.5},), "must be a list"),
        (([-1, 2],), "at least 0"),
        (([1, 1], [1]), "2 classes, but"),
        (([1, 1], [1, 0]), "Class 1 has no share"),
    ],
)
def test_resampling_refuses_bad_shares(arguments, words):
    with pytest.raises(fl.InvalidArgumentError, match=words):
        D.range(2).rejection_resample(int, *arguments)


@pytest.mark.parametrize("result", [2, -1, 0.5])
def test_resampling_names_the_element_with_a_bad_class(result):
    with pytest.raises(fl.InvalidArgumentError, match=r"(?s)class_func.*on element 1"):
        list(D.range(2).rejection_resample(lambda x: result if x else 0, [1, 1]))


def test_unseeded_resampling_cannot_be_sharded():
    with pytest.raises(fl.InvalidArgumentError, match="rejection_resample without a seed"):
        D.range(2).rejection_resample(int, [1, 1]).shard(2, 0)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("snapshot", "cache"), ("save", "write_parquet"), ("load", "ParquetDataset"), ("with_options", "Leave it out")],
)
def test_a_method_that_is_left_out_names_what_to_write(name, advice):
    for owner in (D, D.range(1)):
        with pytest.raises(AttributeError, match=f"no {name}.*{advice}"):
            getattr(owner, name)
