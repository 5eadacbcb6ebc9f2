"""What every file source shares: its keywords, and the plan that reads its files."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_type_hints,
)

from feedline._dataset import Dataset
from feedline._sources.file_order import make_shuffle_files
from feedline._sources.files import Files, Reading
from feedline._sources.indexed_files import IndexedFiles
from feedline._sources.paths import make_paths
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.records.format import DEFAULT_MAX_RECORD_BYTES, RecordFormat
from feedline.formats.records.framing import Framing
from feedline.formats.records.random_access import Catalog
from feedline.formats.storage.files import path_text
from feedline.iterators.plans.parallelism import parallelism
from feedline.iterators.plans.placeholders import build_or_defer, fed_separately
from feedline.iterators.plans.specs import TensorSpec

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)

# A source's element. Its overloads say what that is without `with_keys`, with it, and where only the run can tell.
if TYPE_CHECKING:
    import typing_extensions

    # The default lets an annotation or a subclass name a source without an element type.
    E_co = typing_extensions.TypeVar("E_co", covariant=True, default=Any)
else:
    E_co = TypeVar("E_co", covariant=True)


class ReadKeywords(TypedDict, total=False):
    """The shared keywords that leave the elements' type alone. The last two are tf.data's, and change nothing."""

    num_parallel_reads: int | None
    on_corrupt: Literal["error", "skip"]
    max_record_bytes: int
    buffer_size: int | None
    name: str | None


class IndexKeywords(ReadKeywords, total=False):
    index: bool
    index_dir: Any


class FileOptions(ReadKeywords, total=False):
    """The keywords of every file source."""

    with_keys: bool


class IndexOptions(FileOptions, IndexKeywords, total=False):
    """The keywords of a source whose files can be indexed."""


_DEFAULTS: IndexOptions = {
    "with_keys": False,
    "num_parallel_reads": None,
    "on_corrupt": "error",
    "max_record_bytes": DEFAULT_MAX_RECORD_BYTES,
    "index": False,
    "index_dir": None,
    "buffer_size": None,
    "name": None,
}


def expand_options(init: Callable[P, None]) -> Callable[P, None]:
    """Makes `**options: Unpack[...]` act as if written out: with defaults, in `help()`, and refusing other keywords."""
    types = get_type_hints(get_args(get_type_hints(init)["options"])[0])
    defaults: dict[str, Any] = {name: default for name, default in _DEFAULTS.items() if name in types}
    written = inspect.signature(init)
    *own, _ = written.parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=types[name])
        for name, default in defaults.items()
    ]
    signature = written.replace(parameters=own + shared)

    @wraps(init)
    def expanded(*args: Any, **keywords: Any) -> None:
        if unknown := [name for name in keywords if name not in signature.parameters]:
            raise TypeError(f"{type(args[0]).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        init(*args, **(defaults | keywords))

    vars(expanded)["__signature__"] = signature
    return expanded


class FileDataset(Dataset[T_co]):
    """The base of the file sources.

    `class MyDataset(FileDataset[bytes], format=MyFormat)` is a whole source. One with arguments of its own
    has an `__init__` that builds its format and calls `_read_files`.
    """

    _format_class: ClassVar[Callable[..., RecordFormat]]

    def __init_subclass__(cls, format: type[RecordFormat] | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if format is not None:
            cls._format_class, cls.__doc__ = format, cls.__doc__ or format.__doc__

    @expand_options
    def __init__(self, filenames: Any, *, compression_type: str | None = None, **options: Unpack[FileOptions]) -> None:
        limit = options["max_record_bytes"]
        record_format = type(self)._format_class(compression_type=compression_type, max_record_bytes=limit)
        self._read_files(filenames, record_format, options)

    def shuffle_files(self, seed: int | None = None) -> Dataset[T_co]:
        r"""Reads the files in a new order in each pass and epoch. Every file source has this method.

        Records keep their order within a file, so follow it with `shuffle(buffer_size)`. Parquet's row groups are
        shuffled too.

        Args:
            seed: Decides the orders. Without one, each iterator draws its own.

        Returns:
            A dataset of the same records, which is not indexable.

        >>> from pathlib import Path
        >>> for name in "abc":
        ...     _ = Path(f"{name}.txt").write_text(f"{name}1\n{name}2")
        >>> list(fl.TextLineDataset("[abc].txt").shuffle_files(seed=0))
        ['b1', 'b2', 'a1', 'a2', 'c1', 'c2']
        """
        return self._then("shuffle_files", make_shuffle_files, seed)

    def _read_files(
        self,
        filenames: Any,
        record_format: RecordFormat,
        options: FileOptions,
        *,
        record_spec: Any = None,
        catalog: Catalog | None = None,
    ) -> None:
        """Sets the plan. `record_spec` is for records that `record_type` cannot describe. `catalog` gives indexing."""
        on_corrupt = options["on_corrupt"]
        if on_corrupt not in ("error", "skip"):
            raise InvalidArgumentError(f'on_corrupt must be "error" or "skip", not {on_corrupt!r}')
        if isinstance(filenames, Dataset):
            paths, self._epoch = filenames._plan, filenames._epoch
        else:
            paths = build_or_defer("list_files", make_paths, (), fed_separately(filenames), spec=TensorSpec((), str))
        if record_format.record_type is not None:
            record_spec = TensorSpec((), record_format.record_type)
        # Checkpoints hold this name, so a user's subclass does not change it.
        call = next(kind.__name__ for kind in type(self).__mro__ if FileDataset in kind.__bases__)
        reading = Reading(call, record_format, record_spec, bool(options["with_keys"]), on_corrupt, "index" in options)
        reads = parallelism(options["num_parallel_reads"], name="num_parallel_reads").calls
        self._plan = Files(paths, reading, reads) if catalog is None else IndexedFiles(paths, reading, reads, catalog)


def catalog_if_indexed(framing: Framing, options: IndexOptions) -> Catalog | None:
    if not options["index"]:
        return None
    if getattr(framing.format, "compression_type", None):
        raise InvalidArgumentError(
            "index=True needs uncompressed files. Decompress them, or leave it out and shuffle with a buffer_size."
        )
    return Catalog(framing, None if options["index_dir"] is None else path_text(options["index_dir"]))
