"""Reads a whole file through a `RecordFormat`, and checks what every format promises."""

import json
from typing import Any, NamedTuple
from unittest import mock

from feedline.formats.errors import DataLossError
from feedline.formats.storage import byte_streams as streams


class Reading(NamedTuple):
    records: list[Any]
    places: list[Any]
    damage: list[tuple[int, str]]  # how many records came before it, and its message


def read(record_format, path, place=None) -> Reading:
    reading = Reading([], [], [])

    def note(error):
        assert isinstance(error, DataLossError)
        reading.damage.append((len(reading.records), str(error)))

    for block, place_after in record_format.read(str(path), place, note):
        assert len(block)
        reading.records.extend(block.elements())
        for row in range(len(block)):
            reading.places.append(json.loads(json.dumps(place_after(row))))
            origin = f"{path}, {record_format.unit} {place_after(row)[0]}"
            assert block.origin(row) == origin
    return reading


def read_every_way(record_format, path) -> Reading:
    """The reading, once it has proved the same at several read sizes and when resumed from every place."""
    whole = read(record_format, path)
    for size in 1, 2, 7, 64:
        with mock.patch.multiple(streams, FIRST_READ_BYTES=size, BLOCK_BYTES=size):
            assert read(record_format, path) == whole
    for done, place in enumerate(whole.places, 1):
        later_damage = [(before - done, message) for before, message in whole.damage if before >= done]
        assert read(record_format, path, place) == (whole.records[done:], whole.places[done:], later_damage)
    return whole
