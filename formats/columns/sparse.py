"""A matrix in compressed sparse rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.arguments import integer, require
from feedline.formats.columns.ragged import Ragged
from feedline.formats.errors import InvalidArgumentError


class Sparse:
    """A sparse matrix in SciPy's CSR layout, as `fl.DataFeeder` gives for sparse vectors.

    Args:
        data: The entries of all rows. Those at the same place add up.
        indices: The column of each entry. They keep the order that they were given in.
        indptr: Where each row's entries start, and last where the last row's end.
        width: The number of columns.

    >>> fl.Sparse([0.5, 2.0], [2, 0], [0, 1, 2], width=3).to_dense().tolist()
    [[0.0, 0.0, 0.5], [2.0, 0.0, 0.0]]
    """

    # Stored pickles, and the keys of caches, hold this path.
    __module__ = "feedline.formats.sparse"
    __slots__ = ("data", "indices", "indptr", "shape")

    def __init__(self, data: Any, indices: Any, indptr: Any, width: int) -> None:
        data, indices, width = np.asarray(data), np.asarray(indices), integer("width", width, 0)
        if data.ndim != 1 or data.shape != indices.shape:
            raise InvalidArgumentError(f"data and indices must be 1-D and alike, not {data.shape} and {indices.shape}")
        if len(indices) and (indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= width):
            raise InvalidArgumentError(f"indices must be integers from 0 to {width - 1}")
        rows = Ragged(indices.astype(np.int64, copy=False), indptr)
        self.data: NDArray[Any] = data[indptr[0] : indptr[-1]]
        self.indices: NDArray[np.int64] = rows.values
        self.indptr = rows.offsets
        self.shape = (len(rows), width)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the entries."""
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        """The size of the three arrays together."""
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """A dense row for an integer; a `Sparse` for a slice, an array of row numbers or a mask."""
        if not isinstance(index, slice) and not np.ndim(index):
            return self[[index]].to_dense()[0]
        data, indices = (Ragged._of(values, self.indptr)[index] for values in (self.data, self.indices))
        return Sparse(data.values, indices.values, indices.offsets, self.shape[1])

    def __eq__(self, other: object) -> bool:
        """Whether both store the same entries in the same order."""
        return isinstance(other, Sparse) and all(
            np.array_equal(getattr(self, part), getattr(other, part)) for part in self.__slots__
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.to_dense().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"Sparse(shape={self.shape}, entries={len(self.data)}, dtype={self.dtype})"

    def copy(self) -> Sparse:
        """The same entries in arrays of their own."""
        return Sparse(self.data.copy(), self.indices.copy(), self.indptr, self.shape[1])

    def tolist(self) -> list[Any]:
        """The dense rows, as nested lists."""
        return list(self.to_dense().tolist())

    def to_dense(self) -> NDArray[Any]:
        """A 2-D array, with 0 where there is no entry. Entries at the same place are added up."""
        dense = np.zeros(self.shape, self.dtype)
        np.add.at(dense, (np.repeat(np.arange(len(self)), np.diff(self.indptr)), self.indices), self.data)
        return dense

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.csr_matrix`. It needs the extra `scipy`."""
        matrix = require("scipy.sparse", "scipy").csr_matrix
        return matrix((self.data, self.indices, self.indptr), self.shape, copy=True)
