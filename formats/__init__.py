"""Internal: bytes to columns and back. Imports nothing else of Feedline's."""

# cloudpickle sends a class by value unless the module that it names has been imported.
from feedline.formats import ragged, sparse

__all__ = ["ragged", "sparse"]
