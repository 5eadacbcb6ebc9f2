import base64
import gzip
import io
import itertools
import json
import random
import shutil
import ssl
import subprocess
import threading
import time
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remote_servers import WebServer, free_port, nginx, serving

import feedline as fl
from feedline.formats.errors import RemoteFileError
from feedline.formats.storage import files, remote_file
from feedline.formats.storage.http_store import HttpStore
from feedline.formats.storage.store import retrying
from feedline.formats.storage.urls import Url

DATA = random.Random(0).randbytes(3_000_000)
LINES = [f"line {number} {DATA[number : number + 20].hex()}" for number in range(9000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(WebServer()) as server:
        server.files |= {"data": DATA, "text": TEXT}
        yield server


def bytes_asked(web):
    ranges = [request[2].removeprefix("bytes=").split("-") for request in web.requests]
    return [int(last) - int(first) + 1 for first, last in ranges]


@settings(max_examples=40)
@given(
    size=st.sampled_from([0, 1, 65_536, 65_537, 400_000]),
    ranges=st.booleans(),
    cut=st.sampled_from([None, 30_000]),
    steps=st.lists(
        st.tuples(st.sampled_from(["seek", "skip", "read", "readinto", "readline"]), st.integers(0, 450_000))
    ),
)
def test_any_reads_and_seeks_match_a_file_in_memory(web, monkeypatch, size, ranges, cut, steps):
    monkeypatch.setattr(remote_file, "PIECE_BYTES", 40_000)
    monkeypatch.setattr(remote_file, "_SMALLEST_AHEAD", 5000)
    web.files["part"], web.ranges = DATA[:size], ranges
    web.fault = lambda offset: ("cut", cut) if ranges else None

    def run(file, step, amount):
        if step in ("seek", "skip"):
            return file.seek(amount) if step == "seek" else file.seek(amount // 50, 1)
        if step == "readinto":
            return file.readinto(buffer := bytearray(amount // 7)), buffer
        return getattr(file, step)(amount // 3), file.tell()

    with files.open_file(f"{web.url}/part") as file, io.BytesIO(DATA[:size]) as model:
        for step in steps:
            assert run(file, *step) == run(model, *step)
        assert file.read() == model.read()


def test_small_scattered_reads_ask_for_no_more_than_they_need(web):
    with files.open_file(f"{web.url}/data") as file:
        web.requests.clear()
        for offset in random.Random(1).sample(range(100_000, 2_900_000, 1000), 30):
            file.seek(offset)
            assert file.read(100) == DATA[offset : offset + 100]
    assert bytes_asked(web) == [100] * 30


def test_reading_on_makes_requests_grow_and_asks_for_no_byte_twice(web):
    with files.open_file(f"{web.url}/data") as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == DATA
    assert len(web.requests) < 15 and sum(bytes_asked(web)) == len(DATA)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lambda data: pyarrow.compress(data, "zstd", asbytes=True)])
def test_every_connection_cut(web, compress):
    web.files["text"], web.fault = compress(TEXT), lambda offset: ("cut", 4999)
    assert list(fl.TextLineDataset(f"{web.url}/text")) == LINES


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_without_ranges_that_cuts_now_and_then(web, lengths):
    cuts = iter([None, 100_000, 50, 200_000])
    web.ranges, web.lengths, web.fault = False, lengths, lambda offset: ("cut", next(cuts, None))
    assert files.read_bytes(f"{web.url}/text") == TEXT
    assert files.file_size(f"{web.url}/text") == len(TEXT)


@pytest.mark.parametrize("fault", [503, ("cut", 0)])
def test_attempts_are_bounded_and_the_file_can_go_on_afterwards(web, fault, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_ATTEMPTS", "3")
    with files.open_file(f"{web.url}/data") as file:
        web.requests.clear()
        web.fault = lambda offset: fault
        with pytest.raises(RemoteFileError, match=r"byte 65,536 of http.*/data in 3 attempts"):
            file.read(70_000)
        assert len(web.requests) == 3
        web.fault = lambda offset: None
        assert file.read(70_000) == DATA[:70_000]


@pytest.mark.parametrize("compress", [bytes, lambda data: pyarrow.compress(data, "zstd", asbytes=True)])
def test_an_outage_is_not_damage_to_skip_and_a_restore_goes_on(web, compress):
    web.fault = lambda offset: 503 if offset else None
    dataset = fl.TextLineDataset(f"{web.url}/text", on_corrupt="skip").skip(1)
    web.files["text"] = compress(DATA[:1_200_000].hex().encode() + b"\n" + TEXT)
    with iter(dataset) as iterator:
        with pytest.raises(RemoteFileError):
            next(iterator)
        web.fault = lambda offset: None
        iterator.load_state_dict(iterator.state_dict())
        assert list(iterator) == LINES


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:10], None])
def test_a_file_that_changes_while_open_is_an_error(web, new):
    with files.open_file(f"{web.url}/data") as file:
        file.read(10)
        web.files = {} if new is None else {"data": new}
        with pytest.raises(fl.DataLossError, match="replaced or removed"):
            file.read()


def test_parquet_reads_only_the_column_it_wants(web):
    table = pyarrow.table({"number": range(30), "large": [DATA[i * 100_000 :][:100_000] for i in range(30)]})
    with files.atomic_write(f"{web.url}/table") as file:
        pyarrow.parquet.write_table(table, file)
    web.requests.clear()
    with files.open_file(f"{web.url}/table") as file:
        assert pyarrow.parquet.ParquetFile(file).read(["number"]) == table.select(["number"])
    assert sum(bytes_asked(web)) < len(DATA) // 10


def test_folders_globs_and_braces(web):
    web.files = dict.fromkeys(["d/a 1", "d/a-2", "d/sub/a-3", "d/_SUCCESS"], b"x")

    def names(pattern):
        return [path.removeprefix(f"{web.url}/d/") for path in files.expand_paths(f"{web.url}/{pattern}")]

    assert names("d") == names("d/") == names("d/**/a*") == ["a%201", "a-2", "sub/a-3"]
    assert names("d/a *") == ["a%201"]
    assert names("d/{sub/a-3,a-2}") == ["sub/a-3", "a-2"]
    for pattern in "d/a-{2..99999999999}", "d/z*", "absent":
        with pytest.raises(FileNotFoundError):
            names(pattern)


def test_many_files_are_looked_up_at_once(web):
    web.files = {f"part-{number}": b"x\n" for number in range(16)}
    together = threading.Barrier(16, timeout=30)
    web.fault = lambda offset: ("cut", together.wait() + 100)
    paths = files.expand_paths(web.url + "/part-{0..15}")
    assert files.file_sizes(paths) == [version[1] for version in files.file_versions(paths)] == [2] * 16


def test_resumable(web):
    web.files = {f"part-{number}": "\n".join(LINES[number * 4 :][:4]).encode() for number in range(2)}
    fl.testing.assert_resumable(fl.TextLineDataset(web.url + "/part-{0..1}").shuffle(3, seed=0))


def test_secrets_stay_out_of_keys_checkpoints_caches_and_errors(web, tmp_path):
    def signed(name, signature):
        web.query = f"X-Amz-Signature={signature}"
        return f"{web.url.replace('//', '//me:SECRET0@')}/{name}?{web.query}"

    dataset = fl.TextLineDataset(signed("text", "SECRET1"), with_keys=True)
    with iter(dataset) as iterator:
        shown = [next(iterator), json.dumps(state := iterator.state_dict()), repr(dataset)]
    assert web.requests[-1][3] == "Basic " + base64.b64encode(b"me:SECRET0").decode()
    with iter(fl.TextLineDataset(signed("text", "SECRET2"), with_keys=True)) as iterator:
        iterator.load_state_dict(state)
        assert next(iterator)[1] == LINES[1]
    for signature in "SECRET3", "SECRET4":
        web.requests.clear()
        assert list(fl.TextLineDataset(signed("text", signature)).cache(tmp_path / "cache")) == LINES
    assert set(bytes_asked(web)) == {1}, "the second pass came from the cache"
    shown.append((tmp_path / "cache").read_bytes())

    for name, fault in ("data", None), ("absent", None), ("text", 403), ("text", 503):
        web.fault = lambda offset, fault=fault: fault
        with pytest.raises(fl.Error, match=name) as caught:
            list(fl.TFRecordDataset(signed(name, "SECRET5")))
        shown.append(caught.getrepr(style="native"))
    assert not any(f"SECRET{number}" in str(item).replace('"SECRET5"', "") for item in shown for number in range(6))
    with pytest.raises(fl.InvalidArgumentError, match="without its credentials"):
        files.open_file(f"{files.path_text(signed('text', 'x'))}")


def test_a_password_does_not_follow_a_redirect_to_another_server(web):
    with serving(WebServer()) as other:
        other.files["real"], web.redirects["link"] = DATA, f"{other.url}/real"
        assert files.read_bytes(f"{web.url.replace('//', '//me:word@')}/link") == DATA
        assert {request[3] for request in other.requests} == {None}
    web.redirects["loop"] = "/loop"
    with pytest.raises(RemoteFileError, match="redirects"):
        files.open_file(f"{web.url}/loop")


def test_a_redirect_keeps_signatures_out_of_the_log(web, caplog):
    web.redirects["link"] = "/text?sig=SECRET2"
    with caplog.at_level("INFO"):
        assert files.read_bytes(f"{web.url}/link?sig=SECRET1") == TEXT
    assert "SECRET" not in caplog.text


def test_the_proxy_is_chosen_anew_after_a_redirect(web, monkeypatch):
    with serving(WebServer()) as other, serving(WebServer()) as proxy:
        web.redirects["link"] = f"{other.url}/real"
        # A proxy is asked for a whole URL, of which this server drops the first character.
        proxy.files[web.redirects["link"][1:]] = TEXT
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", web.url.removeprefix("http://"))
        assert files.read_bytes(f"{web.url}/link") == TEXT
        assert not other.requests


def test_nobody_listening(web):
    with pytest.raises(RemoteFileError, match="8 attempts"):
        fl.TextLineDataset(f"http://127.0.0.1:{free_port()}/text")


def test_a_write_is_sent_only_when_whole_and_again_if_it_fails(web):
    with pytest.raises(ZeroDivisionError), files.atomic_write(f"{web.url}/text") as file:
        file.write(b"%d" % (1 // 0))
    assert not web.requests
    faults = itertools.chain([503, 500], itertools.repeat(None))
    web.fault = lambda offset: next(faults)
    with files.atomic_write(f"{web.url}/text") as file:
        file.write(DATA)
    assert web.files["text"] == DATA


def test_saver_needs_index_pages_or_a_step(web):
    iterator, folder = iter(fl.Dataset.range(9)), f"{web.url}/run"
    saver = fl.Saver({"it": iterator}, max_to_keep=1)
    for step in iterator:
        saver.save(folder, step)
    assert saver.restore(folder) == 8 and files.list_folder(folder) == ["feedline-8.json"]
    web.index_pages = False
    assert saver.restore(folder, 8) == 8
    with pytest.raises(fl.CheckpointError, match="index pages"):
        saver.save(folder, 9)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is needed to make a certificate")
def test_https_checks_the_certificate(web, tmp_path, run_python):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), WebServer()
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.files, server.fault = web.files, lambda offset: ("cut", 100_000)
    url = server.url.replace("http", "https") + "/text"
    with serving(server):
        with pytest.raises(RemoteFileError, match="CERTIFICATE_VERIFY_FAILED"):
            files.open_file(url)
        script = "import sys, feedline as fl; print(*fl.TextLineDataset(sys.argv[1]), sep='\\n')"
        assert run_python(script, url, env={"SSL_CERT_FILE": str(tmp_path / "cert")}).stdout.splitlines() == LINES


@pytest.mark.parametrize("listed", [True, False])
def test_a_save_makes_no_request_and_holds_the_size_that_was_read(web, listed):
    def lines():
        urls = [f"{web.url}/{name}" for name in "ab"]
        return fl.TextLineDataset(urls if listed else fl.Dataset.from_tensor_slices(urls))

    web.files |= {"a": b"one\ntwo\n", "b": b"three\n"}
    with iter(lines()) as iterator:
        next(iterator)
    requests, state = len(web.requests), iterator.state_dict()
    assert len(web.requests) == requests
    iterator.load_state_dict(state)
    assert list(iterator) == ["two", "three"]
    web.files["a"] = b"one\nand two\n"
    with pytest.raises(fl.CheckpointError, match=r"a \(\d+ bytes\)"):
        iter(lines()).load_state_dict(state)


@pytest.mark.parametrize("lengths", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_small_file_is_one_request(web, ranges, lengths):
    web.ranges, web.lengths = ranges, lengths
    web.files = {f"part-{number}": TEXT for number in range(4)}
    dataset = fl.TextLineDataset(web.url + "/part-{0..3}", num_parallel_reads=2)
    web.requests.clear()
    assert sorted(dataset) == sorted(LINES * 4) and len(web.requests) == 4


@pytest.mark.parametrize("count", [1, 2])
def test_a_restore_from_a_server_that_tells_no_sizes(web, count):
    web.ranges = web.lengths = False
    dataset = fl.TextLineDataset([f"{web.url}/text"] * count)
    with iter(dataset) as first, iter(dataset) as second:
        next(first)
        second.load_state_dict(first.state_dict())
        assert next(second) == LINES[1]
        web.files["text"] += b"more"
        with pytest.raises(fl.CheckpointError, match="text"):
            second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"Retry-After": "Sat, 01 Jan 2000 00:00:00 GMT"}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 56),
        ({"RateLimit": '"resolvers";r=9;t=55'}, 0),
    ],
)
def test_the_pause_that_a_server_asks_for_is_kept(web, headers, seconds):
    faults, pauses = iter([429]), []
    web.fault, web.fault_headers = lambda offset: next(faults, None), headers
    url, clock = Url.parse(f"{web.url}/text"), SimpleNamespace(wait=pauses.append)
    assert retrying("look up", url, lambda: HttpStore().find(url), clock).size == len(TEXT)
    assert pauses == [pytest.approx(seconds, abs=0.01)]


@pytest.mark.parametrize("asked", ["601", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_too_long_a_pause_is_an_error_at_once(web, asked):
    web.fault, web.fault_headers = lambda offset: 503, {"Retry-After": asked}
    with pytest.raises(RemoteFileError, match=r"asks for a pause of [\d,]+ seconds.*at most 600"):
        files.open_file(f"{web.url}/text")
    assert len(web.requests) == 1


@pytest.mark.parametrize("end", ["expires", "moves", "fails"])
def test_a_redirect_is_followed_once_and_again_when_its_target_ends(web, monkeypatch, end):
    monkeypatch.setattr(remote_file, "PIECE_BYTES", 300_000)
    with serving(WebServer()) as first, serving(WebServer()) as second:
        first.files["real"] = second.files["real"] = DATA
        web.redirects["link"] = f"{first.url}/real"
        with files.open_file(f"{web.url}/link") as file:
            remote_file.limit_read_ahead(file, 0)
            assert file.read(1_000_000) == DATA[:1_000_000] and len(web.requests) == 1
            web.redirects["link"] = f"{second.url}/real"
            first.fault = lambda offset: {"expires": 403, "moves": 404, "fails": 503}[end]
            assert file.read() == DATA[1_000_000:] and len(web.requests) == 2


def test_a_folder_whose_page_fails_is_not_empty(web):
    web.files = {"d/de/a": b"", "d/en/a": b""}
    web.redirects["d/de/"] = "/absent"
    with pytest.raises(RemoteFileError, match="d/de was listed"):
        files.expand_paths(f"{web.url}/d")


def test_a_restore_that_could_see_no_folder_warns(web):
    saver = fl.Saver({"it": iter(fl.Dataset.range(9))}, max_to_keep=None)
    assert saver.restore(f"{web.url}/runs/first") is None
    web.index_pages = False
    saver.save(f"{web.url}/runs/first", 3)
    with pytest.warns(UserWarning, match="restore by step"):
        assert saver.restore(f"{web.url}/runs/first") is None


@pytest.mark.parametrize("ranks", [1, 2])
def test_nginx_without_index_pages(web, tmp_path, ranks):
    def saver(rank=0, max_to_keep=None):
        return fl.Saver({"it": iter(fl.Dataset.range(9).shard(ranks, rank))}, max_to_keep, rank=rank, num_ranks=ranks)

    with nginx(tmp_path, "dav_methods PUT DELETE; create_full_put_path on;") as url:
        for rank in range(ranks):
            saver(rank).save(f"{url}/run", 3)
        assert saver().restore(f"{url}/run", step=3) == 3
        with pytest.raises(fl.CheckpointError, match="no checkpoint of step 4"):
            saver().restore(f"{url}/run", step=4)
        with pytest.raises(RemoteFileError, match="index pages"):
            saver().restore(f"{url}/run")
        with pytest.raises(fl.CheckpointError, match="index pages"):
            saver(max_to_keep=1).save(f"{url}/run", 5)


def test_nginx_with_index_pages(web, tmp_path):
    contents = {"scans [v2]/a b": DATA, "scans [v2]/empty": b"", "scans [v2]/more/text": TEXT}
    with nginx(tmp_path, "autoindex on; gzip on; gzip_types *;") as url:
        for name, data in contents.items():
            (tmp_path / "root" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "root" / name).write_bytes(data)
        for pattern in "", "scans [v2]", "scans [v2]/**":
            assert list(map(files.read_bytes, files.expand_paths(f"{url}/{pattern}"))) == list(contents.values())


def test_no_more_files_are_opened_at_once_than_were_asked_for(web):
    def refuse_a_third(offset):
        if not room.acquire(blocking=False):
            return 403
        time.sleep(0.02)
        room.release()

    web.files = {f"part-{number}": b"%d" % number for number in range(8)}
    dataset, room = fl.TextLineDataset(web.url + "/part-{0..7}", num_parallel_reads=2), threading.Semaphore(2)
    web.fault = refuse_a_third
    assert list(dataset) == list("01234567")
