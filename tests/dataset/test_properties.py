"""Random pipelines against the element-by-element model."""

import json
import pickle
from itertools import islice

import model
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import ARGUMENTS, block_size, build, fail_on_multiples, indexable, pipelines

import feedline as fl

block_sizes = st.sampled_from([1, 2, 3, 7, 1000])
workers = st.sampled_from([None, None, 1, 3, fl.AUTOTUNE])
pytestmark = pytest.mark.filterwarnings("ignore:This seeded dataset")


def examples(count):
    return settings(max_examples=count * settings.default.max_examples // 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("records")


def numbers(elements):
    return [int(element) for element in elements]


def cursors_and_elements(iterator):
    return [(int(element), iterator.state_dict()["cursor"]) for element in iterator]


@pytest.mark.parametrize("operator", ARGUMENTS)
@examples(25)
@given(data=st.data(), rows=block_sizes, workers=workers, epoch=st.integers(0, 2))
def test_every_operator_matches_the_model_and_resumes(folder, operator, data, rows, workers, epoch):
    pipeline = data.draw(pipelines(depth=2, last=operator))
    with block_size(rows):
        ds = build(pipeline, folder, workers).with_epoch(epoch)
        assert numbers(ds) == list(model.run(pipeline, model.Place(epoch)))
        fl.testing.assert_resumable(ds, max_elements=12)


@examples(500)
@given(pipeline=pipelines(), rows=block_sizes, workers=workers)
def test_pipelines_match_the_model(folder, pipeline, rows, workers):
    expected = list(model.run(pipeline))
    with block_size(rows):
        ds = build(pipeline, folder, workers)
        assert ds.cardinality() in (len(expected), fl.UNKNOWN) or _repeats_unknown(pipeline)
        assert numbers(ds) == expected
        assert numbers(pickle.loads(pickle.dumps(ds))) == expected


def _repeats_unknown(pipeline):
    """As in tf.data, repeating a dataset of unknown length counts as endless, though it may turn out empty."""
    return "'forever'" in repr(pipeline) and not indexable(pipeline)


@examples(400)
@given(pipeline=pipelines(), sizes=st.tuples(block_sizes, block_sizes), workers=workers, cut=st.integers(0, 60))
def test_cursors_depend_on_the_position_alone(folder, pipeline, sizes, workers, cut):
    """Not on block sizes, workers, prefetch, a warm cache or earlier restores."""
    with block_size(sizes[0]):
        expected = cursors_and_elements(iter(build(pipeline, folder)))
        first = iter(build(pipeline, folder))
        head = cursors_and_elements_up_to(first, cut)
    with block_size(sizes[1]):
        ds = build(pipeline, folder, workers)
        for _ in range(2):
            second = iter(ds)
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            assert head + cursors_and_elements(second) == expected
            assert cursors_and_elements(iter(ds)) == expected


def cursors_and_elements_up_to(iterator, count):
    return [(int(element), iterator.state_dict()["cursor"]) for element in islice(iterator, count)]


INDEXED = ("map", "random_map", "take", "skip", "shard", "permute", "repeat", "forever", "split", "batch", "zip")


@examples(200)
@given(pipeline=pipelines(names=(*INDEXED, "concatenate", "enumerate", "padded_batch", "prefetch")).filter(indexable))
def test_indexing_gives_the_elements_of_iteration(folder, pipeline):
    ds, expected = build(pipeline, folder), list(model.run(pipeline))
    assert [int(ds[i]) for i in range(len(ds))] == expected
    with pytest.raises(IndexError):
        ds[len(expected)]


# What skip and shard discard may never be computed, so whether its error shows is left open.
STREAMING = tuple(
    name for name in ARGUMENTS if name not in ("skip", "shard", "ignore_errors", "permute", "split", "lanes")
)


@examples(300)
@given(data=st.data(), sizes=st.tuples(block_sizes, block_sizes), workers=workers, bad=st.integers(1, 30))
def test_an_error_comes_at_one_place_whatever_is_read_ahead(folder, data, sizes, workers, bad):
    pipeline = data.draw(pipelines(depth=3, names=STREAMING))

    def outcome(rows, workers):
        def failing_source(*args):
            return fl.Dataset.range(1, 41).map(fail_on_multiples(bad), workers)

        with block_size(rows), pytest.MonkeyPatch.context() as patch:
            patch.setattr("pipelines._source", failing_source)
            iterator, found = iter(build(pipeline, folder, workers)), []
            try:
                for element in iterator:
                    found.append(int(element))
            except ArithmeticError as error:
                found.append(error.args)
                with pytest.raises(ArithmeticError):
                    next(iterator)
            return found, iterator.state_dict()["cursor"]

    assert outcome(sizes[0], None) == outcome(sizes[1], workers) == outcome(1, None)
