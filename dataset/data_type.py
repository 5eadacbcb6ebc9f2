"""PaddlePaddle's input types, which tell a `DataFeeder` what each field of a sample holds.

`seq_type` is 0 for one item, 1 for a list of items, and 2 for a list of such lists.

>>> fl.data_type.integer_value_sequence(10)
InputType(dim=10, seq_type=1, type=3)
"""

from __future__ import annotations

from dataclasses import dataclass

from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError

__all__ = [
    "DataType",
    "InputType",
    "SequenceType",
    "dense_array",
    "dense_vector",
    "dense_vector_sequence",
    "dense_vector_sub_sequence",
    "integer_value",
    "integer_value_sequence",
    "integer_value_sub_sequence",
    "sparse_binary_vector",
    "sparse_binary_vector_sequence",
    "sparse_binary_vector_sub_sequence",
    "sparse_float_vector",
    "sparse_float_vector_sequence",
    "sparse_float_vector_sub_sequence",
    "sparse_non_value_slot",
    "sparse_value_slot",
]


class DataType:
    """The values of `InputType.type`."""

    Dense, SparseNonValue, SparseValue, Index = 0, 1, 2, 3


class SequenceType:
    """The values of `InputType.seq_type`."""

    NO_SEQUENCE, SEQUENCE, SUB_SEQUENCE = 0, 1, 2


@dataclass(init=False, unsafe_hash=True)
class InputType:
    """The type of one field of a sample. The functions of this module make one.

    Args:
        dim: An item's width or, for integers, the number of possible values.
        seq_type: A value of `SequenceType`: how many levels of lists hold the items.
        tp: A value of `DataType`.
    """

    dim: int
    seq_type: int
    type: int

    def __init__(self, dim: int, seq_type: int, tp: int) -> None:
        self.dim, self.seq_type, self.type = integer("dim", dim, 1), integer("seq_type", seq_type), integer("tp", tp)
        if self.seq_type not in range(3):
            raise InvalidArgumentError(f"seq_type must be 0 (none), 1 (sequence) or 2 (sub-sequences), not {seq_type}")
        if self.type not in range(4):
            raise InvalidArgumentError(f"tp must be 0 (dense), 1 or 2 (sparse binary, float) or 3 (integer), not {tp}")


def dense_vector(dim: int, seq_type: int = 0) -> InputType:
    """A field of `dim` floats. A batch is a float32 array of shape `(n, dim)`.

    Args:
        dim: The number of floats.
        seq_type: 0 if a sample has one item, 1 for a list of items, and 2 for a list of lists.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return InputType(dim, seq_type, DataType.Dense)


def dense_array(dim: int, seq_type: int = 0) -> InputType:
    """A field of floats with 1 to 3 axes, such as an image. A batch is a float32 array, and is not flattened.

    Args:
        dim: The number of floats. It is checked only if there is one axis.
        seq_type: 0 if a sample has one item, 1 for a list of items, and 2 for a list of lists.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return InputType(dim, seq_type, DataType.Dense)


def sparse_binary_vector(dim: int, seq_type: int = 0) -> InputType:
    """A field that lists the indices of the ones in a vector. A batch is a `fl.Sparse`.

    Args:
        dim: The vector's width.
        seq_type: 0 if a sample has one item, 1 for a list of items, and 2 for a list of lists.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return InputType(dim, seq_type, DataType.SparseNonValue)


def sparse_float_vector(dim: int, seq_type: int = 0) -> InputType:
    """A field that lists a vector's `(index, value)` pairs. A batch is a `fl.Sparse`.

    Args:
        dim: The vector's width.
        seq_type: 0 if a sample has one item, 1 for a list of items, and 2 for a list of lists.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return InputType(dim, seq_type, DataType.SparseValue)


def integer_value(value_range: int, seq_type: int = 0) -> InputType:
    """A field of one integer, such as a label. A batch is an int64 array.

    Args:
        value_range: The number of possible values, from 0 on.
        seq_type: 0 if a sample has one item, 1 for a list of items, and 2 for a list of lists.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return InputType(value_range, seq_type, DataType.Index)


sparse_non_value_slot = sparse_binary_vector
sparse_value_slot = sparse_float_vector


def dense_vector_sequence(dim: int) -> InputType:
    """A field that is a list of `dense_vector` items. A batch is a `fl.Ragged`.

    Args:
        dim: The number of floats.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return dense_vector(dim, SequenceType.SEQUENCE)


def dense_vector_sub_sequence(dim: int) -> InputType:
    """A field that is a list of lists of `dense_vector` items. A batch is a nested `fl.Ragged`.

    Args:
        dim: The number of floats.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return dense_vector(dim, SequenceType.SUB_SEQUENCE)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    """A field that is a list of `sparse_binary_vector` items. A batch is a `fl.Ragged`.

    Args:
        dim: The vector's width.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return sparse_binary_vector(dim, SequenceType.SEQUENCE)


def sparse_binary_vector_sub_sequence(dim: int) -> InputType:
    """A field that is a list of lists of `sparse_binary_vector` items. A batch is a nested `fl.Ragged`.

    Args:
        dim: The vector's width.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return sparse_binary_vector(dim, SequenceType.SUB_SEQUENCE)


def sparse_float_vector_sequence(dim: int) -> InputType:
    """A field that is a list of `sparse_float_vector` items. A batch is a `fl.Ragged`.

    Args:
        dim: The vector's width.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return sparse_float_vector(dim, SequenceType.SEQUENCE)


def sparse_float_vector_sub_sequence(dim: int) -> InputType:
    """A field that is a list of lists of `sparse_float_vector` items. A batch is a nested `fl.Ragged`.

    Args:
        dim: The vector's width.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return sparse_float_vector(dim, SequenceType.SUB_SEQUENCE)


def integer_value_sequence(value_range: int) -> InputType:
    """A field that is a list of `integer_value` items. A batch is a `fl.Ragged`.

    Args:
        value_range: The number of possible values, from 0 on.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return integer_value(value_range, SequenceType.SEQUENCE)


def integer_value_sub_sequence(value_range: int) -> InputType:
    """A field that is a list of lists of `integer_value` items. A batch is a nested `fl.Ragged`.

    Args:
        value_range: The number of possible values, from 0 on.

    Returns:
        The type to give `fl.DataFeeder`.
    """
    return integer_value(value_range, SequenceType.SUB_SEQUENCE)
