"""Functions from readers to a reader. Each adds a dataset's operators, and nothing runs until the result is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

from feedline._dataset import Dataset, _dataset
from feedline._operators.batch import Lists
from feedline._signatures import ExecutorName
from feedline.formats.arguments import function, integer
from feedline.formats.columns.blocks import ListBlock
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne
from feedline.iterators.plans.nodes import AUTOTUNE, node
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.stream import Cursor, Relay, Stream
from feedline.iterators.stages.in_memory import InMemory
from feedline.reader._conversion import AnyReader, Reader, dataset_of, reader_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
U = TypeVar("U")


class ComposeNotAligned(InvalidArgumentError):
    """The readers given to `compose` differ in length."""


def map_readers(func: Callable[..., U], *readers: AnyReader[Any]) -> Reader[U]:
    """Calls a function with one sample from each reader, until the shortest ends.

    Args:
        func: The function. Samples that are tuples are not unpacked.
        *readers: The readers.

    Returns:
        A reader of the results.

    >>> list(fl.reader.map_readers(lambda a, b: a * b, lambda: [1, 2, 3], lambda: "ab")())
    ['a', 'bb']
    """
    return reader_of(Dataset.zip(_datasets("map_readers", readers)).map(function("func", func)), *readers)


def xmap_readers(
    mapper: Callable[[T], U],
    reader: AnyReader[T],
    process_num: int,
    buffer_size: int,
    order: bool = False,
    *,
    executor: ExecutorName | Executor = "process",
) -> Reader[U]:
    """Calls a function on each sample, in worker processes.

    Args:
        mapper: The function.
        reader: The reader of samples.
        process_num: How many workers there are.
        buffer_size: How many results to keep ready.
        order: It has no effect: the results are always in order.
        executor: `"thread"` suits a function that cannot be pickled, or that changes shared state.

    Returns:
        A reader of the results.
    """
    calls = AUTOTUNE if process_num == AUTOTUNE else integer("process_num", process_num, 1)
    # In a tuple of one, a sample is one argument even if it is a tuple itself.
    mapped = Dataset.zip((dataset_of(reader),)).map(function("mapper", mapper), calls, executor=executor)
    return reader_of(with_buffer(mapped, "buffer_size", buffer_size), reader)


def buffered(reader: AnyReader[T], size: int) -> Reader[T]:
    """Reads ahead on another thread. It is quickest outside `batch`.

    Args:
        reader: The reader of samples.
        size: How many samples to keep ready. With 0 or less, the size is chosen as it runs.

    Returns:
        A reader of the same samples.
    """
    return reader_of(with_buffer(dataset_of(reader), "size", size), reader)


def shuffle(reader: AnyReader[T], buf_size: int, seed: int | None = None) -> Reader[T]:
    """Shuffles through a sliding buffer, in a new order at each call.

    Args:
        reader: The reader of samples.
        buf_size: How many samples the buffer holds. With 1 or less, the order is kept.
        seed: Decides the orders.

    Returns:
        A reader of the same samples.
    """
    return reader_of(dataset_of(reader).shuffle(max(1, integer("buf_size", buf_size)), seed), reader)


def firstn(reader: AnyReader[T], n: int) -> Reader[T]:
    """Keeps the first samples, and reads no more.

    Args:
        reader: The reader of samples.
        n: How many to keep. A negative number keeps all.

    Returns:
        A reader of those samples.
    """
    return reader_of(dataset_of(reader).take(max(-1, integer("n", n))), reader)


def batch(reader: AnyReader[T], batch_size: int, drop_last: bool = False) -> Reader[list[T]]:
    """Groups samples into lists. Nothing is stacked: that is the job of a `fl.DataFeeder`.

    Args:
        reader: The reader of samples.
        batch_size: How many samples make a list.
        drop_last: Whether to leave out the last list if it is short.

    Returns:
        A reader of lists.

    >>> list(fl.reader.batch(lambda: [(1, "a"), (2, "b"), (3, "c")], 2)())
    [[(1, 'a'), (2, 'b')], [(3, 'c')]]
    """
    samples = dataset_of(reader)
    plan = ListBatch(samples._plan, integer("batch_size", batch_size, 1), bool(drop_last))
    return reader_of(samples._with(plan), reader)


def chain(*readers: AnyReader[T]) -> Reader[T]:
    """Joins readers end to end. Each is called when its turn comes.

    Args:
        *readers: The readers.

    Returns:
        A reader of the samples of each in turn.

    >>> list(fl.reader.chain(lambda: [1, 2], lambda: [3])())
    [1, 2, 3]
    """
    calls: Counter[int] = Counter()
    parts: list[Dataset[T]] = []
    for reader in readers:
        part, earlier = dataset_of(reader), calls[id(reader)]
        parts.append(part._with(LaterCall(part._plan, earlier)) if earlier else part)
        calls[id(reader)] += 1
    return reader_of(reduce(Dataset.concatenate, parts or [Dataset.range(0)]), *readers)  # type: ignore[list-item]


def compose(*readers: AnyReader[Any], check_alignment: bool = True) -> Reader[tuple[Any, ...]]:
    """Joins readers side by side.

    Args:
        *readers: The readers.
        check_alignment: Whether they must be equally long. Otherwise it stops at the shortest.

    Returns:
        A reader of flat tuples. A sample that is a tuple is spliced in, and anything else is one item.

    Raises:
        ComposeNotAligned: While reading, after the common part, if the readers differ in length.

    >>> list(fl.reader.compose(lambda: [(1, 2)], lambda: [None], lambda: [[4]])())
    [(1, 2, None, [4])]
    """
    datasets = _datasets("compose", readers)
    if not check_alignment:
        return reader_of(Dataset.zip(datasets).map(_spliced), *readers)
    end = _dataset(InMemory(ListBlock([_Marker.END])))
    rows = Dataset.zip(tuple(dataset + end for dataset in datasets))
    return reader_of(rows.take_while(_all_go_on).map(_spliced), *readers)


def with_buffer(dataset: Dataset[T], name: str, size: int) -> Dataset[T]:
    """Where PaddlePaddle's queue would have no bound, the buffer is bounded by bytes."""
    return dataset.prefetch(size if integer(name, size) > 0 else AUTOTUNE)


@node
class ListBatch(Lists):
    """Batches that are plain lists of their samples."""

    name: str = "reader.batch"

    def spec(self) -> Any:
        return probe_spec(self)


@node
class LaterCall(OneToOne):
    """A reader that a `chain` has called before, and that now has another order and other draws."""

    number: int

    name = "later_call"

    def settings(self) -> dict[str, Any]:
        return {"number": self.number}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context.below("call", self.number).open(self.input, cursor))


class _Marker(Enum):
    END = "the end of a reader"


def _all_go_on(*samples: Any) -> bool:
    ended = [number for number, sample in enumerate(samples) if sample is _Marker.END]
    if 0 < len(ended) < len(samples):
        longer = next(number for number in range(len(samples)) if number not in ended)
        raise ComposeNotAligned(
            f"The readers of compose are not aligned: reader {ended[0]} has ended and reader {longer} has not. "
            "To stop at the shortest, pass check_alignment=False."
        )
    return not ended


def _spliced(*samples: Any) -> tuple[Any, ...]:
    row: tuple[Any, ...] = ()
    for sample in samples:
        row = (*row, *sample) if isinstance(sample, tuple) else (*row, sample)
    return row


def _datasets(call: str, readers: Sequence[AnyReader[Any]]) -> tuple[Dataset[Any], ...]:
    if not readers:
        raise InvalidArgumentError(f"{call} needs at least one reader")
    return tuple(map(dataset_of, readers))
