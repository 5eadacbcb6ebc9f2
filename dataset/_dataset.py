"""`Dataset`: the public face of a plan. Each method checks its arguments and adds a node; the work is done there."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, TypeVar, TypeVarTuple, Unpack, overload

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
from feedline._operators.fill_missing import make_fill_missing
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
from feedline._operators.sliding_window import make_sliding_window
from feedline._operators.split import intervals_of, make_split
from feedline._operators.take import TakeWhile, make_take
from feedline._operators.unbatch import Unbatch
from feedline._operators.unique import Unique
from feedline._operators.vectorized_filter import VectorizedFilter
from feedline._operators.window import make_window
from feedline._operators.zip import Zip
from feedline._signatures import (
    Count,
    ExecutorName,
    ImageOptions,
    MapOptions,
    SupportsIndexing,
    TuningOptions,
    WorkerOptions,
)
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
from feedline.iterators.indexing import Indexer
from feedline.iterators.initializable import InitializableIterator
from feedline.iterators.iterator import Iterator
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.kinds import optimize, refreshed
from feedline.iterators.plans.lengths import length_of
from feedline.iterators.plans.nodes import AUTOTUNE, INFINITE, Node, walk
from feedline.iterators.plans.placeholders import Placeholder, build_or_defer, fed_separately
from feedline.iterators.plans.prose import as_written
from feedline.iterators.plans.random_keys import seed_argument
from feedline.iterators.plans.specs import Described, TensorSpec
from feedline.iterators.runtime.transforms import not_the_end
from feedline.iterators.stages.in_memory import InMemory

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import numpy as np
    from numpy.typing import NDArray

    from feedline.formats.images.steps import Step


T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")
K = TypeVar("K")
Number = TypeVar("Number", bound="np.number[Any]")
Ts = TypeVarTuple("Ts")


class Dataset(Described, Generic[T_co]):
    """A description of a stream of elements, such as examples or batches.

    Start from a source, such as `Dataset.from_tensor_slices` or `fl.ParquetDataset`, and chain methods. Each method
    returns a new dataset and leaves this one as it is. Nothing is read until you iterate.

    Every method raises `InvalidArgumentError` at once for a bad argument. Counts, sizes and seeds may be given as a
    `fl.placeholder`. The keywords that only tune tf.data (`name`, `deterministic`, `synchronous` and
    `use_unbounded_threadpool`) are accepted and have no effect.

    >>> ds = fl.Dataset.range(6).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in ds]
    [[0, 1, 4, 9], [16, 25]]
    """

    _plan: Node
    # Set by `with_epoch`.
    _epoch: int | None = None
    _spec: Any = None
    _indexer: Indexer | None = None

    def __init__(self) -> None:
        raise TypeError("A Dataset starts from a source, such as Dataset.from_tensor_slices or fl.TFRecordDataset")

    # Sources

    @staticmethod
    def range(
        start: Count, stop: Count | None = None, step: Count | None = None, *, name: str | None = None
    ) -> Dataset[np.int64]:
        """Counts like the builtin `range`.

        Args:
            start: The first number. If it is the only argument, it is `stop`, and counting starts at 0.
            stop: The number to stop before.
            step: The distance between numbers; 1 by default.

        Returns:
            An indexable dataset of `np.int64`.

        >>> [int(x) for x in fl.Dataset.range(2, 10, 3)]
        [2, 5, 8]
        """
        return _dataset(build_or_defer("range", make_range, (), start, stop, step))

    @staticmethod
    def counter(start: Count = 0, step: Count = 1, *, name: str | None = None) -> Dataset[np.int64]:
        """Counts without end.

        Args:
            start: The first number.
            step: The distance between numbers.

        Returns:
            An endless dataset of `np.int64`.

        >>> [int(x) for x in fl.Dataset.counter(10, 5).take(3)]
        [10, 15, 20]
        """
        return _dataset(build_or_defer("counter", make_counter, (), start, step))

    @staticmethod
    def from_tensors(tensors: Any, *, name: str | None = None) -> Dataset[Any]:
        """Makes a dataset of a single element. For one element for each row, use `from_tensor_slices`.

        Args:
            tensors: The element: a value, or tuples and dicts of values. Lists become arrays.

        Returns:
            A dataset of length 1.

        >>> list(fl.Dataset.from_tensors({"x": [1, 2]}))
        [{'x': array([1, 2])}]
        """
        return _dataset(build_or_defer("from_tensors", make_tensors, (), tensors))

    @overload
    @staticmethod
    def from_tensor_slices(tensors: Mapping[K, Any], *, name: str | None = None) -> Dataset[dict[K, Any]]: ...
    @overload
    @staticmethod
    def from_tensor_slices(tensors: list[str], *, name: str | None = None) -> Dataset[str]: ...
    @overload
    @staticmethod
    def from_tensor_slices(tensors: Any, *, name: str | None = None) -> Dataset[Any]: ...
    @staticmethod
    def from_tensor_slices(tensors: Any, *, name: str | None = None) -> Dataset[Any]:
        """Makes a dataset of the rows of arrays.

        Arrays and memory maps are not copied up front, and HDF5 and Zarr arrays are read as their rows are needed.

        Args:
            tensors: An array, list or `Ragged`, or tuples and dicts of them. A DataFrame or an Arrow table counts as a
                dict of columns.

        Returns:
            An indexable dataset whose element i has the same structure, and holds row i of each array.

        Raises:
            InvalidArgumentError: The arrays have different numbers of rows.

        >>> [(x.tolist(), label) for x, label in fl.Dataset.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"]))]
        [([1, 2], 'a'), ([3, 4], 'b')]
        """
        return _dataset(build_or_defer("from_tensor_slices", make_slices, (), tensors))

    @staticmethod
    def from_sequence(obj: SupportsIndexing[U] | Placeholder) -> Dataset[U]:
        """Makes a dataset of anything that can be indexed, such as a list or a PyTorch map-style dataset.

        Args:
            obj: An object with `__len__` and `__getitem__`. Its items are not converted.

        Returns:
            An indexable dataset of `obj[0]`, `obj[1]` and so on.

        >>> list(fl.Dataset.from_sequence([[1, 2], [3]]))
        [[1, 2], [3]]
        """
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
        """Makes a dataset of what a function yields.

        A restore runs the generator again up to the saved place. If its iterator has `state_dict` and
        `load_state_dict`, the restore uses those instead.

        Args:
            generator: A function that returns an iterable. It is called again for each pass.
            output_types: The elements' dtypes, in the elements' structure. Values are converted to them.
            output_shapes: The elements' shapes, with `None` for a size that varies. It needs `output_types`.
            args: The arguments to call `generator` with.
            output_signature: Types and shapes together, as `fl.TensorSpec` objects.

        Returns:
            A dataset of the yielded values.

        Raises:
            InvalidArgumentError: While iterating, if a value does not fit the declared types or shapes.

        >>> def words(text):
        ...     yield from text.split()
        >>> list(fl.Dataset.from_generator(words, args=["to be or"]))
        ['to', 'be', 'or']
        """

        def build(*arguments: Any) -> Node:
            return make_generator(generator, output_types, output_shapes, arguments, output_signature)

        if not isinstance(args, Iterable | None):
            raise InvalidArgumentError(f"args must be a tuple of the generator's arguments, such as ({args!r},)")
        return _dataset(build_or_defer("from_generator", build, (), *(() if args is None else args)))

    @staticmethod
    def from_reader(reader: Callable[[], Iterable[U]]) -> Dataset[U]:
        """Makes a dataset of a PaddlePaddle-style reader.

        Args:
            reader: A function without arguments that returns an iterable of samples.

        Returns:
            A dataset of the samples, which are neither converted nor copied.

        >>> list(fl.Dataset.from_reader(lambda: [("a", 0), ("b", 1)]))
        [('a', 0), ('b', 1)]
        """
        from feedline.reader._conversion import dataset_of

        return dataset_of(reader)

    @staticmethod
    def from_lanes(make_lane: Callable[[Lane], Dataset[U]], num_lanes: Count) -> Dataset[U]:
        """Divides a pipeline into lanes, so that each rank does only its share and any number of ranks can resume.

        A lane is a whole pipeline over one part of the data. The lanes take turns: turn t gives the next element of
        lane `t % num_lanes`. After `shard`, a rank builds and runs only the lanes that have turns on it. `take` and
        `skip` before `shard` count turns. The turns of a lane that has ended are passed over.

        Args:
            make_lane: A function that is given a `fl.Lane` and returns that lane's dataset, usually built on
                `lane.share(ds)`.
            num_lanes: How many lanes there are. Choose a number that every count of ranks you may use divides.

        Returns:
            A dataset of the lanes' elements in turn.

        >>> rows = fl.Dataset.from_lanes(lambda lane: lane.share(fl.Dataset.range(8)).batch(2), 4)
        >>> [row.tolist() for row in rows.shard(2, 1)]
        [[1, 5], [3, 7]]
        """
        return _dataset(build_or_defer("from_lanes", partial(make_lanes, make_lane), (), num_lanes))

    @staticmethod
    def from_huggingface(ds: Any) -> Dataset[Any]:
        """Makes a dataset of one split of a Hugging Face dataset.

        Args:
            ds: A `datasets.Dataset`, which stays indexable and is read as Arrow columns; or a
                `datasets.IterableDataset`, which gets its epoch set and is restored exactly.

        Returns:
            A dataset of the rows, as dicts.

        >>> import datasets
        >>> list(fl.Dataset.from_huggingface(datasets.Dataset.from_dict({"text": ["tea", "rice"]})))
        [{'text': 'tea'}, {'text': 'rice'}]
        """
        from feedline._sources.huggingface import make_huggingface

        return _dataset(make_huggingface(ds))

    @staticmethod
    def list_files(
        file_pattern: Any, shuffle: bool = True, seed: Count | None = None, *, name: str | None = None
    ) -> Dataset[str]:
        """Makes a dataset of file paths, usually to pass to `interleave`.

        Args:
            file_pattern: A glob, a folder, a brace range such as `a-{00..99}.tar`, a URL, or a list of them.
            shuffle: Whether to give the paths in a new random order in each epoch. Otherwise they are sorted.
            seed: Decides the orders. Without one, each iterator draws its own.

        Returns:
            A dataset of `str`.

        Raises:
            InvalidArgumentError: A pattern matches nothing.

        >>> for name in "b.txt", "a.txt":
        ...     open(name, "w").close()
        >>> list(fl.Dataset.list_files("?.txt", shuffle=False))
        ['a.txt', 'b.txt']
        """
        arguments = (fed_separately(file_pattern), shuffle is None or shuffle, seed)
        return _dataset(build_or_defer("list_files", make_file_list, (), *arguments, spec=TensorSpec((), str)))

    @overload
    @staticmethod
    def zip(a: Dataset[U], b: Dataset[V], /, *, name: str | None = None) -> Dataset[tuple[U, V]]: ...
    @overload
    @staticmethod
    def zip(a: Dataset[U], b: Dataset[V], c: Dataset[W], /, *, name: str | None = None) -> Dataset[tuple[U, V, W]]: ...
    @overload
    @staticmethod
    def zip(datasets: tuple[Dataset[U], Dataset[V]], *, name: str | None = None) -> Dataset[tuple[U, V]]: ...
    @overload
    @staticmethod
    def zip(datasets: Mapping[K, Any], *, name: str | None = None) -> Dataset[dict[K, Any]]: ...
    @overload
    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> Dataset[Any]: ...
    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> Dataset[Any]:
        """Steps through several datasets together, until one of them ends.

        Args:
            *args: The datasets, or one tuple or dict of datasets.
            datasets: The same tuple or dict, by keyword.

        Returns:
            A dataset of tuples or dicts, with one element from each dataset.

        >>> words, lengths = fl.Dataset.from_sequence(["a", "bc"]), fl.Dataset.from_sequence([1, 2, 3])
        >>> list(fl.Dataset.zip(words, lengths))
        [('a', 1), ('bc', 2)]
        >>> next(iter(fl.Dataset.zip({"word": words, "length": lengths})))
        {'word': 'a', 'length': 1}
        """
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
        """Takes each element from a dataset that is drawn at random. For exact proportions, use `mix`.

        Args:
            datasets: A list of datasets.
            weights: How likely each is to be drawn; equal by default. A dataset of weight 0 is never read.
            seed: Decides the draws. Without one, each iterator draws its own.
            stop_on_empty_dataset: Whether to end when a dataset does. Otherwise the others go on.

        Returns:
            A dataset of the elements of all of them.

        >>> parts = [fl.Dataset.from_sequence("aa"), fl.Dataset.from_sequence("bbb")]
        >>> sorted(fl.Dataset.sample_from_datasets(parts, [0.5, 0.5], seed=0))
        ['a', 'a', 'b', 'b', 'b']
        """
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
            stop_on_empty_dataset: Whether to end when a dataset does. Otherwise the others share its turns.

        Returns:
            A dataset of the elements of all of them.

        Raises:
            InvalidArgumentError: While iterating, if a dataset has a weight and is empty from the start.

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
        """Takes each element from the dataset that another dataset names.

        Args:
            datasets: A list of datasets.
            choice_dataset: A dataset of positions in that list.
            stop_on_empty_dataset: Whether to end when a chosen dataset has ended. Otherwise that choice is skipped.

        Returns:
            A dataset with one element for each choice.

        Raises:
            InvalidArgumentError: While iterating, if a choice is not a position in the list.

        >>> parts = [fl.Dataset.from_sequence("abc"), fl.Dataset.from_sequence("XYZ")]
        >>> "".join(fl.Dataset.choose_from_datasets(parts, fl.Dataset.from_sequence([0, 0, 1, 0])))
        'abXc'
        """
        _members("choose_from_datasets", datasets)
        members, epoch = _members("choose_from_datasets", [*datasets, choice_dataset])
        return _dataset(Choose(members, bool(stop_on_empty_dataset)), epoch)

    # Element by element

    # A method that calls a function has three overloads: for elements of unknown type (`Dataset[Any]` matches
    # `Dataset[Never]`, and nothing else does), for tuples, which are unpacked, and for any other element.

    @overload
    def map(
        self: Dataset[Never],
        map_func: Callable[..., U],
        num_parallel_calls: Count | None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Dataset[tuple[*Ts]],
        map_func: Callable[[*Ts], U],
        num_parallel_calls: Count | None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self, map_func: Callable[[T_co], U], num_parallel_calls: Count | None = None, **options: Unpack[MapOptions]
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: Count | None = None,
        *,
        vectorized: bool,
        batch_size: Count | None = None,
        **options: Unpack[MapOptions],
    ) -> Dataset[Any]: ...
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
        """Applies a function to each element. The results stay in order, whatever the number of workers.

        Args:
            map_func: The function. A plain tuple is unpacked into its arguments; any other element is one argument.
            num_parallel_calls: How many workers call it at once, or `fl.AUTOTUNE`. By default there are no workers.
            executor: What the workers are. `"thread"` suits functions that wait or release the GIL, and `"process"`
                suits pure Python. It may also be `"ray"`, or a `concurrent.futures.Executor`.
            vectorized: Whether to call the function on batches of elements. It must then treat each row alone, and
                return as many rows as it was given. The dataset's elements are still single rows.
            batch_size: With `vectorized`, the rows in each call, where the input has that many.

        Returns:
            A dataset of the results. An exception from the function is raised when its element is reached.

        >>> list(fl.Dataset.from_sequence([("ab", 2), ("c", 3)]).map(lambda text, times: text * times))
        ['abab', 'ccc']
        >>> [int(x) for x in fl.Dataset.range(4).map(lambda rows: rows * 10, vectorized=True)]
        [0, 10, 20, 30]
        """
        return self._then("map", make_map, map_func, num_parallel_calls, executor, vectorized, batch_size)

    @overload
    def random_map(
        self: Dataset[Never],
        map_func: Callable[..., U],
        seed: Count | None = None,
        num_parallel_calls: Count | None = None,
        **options: Unpack[WorkerOptions],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self: Dataset[tuple[*Ts]],
        map_func: Callable[[*Ts, np.random.Generator], U],
        seed: Count | None = None,
        num_parallel_calls: Count | None = None,
        **options: Unpack[WorkerOptions],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        map_func: Callable[[T_co, np.random.Generator], U],
        seed: Count | None = None,
        num_parallel_calls: Count | None = None,
        **options: Unpack[WorkerOptions],
    ) -> Dataset[U]: ...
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
        """Applies a random function, such as an augmentation, so that a restored run gets the same draws.

        Args:
            map_func: As for `map`, with one more argument at the end: an `np.random.Generator`. Each element has a
                generator of its own, and a new one in each pass and epoch.
            seed: Decides the draws. Without one, each iterator draws its own.
            num_parallel_calls: As for `map`. The draws do not depend on it.
            executor: As for `map`.

        Returns:
            A dataset of the results.

        >>> noisy = fl.Dataset.range(3).random_map(lambda x, rng: x + rng.normal(), seed=0)
        >>> list(noisy) == list(noisy.with_epoch(0)) != list(noisy.with_epoch(1))
        True
        """
        return self._then("random_map", make_random_map, map_func, seed, num_parallel_calls, executor)

    def parse_example(self, features: Mapping[str, Any]) -> Dataset[dict[str, Any]]:
        """Parses each record as a `tf.train.Example`. It works on many at once, so there is no need to batch first.

        Args:
            features: A dict from names to `fl.FixedLenFeature`, `fl.VarLenFeature` or `fl.FixedLenSequenceFeature`.
                `fl.infer_features` can make it from the files.

        Returns:
            A dataset of dicts with those names.

        Raises:
            InvalidArgumentError: While iterating, if a feature is missing, or has another type or size.
            DataLossError: While iterating, if a record is not an Example.

        >>> records = fl.Dataset.from_sequence([fl.encode_example({"ids": [4, 5]})])
        >>> list(records.parse_example({"ids": fl.VarLenFeature(np.int64)}))
        [{'ids': array([4, 5])}]
        """
        return self._with(make_parse_example(self._plan, features))

    def decode_raw(self, dtype: Any, shape: Iterable[int] | None = None) -> Dataset[NDArray[Any]]:
        """Reads each record's bytes as an array of numbers.

        Args:
            dtype: The numbers' NumPy dtype, with its byte order, such as `np.uint8` or `">i4"`.
            shape: Each array's shape. By default it is flat.

        Returns:
            A dataset of arrays.

        Raises:
            InvalidArgumentError: While iterating, if a record's size does not fit the dtype and shape.

        >>> [x.tolist() for x in fl.Dataset.from_sequence([bytes([1, 2, 3, 4])]).decode_raw(np.uint8, (2, 2))]
        [[[1, 2], [3, 4]]]
        """
        return self._with(make_decode_raw(self._plan, dtype, shape))

    @overload
    def decode_images(self, *steps: Step, key: None, **options: Unpack[ImageOptions]) -> Dataset[NDArray[Any]]: ...
    @overload
    def decode_images(
        self: Dataset[Never], *steps: Step, key: str | int = "image", **options: Unpack[ImageOptions]
    ) -> Dataset[Any]: ...
    @overload
    def decode_images(
        self: Dataset[Mapping[K, Any]], *steps: Step, key: str | int = "image", **options: Unpack[ImageOptions]
    ) -> Dataset[dict[K, Any]]: ...
    @overload
    def decode_images(
        self, *steps: Step, key: str | int | None = "image", **options: Unpack[ImageOptions]
    ) -> Dataset[Any]: ...
    def decode_images(
        self,
        *steps: Step,
        key: str | int | None = "image",
        masks: Sequence[str | int] = (),
        boxes: Sequence[str | int] = (),
        channels: int = 3,
        seed: Count | None = None,
        num_parallel_calls: Count | None = AUTOTUNE,
        exif_orientation: bool = False,
        max_pixels: int = 1 << 27,
    ) -> Dataset[Any]:
        """Decodes each element's picture and applies `steps` to it, in one pass outside the GIL.

        Args:
            steps: Those of `feedline.image`, in order. Without any, a picture is uint8, height x width x channels.
            key: Where the picture's bytes are: a dict's key, a tuple's position, or None for the element itself.
            masks: Fields, encoded or arrays, that get the same geometry by nearest neighbour, with their ids intact.
            boxes: Fields of n x 4 numbers, `x0, y0, x1, y1` in pixels, that are moved and clipped. None is removed.
            channels: 1 (grey), 2 (grey and alpha), 3 (RGB) or 4 (RGBA).
            seed: Decides the random steps, as in `random_map`.
            num_parallel_calls: The number of threads, or None to decode in the caller.
            exif_orientation: Whether to turn each picture upright as its EXIF says, before the steps.
            max_pixels: A larger picture is refused before it is decoded.

        Returns:
            The same elements, with arrays in those fields.

        Raises:
            DataLossError: While iterating, a picture is damaged. `ignore_errors` drops that element alone.
            InvalidArgumentError: While iterating, a picture is too large, smaller than a crop, or unlike its mask.

        >>> import io, PIL.Image
        >>> from feedline.image import ChannelsFirst, RandomResizedCrop
        >>> PIL.Image.new("RGB", (640, 480), "teal").save(file := io.BytesIO(), "JPEG")
        >>> photos = fl.Dataset.from_sequence([{"image": file.getvalue()}] * 8)
        >>> next(iter(photos.decode_images(RandomResizedCrop(224), ChannelsFirst(), seed=0).batch(8)))["image"].shape
        (8, 3, 224, 224)
        """
        from feedline._operators.decode_images import make_decode_images

        options = (key, masks, boxes), channels, exif_orientation, max_pixels, seed, num_parallel_calls
        return self._then("decode_images", make_decode_images, steps, *options)

    def decode_csv(self, record_defaults: Sequence[Any], field_delim: str = ",") -> Dataset[Any]:
        """Parses each line of text as one CSV row. To read CSV files, `fl.CsvDataset` is simpler and quicker.

        Args:
            record_defaults: One entry for each column: a type if the column is required, or `[default]`.
            field_delim: The character between fields.

        Returns:
            A dataset of tuples.

        Raises:
            InvalidArgumentError: While iterating, if a line does not fit `record_defaults`.

        >>> [(word, int(n)) for word, n in fl.Dataset.from_sequence(["tea,2", "rice,"]).decode_csv([str, [0]])]
        [('tea', 2), ('rice', 0)]
        """
        from feedline._operators.decode import make_decode_csv

        return self._with(make_decode_csv(self._plan, record_defaults, field_delim))

    def fill_missing(self, values: Any = None) -> Dataset[T_co]:
        """Replaces each None with a value of its column's type, so that every batch has the same dtypes.

        Unless `values` says otherwise, floats get NaN, times NaT, text `""` and lists no items. A missing struct has
        each of its fields filled.

        Args:
            values: A dict by column name, nested for structs, or one value for every column. For a column of lists, a
                list replaces a missing list, and a single value replaces missing items. None keeps a column's gaps.

        Returns:
            A dataset of the same elements, with their gaps filled.

        Raises:
            InvalidArgumentError: While reading: a column of integers or bools has a gap and no value, a value does not
                fit its column, or `values` names a column that does not exist.

        >>> rows = fl.Dataset.from_sequence([{"age": 31, "height": None}, {"age": None, "height": 1.7}])
        >>> list(rows.fill_missing({"age": -1}))
        [{'age': 31, 'height': nan}, {'age': -1, 'height': 1.7}]
        """
        return self._with(make_fill_missing(self._plan, values))

    def enumerate(self, start: Count = 0, *, name: str | None = None) -> Dataset[tuple[np.int64, T_co]]:
        """Numbers the elements.

        Args:
            start: The first number.

        Returns:
            A dataset of pairs `(number, element)`.

        >>> [(int(number), letter) for number, letter in fl.Dataset.from_sequence("ab").enumerate(1)]
        [(1, 'a'), (2, 'b')]
        """
        return self._then("enumerate", make_enumerate, start)

    def scan(
        self, initial_state: Any, scan_func: Callable[[Any, T_co], tuple[Any, U]], *, name: str | None = None
    ) -> Dataset[U]:
        """Applies a function that carries a state from each element to the next. Checkpoints hold the state.

        Args:
            initial_state: The state before the first element: numbers, strings, bytes and arrays, in tuples, lists
                and dicts. It is copied for every element, so keep it small.
            scan_func: A function of `(state, element)` that returns `(new_state, output)`.

        Returns:
            A dataset of the outputs.

        >>> list(fl.Dataset.from_sequence([1, 2, 3]).scan(0, lambda total, x: (total + x, total + x)))
        [1, 3, 6]
        """
        return self._with(Scan(self._plan, copy_values(initial_state), function("scan_func", scan_func)))

    def ignore_errors(
        self,
        *,
        max_errors: int | None = None,
        exceptions: type[BaseException] | tuple[type[BaseException], ...] = Exception,
        log_warning: bool = True,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Drops the elements on which an earlier function or decoder fails. They are logged, and counted in `stats()`.

        Damaged files still raise; for those, give the source `on_corrupt="skip"`.

        Args:
            max_errors: How many elements each function may drop in one pass. Its next failure is raised.
            exceptions: The exception types to ignore.
            log_warning: Whether to log each drop as a warning. Otherwise it is logged at the debug level.

        Returns:
            A dataset of the other elements.

        >>> list(fl.Dataset.from_sequence(["1", "x", "3"]).map(int).ignore_errors(exceptions=ValueError))
        [1, 3]
        """
        return self._with(make_ignore_errors(self._plan, max_errors, exceptions, log_warning))

    # Batches and windows

    @overload
    def batch(
        self: Dataset[Never],
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[Any]: ...
    @overload
    def batch(
        self: Dataset[Number],
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[NDArray[Number]]: ...
    @overload
    def batch(
        self: Dataset[Mapping[K, Any]],
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[dict[K, Any]]: ...
    @overload
    def batch(
        self,
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[Any]: ...
    def batch(
        self,
        batch_size: Count,
        drop_remainder: bool = False,
        *,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Stacks consecutive elements into batches. Tuples and dicts keep their structure.

        Args:
            batch_size: How many elements make a batch.
            drop_remainder: Whether to leave out the last batch if it is short.
            num_parallel_calls: Accepted for tf.data's sake. It has no effect.

        Returns:
            A dataset of batches, in which each value is a NumPy array with a new first axis.

        Raises:
            InvalidArgumentError: While iterating, if a batch's elements differ in shape or structure. For lengths
                that vary, use `padded_batch` or `ragged_batch`.

        >>> list(fl.Dataset.from_sequence([{"x": 1}, {"x": 2}, {"x": 3}]).batch(2))
        [{'x': array([1, 2])}, {'x': array([3])}]
        """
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
        """Batches elements of different lengths by padding them at the end.

        Args:
            batch_size: How many elements make a batch.
            padded_shapes: The shape to pad each value to, in the element's structure. A size of `None` or -1 means
                the longest in the batch, which is the default.
            padding_values: What to pad with: one value, or values in the element's structure. The default, also for
                the keys that a dict leaves out, is 0 or the empty string.
            drop_remainder: Whether to leave out the last batch if it is short.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: While iterating, if an element is larger than `padded_shapes`.

        >>> next(iter(fl.Dataset.from_sequence([[1], [2, 3]]).padded_batch(2))).tolist()
        [[1, 0], [2, 3]]
        """
        padding = Padding(padded_shapes, padding_values)
        return self._then("padded_batch", make_batch, "padded_batch", batch_size, drop_remainder, padding)

    def ragged_batch(self, batch_size: Count, drop_remainder: bool = False, *, name: str | None = None) -> Dataset[Any]:
        """Batches elements of different lengths without padding.

        Args:
            batch_size: How many elements make a batch.
            drop_remainder: Whether to leave out the last batch if it is short.

        Returns:
            A dataset of batches, with a `fl.Ragged` for each array or list, and an array for each scalar.

        >>> batch = next(iter(fl.Dataset.from_sequence([[1], [2, 3]]).ragged_batch(2)))
        >>> batch.values.tolist(), batch.offsets.tolist()
        ([1, 2, 3], [0, 1, 3])
        """
        return self._then("ragged_batch", make_batch, "ragged_batch", batch_size, drop_remainder, ragged_batches)

    def unbatch(self, *, name: str | None = None) -> Dataset[Any]:
        """Splits batches into their rows.

        Returns:
            A dataset of the slices along the first axis of each element's arrays.

        Raises:
            InvalidArgumentError: While iterating, if an element's arrays have different numbers of rows, or none.

        >>> [int(x) for x in fl.Dataset.from_sequence([np.array([1, 2]), np.array([3])]).unbatch()]
        [1, 2, 3]
        """
        return self._with(Unbatch(self._plan))

    def rebatch(
        self, batch_size: Count | Sequence[int], drop_remainder: bool = False, *, name: str | None = None
    ) -> Dataset[Any]:
        """Regroups the rows of batches into batches of another size.

        Args:
            batch_size: The new size, or a list of sizes to use in turn.
            drop_remainder: Whether to leave out the last batch if it is short.

        Returns:
            A dataset of batches. A `fl.Ragged` stays one.

        >>> [batch.tolist() for batch in fl.Dataset.range(7).batch(4).rebatch([2, 1])]
        [[0, 1], [2], [3, 4], [5], [6]]
        """
        return self._then("rebatch", make_rebatch, batch_size, drop_remainder)

    def pad_last_batch(self, batch_size: Count) -> Dataset[tuple[Any, NDArray[np.bool_]]]:
        """Fills short batches up with rows of zeros, so that a compiled training step sees only one shape.

        After a method that batches, such as `padded_batch`, it fills up those batches. Otherwise it batches first.

        Args:
            batch_size: The number of rows in every batch.

        Returns:
            A dataset of pairs `(batch, mask)`. The mask is False for the rows that were added.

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
        """Joins sequences of tokens into rows of one length, for training a language model.

        The elements are 1-D sequences of numbers, or dicts of equally long ones.

        Args:
            length: The number of tokens in a row.
            pad_value: What fills the rest of a row. For dicts, it may be a dict by key.
            drop_remainder: Whether to leave out the last row if it is not full. Not with `split=False`.
            split: Whether a sequence may run on into the next row. If not, whole sequences are fitted into rows,
                longest first (best-fit decreasing), and come out in another order.
            window: With `split=False`, how many sequences are fitted at a time.
            too_long: With `split=False`, what becomes of a sequence that is longer than a row: `"error"`,
                `"truncate"`, `"split"` or `"drop"`. `stats()` counts those that are `cut` or `dropped`.

        Returns:
            A dataset of dicts with `tokens` (or the input's keys), `segment_ids` and `positions`. Segments count from
            1 in each row, with 0 for padding. Positions count from 0 in each segment.

        Raises:
            InvalidArgumentError: While iterating, if an element is not a 1-D sequence, or is too long.

        >>> row = next(iter(fl.Dataset.from_sequence([[7, 8], [9]]).pack(4)))
        >>> {key: value.tolist() for key, value in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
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
        """Makes padded batches of similar elements within a budget, such as a number of tokens or seconds.

        Args:
            max_size: The budget: a batch's rows times its largest element's size is at most this.
            size_func: A function that gives an element's size, which may be a float. By default the size is the
                length of the element's first value.
            window: How many elements are sorted by size at a time.
            max_batch_size: The most rows in a batch.
            multiple_of: Rounds up every padded length, and sizes that are integers.
            padding_values: As for `padded_batch`.

        Returns:
            A dataset of batches, in an order that looks random.

        Raises:
            InvalidArgumentError: While iterating, if one element alone is over the budget.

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
        """Groups neighbouring elements into small datasets, as tf.data does. For arrays, use `sliding_window`.

        Args:
            size: How many elements make a window.
            shift: How far each window starts after the one before; `size` by default.
            stride: How far apart the elements within a window are.
            drop_remainder: Whether to leave out the short windows at the end.

        Returns:
            A dataset whose elements are datasets. Windows over tuples or dicts are tuples or dicts of datasets.

        >>> windows = fl.Dataset.range(4).window(3, shift=1, drop_remainder=True)
        >>> [w.tolist() for w in windows.flat_map(lambda w: w.batch(3))]
        [[0, 1, 2], [1, 2, 3]]
        """
        return self._then("window", make_window, size, shift, stride, drop_remainder, _dataset)

    @overload
    def sliding_window(self: Dataset[Never], size: Count, shift: Count = 1) -> Dataset[Any]: ...
    @overload
    def sliding_window(self: Dataset[Number], size: Count, shift: Count = 1) -> Dataset[NDArray[Number]]: ...
    @overload
    def sliding_window(self: Dataset[Mapping[K, Any]], size: Count, shift: Count = 1) -> Dataset[dict[K, Any]]: ...
    @overload
    def sliding_window(self, size: Count, shift: Count = 1) -> Dataset[Any]: ...
    def sliding_window(self, size: Count, shift: Count = 1) -> Dataset[Any]:
        """Stacks each run of neighbouring elements into arrays, as for a time series.

        Args:
            size: How many elements make a window. Elements at the end that do not fill one are left out.
            shift: How far each window starts after the one before.

        Returns:
            A dataset of windows, which have the elements' structure and a new first axis of `size` on every leaf. It
            is indexable if this dataset is.

        Raises:
            InvalidArgumentError: `size` or `shift` is less than 1. While reading: a window's elements differ in shape.

        >>> [window.tolist() for window in fl.Dataset.range(5).sliding_window(3)]
        [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
        """
        return self._then("sliding_window", make_sliding_window, size, shift)

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Dataset[T_co]], Dataset[U]],
        window_size: Count | None = None,
        window_size_func: Callable[[Any], int] | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Collects the elements that have the same key, and hands each full group to a function.

        The groups that are not full at the end are handed over too, in the order of their keys.

        Args:
            key_func: A function that gives an element's key.
            reduce_func: A function of `(key, group)` that returns a dataset. The group is a dataset too.
            window_size: How many elements fill a group.
            window_size_func: Instead of `window_size`, a function that gives that number for a key.

        Returns:
            A dataset of the elements of the datasets that `reduce_func` returns.

        >>> by_parity = fl.Dataset.range(6).group_by_window(lambda x: x % 2, lambda key, group: group.batch(2), 2)
        >>> [batch.tolist() for batch in by_parity]
        [[0, 2], [1, 3], [4], [5]]
        """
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
        """Makes padded batches of elements whose lengths fall in the same range, or bucket.

        Args:
            element_length_func: A function that gives an element's length.
            bucket_boundaries: Rising lengths, each of which starts a new bucket.
            bucket_batch_sizes: The batch size of each bucket: one more than there are boundaries.
            padded_shapes: As for `padded_batch`.
            padding_values: As for `padded_batch`.
            pad_to_bucket_boundary: Whether to pad to the longest length that the bucket can hold, not the batch's.
            no_padding: Whether to batch without padding.
            drop_remainder: Whether to leave out the short batches at the end.
            max_wait: A bucket gives a short batch once this many elements have followed its oldest. That limits what
                a restore reads again. It cannot be combined with `drop_remainder`.

        Returns:
            A dataset of batches.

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
        """Puts the elements in a random order, which is new in each pass and epoch.

        Args:
            buffer_size: How many elements to hold and draw from. Without it, an indexable dataset is shuffled as a
                whole, and no elements are held.
            seed: Decides the orders. Without one, each iterator draws its own.
            reshuffle_each_iteration: If false, every pass and epoch has the same order.

        Returns:
            A dataset of the same elements.

        Raises:
            InvalidArgumentError: There is no `buffer_size`, and the dataset is not indexable.

        >>> ds = fl.Dataset.from_sequence("abcdef").shuffle(seed=0)
        >>> "".join(ds.with_epoch(0)), "".join(ds.with_epoch(1))
        ('bafdec', 'abfedc')
        """
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        # Drawn now, even if the rest waits for a placeholder.
        given = seed_argument(None, pinned=not reshuffle) if seed is None else seed
        return self._then("shuffle", make_shuffle, buffer_size, given, reshuffle)

    def repeat(self, count: Count | None = None, *, name: str | None = None) -> Dataset[T_co]:
        """Goes through the dataset several times. Each pass has a new shuffle order and new random draws.

        Args:
            count: The number of passes. With `None` or -1 there is no end, unless the dataset is empty.

        Returns:
            A dataset of the passes, one after another.

        >>> "".join(fl.Dataset.from_sequence("ab").repeat(3))
        'ababab'
        """
        return self._then("repeat", make_repeat, count)

    def shard(
        self, num_shards: Count, index: Count, *, drop_remainder: bool = False, name: str | None = None
    ) -> Dataset[T_co]:
        """Keeps one rank's part of the data: every `num_shards`-th element.

        Args:
            num_shards: The number of ranks.
            index: This rank, from 0.
            drop_remainder: Whether to leave out the last few elements, so that all ranks get the same number.

        Returns:
            A dataset of the elements `index`, `index + num_shards` and so on.

        Raises:
            InvalidArgumentError: An earlier shuffle has no seed, so the ranks would not agree on the order.

        >>> [int(x) for x in fl.Dataset.range(7).shard(3, 1)]
        [1, 4]
        """
        return self._then("shard", make_shard, num_shards, index, drop_remainder)

    def take(self, count: Count, *, name: str | None = None) -> Dataset[T_co]:
        """Keeps the first elements.

        Args:
            count: How many to keep at most; -1 keeps all.

        Returns:
            A dataset that ends after them.

        >>> "".join(fl.Dataset.from_sequence("abcde").take(2))
        'ab'
        """
        return self._then("take", make_take, count)

    def skip(self, count: Count, *, name: str | None = None) -> Dataset[T_co]:
        """Leaves out the first elements. For a validation set, use `split`.

        Args:
            count: How many to leave out; -1 leaves out all.

        Returns:
            A dataset of the rest.

        >>> "".join(fl.Dataset.from_sequence("abcde").skip(2))
        'cde'
        """
        return self._then("skip", make_skip, count)

    @overload
    def take_while(
        self: Dataset[Never], predicate: Callable[..., object], *, name: str | None = None
    ) -> Dataset[Any]: ...
    @overload
    def take_while(
        self: Dataset[tuple[*Ts]], predicate: Callable[[*Ts], object], *, name: str | None = None
    ) -> Dataset[T_co]: ...
    @overload
    def take_while(self, predicate: Callable[[T_co], object], *, name: str | None = None) -> Dataset[T_co]: ...
    def take_while(self, predicate: Callable[..., Any], *, name: str | None = None) -> Dataset[T_co]:
        """Keeps elements for as long as they pass a test.

        Args:
            predicate: The test, which is called as `map` calls its function.

        Returns:
            A dataset that ends before the first element that fails it.

        >>> "".join(fl.Dataset.from_sequence("abCd").take_while(str.islower))
        'ab'
        """
        warn_if_shards_go_uneven(self._plan, "take_while")
        return self._with(TakeWhile(self._plan, function("predicate", predicate)))

    @overload
    def filter(
        self: Dataset[Never], predicate: Callable[..., object], *, vectorized: bool = False, name: str | None = None
    ) -> Dataset[Any]: ...
    @overload
    def filter(
        self: Dataset[tuple[*Ts]],
        predicate: Callable[[*Ts], object],
        *,
        vectorized: Literal[False] = False,
        name: str | None = None,
    ) -> Dataset[T_co]: ...
    @overload
    def filter(
        self, predicate: Callable[[T_co], object], *, vectorized: Literal[False] = False, name: str | None = None
    ) -> Dataset[T_co]: ...
    @overload
    def filter(
        self, predicate: Callable[..., object], *, vectorized: bool, name: str | None = None
    ) -> Dataset[T_co]: ...
    def filter(
        self, predicate: Callable[..., Any], *, vectorized: bool = False, name: str | None = None
    ) -> Dataset[T_co]:
        """Keeps the elements for which a function is true.

        Args:
            predicate: Takes an element, and says whether to keep it. A plain tuple is unpacked into its arguments.
            vectorized: Whether `predicate` takes a batch of any size instead, and returns one bool for each row. It
                must judge each row alone. In that batch, lists that may vary in length are a `Ragged`, and a column
                with a missing value is an object array that holds None.

        Returns:
            A dataset of the elements that are kept, in their order.

        >>> [int(x) for x in fl.Dataset.range(6).filter(lambda x: x % 2 == 0)]
        [0, 2, 4]
        >>> rows = fl.Dataset.from_tensor_slices({"word": ["a", "b", "c"], "score": [0.9, 0.2, 0.7]})
        >>> [row["word"] for row in rows.filter(lambda batch: batch["score"] > 0.5, vectorized=True)]
        ['a', 'c']
        """
        warn_if_shards_go_uneven(self._plan, "filter")
        return self._with((VectorizedFilter if vectorized else Filter)(self._plan, function("predicate", predicate)))

    def unique(self, *, name: str | None = None) -> Dataset[T_co]:
        """Leaves out repeated elements. Memory and checkpoints hold every different element seen so far.

        Returns:
            A dataset of the first of each set of equal elements.

        >>> "".join(fl.Dataset.from_sequence("banana").unique())
        'ban'
        """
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
        """Balances classes by dropping elements at random. No element is repeated.

        The rarer a wanted class is, the more of the others is dropped, so give an absent class the share 0.

        Args:
            class_func: A function that gives an element's class, as a number from 0.
            target_dist: The share that each class should have.
            initial_dist: The share that each class has in the input. By default it is counted as the input is read.
            seed: Decides the draws. Without one, each iterator draws its own.

        Returns:
            A dataset of pairs `(class, element)`.

        >>> even = fl.Dataset.range(10_000).rejection_resample(lambda x: int(x % 10 == 0), [0.5, 0.5], seed=0)
        >>> round(float(np.mean([label for label, _ in even])), 1)
        0.5
        """
        return self._then("rejection_resample", make_rejection_resample, class_func, target_dist, initial_dist, seed)

    def assert_cardinality(self, n: Count) -> Dataset[T_co]:
        """Declares how many elements there are, which gives a streamed dataset a `len`.

        Args:
            n: The number of elements, or `fl.INFINITE`.

        Returns:
            A dataset of the same elements.

        Raises:
            FailedPreconditionError: While iterating, if a pass ends early or goes on past `n`.

        >>> len(fl.Dataset.range(10).filter(lambda x: x % 2).assert_cardinality(5))
        5
        """
        return self._then("assert_cardinality", make_assert_cardinality, n)

    def split(
        self, fractions: Iterable[float], seed: Count = 0, *, key: Callable[..., Any] | None = None
    ) -> tuple[Dataset[T_co], ...]:
        """Divides the dataset at random into parts, such as training and validation sets, the same in every epoch.

        Args:
            fractions: The share of each part. They add up to 1, and the sizes come out close to them.
            seed: Decides which element goes where.
            key: A function of an element, such as its user's id. Elements with equal keys go to the same part. By
                default an element goes by its position.

        Returns:
            One dataset for each fraction. Every element is in exactly one.

        Raises:
            InvalidArgumentError: There is no `key`, and the order of the elements varies, as it does after `shuffle`.

        >>> train, validation = fl.Dataset.range(1000).split([0.9, 0.1])
        >>> len(train) + len(validation)
        1000
        """
        key = None if key is None else function("key", key)
        return tuple(self._then("split", make_split, interval, seed, key) for interval in intervals_of(fractions))

    # Combining

    def concatenate(self, dataset: Dataset[U], *, name: str | None = None) -> Dataset[T_co | U]:
        """Appends another dataset. `a + b` does the same.

        Args:
            dataset: The dataset to append.

        Returns:
            A dataset of this one's elements, and then the other's.

        >>> "".join(fl.Dataset.from_sequence("ab").concatenate(fl.Dataset.from_sequence("c")))
        'abc'
        """
        members, epoch = _members("concatenate", [self, dataset])
        return _dataset(make_concatenate(*members), epoch)

    def __add__(self, other: Dataset[U]) -> Dataset[T_co | U]:
        return self.concatenate(other) if isinstance(other, Dataset) else NotImplemented

    @overload
    def flat_map(
        self: Dataset[Never], map_func: Callable[..., Dataset[U]], *, name: str | None = None
    ) -> Dataset[U]: ...
    @overload
    def flat_map(
        self: Dataset[tuple[*Ts]], map_func: Callable[[*Ts], Dataset[U]], *, name: str | None = None
    ) -> Dataset[U]: ...
    @overload
    def flat_map(self, map_func: Callable[[T_co], Dataset[U]], *, name: str | None = None) -> Dataset[U]: ...
    def flat_map(self, map_func: Callable[..., Dataset[U]], *, name: str | None = None) -> Dataset[U]:
        """Turns each element into a dataset, and joins those datasets.

        Args:
            map_func: A function that returns a dataset. It is called as `map` calls its function.

        Returns:
            A dataset of the elements of each in turn.

        Raises:
            InvalidArgumentError: While iterating, if the function returns something else.

        >>> lines = fl.Dataset.from_sequence(["to be", "or"])
        >>> list(lines.flat_map(lambda line: fl.Dataset.from_sequence(line.split())))
        ['to', 'be', 'or']
        """
        return self._with(make_flat_map(self._plan, map_func))

    @overload
    def interleave(
        self: Dataset[Never],
        map_func: Callable[..., Dataset[U]],
        cycle_length: Count | None = None,
        block_length: Count = 1,
        num_parallel_calls: Count | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[U]: ...
    @overload
    def interleave(
        self: Dataset[tuple[*Ts]],
        map_func: Callable[[*Ts], Dataset[U]],
        cycle_length: Count | None = None,
        block_length: Count = 1,
        num_parallel_calls: Count | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[U]: ...
    @overload
    def interleave(
        self,
        map_func: Callable[[T_co], Dataset[U]],
        cycle_length: Count | None = None,
        block_length: Count = 1,
        num_parallel_calls: Count | None = None,
        **options: Unpack[TuningOptions],
    ) -> Dataset[U]: ...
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
        """Turns each element into a dataset, and reads several of those by turns. It is the usual way to mix files.

        Args:
            map_func: A function that returns a dataset, such as `fl.TFRecordDataset` for a dataset of paths.
            cycle_length: How many datasets are open at once; 16 by default.
            block_length: How many elements each gives in a turn.
            num_parallel_calls: How many are read ahead on threads, or `fl.AUTOTUNE`. The order does not depend on it.

        Returns:
            A dataset of the elements of all of them.

        Raises:
            InvalidArgumentError: While iterating, if the function returns something other than a dataset.

        >>> "".join(fl.Dataset.from_sequence(["abc", "XYZ"]).interleave(fl.Dataset.from_sequence))
        'aXbYcZ'
        """
        return self._then("interleave", make_interleave, map_func, cycle_length, block_length, num_parallel_calls)

    def apply(self, transformation_func: Callable[[Dataset[T_co]], Dataset[U]]) -> Dataset[U]:
        """Calls a function on the whole dataset, so that a step of your own reads as part of the chain.

        Args:
            transformation_func: A function from a dataset to a dataset.

        Returns:
            What the function returns.

        >>> def in_pairs(ds):
        ...     return ds.batch(2, drop_remainder=True)
        >>> [batch.tolist() for batch in fl.Dataset.range(5).apply(in_pairs)]
        [[0, 1], [2, 3]]
        """
        result = function("transformation_func", transformation_func)(self)
        if not isinstance(result, Dataset):
            raise InvalidArgumentError(f"transformation_func must return a Dataset, not {type(result).__name__}")
        return result

    # Speed and epochs

    def prefetch(self, buffer_size: Count | None = AUTOTUNE, *, name: str | None = None) -> Dataset[T_co]:
        """Prepares elements on another thread while your model trains. Put it last.

        Args:
            buffer_size: How many elements to keep ready. By default the buffer grows as needed.

        Returns:
            A dataset with the same elements and the same checkpoints.

        >>> [batch.tolist() for batch in fl.Dataset.range(4).batch(2).prefetch()]
        [[0, 1], [2, 3]]
        """
        return self._then("prefetch", make_prefetch, buffer_size)

    def cache(self, filename: Any = None, *, version: Any = None, name: str | None = None) -> Dataset[T_co]:
        """Keeps the first whole pass, so that later passes need not read or compute it again. Put it before shuffling.

        A cache file is rebuilt when the source data or the methods before it change. The code of your functions is not
        compared, so change `version` when you edit them. The file holds pickles: open only caches that you trust.

        Args:
            filename: The file to keep it in. By default it is kept in memory.
            version: A label of your choice. A file that was made with another is rebuilt.

        Returns:
            A dataset of the same elements.

        >>> calls = []
        >>> ds = fl.Dataset.range(3).map(calls.append).cache()
        >>> len(list(ds.repeat(2))), len(calls)
        (6, 3)
        """
        return self._with(make_cache(self._plan, filename, version))

    def with_epoch(self, n: int) -> Dataset[T_co]:
        """Chooses the epoch, which decides shuffle orders and random draws. A plain `iter(ds)` is always epoch 0.

        Args:
            n: The epoch, from 0.

        Returns:
            The same dataset, whose iterators start at that epoch.

        >>> ds = fl.Dataset.range(100).shuffle(seed=0)
        >>> list(ds.with_epoch(1)) == list(ds.with_epoch(1)) != list(ds.with_epoch(2))
        True
        """
        return _dataset(self._plan, integer("The epoch", n, 0))

    def progress(self, desc: str | None = None) -> Dataset[T_co]:
        """Shows a tqdm progress bar for each pass. Put it last. It needs the `progress` extra.

        Args:
            desc: The text before the bar.

        Returns:
            A dataset with the same elements and the same checkpoints.

        >>> for batch in fl.Dataset.range(100).batch(10).progress("train"):
        ...     pass
        """
        from feedline._operators.progress import make_progress

        return self._with(make_progress(self._plan, desc))

    # Running

    def __iter__(self) -> Iterator[T_co]:
        """Starts a pass over the dataset.

        Returns:
            A `fl.Iterator`, which can save and restore its place.

        >>> next(iter(fl.Dataset.from_sequence("ab")))
        'a'
        """
        run = start_run(self._plan, self._epoch or 0)
        if self._epoch is None:
            run.on_second_read = partial(warn_if_replayed, self._plan)
        return OneShotIterator(run)

    def make_one_shot_iterator(self) -> Iterator[T_co]:
        """TensorFlow 1's name for `iter(ds)`.

        Returns:
            A `fl.Iterator`.

        >>> fl.Dataset.from_sequence("ab").make_one_shot_iterator().get_next()
        'a'
        """
        return iter(self)

    def as_numpy_iterator(self) -> Iterator[T_co]:
        """tf.data's name for `iter(ds)`. The elements are NumPy values already.

        Returns:
            A `fl.Iterator`.

        >>> list(fl.Dataset.range(2).batch(2).as_numpy_iterator())
        [array([0, 1])]
        """
        return iter(self)

    def make_initializable_iterator(self) -> InitializableIterator[T_co]:
        """Makes an iterator for a dataset that has placeholders, as in TensorFlow 1.

        Returns:
            An iterator that starts a new epoch, with values for the placeholders, at each `initialize(feeds)`.

        >>> count = fl.placeholder(np.int64, shape=())
        >>> it = fl.Dataset.range(count).make_initializable_iterator()
        >>> it.initialize({count: 2})
        >>> [int(x) for x in it]
        [0, 1]
        """
        return InitializableIterator(self._plan, self._epoch or 0)

    def reduce(self, initial_state: U, reduce_func: Callable[[U, T_co], U], *, name: str | None = None) -> U:
        """Runs through the dataset, and folds its elements into one value.

        Args:
            initial_state: The value to start from.
            reduce_func: A function of `(state, element)` that returns the next state.

        Returns:
            The last state.

        Raises:
            InvalidArgumentError: The dataset is endless.

        >>> fl.Dataset.from_sequence(["tea", "rice"]).reduce(0, lambda total, word: total + len(word))
        7
        """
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
        """Runs a dataset that has exactly one element.

        Returns:
            That element.

        Raises:
            InvalidArgumentError: The dataset is empty, or has more elements.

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
        """Makes a PaddlePaddle-style reader of the dataset.

        Returns:
            A function without arguments. Each call returns an iterator over the next epoch.

        >>> reader = fl.Dataset.from_sequence("ab").as_reader()
        >>> list(reader())
        ['a', 'b']
        """
        from feedline.reader._conversion import reader_of

        return reader_of(self)

    def write_tfrecords(self, prefix: Any, num_shards: int = 1, *, compression_type: str | None = None) -> list[str]:
        """Runs through the dataset, and writes its elements to TFRecord files.

        An element is `bytes`, or a dict of features, which is written as a `tf.train.Example`.

        Args:
            prefix: The start of each file's path.
            num_shards: How many files to write.
            compression_type: How to compress them, such as `"GZIP"`. By default they are not compressed.

        Returns:
            The files' paths.

        Raises:
            InvalidArgumentError: An element cannot be stored as an Example.
            OSError: A file cannot be written.

        >>> fl.Dataset.from_tensor_slices({"x": np.arange(4)}).write_tfrecords("train", num_shards=2)
        ['train-00000-of-00002.tfrecord', 'train-00001-of-00002.tfrecord']
        """
        from feedline._files.write_tfrecords import write_tfrecords

        return write_tfrecords(self, prefix, num_shards, compression_type)

    def write_parquet(self, path: Any) -> None:
        """Runs through the dataset, and writes its elements, which are dicts, as the rows of one Parquet file.

        Args:
            path: The file to write.

        Raises:
            InvalidArgumentError: An element is not a dict, or does not fit the columns of those before it.
            OSError: The file cannot be written.

        >>> fl.Dataset.from_tensor_slices({"word": ["tea", "rice"]}).write_parquet("words.parquet")
        >>> list(fl.ParquetDataset("words.parquet"))
        [{'word': 'tea'}, {'word': 'rice'}]
        """
        from feedline._files.write_parquet import write_parquet

        write_parquet(self, path)

    def __getitem__(self, index: int) -> T_co:
        """Gets one element of an indexable dataset, without reading those before it.

        Args:
            index: The element's position. A negative one counts from the end.

        Returns:
            The element that `iter(ds)` gives at that position.

        Raises:
            IndexError: There is no such position.
            InvalidArgumentError: The dataset is not indexable.

        >>> fl.Dataset.from_sequence("abc").map(str.upper)[-1]
        'C'
        """
        if isinstance(index, slice):
            raise TypeError("A dataset takes one index. For a part of it, use skip and take.")
        # The indices from a loader's `sampler` say which epoch they are of.
        epoch = getattr(index, "epoch", self._epoch or 0)
        self._indexer = self._indexer or Indexer(self._plan)
        element: T_co = self._indexer.element_at(epoch, operator.index(index))
        return element

    # Describing

    @property
    def element_spec(self) -> Any:
        """The shape and dtype of an element: a `fl.TensorSpec` for each value, in the element's structure.

        A size that varies is `None`. After a function of yours, the pipeline is run for one element to find out.

        >>> fl.Dataset.from_tensor_slices({"x": np.zeros((8, 3), np.float32)}).batch(4).element_spec
        {'x': TensorSpec(shape=(None, 3), dtype=float32)}
        """
        if self._spec is None:
            self._spec = optimize(self._plan).spec()
        return map_leaves(lambda leaf: leaf, self._spec)

    def cardinality(self) -> int:
        """Counts the elements, as far as that can be done without reading them. It builds a missing index.

        Returns:
            The number of elements, `fl.INFINITE` or `fl.UNKNOWN`.

        >>> fl.Dataset.range(10).batch(4).cardinality()
        3
        >>> fl.Dataset.range(10).filter(bool).cardinality() == fl.UNKNOWN
        True
        """
        return length_of(optimize(refreshed(self._plan)))

    def explain(self) -> str:
        """Describes the pipeline as it will run, without reading any data.

        Returns:
            Text with a line for each stage, and notes on its randomness, its checkpoints and its speed.

        >>> print(fl.Dataset.range(8).batch(4).explain())  # doctest: +ELLIPSIS
        elements  access     stage
               8  any order  range(start=0, stop=8, step=1)
               2  any order  batch(batch_size=4, drop_remainder=False)
        ...
        """
        from feedline._explain import explain

        return explain(self._plan)

    def __len__(self) -> int:
        """Counts the elements without reading them.

        Returns:
            What `cardinality` returns.

        Raises:
            TypeError: The count is unknown or infinite.

        >>> len(fl.Dataset.range(10).batch(4))
        3
        """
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
        # A source keeps its own methods. A user's subclass may be local, or have state that is not in the plan.
        kind = next(kind for kind in type(self).__mro__ if kind.__module__.partition(".")[0] == "feedline")
        return (_unpickled, (dumps(self._plan), self._epoch, kind))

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
    """`Dataset.group_by_window`, in the form of `tf.data.experimental.group_by_window`.

    Args:
        key_func: A function that gives an element's key.
        reduce_func: A function of `(key, group)` that returns a dataset.
        window_size: How many elements fill a group.
        window_size_func: Instead of `window_size`, a function that gives that number for a key.

    Returns:
        A function to pass to `Dataset.apply`.

    >>> in_pairs = fl.group_by_window(lambda x: x % 2, lambda key, group: group.batch(2), 2)
    >>> [batch.tolist() for batch in fl.Dataset.range(4).apply(in_pairs)]
    [[0, 2], [1, 3]]
    """
    return lambda dataset: dataset.group_by_window(key_func, reduce_func, window_size, window_size_func)


def _dataset(plan: Node, epoch: int | None = None, kind: type[Dataset[Any]] = Dataset) -> Dataset[Any]:
    dataset = object.__new__(kind)
    dataset._plan, dataset._epoch = plan, epoch
    return dataset


def _unpickled(plan: bytes, epoch: int | None, kind: type[Dataset[Any]]) -> Dataset[Any]:
    return _dataset(pickle.loads(plan), epoch, kind)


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
