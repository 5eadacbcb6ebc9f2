"""The path by which pickles, caches and their keys name `Sparse`."""

from feedline.formats.columns.sparse import Sparse

__all__ = ["Sparse"]
