"""The advice in an error or a warning works when it is followed.

Each case has the advice, a call that is given it, and the calls that follow it, with what they must give.
"""

import gzip
import inspect
import io
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_servers import WebServer, serving
from shards import plain

import feedline as fl

D, Fixed, Var, Steps = fl.Dataset, fl.FixedLenFeature, fl.VarLenFeature, fl.FixedLenSequenceFeature
CASES = {}


def case(advice, wrong, *followed):
    """`followed` has pairs of a call and its result, or a call alone, which must give something."""
    assert advice not in CASES
    CASES[advice] = (wrong, followed)


def varied(advice, call, *changes, gives=None):
    """The advice names arguments of `call`. Each of `changes` is one way to follow it."""
    case(advice, call, *[(lambda change=change: call(**change), gives) for change in changes])


def file(data, name="data"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def csv(text, **fixed):
    return lambda **options: fl.CsvDataset(file(text), **fixed | options)


def lines(data, name="data", **fixed):
    return lambda **options: fl.TextLineDataset(file(data, name), **fixed | options)


def parsed(feature, value=None):
    return D.from_sequence([fl.encode_example({} if value is None else {"x": value})]).parse_example({"x": feature})


def tfrecords(compression=None, **options):
    return fl.TFRecordDataset(D.from_sequence([b"abc"]).write_tfrecords("t", compression_type=compression), **options)


def parquet():
    pq.write_table(pa.table({"x": [1]}), "a.parquet")
    return fl.ParquetDataset("a.parquet")


uneven, ten, shuffled = D.from_sequence([[1], [2, 3]]), D.range(10), D.range(10).shuffle(10)

# Tables and text

varied(
    "give it a default in record_defaults",
    csv("1,\n", record_defaults=[0, np.int64]),
    {"record_defaults": [0, 7]},
    gives=[(1, 7)],
)
varied(
    "such as np.float64 or str, in record_defaults",
    csv("1e60\n", record_defaults=[np.float32]),
    {"record_defaults": [np.float64]},
    {"record_defaults": [str]},
)
varied(
    'as in decimal="," or thousands=","',
    csv('"1,500"\n', record_defaults=[0.0], decimal=".", thousands="'"),
    {"decimal": ","},
    {"thousands": ","},
)
varied(
    "pass it as na_value if it marks a gap, or make the column str",
    csv("1\n?\n", record_defaults=[0]),
    {"na_value": "?"},
    {"record_defaults": [str]},
)
varied(
    "name the delimiter as field_delim", csv("a,b;c\nd,e;f\n"), {"field_delim": ";"}, gives=[{"a,b": "d,e", "c": "f"}]
)
varied(
    "looks like data; pass header=True",
    csv("1,2\n3,4\n"),
    {"header": True},
    {"column_names": ["a", "b"]},
    {"record_defaults": [0, 0]},
)
varied(
    'pass decimal="," for the first or decimal="." for the second',
    csv("a;b\n1,500;x\n2,250;y\n"),
    {"decimal": ","},
    {"decimal": "."},
    {"record_defaults": {"a": str}},
)
varied(
    "pass header=True or skip_header_lines",
    csv("a,b\n1,2\n", record_defaults=[0, 0]),
    {"header": True},
    {"skip_header_lines": 1},
    gives=[(1, 2)],
)
varied(
    "give one for each, or choose with select_cols",
    csv("a,b\n1,2\n", record_defaults=[0], header=True),
    {"record_defaults": [0, 0]},
    {"select_cols": [1]},
)
varied(
    "pass header=True with column_names, or choose with select_cols",
    csv("a,a\n1,2\n"),
    {"header": True, "column_names": ["a", "b"]},
    {"select_cols": [1]},
)
varied(
    "by name only with header=True or column_names",
    csv("a\nb\n", record_defaults=[""], select_cols=["a"]),
    {"header": True},
    {"column_names": ["a"]},
)
varied(
    "pass use_quote_delim=False",
    csv('"a,b\nc,d\n', record_defaults=["", ""]),
    {"use_quote_delim": False},
    gives=[('"a', "b"), ("c", "d")],
)
varied(
    "or a quote in it is never closed; raise that",
    csv("abcdefgh\n", record_defaults=[""], max_record_bytes=4),
    {"max_record_bytes": 99},
)
varied(
    'such as encoding="cp1252"',
    csv(b"caf\xe9\n", record_defaults=[""], encoding="utf-8"),
    {"encoding": "cp1252"},
    gives=[("café",)],
)
varied(
    "TextLineDataset gives bytes with encoding=None", lines(b"caf\xe9\n"), {"encoding": None}, {"encoding": "cp1252"}
)
varied(
    'pass encoding="utf-16-le"',
    lines("one\ntwo\n".encode("utf-16-le")),
    {"encoding": "utf-16-le"},
    gives=["one", "two"],
)
varied(
    "raise that if the file is sound",
    lines("abcdefgh\n", max_record_bytes=4),
    {"max_record_bytes": 8},
    gives=["abcdefgh"],
)
varied(
    'or pass on_corrupt="skip"',
    lambda **options: fl.JsonLinesDataset(file('{"a": }\n{"a": 1}\n'), **options),
    {"on_corrupt": "skip"},
    gives=[{"a": 1}],
)

# Records

varied(
    "is more than max_record_bytes=1; raise that",
    lambda max_record_bytes=1: fl.FixedLengthRecordDataset(file("ab"), 2, max_record_bytes=max_record_bytes),
    {"max_record_bytes": 2},
    gives=[b"ab"],
)
varied(
    'try compression_type="GZIP"',
    lambda compression_type="": tfrecords("GZIP", compression_type=compression_type),
    {"compression_type": "GZIP"},
    gives=[b"abc"],
)
case(
    "correct its name or give it a default_value",
    lambda: parsed(Fixed((), np.int64)),
    (lambda: parsed(Fixed((), np.int64, 7)), [{"x": 7}]),
    (lambda: parsed(Var(np.int64)), [{"x": []}]),
)
case(
    "give it dtype=np.float32",
    lambda: parsed(Fixed((), np.int64), 0.5),
    (lambda: parsed(Fixed((), dtype=np.float32), 0.5), [{"x": 0.5}]),
)
case(
    "give it dtype=bytes",
    lambda: parsed(Fixed((), str), b"\xff"),
    (lambda: parsed(Fixed((), dtype=bytes), b"\xff"), [{"x": b"\xff"}]),
)
case(
    "correct the shape, or use VarLenFeature",
    lambda: parsed(Fixed((), np.int64), [1, 2]),
    lambda: parsed(Fixed((2,), np.int64), [1, 2]),
    lambda: parsed(Var(np.int64), [1, 2]),
)
varied(
    "needs allow_missing=True",
    lambda **options: parsed(Steps((), np.int64, **options), [1]),
    {"allow_missing": True},
    gives=[{"x": [1]}],
)
varied(
    "correct its name or pass allow_missing=True",
    lambda **options: [fl.parse_single_sequence_example(b"", None, {"x": Steps((), np.int64, **options)})],
    {"allow_missing": True},
)
varied(
    "read text with encoding=None",
    lambda **options: lines("ab\n")(**options).decode_raw(np.uint8),
    {"encoding": None},
    gives=[[97, 98]],
)

# Random access

varied(
    "Open uncompressed files with index=True. Or give a buffer_size",
    lambda buffer_size=None, **options: tfrecords(**options).map(len).shuffle(buffer_size),
    {"index": True, "index_dir": "."},
    {"buffer_size": 2},
    gives=[3],
)
varied(
    'with index=True and without on_corrupt="skip". Or iterate',
    lambda on_corrupt="skip", **options: [tfrecords(on_corrupt=on_corrupt, **options)[0]],
    {"index": True, "index_dir": ".", "on_corrupt": "error"},
    gives=[b"abc"],
)
varied(
    'Leave out on_corrupt="skip"',
    lambda on_corrupt="skip": fl.FixedLengthRecordDataset(file("ab"), 2, on_corrupt=on_corrupt).shuffle(),
    {"on_corrupt": "error"},
    gives=[b"ab"],
)
case(
    "Give it a plain list of uncompressed files",
    lambda: fl.FixedLengthRecordDataset(file(gzip.compress(b"ab"), "a.gz"), 2).shuffle(),
    lambda: fl.FixedLengthRecordDataset([file("ab")], 2).shuffle(),
)
case(
    "as with write_tfrecords",
    lambda: csv("a\n1\n")().shuffle(),
    lambda: fl.TFRecordDataset(csv("a\n1\n")().write_tfrecords("t"), index=True, index_dir=".").shuffle(),
)
case("Do this before filter", lambda: ten.filter(bool).shuffle(), lambda: ten.shuffle().filter(bool))
case(
    "Shuffle before repeat, or after take",
    lambda: ten.repeat().shuffle(),
    lambda: ten.shuffle().repeat().take(3),
    lambda: ten.repeat().take(3).shuffle(),
)
case(
    "Hold the data in from_sequence",
    lambda: [D.from_generator(lambda: "ab")[1]],
    (lambda: [D.from_sequence("ab")[1]], ["b"]),
)
varied(
    "indexable Dataset, and there is no random access after TFRecordDataset. Open uncompressed files with index=True",
    lambda **options: fl.DataLoader(tfrecords(**options), sampler=[0]),
    {"index": True, "index_dir": "."},
    gives=[[b"abc"]],
)
case(
    "leave out index=True and shuffle with a buffer_size",
    lambda: tfrecords("GZIP", index=True, index_dir=".").shuffle(),
    lambda: tfrecords("GZIP").shuffle(2),
)
varied("Give it seed=", lambda seed=None: [ten.shuffle(seed=seed)[0]], {"seed": 0})

# Batches

case(
    "Use padded_batch or ragged_batch",
    lambda: uneven.batch(2),
    (lambda: uneven.padded_batch(2), [[[1, 0], [2, 3]]]),
    (lambda: uneven.ragged_batch(2), [[[1], [2, 3]]]),
)
case(
    "Use ragged_batch, or map it with to_dense first",
    lambda: uneven.ragged_batch(2).batch(1),
    lambda: uneven.ragged_batch(2).ragged_batch(1),
    lambda: uneven.ragged_batch(2).map(fl.Ragged.to_dense).batch(1),
)
case(
    "For lists of lists that vary in length, use ragged_batch",
    lambda: D.from_sequence([[[1], [2, 3]]]).batch(1),
    (lambda: D.from_sequence([[[1], [2, 3]]]).ragged_batch(1), [[[[1], [2, 3]]]]),
)
varied(
    "Raise padded_shapes, use None",
    lambda shape=1: uneven.padded_batch(2, [shape]),
    {"shape": 2},
    {"shape": None},
    gives=[[[1, 0], [2, 3]]],
)
varied(
    "Give one size, or None, for each axis",
    lambda shape=(2, 2): uneven.padded_batch(2, list(shape)),
    {"shape": [2]},
    {"shape": [None]},
)
case(
    "use Dataset.from_sequence or fl.Ragged",
    lambda: D.from_tensor_slices([[1], [2, 3]]),
    lambda: uneven,
    lambda: D.from_tensor_slices(fl.Ragged(np.arange(3), [0, 1, 3])),
)
case(
    "use filled()",
    lambda: D.from_sequence([np.ma.masked_equal([1, 2], 2)]).batch(1),
    (lambda: D.from_sequence([np.ma.masked_equal([1, 2], 2).filled(0)]).batch(1), [[[1, 0]]]),
)

# Order

case(
    "Give every rank the same seed=, or shard first",
    lambda: shuffled.shard(2, 0),
    lambda: ten.shuffle(10, seed=0).shard(2, 0),
    lambda: ten.shard(2, 0).shuffle(10),
)
varied(
    "(for list_files, pass shuffle=False), or pass key=",
    lambda shuffle=True, key=None: D.list_files(file(""), shuffle).split([1.0], key=key)[0],
    {"shuffle": False},
    {"key": str},
    gives=["data"],
)
case(
    "Use split, or a seed with reshuffle_each_iteration=False",
    lambda: shuffled.skip(1),
    lambda: ten.split([0.5, 0.5])[0].shuffle(10),
    lambda: ten.shuffle(10, 0, reshuffle_each_iteration=False).skip(1),
)
case("Cache first, then randomize", lambda: shuffled.cache(), lambda: ten.cache().shuffle(10))
case(
    "Put ignore_errors before shard, or repeat before ignore_errors and take a fixed number of steps",
    lambda: ten.map(int).shard(2, 0, drop_remainder=True).ignore_errors(),
    lambda: ten.map(int).ignore_errors().shard(2, 0, drop_remainder=True),
    lambda: ten.map(int).shard(2, 0, drop_remainder=True).repeat().ignore_errors().take(9),
)
case("Use str(key)", lambda: ten.split([1.0], key=range)[0], lambda: ten.split([1.0], key=lambda x: str(range(x)))[0])
case(
    "Zip first and then map, or put ignore_errors on the one dataset",
    lambda: D.zip(ten, ten.map(lambda x: 1 // int(x)).batch(1)).ignore_errors(),
    lambda: D.zip(ten, ten).map(lambda x, y: (x, 1 // int(y))).batch(1).ignore_errors(),
    lambda: D.zip(ten, ten.map(lambda x: 1 // int(x)).ignore_errors().batch(1)),
)

# Others

case(
    "and its arguments as args=",
    lambda: D.from_generator(iter("ab")),
    (lambda: D.from_generator(iter, args=("ab",)), ["a", "b"]),
)
case("such as (3,)", lambda: D.from_generator(range, args=3), (lambda: D.from_generator(range, args=(3,)), [0, 1, 2]))
case(
    "For a dict of columns, use from_tensor_slices",
    lambda: D.from_sequence({"x": [1]}),
    (lambda: D.from_tensor_slices({"x": [1]}), [{"x": 1}]),
)
varied(
    'or use executor="thread"',
    lambda executor="process": (lambda lock: ten.map(lambda x: lock.locked(), 1, executor=executor))(threading.Lock()),
    {"executor": "thread"},
    gives=[False] * 10,
)
case(
    'Use executor="thread" or "process"',
    lambda: pickle.dumps(ten.map(int, 1, executor=ThreadPoolExecutor())),
    lambda: pickle.loads(pickle.dumps(ten.map(int, 1, executor="thread"))),
)
case("Name a file in it, such as ./train.cache", lambda: ten.cache("."), lambda: ten.cache("./train.cache"))
case(
    "Cache in memory, or earlier",
    lambda: ten.map(lambda _: threading.Lock()).cache("c"),
    lambda: ten.map(lambda _: threading.Lock()).cache(),
    lambda: ten.cache("c").map(lambda _: threading.Lock()),
)
case(
    "use take, or give repeat a count",
    lambda: D.from_sequence([b""]).repeat().write_tfrecords("t"),
    lambda: D.from_sequence([b""]).repeat().take(2).write_tfrecords("t"),
    lambda: D.from_sequence([b""]).repeat(2).write_tfrecords("t"),
)
case(
    'as in map(lambda x, y: {"x": x, "y": y})',
    lambda: D.zip(ten, ten).write_parquet("p"),
    lambda: D.zip(ten, ten).map(lambda x, y: {"x": x, "y": y}).write_parquet("p") or fl.ParquetDataset("p"),
)
varied(
    "pass check_alignment=False",
    lambda **options: fl.reader.compose(lambda: "ab", lambda: "c", **options)(),
    {"check_alignment": False},
    gives=[("a", "c")],
)
varied(
    "or encoding=None for bytes",
    lambda **options: fl.reader.PipeReader("cat " + file(gzip.compress(b"a\n")), **options).get_line(),
    {"encoding": None},
    {"file_type": "gzip"},
)
case(
    "For a dataset, pass iter(dataset)", lambda: fl.Saver({"a": ten}), lambda: [fl.Saver({"a": iter(ten)}).save(".", 1)]
)

# Images


def image(kind="PNG"):
    pytest.importorskip("PIL.Image").new("L", (3, 2), 7).save(data := io.BytesIO(), kind)
    return data.getvalue()


for kind in "PNG", "JPEG":
    case(
        f"the {kind} image is cut short or damaged",
        lambda kind=kind: D.from_sequence([image(kind)[:-30], image()]).map(fl.decode_image),
        (
            lambda kind=kind: D.from_sequence([image(kind)[:-30], image()]).map(fl.decode_image).ignore_errors(),
            [[[[7]] * 3] * 2],
        ),
    )
varied(
    "more than max_pixels=5; raise that",
    lambda max_pixels=5: fl.decode_image(image(), max_pixels=max_pixels),
    {"max_pixels": 6},
    gives=[[[7]] * 3] * 2,
)
varied(
    "pass a function of the height and width",
    lambda crop=(0, 0, 9, 9): fl.decode_image(image(), crop=crop),
    {"crop": lambda height, width: (1, 1, height - 1, width - 1)},
    gives=[[[7], [7]]],
)
case(
    "for a path, pass Path(path).read_bytes()",
    lambda: D.list_files(file(image())).map(fl.decode_image),
    lambda: D.list_files(file(image())).map(lambda path: fl.decode_image(Path(path).read_bytes())),
)
case(
    "decode each image before batching",
    lambda: D.from_sequence([image()]).batch(1).map(fl.decode_image),
    lambda: D.from_sequence([image()]).map(fl.decode_image).batch(1),
)

# Checkpoints


def after(ds, steps=1):
    it = iter(ds)
    for _ in range(steps):
        next(it)
    return it


def restored(ds, state):
    it = iter(ds)
    it.load_state_dict(state)
    return it


def restored_by_saver(ds, path=".", step=None, **options):
    fl.Saver({"a": (it := iter(ds))}, **options).restore(path, step)
    return it


def save(it, step=1, path=".", **options):
    return fl.Saver({"a": it}, **options).save(path, step)


def odd(rank):
    return ten.shard(2, rank).filter(lambda x: x % 3)


def own(rank):
    """Nothing in a checkpoint tells these apart."""
    return ten.filter(lambda x: x % 2 == rank)


def passes(count):
    return ten.repeat(count).group_by_window(lambda x: x % 2, lambda _, window: window, 20)


def fed(name):
    handle = fl.placeholder(str)
    it = fl.Iterator.from_string_handle(handle)
    members = [iter(ten)]
    it.get_next({handle: members[0].string_handle(name)})
    return it.state_dict()


def merged(make):
    return fl.merge_states([after(make(rank)).state_dict() for rank in (0, 1)])


def saved_by_ranks():
    for rank in 0, 1:
        save(after(own(rank)), rank=rank, num_ranks=2)


def saved_by_one_rank():
    saved_by_ranks()
    return save(after(ten), 2, num_ranks=2)


case(
    "give every rank the result of fl.merge_states",
    lambda: restored(odd(1), after(odd(0)).state_dict()),
    (lambda: restored(odd(1), merged(odd)), [5, 7]),
)
case(
    "Use shard or a DistributedSampler, or save and restore with fl.Saver(..., rank=, num_ranks=)",
    lambda: restored(own(1), merged(own)),
    (lambda: restored(ten.shard(2, 1), merged(lambda rank: ten.shard(2, rank))), [3, 5, 7, 9]),
    (lambda: saved_by_ranks() or restored_by_saver(own(1), rank=1, num_ranks=2), [3, 5, 7, 9]),
)
case(
    "Another number needs an iterator with only maps, batching and prefetch after shard",
    lambda: restored(ten.shard(3, 0).filter(bool), merged(lambda rank: ten.shard(2, rank).filter(bool))),
    (lambda: restored(ten.shard(3, 0).map(int), merged(lambda rank: ten.shard(2, rank).map(int))), [2, 5, 8]),
)
case(
    "Give every rank the same batch size",
    lambda: merged(lambda rank: ten.shard(2, rank).batch(1 + 3 * rank)),
    (lambda: restored(ten.shard(2, 1).batch(4), merged(lambda rank: ten.shard(2, rank).batch(4))), [[9]]),
)
varied(
    "Call string_handle(name) with the same names",
    lambda name="b": fl.merge_states([fed("a"), fed(name)]),
    {"name": "a"},
)
case(
    "Name its folder instead",
    lambda: restored_by_saver(ten, saved_by_one_rank(), num_ranks=2),
    (lambda: restored_by_saver(own(0), ".", num_ranks=2), [2, 4, 6, 8]),
)
case(
    "Name one file, or use Saver.restore",
    lambda: save(after(ten, 8)) and iter(ten).restore("."),
    (lambda: restored_by_saver(ten), [8, 9]),
    (lambda: after(ten, 8).save("state") or (it := iter(ten), it.restore("state"))[0], [8, 9]),
)
case(
    'such as Saver({"train": iterator})',
    lambda: fl.Saver([iter(ten)]),
    lambda: [fl.Saver({"train": iter(ten)}).save(".", 1)],
)
case(
    "Restore with the count as it was, and call next_epoch()",
    lambda: restored(passes(2), after(passes(1), 1).state_dict()),
    lambda: (it := restored(passes(1), after(passes(1), 1).state_dict()), it.next_epoch())[0],
)


@pytest.mark.parametrize("advice", CASES)
def test_advice_works_when_it_is_followed(tmp_path, monkeypatch, advice):
    monkeypatch.chdir(tmp_path)
    wrong, followed = CASES[advice]
    with pytest.raises(Exception, match=re.escape(advice)):
        list(wrong())
    for call, expected in [way if isinstance(way, tuple) else (way, None) for way in followed]:
        results = plain(call())
        assert results == expected if expected is not None else results


@pytest.mark.parametrize("read", [parquet, csv("a\n1\n")])
def test_an_index_is_advised_only_for_sources_that_take_one(tmp_path, monkeypatch, read):
    monkeypatch.chdir(tmp_path)
    ds = read()
    try:
        ds.shuffle()
    except fl.InvalidArgumentError as error:
        assert ("index=True" in str(error)) == ("index" in inspect.signature(type(ds)).parameters)


# Remote files


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(WebServer()) as server:
        server.files |= {"d/0.txt": b"a\n", "d/1.txt": b"b\n"}
        yield server


def test_more_attempts_outlast_an_outage(web, monkeypatch):
    def read(attempts):
        monkeypatch.setenv("FEEDLINE_REMOTE_ATTEMPTS", attempts)
        faults = iter([503, 503])
        web.fault = lambda _: next(faults, None)
        return list(fl.TextLineDataset(f"{web.url}/d/0.txt"))

    with pytest.raises(fl.Error, match="more attempts with the environment variable FEEDLINE_REMOTE_ATTEMPTS"):
        read("1")
    assert read("3") == ["a"]


def test_files_are_named_without_index_pages(web):
    web.index_pages = False
    with pytest.raises(fl.Error, match="a glob over HTTP needs the server's index pages"):
        list(fl.TextLineDataset(f"{web.url}/d/*.txt"))
    web.files["d/"] = b"no links"
    with pytest.raises(fl.Error, match="name its files by a list or a brace range"):
        list(fl.TextLineDataset(f"{web.url}/d/*.txt"))
    for names in f"{web.url}/d/{{0..1}}.txt", [f"{web.url}/d/{number}.txt" for number in (0, 1)]:
        assert list(fl.TextLineDataset(names)) == ["a", "b"]
    del web.files["d/"]
    web.index_pages = True
    assert list(fl.TextLineDataset(f"{web.url}/d/*.txt")) == ["a", "b"]


def test_a_url_is_passed_as_a_str(web):
    web.query, url = "signature=secret", f"{web.url}/d/0.txt?signature=secret"
    with pytest.raises(fl.Error, match="pass a URL as a str"):
        list(fl.TextLineDataset(Path(url)))
    assert list(fl.TextLineDataset(url)) == ["a"]


def test_a_saver_on_a_server_without_index_pages(web):
    web.index_pages, folder = False, f"{web.url}/run"
    with pytest.raises(
        fl.CheckpointError, match="Turn on its index pages, or pass max_to_keep=None and restore by step"
    ):
        save(after(ten), 1, folder)
    save(after(ten, 7), 2, folder, max_to_keep=None)
    assert plain(restored_by_saver(ten, folder, 2, max_to_keep=None)) == [7, 8, 9]
    for rank in 0, 1:
        save(after(own(rank)), 3, folder, max_to_keep=None, rank=rank, num_ranks=2, run_id="job")
    assert plain(restored_by_saver(own(1), folder, 3, rank=1, num_ranks=2, run_id="job")) == [3, 5, 7, 9]
    web.index_pages = True
    save(after(ten, 9), 4, folder)
    assert plain(restored_by_saver(ten, folder)) == [9]
