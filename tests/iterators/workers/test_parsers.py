"""Decompressing ahead changes nothing but speed, and leaves nothing running."""

import gzip
import threading
from itertools import islice

import pyarrow as pa
import pytest

import feedline as fl
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.workers import parsers


@pytest.fixture(autouse=True)
def always_ahead(monkeypatch):
    monkeypatch.setattr(parsers, "_SHORTEST_PIECE_SECONDS", -1)
    monkeypatch.setattr(parsers, "_LEAST_SHARE", -1)


def ahead(pieces):
    return parsers.ThreadedParsers(Scope()).ahead(pieces)


def test_pieces_come_in_order_and_then_the_error():
    def pieces():
        yield from ((number, threading.current_thread()) for number in range(50))
        raise KeyError("the last")

    given = ahead(pieces())
    numbers, threads = zip(*islice(given, 50), strict=True)
    assert numbers == tuple(range(50)) and threads[-1] is not threading.current_thread()
    with pytest.raises(KeyError, match="the last"):
        next(given)
    threads[-1].join(10)
    assert not threads[-1].is_alive()


def test_few_pieces_are_made_ahead():
    made = []
    given = ahead(made.append(number) or number for number in range(1000))
    for taken in range(1, 20):
        next(given)
        assert len(made) <= taken + parsers._AHEAD
    given.close()


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
def test_a_cut_file_gives_the_same_lines_and_the_same_error(tmp_path, compress):
    whole = compress("".join(f"{number:099}\n" for number in range(50_000)).encode())
    (tmp_path / "lines").write_bytes(whole[:-2000])

    def outcome(ds):
        lines = []
        with pytest.raises(fl.DataLossError) as caught:
            lines.extend(ds)
        return lines, str(caught.value)

    source = fl.TextLineDataset(tmp_path / "lines")
    assert outcome(source.prefetch()) == outcome(source) and len(outcome(source)[0]) > 40_000
