"""What the four kinds of iterator have in common."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from feedline.formats.errors import CheckpointError, FailedPreconditionError, OutOfRangeError
from feedline.formats.storage.files import path_text
from feedline.iterators.checkpoints.merging import own_state, rank_states
from feedline.iterators.checkpoints.state import PathArgument, State, read_state, seal, unseal, write_state
from feedline.iterators.handles import register_handle
from feedline.iterators.plans.kinds import is_elastic
from feedline.iterators.plans.placeholders import Feeds, Placeholder
from feedline.iterators.plans.specs import Described, spec_from
from feedline.iterators.run import Run
from feedline.iterators.runtime.interrupts import Registry

T_co = TypeVar("T_co", covariant=True)


class Optional(Generic[T_co]):
    """An element, or nothing at the end of the data."""

    def __init__(self, *value: T_co) -> None:
        self._value = value

    def has_value(self) -> bool:
        """Says whether there is an element.

        Returns:
            False at the end of the data.
        """
        return bool(self._value)

    def get_value(self) -> T_co:
        """Unwraps the element.

        Returns:
            The element.

        Raises:
            OutOfRangeError: The data has ended.
        """
        if not self._value:
            raise OutOfRangeError("There is no value: the data has ended. Check has_value() first.")
        return self._value[0]


class Iterator(Described, Generic[T_co]):
    """A place in a dataset, which can be saved and restored. Get one with `iter(ds)`.

    Several threads may share one. Use it in a `with` block, or call `close`, to stop its workers early.

    >>> ds = fl.Dataset.range(5)
    >>> it = iter(ds)
    >>> int(next(it))
    0
    >>> resumed = iter(ds)
    >>> resumed.load_state_dict(it.state_dict())
    >>> int(next(resumed))
    1
    """

    _kind: str

    def __init__(self, run: Run | None = None) -> None:
        self._lock = threading.RLock()
        _iterators.add(self)
        self._run = run
        self._ready: list[T_co] = []

    @staticmethod
    def from_structure(output_types: Any, output_shapes: Any = None) -> Any:
        """Makes an iterator that can be pointed at any dataset of one structure, as in TensorFlow 1.

        Args:
            output_types: A dataset's `element_spec`, or the elements' dtypes in the elements' structure.
            output_shapes: With dtypes, the elements' shapes.

        Returns:
            An iterator with a `make_initializer(dataset)` method.

        >>> it = fl.Iterator.from_structure(np.int64, ())
        >>> it.make_initializer(fl.Dataset.range(5, 9))()
        >>> int(it.get_next())
        5
        """
        from feedline.iterators.initializable import ReinitializableIterator

        return ReinitializableIterator(spec_from(output_types, output_shapes))

    @staticmethod
    def from_string_handle(string_handle: Placeholder, output_types: Any = None, output_shapes: Any = None) -> Any:
        """Makes an iterator that advances whichever other iterator it is fed, as in TensorFlow 1.

        Args:
            string_handle: A `fl.placeholder(str)`, which `get_next` is then fed.
            output_types: If given, the dtypes or `element_spec` that every fed iterator must have.
            output_shapes: With dtypes, the elements' shapes.

        Returns:
            An iterator whose `get_next` takes a handle for that placeholder, and advances the iterator that it names.

        >>> handle, it = fl.placeholder(str), iter(fl.Dataset.from_sequence("ab"))
        >>> fl.Iterator.from_string_handle(handle).get_next({handle: it.string_handle()})
        'a'
        """
        from feedline.iterators.feedable import FeedableIterator

        return FeedableIterator(string_handle, None if output_types is None else spec_from(output_types, output_shapes))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        with self._lock:
            return (self._ready or self._refill()).pop()

    def get_next(self, feed_dict: Feeds | None = None) -> T_co:
        """TensorFlow's form of `next(it)`.

        Args:
            feed_dict: For an iterator from `from_string_handle`, the value of its placeholder.

        Returns:
            The next element.

        Raises:
            OutOfRangeError: The data has ended.
            FailedPreconditionError: The iterator is closed, or is not initialized yet.
        """
        try:
            return next(self._fed(feed_dict))
        except StopIteration:
            raise OutOfRangeError("End of the data. Call next_epoch(), or initialize again, to start over.") from None

    def get_next_as_optional(self, feed_dict: Feeds | None = None) -> Optional[T_co]:
        """Like `get_next`, without an error at the end of the data.

        Args:
            feed_dict: As for `get_next`.

        Returns:
            An object with `has_value()` and `get_value()`.
        """
        try:
            return Optional(next(self._fed(feed_dict)))
        except StopIteration:
            return Optional()

    @property
    def element_spec(self) -> Any:
        """The shape and dtype of an element, as for `Dataset.element_spec`."""
        return self._running().program.optimized.spec()

    @property
    def epoch(self) -> int:
        """The number of the current epoch, which decides its random order."""
        return 0 if self._run is None else self._run.epoch

    @property
    def elastic(self) -> bool:
        """Whether this iterator's state alone can restore any rank of any number of ranks."""
        return is_elastic(self._running().program.plan)

    def next_epoch(self) -> None:
        """Starts the next epoch from its beginning, with a new shuffle order and new random draws."""
        with self._lock:
            run = self._running()
            self._adopt(Run(run.program, run.epoch + 1))

    def string_handle(self, name: str | None = None) -> str:
        """Names this iterator, so that an iterator from `from_string_handle` can advance it.

        Args:
            name: A name of your choice. Give one if checkpoints must find this iterator in another process.

        Returns:
            The handle to feed.
        """
        return register_handle(self, name)

    def stats(self) -> list[dict[str, Any]]:
        """Reports what each stage has done since the iterator was made or last restored.

        Returns:
            A dict for each stage, with its name as `stage`, the `elements` it has given, the `seconds` of its own
            work over all its workers, the seconds that the next stage `waited` for those workers, and the elements it
            has `dropped`. `pack(split=False)` also has `cut` and `dropped_tokens`, and `mix` has `members`.

        >>> it = iter(fl.Dataset.range(10).batch(5))
        >>> len(list(it)), [(row["stage"], row["elements"]) for row in it.stats()]
        (2, [('range', 10), ('batch', 2)])
        """
        meters = {} if self._run is None else self._run.program.meters
        return [row for stage, meter in meters.items() for row in meter.rows(stage.name)]

    def state_dict(self) -> State:
        """Notes the place after the last element delivered.

        It does no I/O and never waits for a read, so it can be called at every step, from another thread or from a
        signal handler.

        Returns:
            A small dict of plain JSON, for `load_state_dict`.
        """
        # Without the lock, so that another thread can save while `next` waits on a stuck input.
        return seal(self._kind, self._fields())

    def load_state_dict(self, state: State) -> None:
        """Goes to a saved place, in the saved epoch.

        Args:
            state: What `state_dict` or `fl.merge_states` returned, for the same pipeline, in any process.

        Raises:
            CheckpointError: The state is damaged, or belongs to another pipeline or other files. The iterator is then
                as it was.
        """
        with self._lock:
            self._prepare_restore(state)()

    def save(self, path: PathArgument) -> None:
        """Writes `state_dict()` to a file. A crash at any moment leaves either the old file or the new one.

        Args:
            path: The file's path or URL.

        Raises:
            OSError: The file cannot be written.
        """
        write_state(path, self.state_dict())

    def restore(self, path: PathArgument) -> None:
        """Goes to the place that `save` wrote.

        Args:
            path: The file's path or URL.

        Raises:
            CheckpointError: As for `load_state_dict`.
        """
        state = read_state(path)
        try:
            self.load_state_dict(state)
        except CheckpointError as error:
            raise CheckpointError(f"{path_text(path)}: {error}") from error.__cause__

    def close(self) -> None:
        """Stops the workers and closes the files. `state_dict` still works."""
        run = self._run
        if run is None:
            return
        run.interrupt()
        # A thread that is inside `next` tidies up as it leaves.
        if self._lock.acquire(timeout=0.1):
            try:
                run.close()
            finally:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("An iterator cannot be pickled or copied. Send its dataset and its state_dict() instead.")

    def _refill(self) -> list[T_co]:
        self._ready = self._running().refill()
        if not self._ready:
            raise StopIteration
        return self._ready

    def _running(self) -> Run:
        if self._run is None:
            raise FailedPreconditionError("The iterator is not initialized. Call its initializer first.")
        return self._run

    def _adopt(self, run: Run | None) -> None:
        previous, self._run, self._ready = self._run, run, []
        if previous is not None:
            previous.close()

    def _fed(self, feed_dict: Feeds | None) -> Iterator[T_co]:
        """The iterator that `get_next(feed_dict)` advances."""
        return self

    def _prepare_restore(self, state: State, ranks: Sequence[State] = ()) -> Callable[[], None]:
        """Does all of a restore that can fail, and returns the step that makes it take effect."""
        plan = None if self._run is None else self._run.program.plan
        return self._prepare(unseal(self._kind, own_state(state, plan)) | {"ranks": ranks or rank_states(state)})

    def _fields(self) -> State:
        raise NotImplementedError

    def _prepare(self, fields: State) -> Callable[[], None]:
        raise NotImplementedError


_iterators: Registry[Iterator[Any]] = Registry()


def _unlock_after_fork() -> None:
    """The thread that was reading is not there in the child."""
    for iterator in _iterators:
        iterator._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
