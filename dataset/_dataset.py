"""`Dataset`: the public face of a plan. Each method checks its arguments and adds a node; the work is done there."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from feedline._left_out import explain_what_is_left_out
from feedline._operators.assert_cardinality import make_assert_cardinality
from feedline._operators.batch import make_batch
from feedline._operators.batch_by_size import make_batch_by_size
from feedline._operators.bucket import make_bucket
from feedline._operators.cache import make_cache
from feedline._operators.concatenate import make_concatenate
from feedline._operators.decode import make_decode_raw, make_parse_example
from feedline._operators.enumerate import make_enumerate
from feedline._operators.epoch import EpochShift
from feedline._operators.filter import Filter
from feedline._operators.full_shuffle import make_shuffle
from feedline._operators.grouping import make_group_by_window
from feedline._operators.ignore_errors import make_ignore_errors
from feedline._operators.interleave import make_flat_map, make_interleave
from feedline._operators.map import make_map
from feedline._operators.mix import make_mix
from feedline._operators.order_checks import warn_if_replayed, warn_if_shards_go_uneven
from feedline._operators.pack import make_pack
from feedline._operators.pad_last_batch import make_pad_last_batch
from feedline._operators.prefetch import make_prefetch
from feedline._operators.random_map import make_random_map
from feedline._operators.rebatch import make_rebatch
from feedline._operators.rejection_resample import make_rejection_resample
from feedline._operators.repeat import make_repeat
from feedline._operators.sample_and_choose import Choose, make_sample
from feedline._operators.scan import Scan
from feedline._operators.shard import make_shard
from feedline._operators.skip import make_skip
from feedline._operators.split import intervals_of, make_split
from feedline._operators.take import TakeWhile, make_take
from feedline._operators.unbatch import Unbatch
from feedline._operators.unique import Unique
from feedline._operators.window import make_window
from feedline._operators.zip import Zip
from feedline._sources.generator import make_generator
from feedline._sources.in_memory import make_slices, make_tensors
from feedline._sources.lane_shares import Lane
from feedline._sources.lanes import make_lanes
from feedline._sources.paths import make_file_list
from feedline._sources.range import make_counter, make_range
from feedline._sources.sequence import make_sequence
from feedline.formats.arguments import function, integer
from feedline.formats.columns.batching import dense_batches, ragged_batches
from feedline.formats.columns.padding import Padding
from feedline.formats.columns.trees import copy_values, leaves, map_leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.pickling import dumps
from feedline.iterators.initializable import InitializableIterator
from feedline.iterators.iterator import Iterator
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.kinds import optimize, refreshed
from feedline.iterators.plans.nodes import AUTOTUNE, INFINITE, Node, checked_length, walk
from feedline.iterators.plans.placeholders import Placeholder, build_or_defer, fed_separately
from feedline.iterators.plans.prose import as_written
from feedline.iterators.plans.random_keys import seed_argument
from feedline.iterators.plans.specs import Described, TensorSpec
from feedline.iterators.probing import element_at
from feedline.iterators.runtime.transforms import not_the_end
from feedline.iterators.stages.in_memory import InMemory

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import numpy as np

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Count = int | Placeholder
ExecutorName = Literal["thread", "process", "ray"]


class Dataset(Described, Generic[T_co]):
    """An immutable description of a stream of elements. Building one reads nothing; `iter(ds)` runs it.

    Keywords that only tune tf.data, such as `name` and `deterministic`, are accepted and have no effect.

    >>> ds = fl.Dataset.range(6).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in ds]
    [[0, 1, 4, 9], [16, 25]]
    """

    _plan: Node
    # Set by `with_epoch`.
    _epoch: int | None = None
    _spec: Any = None

    def __init__(self) -> None:
        raise TypeError("A Dataset starts from a source, such as Dataset.from_tensor_slices or fl.TFRecordDataset")

    # Sources

    @staticmethod
    def range(
        start: Count, stop: Count | None = None, step: Count | None = None, *, name: str | None = None
    ) -> Dataset[np.int64]:
        """The numbers of the builtin `range`, as `np.int64`."""
        return _dataset(build_or_defer("range", make_range, (), start, stop, step))

    @staticmethod
    def counter(start: Count = 0, step: Count = 1, *, name: str | None = None) -> Dataset[np.int64]:
        """Counts for ever."""
        return _dataset(build_or_defer("counter", make_counter, (), start, step))

    @staticmethod
    def from_tensors(tensors: Any, *, name: str | None = None) -> Dataset[Any]:
        """One element: `tensors`, with its lists as arrays."""
        return _dataset(build_or_defer("from_tensors", make_tensors, (), tensors))

    @staticmethod
    def from_tensor_slices(tensors: Any, *, name: str | None = None) -> Dataset[Any]:
        """The slices of axis 0 of every leaf. Arrays, memory maps, and HDF5 and Zarr arrays are not copied up front.

        >>> [(x.tolist(), label) for x, label in fl.Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"]))]
        [([1, 2], 'a'), ([3, 4], 'b')]
        """
        return _dataset(build_or_defer("from_tensor_slices", make_slices, (), tensors))

    @staticmethod
    def from_sequence(obj: Any) -> Dataset[Any]:
        """`obj[0]`, `obj[1]` and so on, for anything with `__len__` and `__getitem__`."""
        if isinstance(obj, Placeholder):
            return _dataset(build_or_defer("from_sequence", make_sequence, (), obj))
        return _dataset(make_sequence(obj))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[U]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Iterable[Any] | None = (),
        output_signature: Any = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """What `generator(*args)` iterates, with arrays copied, and converted to the types if any are declared.

        A restore uses its iterator's `state_dict` and `load_state_dict` if it has them, and otherwise replays it.
        """

        def build(*arguments: Any) -> Node:
            return make_generator(generator, output_types, output_shapes, arguments, output_signature)

        if not isinstance(args, Iterable | None):
            raise InvalidArgumentError(f"args must be a tuple of the generator's arguments, such as ({args!r},)")
        return _dataset(build_or_defer("from_generator", build, (), *(() if args is None else args)))

    @staticmethod
    def from_reader(reader: Callable[[], Iterable[U]]) -> Dataset[U]:
        """The samples of a PaddlePaddle-style reader, unconverted."""
        from feedline.reader._conversion import dataset_of

        return dataset_of(reader)

    @staticmethod
    def from_lanes(make_lane: Callable[[Lane], Dataset[U]], num_lanes: Count) -> Dataset[U]:
        """`num_lanes` datasets that take turns: turn t gives the next element of lane `t % num_lanes`.

        `make_lane(lane)` returns a lane's dataset, mostly built on `lane.share(ds)`. After `shard`, a rank builds and
        runs only the lanes that have turns on it, and `fl.merge_states` gives a state that any number of ranks restore.
        `take` and `skip` before `shard` count turns. The turns of a lane that has ended are passed over.

        >>> rows = fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(8)).batch(2), 4)
        >>> [row.tolist() for row in rows.shard(2, 1)]
        [[1, 5], [3, 7]]
        """
        return _dataset(build_or_defer("from_lanes", partial(make_lanes, make_lane), (), num_lanes))

    @staticmethod
    def from_huggingface(ds: Any) -> Dataset[Any]:
        """The rows of a Hugging Face dataset, as in `from_huggingface(load_dataset(name, split="train"))`.

        A `datasets.Dataset` is indexable, and is read as Arrow columns. An `IterableDataset` gets its epoch set, and is
        restored by its own state, or by replay where that state would not be exact.
        """
        from feedline._sources.huggingface import make_huggingface

        return _dataset(make_huggingface(ds))

    @staticmethod
    def list_files(
        file_pattern: Any, shuffle: bool = True, seed: Count | None = None, *, name: str | None = None
    ) -> Dataset[str]:
        """The paths that match, sorted and then shuffled anew in each epoch. No match is an error."""
        arguments = (fed_separately(file_pattern), shuffle is None or shuffle, seed)
        return _dataset(build_or_defer("list_files", make_file_list, (), *arguments, spec=TensorSpec((), str)))

    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> Dataset[Any]:
        """Steps through several datasets together, until one ends: `zip(a, b)`, or `zip({"x": a, "y": b})`."""
        if args and datasets is not None:
            raise InvalidArgumentError("Pass the datasets to zip by position or as datasets=, and not both")
        structure = datasets if not args else args[0] if len(args) == 1 else args
        structure = tuple(structure) if isinstance(structure, list) else structure
        members, epoch = _members("zip", [leaf for _, leaf in leaves(structure)])
        return _dataset(Zip(members, map_leaves(lambda _: None, structure)), epoch)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset[U]],
        weights: Iterable[float] | None = None,
        seed: Count | None = None,
        stop_on_empty_dataset: bool = False,
    ) -> Dataset[U]:
        """Takes each element from a dataset drawn at random by `weights`."""
        members, epoch = _members("sample_from_datasets", datasets)

        def build(*arguments: Any) -> Node:
            return make_sample(arguments[:-1], weights, arguments[-1], stop_on_empty_dataset)

        return _dataset(build_or_defer("sample_from_datasets", build, members, seed), epoch)

    @staticmethod
    def mix(
        datasets: Mapping[str, Dataset[U]],
        weights: Mapping[str, float] | Iterable[tuple[float, Mapping[str, float]]] | None = None,
        *,
        size: Callable[..., float] | None = None,
        stop_on_empty_dataset: bool = False,
    ) -> Dataset[U]:
        """Takes elements from named datasets in exact proportions: each is always within two elements of its share.

        At a restore, the weights may change and datasets may be added. Nothing is lost or repeated.

        Args:
            datasets: A dict of datasets by name.
            weights: A dict with the same names; equal by default. Or a schedule, `[(start, weights), ...]`, in which
                each start counts what the mix has given.
            size: A function that gives an element's size, such as `len`. Shares and starts then count sizes.
            stop_on_empty_dataset: End when a dataset does. Otherwise the others share its turns.

        >>> parts = {"web": fl.Dataset.from_tensors("w").repeat(), "code": fl.Dataset.from_tensors("c").repeat()}
        >>> "".join(fl.Dataset.mix(parts, {"web": 3, "code": 1}).take(8))
        'wwcwwwcw'
        """
        if not isinstance(datasets, Mapping) or not datasets or not all(isinstance(name, str) for name in datasets):
            raise InvalidArgumentError('mix takes a dict of datasets by name, such as {"web": web, "code": code}')
        names = sorted(datasets)
        members, epoch = _members("mix", [datasets[name] for name in names])
        return _dataset(make_mix(dict(zip(names, members, strict=True)), weights, size, stop_on_empty_dataset), epoch)

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset[U]], choice_dataset: Dataset[Any], stop_on_empty_dataset: bool = True
    ) -> Dataset[U]:
        """Takes each element from the dataset whose index `choice_dataset` gives."""
        _members("choose_from_datasets", datasets)
        members, epoch = _members("choose_from_datasets", [*datasets, choice_dataset])
        return _dataset(Choose(members, bool(stop_on_empty_dataset)), epoch)

    # Element by element

    def map(
        self,
        map_func: Callable[..., U],
        num_parallel_calls: Count | None = None,
        *,
        executor: ExecutorName | Executor = "thread",
        vectorized: bool = False,
        batch_size: Count | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Applies `map_func` to each element, in order. A plain tuple is unpacked into its arguments.

        Threads suit functions that wait or release the GIL, and processes suit pure Python. With `vectorized`, the
        function gets batches of any size, must treat each row alone, and returns as many rows. With a `batch_size`
        too, each call gets that many rows, where the input has them.

        >>> list(fl.Dataset.range(5).map(lambda rows: [len(rows)] * len(rows), vectorized=True, batch_size=2))
        [2, 2, 2, 2, 1]
        """
        return self._then("map", make_map, map_func, num_parallel_calls, executor, vectorized, batch_size)

    def random_map(
        self,
        map_func: Callable[..., U],
        seed: Count | None = None,
        num_parallel_calls: Count | None = None,
        *,
        executor: ExecutorName | Executor = "thread",
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Like `map`, with one more argument: an `np.random.Generator` of that element's own.

        >>> noisy = fl.Dataset.range(3).random_map(lambda x, rng: x + rng.normal(), seed=0)
        >>> list(noisy) == list(noisy.with_epoch(0)) != list(noisy.with_epoch(1))
        True
        """
        return self._then("random_map", make_random_map, map_func, seed, num_parallel_calls, executor)

    def parse_example(self, features: Mapping[str, Any]) -> Dataset[dict[str, Any]]:
        """Parses each record as an Example, by a dict of `FixedLenFeature` and `VarLenFeature`."""
        return self._with(make_parse_example(self._plan, features))

    def decode_raw(self, dtype: Any, shape: Iterable[int] | None = None) -> Dataset[Any]:
        """Reads each record's bytes as an array: flat, or of `shape`."""
        return self._with(make_decode_raw(self._plan, dtype, shape))

    def decode_csv(self, record_defaults: Sequence[Any], field_delim: str = ",") -> Dataset[tuple[Any, ...]]:
        """Parses each line as one CSV row, into a tuple. `record_defaults` is as for `CsvDataset`."""
        from feedline._operators.decode import make_decode_csv

        return self._with(make_decode_csv(self._plan, record_defaults, field_delim))

    def enumerate(self, start: Count = 0, *, name: str | None = None) -> Dataset[tuple[np.int64, T_co]]:
        """Pairs each element with its number."""
        return self._then("enumerate", make_enumerate, start)

    def scan(self, initial_state: Any, scan_func: Callable[..., Any], *, name: str | None = None) -> Dataset[Any]:
        """A map with memory: `scan_func(state, element)` returns `(new_state, output)`. Checkpoints hold the state."""
        return self._with(Scan(self._plan, copy_values(initial_state), function("scan_func", scan_func)))

    def ignore_errors(
        self,
        *,
        max_errors: int | None = None,
        exceptions: type[BaseException] | tuple[type[BaseException], ...] = Exception,
        log_warning: bool = True,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Lets each function upstream drop the elements that it fails on. They are logged, and counted in `stats()`.

        A function that has dropped `max_errors` in one pass over its input raises the next. With
        `log_warning=False`, drops are logged at the debug level.
        """
        return self._with(make_ignore_errors(self._plan, max_errors, exceptions, log_warning))

    # Batches and windows

    def batch(
        self,
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Stacks consecutive elements along a new first axis of every leaf."""
        return self._then("batch", make_batch, "batch", batch_size, drop_remainder, dense_batches)

    def padded_batch(
        self,
        batch_size: Count,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Like `batch`, and fills each axis up to its size in `padded_shapes`, or to the batch's longest.

        `padding_values` is one value, or has the element's structure. The keys that a dict leaves out get 0 or empty.

        >>> next(iter(fl.Dataset.from_sequence([[1], [2, 3]]).padded_batch(2))).tolist()
        [[1, 0], [2, 3]]
        """
        padding = Padding(padded_shapes, padding_values)
        return self._then("padded_batch", make_batch, "padded_batch", batch_size, drop_remainder, padding)

    def ragged_batch(self, batch_size: Count, drop_remainder: bool = False, *, name: str | None = None) -> Dataset[Any]:
        """Like `batch`, with a `Ragged` for each leaf of rank 1 or more."""
        return self._then("ragged_batch", make_batch, "ragged_batch", batch_size, drop_remainder, ragged_batches)

    def unbatch(self, *, name: str | None = None) -> Dataset[Any]:
        """Splits each element along the first axis of every leaf."""
        return self._with(Unbatch(self._plan))

    def rebatch(
        self, batch_size: Count | Sequence[int], drop_remainder: bool = False, *, name: str | None = None
    ) -> Dataset[Any]:
        """The rows of these batches, in batches of `batch_size`, or of several sizes in turn. A `Ragged` stays one.

        >>> [batch.tolist() for batch in fl.Dataset.range(7).batch(4).rebatch([2, 1])]
        [[0, 1], [2], [3, 4], [5], [6]]
        """
        return self._then("rebatch", make_rebatch, batch_size, drop_remainder)

    def pad_last_batch(self, batch_size: Count) -> Dataset[tuple[Any, Any]]:
        """Pairs of a batch of `batch_size` rows and a mask, which is False for the rows of zeros that fill it up.

        After a stage that batches, such as `padded_batch`, it fills up those batches. Otherwise it batches first.

        >>> [(batch.tolist(), mask.tolist()) for batch, mask in fl.Dataset.range(1, 4).pad_last_batch(2)]
        [([1, 2], [True, True]), ([3, 0], [True, False])]
        """
        return self._then("pad_last_batch", make_pad_last_batch, batch_size)

    def pack(
        self,
        length: Count,
        *,
        pad_value: Any = 0,
        drop_remainder: bool = False,
        split: bool = True,
        window: Count = 1000,
        too_long: Literal["error", "truncate", "split", "drop"] = "error",
    ) -> Dataset[dict[str, Any]]:
        """Joins 1-D sequences, or dicts of them, into rows of `length` with `tokens`, `segment_ids` and `positions`.

        A sequence runs on into the next row, and only the last row is filled with `pad_value`, or dropped by
        `drop_remainder`.

        >>> row = next(iter(fl.Dataset.from_sequence([[7, 8], [9]]).pack(4)))
        >>> {key: value.tolist() for key, value in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}

        With `split=False`, each `window` of sequences is packed whole, by best-fit decreasing. `too_long` says what
        becomes of one that is longer than a row, and `stats()` counts them as `cut` or `dropped`.

        >>> rows = fl.Dataset.from_sequence([[1, 1, 1], [2, 2], [3], [4, 4]]).pack(4, split=False)
        >>> sorted(row["tokens"].tolist() for row in rows)
        [[1, 1, 1, 3], [2, 2, 4, 4]]
        """
        return self._then("pack", make_pack, length, pad_value, drop_remainder, split, window, too_long)

    def batch_by_size(
        self,
        max_size: float | Placeholder,
        size_func: Callable[..., Any] | None = None,
        *,
        window: Count = 1000,
        max_batch_size: Count | None = None,
        multiple_of: Count = 1,
        padding_values: Any = None,
    ) -> Dataset[Any]:
        """Padded batches of similar sizes, in which the rows times the largest size is at most `max_size`.

        An element's size is the length of its first leaf, or `size_func(element)`, which may be a float. One that is
        too large alone is an error. Batches are formed within each `window` of elements, and have at most
        `max_batch_size` rows. `multiple_of` rounds up the padded length of every leaf, and sizes that are integers.
        `padding_values` is as for `padded_batch`.

        >>> batches = fl.Dataset.from_sequence([[1], [2, 2, 2, 2], [3, 3]]).batch_by_size(4)
        >>> sorted(batch.tolist() for batch in batches)
        [[[1, 0], [3, 3]], [[2, 2, 2, 2]]]
        """
        arguments = (max_size, size_func, window, max_batch_size, multiple_of, padding_values)
        return self._then("batch_by_size", make_batch_by_size, *arguments)

    def window(
        self,
        size: Count,
        shift: Count | None = None,
        stride: Count = 1,
        drop_remainder: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Windows of `size` elements, `shift` apart, each a dataset for every leaf.

        >>> windows = fl.Dataset.range(4).window(3, shift=1, drop_remainder=True)
        >>> [w.tolist() for w in windows.flat_map(lambda w: w.batch(3))]
        [[0, 1, 2], [1, 2, 3]]
        """
        return self._then("window", make_window, size, shift, stride, drop_remainder, _dataset)

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Dataset[T_co]], Dataset[U]],
        window_size: Count | None = None,
        window_size_func: Callable[[Any], int] | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Collects elements by key, and gives the elements of `reduce_func(key, window)` for each full window."""
        arguments = (key_func, reduce_func, window_size, window_size_func, _dataset)
        return self._then("group_by_window", make_group_by_window, *arguments)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Iterable[float],
        bucket_batch_sizes: Iterable[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        *,
        max_wait: int | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Padded batches of elements of similar length. There is one more batch size than there are boundaries.

        With `max_wait`, a bucket gives a short batch once that many inputs have followed its oldest element. That
        bounds what a restore reads again.

        >>> ds = fl.Dataset.from_sequence([[1, 1], [2], [3], [4], [5]])
        >>> [batch.tolist() for batch in ds.bucket_by_sequence_length(len, [2], [2, 2], max_wait=3)]
        [[[2], [3]], [[1, 1]], [[4], [5]]]
        """
        padding = None if no_padding else Padding(padded_shapes, padding_values)
        arguments = (bucket_boundaries, bucket_batch_sizes, padding, pad_to_bucket_boundary, drop_remainder)
        return self._with(make_bucket(self._plan, element_length_func, *arguments, max_wait))

    # Order and selection

    def shuffle(
        self,
        buffer_size: Count | None = None,
        seed: Count | None = None,
        reshuffle_each_iteration: bool = True,
        *,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Shuffles through a buffer. With no `buffer_size`, permutes a whole indexable dataset and holds no records."""
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        # Drawn now, even if the rest waits for a placeholder.
        given = seed_argument(None, pinned=not reshuffle) if seed is None else seed
        return self._then("shuffle", make_shuffle, buffer_size, given, reshuffle)

    def repeat(self, count: Count | None = None, *, name: str | None = None) -> Dataset[T_co]:
        """`count` passes, or passes without end. Each has a new order and new draws."""
        return self._then("repeat", make_repeat, count)

    def shard(
        self, num_shards: Count, index: Count, *, drop_remainder: bool = False, name: str | None = None
    ) -> Dataset[T_co]:
        """Every `num_shards`-th element, from `index` on. `drop_remainder` gives all shards the same count."""
        return self._then("shard", make_shard, num_shards, index, drop_remainder)

    def take(self, count: Count, *, name: str | None = None) -> Dataset[T_co]:
        """The first `count` elements; all of them for -1."""
        return self._then("take", make_take, count)

    def skip(self, count: Count, *, name: str | None = None) -> Dataset[T_co]:
        """All but the first `count` elements; none for -1."""
        return self._then("skip", make_skip, count)

    def take_while(self, predicate: Callable[..., Any], *, name: str | None = None) -> Dataset[T_co]:
        """The elements before the first for which `predicate` is false."""
        warn_if_shards_go_uneven(self._plan, "take_while")
        return self._with(TakeWhile(self._plan, function("predicate", predicate)))

    def filter(self, predicate: Callable[..., Any], *, name: str | None = None) -> Dataset[T_co]:
        """The elements for which `predicate` is true."""
        warn_if_shards_go_uneven(self._plan, "filter")
        return self._with(Filter(self._plan, function("predicate", predicate)))

    def unique(self, *, name: str | None = None) -> Dataset[T_co]:
        """The first of each set of equal elements. Memory and checkpoints hold every one seen."""
        warn_if_shards_go_uneven(self._plan, "unique")
        return self._with(Unique(self._plan))

    def rejection_resample(
        self,
        class_func: Callable[..., Any],
        target_dist: Iterable[float],
        initial_dist: Iterable[float] | None = None,
        seed: Count | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[tuple[np.int64, T_co]]:
        """Pairs `(class, element)`, with elements dropped at random so that the classes have the shares `target_dist`.

        `class_func` gives a number from 0. `initial_dist` has the input's shares, and is estimated if it is None.

        >>> even = fl.Dataset.range(10_000).rejection_resample(lambda x: int(x % 10 == 0), [0.5, 0.5], seed=0)
        >>> round(float(np.mean([label for label, _ in even])), 1)
        0.5
        """
        return self._then("rejection_resample", make_rejection_resample, class_func, target_dist, initial_dist, seed)

    def assert_cardinality(self, n: Count) -> Dataset[T_co]:
        """Declares that there are `n` elements, or `fl.INFINITE`. A pass that finds otherwise raises an error.

        >>> len(fl.Dataset.range(10).filter(lambda x: x % 2).assert_cardinality(5))
        5
        """
        return self._then("assert_cardinality", make_assert_cardinality, n)

    def split(
        self, fractions: Iterable[float], seed: Count = 0, *, key: Callable[..., Any] | None = None
    ) -> tuple[Dataset[T_co], ...]:
        """Disjoint datasets that cover this one, by a hash of each position or `key(element)`. Sizes are approximate.

        >>> train, validation = fl.Dataset.range(1000).split([0.9, 0.1])
        >>> len(train) + len(validation)
        1000
        """
        key = None if key is None else function("key", key)
        return tuple(self._then("split", make_split, interval, seed, key) for interval in intervals_of(fractions))

    # Combining

    def concatenate(self, dataset: Dataset[U], *, name: str | None = None) -> Dataset[T_co | U]:
        """This dataset's elements, then those of `dataset`. Also written `a + b`."""
        members, epoch = _members("concatenate", [self, dataset])
        return _dataset(make_concatenate(*members), epoch)

    def __add__(self, other: Dataset[U]) -> Dataset[T_co | U]:
        return self.concatenate(other) if isinstance(other, Dataset) else NotImplemented

    def flat_map(self, map_func: Callable[..., Dataset[U]], *, name: str | None = None) -> Dataset[U]:
        """The elements of the dataset that `map_func` returns for each element, one dataset after another."""
        return self._with(make_flat_map(self._plan, map_func))

    def interleave(
        self,
        map_func: Callable[..., Dataset[U]],
        cycle_length: Count | None = None,
        block_length: Count = 1,
        num_parallel_calls: Count | None = None,
        *,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Like `flat_map`, with `cycle_length` datasets (16 by default) taking turns of `block_length` elements.

        >>> [int(x) for x in fl.Dataset.range(2).interleave(lambda x: fl.Dataset.range(10 * x, 10 * x + 3))]
        [0, 10, 1, 11, 2, 12]
        """
        return self._then("interleave", make_interleave, map_func, cycle_length, block_length, num_parallel_calls)

    def apply(self, transformation_func: Callable[[Dataset[T_co]], Dataset[U]]) -> Dataset[U]:
        """`transformation_func(self)`, so that a step of your own reads as part of the chain."""
        result = function("transformation_func", transformation_func)(self)
        if not isinstance(result, Dataset):
            raise InvalidArgumentError(f"transformation_func must return a Dataset, not {type(result).__name__}")
        return result

    # Speed and epochs

    def prefetch(self, buffer_size: Count | None = AUTOTUNE, *, name: str | None = None) -> Dataset[T_co]:
        """Prepares up to `buffer_size` elements on another thread. It changes neither the stream nor checkpoints."""
        return self._then("prefetch", make_prefetch, buffer_size)

    def cache(self, filename: Any = None, *, version: Any = None, name: str | None = None) -> Dataset[T_co]:
        """Keeps the first whole pass, in memory or in a file, and reads later passes from there.

        A file is rebuilt when the sources or operators change. Functions' bodies are not compared: change `version`.
        """
        return self._with(make_cache(self._plan, filename, version))

    def with_epoch(self, n: int) -> Dataset[T_co]:
        """The same dataset, whose iterators start at epoch `n`: another order and other draws."""
        return _dataset(self._plan, integer("The epoch", n, 0))

    def progress(self, desc: str | None = None) -> Dataset[T_co]:
        """Shows a progress bar of the elements that pass here. It changes neither the stream nor checkpoints."""
        from feedline._operators.progress import make_progress

        return self._with(make_progress(self._plan, desc))

    # Running

    def __iter__(self) -> Iterator[T_co]:
        run = start_run(self._plan, self._epoch or 0)
        if self._epoch is None:
            run.on_second_read = partial(warn_if_replayed, self._plan)
        return OneShotIterator(run)

    def make_one_shot_iterator(self) -> Iterator[T_co]:
        """`iter(self)`."""
        return iter(self)

    def as_numpy_iterator(self) -> Iterator[T_co]:
        """`iter(self)`."""
        return iter(self)

    def make_initializable_iterator(self) -> InitializableIterator[T_co]:
        """An iterator that starts, with values for the placeholders, at each `initialize(feeds)`."""
        return InitializableIterator(self._plan, self._epoch or 0)

    def reduce(self, initial_state: U, reduce_func: Callable[[U, T_co], U], *, name: str | None = None) -> U:
        """Runs the dataset, and returns the last of `state = reduce_func(state, element)`."""
        state, step = copy_values(initial_state), function("reduce_func", reduce_func)
        if self._plan.endless() and self._plan.cardinality() == INFINITE:
            raise InvalidArgumentError("reduce would never end on an endless dataset. Use take first.")
        with self._elements() as elements:
            try:
                for element in elements:
                    state = step(state, element)
            except StopIteration as error:
                raise not_the_end(error) from error
        return state  # type: ignore[no-any-return]

    def get_single_element(self, *, name: str | None = None) -> T_co:
        """The only element. None, or several, is an error.

        >>> fl.Dataset.range(3).batch(8).get_single_element().tolist()
        [0, 1, 2]
        """
        with self._elements() as elements:
            found = list(islice(elements, 2))
        if len(found) != 1:
            problem = "has more. For the first, use take(1)" if found else "is empty"
            raise InvalidArgumentError(f"get_single_element needs exactly one element, and the dataset {problem}.")
        return found[0]

    def as_reader(self) -> Callable[[], Iterator[T_co]]:
        """A PaddlePaddle-style reader: each call starts the next epoch."""
        from feedline.reader._conversion import reader_of

        return reader_of(self)

    def write_tfrecords(self, prefix: Any, num_shards: int = 1, *, compression_type: str | None = None) -> list[str]:
        """Writes the elements, `bytes` or dicts of features, to `num_shards` TFRecord files; returns their paths."""
        from feedline._files.write_tfrecords import write_tfrecords

        return write_tfrecords(self, prefix, num_shards, compression_type)

    def write_parquet(self, path: Any) -> None:
        """Writes the elements, which are dicts, as the rows of one Parquet file."""
        from feedline._files.write_parquet import write_parquet

        write_parquet(self, path)

    def __getitem__(self, index: int) -> T_co:
        """Element `index` of an indexable dataset, without reading those before it."""
        if isinstance(index, slice):
            raise TypeError("A dataset takes one index. For a part of it, use skip and take.")
        # The indices from a loader's `sampler` say which epoch they are of.
        element: T_co = element_at(self._plan, getattr(index, "epoch", self._epoch or 0), operator.index(index))
        return element

    # Describing

    @property
    def element_spec(self) -> Any:
        """The elements' tree of `TensorSpec`. After a Python function it comes from running one element."""
        if self._spec is None:
            self._spec = optimize(self._plan).spec()
        return map_leaves(lambda leaf: leaf, self._spec)

    def cardinality(self) -> int:
        """The number of elements, `fl.INFINITE` or `fl.UNKNOWN`. It reads no records."""
        return checked_length(optimize(refreshed(self._plan)))

    def explain(self) -> str:
        """The plan as text: each stage as it will run, and what can be said of it without reading any data."""
        from feedline._explain import explain

        return explain(self._plan)

    def __len__(self) -> int:
        count = self.cardinality()
        if count < 0:
            raise TypeError(
                f"The dataset's length is {'infinite' if count == INFINITE else 'unknown until it is read'}"
            )
        return count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset {as_written(self._plan)}{'' if self._epoch is None else f'.with_epoch({self._epoch})'}>"

    def __sizeof__(self) -> int:
        # Byte budgets go by this where a function returns datasets.
        return 256 + sum(stage.block.nbytes() for stage in walk(self._plan) if isinstance(stage, InMemory))

    def __reduce__(self) -> tuple[Any, ...]:
        return (_unpickled, (dumps(self._plan), self._epoch))

    def __copy__(self) -> Dataset[T_co]:
        return self

    def __deepcopy__(self, memo: Any) -> Dataset[T_co]:
        return self

    def _with(self, plan: Node) -> Dataset[Any]:
        return _dataset(plan, self._epoch)

    def _then(self, call: str, build: Callable[..., Node], *arguments: Any) -> Dataset[Any]:
        return _dataset(build_or_defer(call, build, (self._plan,), *arguments), self._epoch)

    def _elements(self) -> Iterator[T_co]:
        """An iterator for the library's own passes, which are not the user replaying an epoch."""
        return OneShotIterator(start_run(self._plan, self._epoch or 0))


explain_what_is_left_out(Dataset)


def group_by_window(
    key_func: Callable[..., Any],
    reduce_func: Callable[[Any, Dataset[Any]], Dataset[U]],
    window_size: Count | None = None,
    window_size_func: Callable[[Any], int] | None = None,
) -> Callable[[Dataset[Any]], Dataset[U]]:
    """`Dataset.group_by_window`, in the form that `Dataset.apply` takes."""
    return lambda dataset: dataset.group_by_window(key_func, reduce_func, window_size, window_size_func)


def _dataset(plan: Node, epoch: int | None = None) -> Dataset[Any]:
    dataset: Dataset[Any] = object.__new__(Dataset)
    dataset._plan, dataset._epoch = plan, epoch
    return dataset


def _unpickled(plan: bytes, epoch: int | None) -> Dataset[Any]:
    return _dataset(pickle.loads(plan), epoch)


def _members(call: str, datasets: Any) -> tuple[tuple[Node, ...], int | None]:
    """The plans of datasets that are combined, and the epoch of the result: the first that any of them was given."""
    if not isinstance(datasets, list | tuple) or not datasets:
        raise InvalidArgumentError(f"{call} needs a list of at least one dataset")
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise InvalidArgumentError(f"{call} takes datasets, and was given a {type(dataset).__name__}")
    epoch = next((dataset._epoch for dataset in datasets if dataset._epoch is not None), None)
    plans = [ds._plan if ds._epoch in (None, epoch) else EpochShift(ds._plan, ds._epoch - epoch) for ds in datasets]
    return tuple(plans), epoch
