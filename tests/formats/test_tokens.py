"""`TokenDataset`."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from megatron_writer import write_megatron
from remote_servers import WebServer, serving

import feedline as fl

SEQUENCES = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lists(ds):
    """In order, which must agree with reading by position."""
    found = [element.tolist() for element in ds]
    assert [ds[number].tolist() for number in range(len(ds))] == found
    assert sorted(element.tolist() for element in ds.shuffle(seed=0)) == sorted(found)
    return found


@pytest.mark.parametrize("stride", [None, 1, 3, 6, 10**30])
@pytest.mark.parametrize("kind", ["flat", "npy", "npy without a header", "big-endian", "megatron"])
def test_windows_lie_within_one_file(kind, stride):
    files, dtype = [range(11), range(0), range(20, 23), range(30, 34), range(40, 50)], None
    for number, tokens in enumerate(files):
        if kind == "megatron":
            write_megatron(f"{number}", [tokens[:2], tokens[2:]])
        elif kind in ("npy", "big-endian"):
            np.save(f"{number}", np.array(tokens, "<u2" if kind == "npy" else ">u2"))
        else:
            np.array(tokens, dtype := np.uint16).tofile(f"{number}.{'bin' if kind == 'flat' else 'npy'}")
    ds = fl.TokenDataset(".", 4, dtype=dtype, stride=stride)
    assert lists(ds) == [list(tokens[at : at + 4]) for tokens in files for at in range(0, len(tokens) - 3, stride or 4)]
    assert ds.element_spec == fl.TensorSpec((4,), np.uint16)
    fl.testing.assert_resumable(ds, max_elements=4)


@pytest.mark.parametrize("held", [0, 100])
@pytest.mark.parametrize(("dtype", "modes"), [("u1", False), ("i4", True), ("i8", False), ("u2", False)])
def test_megatrons_sequences(dtype, modes, held, monkeypatch):
    monkeypatch.setattr("feedline.formats.records.random_access._OFFSETS_HELD", held)
    monkeypatch.setattr("feedline.formats.megatron._ENTRIES_AT_ONCE", 3)
    for name, sequences in {"a": SEQUENCES, "b": [], "c": [[]], "d": SEQUENCES[::-1]}.items():
        write_megatron(name, sequences, dtype, modes=modes)
    ds = fl.TokenDataset("*")
    assert lists(pickle.loads(pickle.dumps(ds))) == [*SEQUENCES, [], *SEQUENCES[::-1]]
    assert ds.element_spec == fl.TensorSpec((None,), dtype)
    fl.testing.assert_resumable(ds.shuffle(seed=1).pack(4), max_elements=4)


def test_each_file_keeps_its_dtype_and_the_usual_keywords_work():
    np.save("a", np.uint16([1, 2, 3, 4]))
    np.save("b", np.int32([70_000, 5]))
    ds = fl.TokenDataset("*.npy", 2, with_keys=True, num_parallel_reads=2)
    expected = [("a.npy:1", [1, 2], "u2"), ("b.npy:1", [70_000, 5], "i4"), ("a.npy:2", [3, 4], "u2")]
    for reading in ds, ds.shard(1, 0):
        assert [(key, tokens.tolist(), tokens.dtype) for key, tokens in reading] == expected


def test_files_on_a_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    write_megatron("m", SEQUENCES)
    np.save("n", np.arange(5))
    np.arange(5, dtype=np.uint16).tofile("f.bin")
    with serving(WebServer()) as server:
        server.files |= {path.name: path.read_bytes() for path in Path().iterdir()}
        assert lists(fl.TokenDataset(f"{server.url}/m.bin")) == SEQUENCES
        assert lists(fl.TokenDataset(f"{server.url}/n.npy", 3, stride=2)) == [[0, 1, 2], [2, 3, 4]]
        assert lists(fl.TokenDataset(f"{server.url}/f.bin", 2, dtype="uint16")) == [[0, 1], [2, 3]]


def spliced(at, new):
    return lambda data: data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("z.idx", lambda data: b"", "does not start with the header"),
        ("z.idx", spliced(0, b"TNTIDX\0\0"), "does not start with the header"),
        ("z.idx", spliced(9, b"\2"), "version 2"),
        ("z.idx", spliced(17, b"\x09"), "dtype code is 9"),
        ("z.idx", spliced(17, b"\x04"), "disagree at sequence 2"),
        ("z.idx", spliced(18, struct.pack("<Q", 2**63)), "sequences need"),
        ("z.idx", lambda data: data[:-1], "sequences need"),
        ("z.idx", spliced(38, struct.pack("<i", -1)), "disagree at sequence 2"),
        ("z.idx", spliced(66, struct.pack("<q", 2)), "disagree at sequence 3"),
        ("z.bin", lambda data: data[:-2], "describes 18 bytes of tokens, and the .bin has 16"),
        ("y.bin", lambda data: data[:-1], "7 bytes, which is not a whole number of uint16"),
        ("x.npy", lambda data: data[:-2], "4 tokens need"),
        ("x.npy", lambda data: data[:20], r"damaged \.npy header"),
        ("x.npy", spliced(10, b"(("), r"damaged \.npy header"),
    ],
)
def test_damage_in_any_file_is_an_error_before_the_first_element(name, damage, message):
    for flat in "a.bin", "y.bin":
        np.arange(4, dtype=np.uint16).tofile(flat)
    np.save("x", np.arange(4, dtype=np.uint16))
    write_megatron("z", SEQUENCES)
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    ds = fl.TokenDataset(".", 4, dtype=np.uint16)
    for reading in ds, ds.shuffle_files(seed=0):
        with pytest.raises(fl.DataLossError, match=rf"{name[0]}\.\w+ .*{message}"):
            next(iter(reading))
    it = iter(fl.TokenDataset(".", 4, dtype=np.uint16, on_corrupt="skip"))
    assert len(list(it)) == (3 if name[0] == "z" else 4)
    assert it.stats()[-1]["dropped"] == 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["f.bin", 2], {}, "Pass dtype"),
        (["f.bin"], {"dtype": "u2"}, "Pass a length"),
        (["f.bin", 0], {}, "length must be at least 1"),
        (["f.bin", 2], {"stride": 0}, "stride must be at least 1"),
        (["f.bin", 2], {"dtype": float}, "must be an integer type"),
        (["f.bin", 2], {"dtype": "tokens"}, "must be an integer type"),
        (["f.bin.gz", 2], {"dtype": "u2"}, "reads uncompressed"),
        (["m.bin"], {"stride": 2}, "needs a length"),
        (["m.bin", 2], {"dtype": "i4"}, "holds uint16 tokens, and dtype is int32"),
        (["m.idx"], {}, r"reads uncompressed \.bin"),
        (["table.npy", 2], {}, r"shape \(2, 2\)"),
        (["objects.npy", 2], {}, "holds object"),
    ],
)
def test_arguments_that_do_not_fit_the_files(arguments, options, message):
    for name in "f.bin", "f.bin.gz":
        Path(name).write_bytes(bytes(8))
    write_megatron("m", SEQUENCES)
    np.save("table", np.ones((2, 2), int))
    np.save("objects", np.array([None]))
    with pytest.raises(fl.InvalidArgumentError, match=message):
        next(iter(fl.TokenDataset(*arguments, **options)))


def test_a_file_that_shrinks_is_an_error_and_not_a_crash():
    np.zeros(1 << 21, np.uint16).tofile("a.bin")
    it = iter(fl.TokenDataset("a.bin", 1024, dtype=np.uint16))
    next(it)
    Path("a.bin").write_bytes(b"")
    with pytest.raises(fl.DataLossError, match=r"a\.bin has changed"):
        list(it)
