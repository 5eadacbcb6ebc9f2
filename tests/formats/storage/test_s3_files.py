"""Against moto's S3 server. Every test has its endpoint in the environment, so none can reach another host."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from remote_servers import S3_ENVIRONMENT, Relay, S3Gate, WebHandler, WebServer, s3_server, serving

import feedline as fl
from feedline.formats.errors import RemoteFileError
from feedline.formats.storage import files

pytest.importorskip("moto")

DATA = random.Random(0).randbytes(1_500_000)


@pytest.fixture(scope="module")
def port():
    with s3_server() as port:
        yield port


@pytest.fixture(scope="module")
def relay(port):
    """One for all tests, since each new address costs a new client."""
    with serving(Relay(port)) as relay:
        yield relay


@pytest.fixture
def s3(port, relay, monkeypatch):
    """A new bucket behind a relay. `put` writes to it without Feedline."""
    relay.reset()
    with urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=8) as direct:
        endpoint = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], f"http://127.0.0.1:{relay.port}")
        for name, value in (S3_ENVIRONMENT | endpoint).items():
            monkeypatch.setenv(name, value)
        bucket = f"bucket-{os.urandom(4).hex()}"
        headers = {"Authorization": "AWS testing:testing", "Content-Type": "application/octet-stream"}

        def put(name, data):
            assert direct.request("PUT", f"/{bucket}/{name}", body=data, headers=headers).status == 200

        put("", b"")
        relay.url, relay.put = f"s3://{bucket}", put
        yield relay


def test_patterns_mean_what_they_do_on_a_disk(s3, tmp_path):
    for name in "a-09 a-10 x[1] x1 d/b d/b.idx d/a d/sub/c d/.hidden d/_SUCCESS d/_temporary/t".split():  # noqa: SIM905
        s3.put(name, b"x")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    for pattern in ["x1", "x[1]", "x[12]", "a-*", "a-?9", "a-{10..09}", "{x1,d}", "d", "d/", "", "**/c", "*/*", "d/**"]:
        remote = [path.removeprefix(s3.url) for path in files.expand_paths(f"{s3.url}/{pattern}")]
        assert remote == [path.removeprefix(str(tmp_path)) for path in files.expand_paths(f"{tmp_path}/{pattern}")]
    for pattern in ["absent", "z*", "a-{09..99999999999}", "absent/*"]:
        with pytest.raises(FileNotFoundError, match="no file matches"):
            files.expand_paths(f"{s3.url}/{pattern}")
    assert files.list_folder(f"{s3.url}/d/sub") == ["c"] and files.list_folder(f"{s3.url}/absent") == []
    for operation in files.open_file, files.file_size:
        with pytest.raises(FileNotFoundError, match="absent"):
            operation(f"{s3.url}/absent")


def test_many_files_are_fingerprinted_by_listing(s3):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: s3.put(f"d/{number:03}", b"x\n"), range(128)))
    with iter(fl.TextLineDataset(s3.url + "/d/{000..127}")) as iterator:
        state = iterator.state_dict()
    assert len(s3.requests) < 15
    s3.put("d/077", b"longer\n")
    with iter(fl.TextLineDataset(f"{s3.url}/d")) as iterator, pytest.raises(fl.CheckpointError):
        iterator.load_state_dict(state)


def test_cut_connections_lose_and_repeat_nothing(s3):
    s3.put("data", DATA)
    s3.longest_answer = 200_000
    assert b"".join(fl.FixedLengthRecordDataset(f"{s3.url}/data", 1000)) == DATA
    assert s3.cuts


def test_attempts_are_bounded(s3):
    s3.put("data", DATA)
    s3.refuses = lambda request: request.startswith("GET")
    with pytest.raises(RemoteFileError, match="8 attempts"), files.open_file(f"{s3.url}/data") as file:
        file.read(10)


@pytest.mark.parametrize("new", [DATA[::-1], b"short", None])
def test_an_object_that_changes_while_open_is_an_error(s3, new):
    s3.put("data", DATA)
    before = files.file_version(url := f"{s3.url}/data")
    with files.open_file(url) as file:
        assert file.read(10) == DATA[:10]
        files.remove_file(url) if new is None else s3.put("data", new)
        with pytest.raises(fl.DataLossError, match="replaced or removed"):
            file.read()
    assert files.file_version(url) != before == files.file_version(before[0])[:1] + before[1:]


@pytest.mark.parametrize("data", [b"", b"\x1f\x8b small"])
def test_a_write_appears_when_whole_and_as_it_was_written(s3, data):
    with files.atomic_write(url := f"{s3.url}/out.gz") as file:
        file.write(data)
        file.flush()
        assert files.list_folder(s3.url) == []
    with pytest.raises(KeyboardInterrupt), files.atomic_write(url) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert files.read_bytes(url) == data and files.list_folder(s3.url) == ["out.gz"]


def test_an_upload_that_loses_a_part_publishes_nothing_and_starts_again(s3, monkeypatch):
    def write():
        with files.atomic_write(f"{s3.url}/large") as file:
            file.write(DATA * 8)

    monkeypatch.setenv("FEEDLINE_REMOTE_ATTEMPTS", "2")
    s3.put("large", b"old")
    s3.refuses = lambda request: "partNumber=2" in request
    with pytest.raises(RemoteFileError):
        write()
    assert files.read_bytes(f"{s3.url}/large") == b"old"
    s3.cuts, s3.refuses = 0, lambda request: "partNumber=2" in request and not s3.cuts
    write()
    assert files.read_bytes(f"{s3.url}/large") == DATA * 8


def test_keys_and_endpoint_in_the_url(s3, port):
    s3.put("d/text", b"one\n\xff\n")
    url = f"{s3.url.replace('//', '//key:SECRET@')}/d?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    with iter(fl.TextLineDataset(url, with_keys=True)) as iterator:
        key, line = next(iterator)
        with pytest.raises(fl.DataLossError, match="d/text") as caught:
            next(iterator)
        assert line == "one" and "SECRET" not in f"{key} {caught.value} {iterator.state_dict()}"
    assert not s3.requests
    with pytest.raises(fl.InvalidArgumentError, match="endpoint_override"):
        fl.TextLineDataset(f"{s3.url}/d?endpoint=x")


def test_a_missing_bucket_is_not_retried(s3):
    with pytest.raises(fl.Error, match="absent-bucket"), files.atomic_write("s3://absent-bucket/a") as file:
        file.write(b"x")
    assert len(s3.requests) < 3


def test_checkpoints_and_caches_in_a_bucket_and_data_that_moved_there(s3, tmp_path):
    records = [b"%d" % number for number in range(20)]
    with fl.TFRecordWriter(tmp_path / "a.tfrecord") as writer, fl.TFRecordWriter(f"{s3.url}/a.tfrecord") as remote:
        for record in records:
            writer.write(record)
            remote.write(record)
    folder = f"{s3.url}/run?region=us-east-1"
    with iter(fl.TFRecordDataset(tmp_path / "a.tfrecord")) as iterator:
        saver = fl.Saver({"train": iterator}, max_to_keep=2)
        assert saver.restore(folder) is None
        for step in range(3):
            next(iterator)
            saver.save(folder, step)
        iterator.save(f"{s3.url}/one.json")
    assert files.list_folder(folder) == ["feedline-1.json", "feedline-2.json"]
    assert fl.latest_checkpoint(folder) == f"{s3.url}/run/feedline-2.json?region=us-east-1"
    dataset = fl.TFRecordDataset(f"{s3.url}/*.tfrecord")
    with iter(dataset) as iterator:
        assert fl.Saver({"train": iterator}).restore(folder) == 2 and list(iterator) == records[3:]
        iterator.restore(f"{s3.url}/one.json")
        assert list(iterator) == records[3:]

    calls = []
    cached = dataset.map(lambda record: calls.append(record) or record).cache(f"{s3.url}/cache")
    assert list(cached) == list(cached) == calls == records


def test_a_program_that_stops_early_exits_cleanly(s3, run_python):
    s3.put("data", DATA * 8)
    script = """
        import sys, feedline as fl
        iterator = iter(fl.FixedLengthRecordDataset(sys.argv[1], 100_000))
        print(sum(len(next(iterator)) for _ in range(30)))
    """
    done = run_python(script, f"{s3.url}/data")
    assert (done.stdout, done.stderr) == ("3000000\n", "")


def test_ctrl_c_during_an_upload_never_publishes_part_of_it(s3, run_python):
    script = """
        import os, signal, sys
        from feedline.formats.storage import files, s3_store

        def send_and_interrupt(send, parts):
            send(parts[0])
            os.kill(os.getpid(), signal.SIGINT)

        s3_store._PART_BYTES, s3_store.map_in_parallel = 1000, send_and_interrupt
        with files.atomic_write(sys.argv[1]) as file:
            file.write(bytes(2000))
    """
    assert "KeyboardInterrupt" in run_python(script, url := f"{s3.url}/data", check=False).stderr
    assert s3.requests[-1].startswith("DELETE") and files.file_sizes([url]) == [None]


def test_a_small_object_is_one_request_and_whole_if_it_has_changed(s3):
    s3.put("d/a", DATA[:300_000])
    (url,) = files.expand_paths(f"{s3.url}/d")
    s3.requests.clear()
    assert files.read_bytes(url) == DATA[:300_000] and len(s3.requests) == 1
    for data in DATA[:300_001], DATA[:5], b"", b"x", DATA:
        s3.put("d/a", data)
        assert files.read_bytes(url) == data


def test_a_cache_and_an_index_know_the_versions_of_small_objects(s3, tmp_path):
    def cached():
        lines = fl.Dataset.from_tensor_slices([f"{s3.url}/a"]).flat_map(fl.TextLineDataset)
        return list(lines.map(lambda line: calls.append(line) or line).cache(tmp_path / "cache"))

    calls = []
    for line in "old", "new":
        s3.put("a", line.encode())
        assert cached() == cached() == [line]
    assert calls == ["old", "new"]
    s3.put("b", b"one\ntwo\n")
    assert sorted(fl.TextLineDataset(f"{s3.url}/b", index=True, index_dir=tmp_path).shuffle()) == ["one", "two"]


@pytest.fixture
def gate(s3, port):
    with serving(S3Gate(port)) as server:
        yield server


def test_brace_ranges_and_steps_need_no_right_to_list(s3, gate, monkeypatch):
    for number in range(2):
        s3.put(f"{number}/part-{number}", b"%d" % number)
    saver = fl.Saver({"it": iter(fl.Dataset.range(3))})
    saver.save(f"{s3.url}/run", 7)
    gate.may_list = False
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", gate.url)
    assert list(fl.TextLineDataset(s3.url + "/{0/part-0,1/part-1}")) == ["0", "1"]
    assert list(fl.TextLineDataset(s3.url + "/{1..1}/part-{1..1}")) == ["1"]
    assert saver.restore(f"{s3.url}/run", 7) == 7
    for needs_list in lambda: saver.restore(f"{s3.url}/run"), lambda: fl.TextLineDataset(f"{s3.url}/0/*"):
        with pytest.raises(RemoteFileError, match="refused"):
            needs_list()


def test_the_environments_proxy_is_used_unless_it_says_not_to(s3, gate, monkeypatch):
    s3.put("a", b"data")
    monkeypatch.setenv("http_proxy", gate.url.replace("//", "//me:word@"))
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    assert files.read_bytes(f"{s3.url}/a") == b"data" and not s3.requests
    assert gate.logins == {"Basic bWU6d29yZA=="}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert files.read_bytes(f"{s3.url}/a") == b"data" and s3.requests


def test_an_endpoint_may_have_an_underscore(s3, monkeypatch):
    class Proxy(WebHandler):
        def route(self, name, query, body, wanted, cut):
            self.send_file(f"{self.path} {self.headers['Host']}".encode(), wanted, cut)

    with serving(WebServer(Proxy)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        asked = files.read_bytes("s3://bucket/a_b?endpoint_override=my_store.localhost:9000&scheme=http")
    assert asked == b"http://my_store.localhost:9000/bucket/a_b my_store.localhost:9000"


def test_a_bucket_is_found_in_another_region(s3):
    class Elsewhere(WebHandler):
        def route(self, name, query, body, wanted, cut):
            if "/eu-west-1/" in self.headers["Authorization"]:
                return self.send_file(b"data", wanted, cut)
            self.answer(301, b"<Error><Code>PermanentRedirect</Code></Error>", {"x-amz-bucket-region": "eu-west-1"})

    with serving(WebServer(Elsewhere)) as server:
        for _ in range(2):
            assert files.read_bytes(f"s3://bucket/a?endpoint_override={server.url}") == b"data"
        assert len(server.requests) == 3


def test_a_busy_store_is_asked_again_unless_it_wants_too_long_a_pause(s3):
    with serving(WebServer()) as busy:
        url, faults = f"s3://bucket/a?endpoint_override={busy.url}", iter([503, 429])
        busy.files["bucket/a"], busy.fault = b"data", lambda offset: next(faults, None)
        assert files.read_bytes(url) == b"data" and len(busy.requests) == 3
        busy.fault, busy.fault_headers = lambda offset: 503, {"Retry-After": "3600"}
        with pytest.raises(RemoteFileError, match="pause of 3,600 seconds"):
            files.read_bytes(url)
