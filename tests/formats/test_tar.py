import gzip
import io
import shutil
import subprocess
import tarfile
from itertools import groupby
from random import Random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import tar_bytes
from record_reading import read, read_every_way

import feedline as fl
from feedline.formats import kernels
from feedline.formats.webdataset import TarFormat

FORMAT = TarFormat()
SIZES = ("cls", 9), ("jpg", 80_000)
FILES = [("a.cls", b"1"), ("a.txt", b"x" * 600), ("b.cls", b""), ("c.cls", b"3\0"), ("c.txt", bytes(1024))]


def archive(files, mode="w", **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, **options) as tar:
        for name, data in files:
            info = tarfile.TarInfo(name)
            if isinstance(data, dict):
                info.type, info.linkname, data = data["type"], "target" * 30, b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def samples_of(files):
    split = [(name[: name.index(".", name.rfind("/") + 1)], name, data) for name, data in files]
    return [
        {"__key__": key} | {name[len(key) + 1 :].lower(): data for _, name, data in group}
        for key, group in groupby(split, lambda entry: entry[0])
    ]


SAMPLES = samples_of(FILES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


keys = st.sampled_from(["a", "b", "./a", "v1.2/é", "x^", "BZh91AY&SY", "folder/" * 18 + "a"])
fields = st.sampled_from(["jpg", "CLS", "seg.png", "txt.gz"])
files = st.lists(st.tuples(keys, fields), max_size=7, unique=True).flatmap(
    lambda names: st.tuples(
        *[
            st.tuples(st.just(".".join(name)), st.binary(max_size=4) | st.integers(511, 513).map(bytes))
            for name in names
        ]
    )
)


@settings(max_examples=40)
@given(
    files,
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["w", "w", "w:gz", "w:bz2", "w:xz"]),
)
def test_what_tarfile_writes_reads_back_from_any_place(tmp_path_factory, files, dialect, mode):
    path = tmp_path_factory.mktemp("tar") / "data"
    path.write_bytes(archive(files, mode, format=dialect, pax_headers={"comment": "for the whole archive"}))
    assert read_every_way(FORMAT, path)[::2] == (samples_of(files), [])


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_the_dataset_resumes(tmp_path, mode):
    for number in range(2):
        (tmp_path / f"shard-{number}.tar").write_bytes(archive(FILES, mode))
    ds = fl.TarDataset(f"{tmp_path}/shard-{{0..1}}.tar")
    assert list(ds) == SAMPLES * 2
    assert ds.element_spec["cls"] == fl.TensorSpec((), bytes)
    fl.testing.assert_resumable(ds.shuffle(3, seed=0))


def test_many_blocks(path):
    files = [(f"{number}.{field}", bytes(number % 900)) for number in range(1500) for field in "ab"]
    path.write_bytes(archive(files))
    whole = read(FORMAT, path)
    assert whole.records == samples_of(files)
    assert read(FORMAT, path, whole.places[777]).records == whole.records[778:]


def test_what_is_no_part_of_a_sample_does_not_split_one(path):
    others = [(name, b"?") for name in ("README", ".hidden", "d/._a.txt", "__meta__/a.txt")]
    others += [("d.e", {"type": kind}) for kind in (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE)]
    path.write_bytes(archive([FILES[0], *others, *FILES[1:], *others], format=tarfile.GNU_FORMAT))
    assert read_every_way(FORMAT, path)[::2] == (SAMPLES, [])


def test_archives_joined_end_to_end(path):
    path.write_bytes(archive(FILES) + archive([]) + archive(FILES[::-1]))
    assert read_every_way(FORMAT, path)[::2] == (SAMPLES + samples_of(FILES[::-1]), [])


def test_a_cut_is_never_silent_and_gives_no_part_of_a_sample(path):
    data = archive([(f"é{name}", content) for name, content in FILES])
    expected, end = [{**sample, "__key__": "é" + sample["__key__"]} for sample in SAMPLES], 20 * 512 + 512
    for size in {*range(0, end + 512, 512), *range(1, end + 512, 73)}:
        path.write_bytes(data[:size])
        records, _, damage = read(FORMAT, path)
        assert records == expected[: len(records)]
        assert [before for before, _ in damage] == [len(records)], size
    path.write_bytes(data[: end + 1024])
    assert read(FORMAT, path)[::2] == (expected, [])


def test_a_compressed_archive_is_checked_to_its_last_byte(path):
    path.write_bytes(gzip.compress(archive(FILES))[:-1])
    assert read(FORMAT, path).records == SAMPLES
    with pytest.raises(fl.DataLossError, match="sample 4: the GZIP stream is cut short"):
        list(fl.TarDataset(path))


@pytest.mark.parametrize("damage", [b"B", bytes(512)], ids=["changed", "zeroed"])
def test_a_damaged_header(path, damage):
    data = archive(FILES)
    at = data.index(b"c.txt")
    path.write_bytes(data[:at] + damage + data[at + len(damage) : at + 512] + b"rest" * 512)
    records, _, [(_, message)] = read_every_way(FORMAT, path)
    assert records == SAMPLES[:2]
    assert message.startswith(f"{path}, sample 3: the tar header at byte {at:,} is damaged")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([("z.a", b"1"), ("z.A", b"2"), ("z.b", b"3")], "'z.A' repeats its field 'a'"),
        ([("z.a", bytes(900)), ("z.b", bytes(900)), ("z.c", b"")], "more than max_record_bytes=1500"),
        ([("z.a", {"type": tarfile.GNUTYPE_SPARSE})], "sparse"),
    ],
)
def test_a_bad_sample_is_dropped_alone(path, bad, message):
    path.write_bytes(archive(FILES[:2] + bad + FILES[2:]))
    records, _, [(before, found)] = read_every_way(TarFormat(max_record_bytes=1500), path)
    assert (records, before) == (SAMPLES, 1)
    assert message in found
    ds = fl.TarDataset(path, max_record_bytes=1500, on_corrupt="skip", with_keys=True)
    assert [key for key, _ in ds] == [f"{path}:{number}" for number in (1, 3, 4)]
    fl.testing.assert_resumable(ds)


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_size_beyond_the_octal_field(path, dialect):
    info = tarfile.TarInfo("big.bin")
    info.size = 1 << 40
    path.write_bytes(info.tobuf(dialect))
    with pytest.raises(fl.DataLossError, match="1,099,511,627,776 bytes, more than max_record_bytes"):
        list(fl.TarDataset(path))


@pytest.mark.parametrize("data", [b"", b"<html>", b"text\n" * 500])
def test_another_kind_of_file(path, data):
    path.write_bytes(data)
    with pytest.raises(fl.DataLossError, match="not a tar archive"):
        list(fl.TarDataset(path))


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
def test_the_tar_program(tmp_path, path):
    for name, data in FILES:
        (tmp_path / name).write_bytes(data)
    subprocess.run(["tar", "czf", path, *dict(FILES)], cwd=tmp_path, check=True)
    assert list(fl.TarDataset(path)) == SAMPLES


@pytest.mark.parametrize(("name", "count"), [("compressed.tar", 3), ("sample.tgz", 90)])
def test_files_written_by_webdataset(samples, name, count):
    with tarfile.open(samples / "webdataset" / name) as tar:
        expected = samples_of([(member.name, tar.extractfile(member).read()) for member in tar if member.isfile()])
    assert len(expected) == count
    assert list(fl.TarDataset(samples / "webdataset" / name)) == expected


def test_the_kernel_reads_what_python_alone_would(path):
    for seed in range(300):
        path.write_bytes(tar_bytes(Random(seed)) + bytes(1024))
        limited = TarFormat(max_record_bytes=25_000)
        with mock.patch.object(kernels, "split_tar_samples", lambda *_: ([], bytearray())):
            expected = read(limited, path)
        assert read(limited, path) == expected, seed


def test_large_members_are_the_same_when_read_straight_from_the_file(path):
    rng = Random(0)
    files = [(f"{n}.{field}", rng.randbytes(rng.randrange(size))) for n in range(200) for field, size in SIZES]
    data = archive([*files[:301], ("README", b"?"), *files[301:]])
    path.write_bytes(data)
    whole = read(FORMAT, path)
    assert whole.records == samples_of(files)
    assert read(FORMAT, path, whole.places[99]) == (whole.records[100:], whole.places[100:], [])
    path.write_bytes(data[: whole.places[180][1] + 600])
    records, _, [(_, message)] = read(FORMAT, path)
    assert (records, "cut short" in message) == (whole.records[:181], True)


def test_an_index_gives_the_same_samples_and_keys(tmp_path):
    others = [("README", b"?"), ("d", {"type": tarfile.DIRTYPE})]
    (tmp_path / "0.tar").write_bytes(archive([*others, FILES[0], *others, *FILES[1:], *others]) + archive(FILES[2:]))
    (tmp_path / "1.tar").write_bytes(archive([]))
    (tmp_path / "2.tar").write_bytes(archive([("long/" * 30 + name, data) for name, data in FILES]))
    streamed = list(fl.TarDataset(tmp_path / "*.tar", with_keys=True))
    ds = fl.TarDataset(tmp_path / "*.tar", with_keys=True, index=True, index_dir=tmp_path / "indexes")
    assert [ds[position] for position in range(len(ds))] == streamed
    assert sorted(ds.shuffle(seed=0), key=lambda pair: pair[0]) == streamed
    fl.testing.assert_resumable(ds.shuffle(seed=0))
    (tmp_path / "3.tar").write_bytes(archive(FILES, "w:gz"))
    with pytest.raises(fl.InvalidArgumentError, match="compressed with GZIP"):
        fl.TarDataset(tmp_path / "3.tar", index=True, index_dir=tmp_path / "indexes")[0]


@pytest.mark.parametrize("count", [2, 5000])
def test_samples_in_pieces_are_warned_of_once(path, caplog, count):
    path.write_bytes(archive([(f"{n}.{field}", b"") for field in ("jpg", "cls") for n in range(count)]))
    assert len(list(fl.TarDataset(path).repeat(2))) == 4 * count
    (message,) = caplog.messages
    assert str(path) in message
    assert "--sort=name" in message


def test_a_whole_sample_that_comes_twice_is_no_cause_for_a_warning(path, caplog):
    path.write_bytes(archive(FILES + FILES))
    assert (list(fl.TarDataset(path)), caplog.messages) == (SAMPLES * 2, [])


def test_a_later_volume_is_not_read_as_a_whole_archive(path):
    path.write_bytes(archive([("z.a", {"type": b"M"}), *FILES], format=tarfile.GNU_FORMAT))
    with pytest.raises(fl.DataLossError, match="multi-volume"):
        list(fl.TarDataset(path))
