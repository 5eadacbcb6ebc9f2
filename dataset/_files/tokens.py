"""`TokenDataset`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast, overload

from feedline._files.base import E_co, FileDataset, FileOptions, ReadKeywords, expand_options
from feedline._sources.files import Files, Reading
from feedline._sources.indexed_files import IndexedFiles
from feedline.formats.records.random_access import Catalog
from feedline.formats.tokens import TokenFormat, TokenFraming
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.stream import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray


class TokenDataset(FileDataset[E_co]):
    """Arrays of token ids, from flat `.bin` files, 1-D `.npy` files, or Megatron's `.bin` with its `.idx`.

    The dataset is indexable. The files must be uncompressed, and all are checked before the first element is given.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        length: The number of tokens in each element. These windows never lie across two files, and a file's short
            tail is left out. Without it, the elements are the sequences that Megatron's `.idx` marks.
        dtype: The tokens' integer type, such as `np.uint16`. Only flat files need it.
        stride: How far each window starts after the one before; `length` by default.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong. While reading: a file is compressed, needs `length` or `dtype`, or
            declares another dtype.
        DataLossError: While reading: a file's size does not fit its dtype, its header or its `.idx`.

    >>> np.arange(8, dtype=np.uint16).tofile("train.bin")
    >>> [window.tolist() for window in fl.TokenDataset("train.bin", 4, dtype=np.uint16, stride=3)]
    [[0, 1, 2, 3], [3, 4, 5, 6]]
    """

    @overload
    def __init__(
        self: TokenDataset[NDArray[Any]],
        filenames: Any,
        length: int | None = None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TokenDataset[tuple[str, NDArray[Any]]],
        filenames: Any,
        length: int | None = None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        with_keys: Literal[True],
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TokenDataset[Any],
        filenames: Any,
        length: int | None = None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        with_keys: bool,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @expand_options
    def __init__(
        self,
        filenames: Any,
        length: int | None = None,
        *,
        dtype: Any = None,
        stride: int | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        tokens = TokenFormat(length, dtype, stride, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, tokens, options)
        files = cast(Files, self._plan)
        self._plan = TokenFiles(files.input, files.reading, files.parallel_reads, Catalog(TokenFraming(tokens), None))


@node
class TokenFiles(IndexedFiles):
    def spec(self) -> Any:
        probed, tokens = super().spec(), cast(TokenFormat, self.reading.format)
        dtype = (probed[1] if self.reading.with_keys else probed).dtype
        return self.reading.element_spec(TensorSpec((tokens.length,), dtype))

    def overlapped(self, context: Context, open_records: Callable[[Context, Reading], Stream]) -> Stream:
        # Every way of reading in order starts here. Counting checks each file, so that none fails hours into a run.
        self.cardinality()
        return super().overlapped(context, open_records)
