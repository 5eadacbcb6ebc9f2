"""The path by which pickles, caches and their keys name `Ragged`."""

from feedline.formats.columns.ragged import Ragged

__all__ = ["Ragged"]
