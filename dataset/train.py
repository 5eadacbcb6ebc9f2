"""TensorFlow 1's queue recipes. Each returns a dataset, so there are no runners to start or coordinate.

>>> examples = fl.Dataset.from_tensor_slices((np.zeros((10, 3)), np.arange(10)))
>>> batches = iter(fl.train.shuffle_batch(examples, batch_size=4, capacity=20, min_after_dequeue=8))
>>> features, labels = batches.get_next()
>>> features.shape
(4, 3)
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from feedline._dataset import Dataset, _dataset, _members
from feedline._operators.filename_queue import Producer, Share
from feedline._operators.map import Map
from feedline._signatures import Count
from feedline._sources.paths import make_paths
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.kinds import Replaying
from feedline.iterators.plans.nodes import Node, walk
from feedline.iterators.plans.parallelism import parallelism
from feedline.iterators.plans.placeholders import Placeholder, build_or_defer
from feedline.iterators.plans.specs import TensorSpec

__all__ = ["batch", "batch_join", "shuffle_batch", "shuffle_batch_join", "string_input_producer"]


def string_input_producer(
    filenames: Any,
    num_epochs: Count | None = None,
    shuffle: bool = True,
    seed: Count | None = None,
    *,
    capacity: int = 32,
    name: str | None = None,
) -> Dataset[str]:
    """Makes the queue of filenames of TensorFlow 1. Pass it as a file source's `filenames`.

    Args:
        filenames: Paths, patterns or URLs.
        num_epochs: How many times to give each path. By default there is no end.
        shuffle: Whether to give them in a new order each time.
        seed: Decides the orders.
        capacity: It has no effect.

    Returns:
        A dataset of paths.

    >>> open("a.txt", "w").close()
    >>> list(fl.train.string_input_producer(["a.txt"], num_epochs=2))
    ['a.txt', 'a.txt']
    """
    if not isinstance(num_epochs, Placeholder | None):
        integer("num_epochs", num_epochs, 1)
    paths = _dataset(build_or_defer("list_files", make_paths, (), filenames, spec=TensorSpec((), str)))
    return _dataset(Producer((paths.shuffle(seed=seed) if shuffle else paths).repeat(num_epochs)._plan))


def batch(
    ds: Dataset[Any],
    batch_size: int,
    num_threads: int = 1,
    capacity: int = 32,
    allow_smaller_final_batch: bool = False,
    *,
    enqueue_many: bool = False,
    dynamic_pad: bool = False,
    name: str | None = None,
) -> Dataset[Any]:
    """Makes batches in order, in the background, as `tf.train.batch` does.

    Args:
        ds: A dataset of examples.
        batch_size: How many examples make a batch.
        num_threads: The threads for each `map` in `ds` that has no workers of its own. The order stays the same.
        capacity: About how many examples to keep ready; two batches at least.
        allow_smaller_final_batch: Whether to keep the last batch if it is short.
        enqueue_many: Whether each element of `ds` holds several examples along its first axis.
        dynamic_pad: Whether to pad each batch to its longest example.

    Returns:
        A dataset of batches.

    >>> [batch.tolist() for batch in fl.train.batch(fl.Dataset.range(5), 2)]
    [[0, 1], [2, 3]]
    """
    examples = _examples(ds, num_threads, enqueue_many)
    return _batches(examples, batch_size, integer("capacity", capacity, 1), allow_smaller_final_batch, dynamic_pad)


def shuffle_batch(
    ds: Dataset[Any],
    batch_size: int,
    capacity: int,
    min_after_dequeue: int,
    num_threads: int = 1,
    seed: Count | None = None,
    allow_smaller_final_batch: bool = False,
    *,
    enqueue_many: bool = False,
    dynamic_pad: bool = False,
    name: str | None = None,
) -> Dataset[Any]:
    """Makes shuffled batches in the background, as `tf.train.shuffle_batch` does.

    Args:
        ds: A dataset of examples.
        batch_size: How many examples make a batch.
        capacity: The most examples to hold. What the shuffle does not use holds finished batches.
        min_after_dequeue: The shuffle's buffer holds this many and a batch more, or `capacity` if that is less.
        num_threads: As for `batch`.
        seed: Decides the order.
        allow_smaller_final_batch: As for `batch`.
        enqueue_many: As for `batch`.
        dynamic_pad: As for `batch`.

    Returns:
        A dataset of batches.

    >>> [len(batch) for batch in fl.train.shuffle_batch(fl.Dataset.range(10), 4, capacity=20, min_after_dequeue=8)]
    [4, 4]
    """
    capacity, minimum = integer("capacity", capacity, 1), integer("min_after_dequeue", min_after_dequeue, 0)
    if capacity <= minimum:
        raise InvalidArgumentError(
            f"capacity ({capacity}) must be more than min_after_dequeue ({minimum}), or nothing could leave the queue. "
            "A good value is min_after_dequeue + 3 * batch_size."
        )
    buffer_size = min(capacity, minimum + integer("batch_size", batch_size, 1))
    examples = _examples(ds, num_threads, enqueue_many).shuffle(buffer_size, seed)
    return _batches(examples, batch_size, capacity - buffer_size, allow_smaller_final_batch, dynamic_pad)


def batch_join(
    datasets: Sequence[Dataset[Any]],
    batch_size: int,
    num_threads: int = 1,
    capacity: int = 32,
    allow_smaller_final_batch: bool = False,
    *,
    enqueue_many: bool = False,
    dynamic_pad: bool = False,
    name: str | None = None,
) -> Dataset[Any]:
    """Like `batch`, over several datasets that take turns until all have ended. A thread reads ahead in each.

    Args:
        datasets: The datasets. Those built on one `string_input_producer` divide its files between them.
        batch_size: As for `batch`.
        num_threads: As for `batch`.
        capacity: As for `batch`.
        allow_smaller_final_batch: As for `batch`.
        enqueue_many: As for `batch`.
        dynamic_pad: As for `batch`.

    Returns:
        A dataset of batches.

    >>> joined = fl.train.batch_join([fl.Dataset.range(3), fl.Dataset.range(10, 11)], batch_size=4)
    >>> next(iter(joined)).tolist()
    [0, 10, 1, 2]
    """
    joined = _joined("batch_join", datasets, num_threads, enqueue_many)
    return batch(joined, batch_size, 1, capacity, allow_smaller_final_batch, dynamic_pad=dynamic_pad)


def shuffle_batch_join(
    datasets: Sequence[Dataset[Any]],
    batch_size: int,
    capacity: int,
    min_after_dequeue: int,
    num_threads: int = 1,
    seed: Count | None = None,
    allow_smaller_final_batch: bool = False,
    *,
    enqueue_many: bool = False,
    dynamic_pad: bool = False,
    name: str | None = None,
) -> Dataset[Any]:
    """Like `shuffle_batch`, over several datasets that are joined as by `batch_join`.

    Args:
        datasets: As for `batch_join`.
        batch_size: As for `batch`.
        capacity: As for `shuffle_batch`.
        min_after_dequeue: As for `shuffle_batch`.
        num_threads: As for `batch`.
        seed: Decides the order.
        allow_smaller_final_batch: As for `batch`.
        enqueue_many: As for `batch`.
        dynamic_pad: As for `batch`.

    Returns:
        A dataset of batches.
    """
    joined = _joined("shuffle_batch_join", datasets, num_threads, enqueue_many)
    return shuffle_batch(
        joined, batch_size, capacity, min_after_dequeue, 1, seed, allow_smaller_final_batch, dynamic_pad=dynamic_pad
    )


def _examples(ds: Dataset[Any], num_threads: int, enqueue_many: bool) -> Dataset[Any]:
    if not isinstance(ds, Dataset):
        raise InvalidArgumentError(
            f"The queue recipes take one dataset of whole examples, not a {type(ds).__name__}. For separate features "
            "and labels use Dataset.zip(features, labels), and for several readers use a join."
        )
    if integer("num_threads", num_threads, 1) > 1:

        def threaded(stage: Node) -> Node:
            serial = isinstance(stage, Map) and not stage.parallelism
            return dataclasses.replace(stage, parallelism=parallelism(num_threads)) if serial else stage  # type: ignore[type-var]

        ds = ds._with(_rewritten(ds._plan, threaded))
    return ds.unbatch() if enqueue_many else ds


def _batches(examples: Dataset[Any], batch_size: int, room: int, keep_last: bool, pad: bool) -> Dataset[Any]:
    size = integer("batch_size", batch_size, 1)
    batches = examples.padded_batch(size, drop_remainder=not keep_last) if pad else examples.batch(size, not keep_last)
    # With room for only one, the thread could not make a batch while another waits.
    return batches.prefetch(max(2, -(-room // size)))


def _joined(call: str, datasets: Sequence[Dataset[Any]], num_threads: int, enqueue_many: bool) -> Dataset[Any]:
    plans, epoch = _members(call, datasets)
    readers = [_examples(_dataset(plan, epoch), num_threads, enqueue_many).prefetch() for plan in _divided(plans)]
    return Dataset.choose_from_datasets(readers, Dataset.range(len(readers)).repeat(), stop_on_empty_dataset=False)


def _divided(plans: Sequence[Node]) -> list[Node]:
    """Gives each plan its share of every producer that it has in common with another."""
    readers = Counter(producer for plan in plans for producer in _producers(plan))
    served: Counter[Node] = Counter()

    def share(stage: Node) -> Node:
        if isinstance(stage, Replaying) and any(readers[producer] > 1 for producer in _producers(stage)):
            raise InvalidArgumentError(
                "A joined reader has a cache, which would hold only that reader's share of the files. "
                "Cache the data once and use batch or shuffle_batch, or give each reader its own files."
            )
        return Share(stage, readers[stage], served[stage]) if readers[stage] > 1 else stage

    divided = []
    for plan in plans:
        divided.append(_rewritten(plan, share))
        served.update(_producers(plan))
    return divided


def _producers(plan: Node) -> set[Node]:
    return {stage for stage in walk(plan) if isinstance(stage, Producer)}


def _rewritten(plan: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to every node down to the producers. These stay the same objects, and shared nodes stay shared."""
    done: dict[Node, Node] = {}

    def visit(stage: Node) -> Node:
        if stage not in done:
            kept = isinstance(stage, Producer)
            done[stage] = rule(stage if kept else stage.with_inputs([visit(source) for source in stage.inputs]))
        return done[stage]

    return visit(plan)
