"""The error for a row of a text table that cannot be read."""

from feedline.formats.errors import DataLossError, InvalidArgumentError


class BadRowError(DataLossError, InvalidArgumentError):
    """Either the row is damaged or the reader's arguments are wrong, and only the user can tell which."""
