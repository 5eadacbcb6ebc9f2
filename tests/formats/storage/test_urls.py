import pickle

import pytest

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage import files
from feedline.formats.storage.urls import Url, holds_secret, revealed


@pytest.mark.parametrize(
    ("url", "shown", "name"),
    [
        ("s3://bucket/a/b?.txt", "s3://bucket/a/b?.txt", "b?.txt"),
        ("s3://bucket/me@home/a%20b", "s3://bucket/me@home/a%20b", "a%20b"),
        ("s3://bucket/a?region=eu-west-1", "s3://bucket/a?region=eu-west-1", "a"),
        ("s3://key:SECRET/+x@bucket/a?region=r", "s3://***@bucket/a?region=r", "a"),
        ("s3://bucket/a?session_token=SECRET", "s3://bucket/a?***", "a"),
        ("gs://anonymous@bucket/a", "gs://anonymous@bucket/a", "a"),
        ("hdfs://node:8020/me@home/a", "hdfs://node:8020/me@home/a", "a"),
        ("https://me:SECRET@host/a%20b.gz?sig=SECRET", "https://***@host/a%20b.gz?***", "a b.gz"),
    ],
)
def test_a_url_prints_without_secrets_and_keeps_them(url, shown, name):
    path = pickle.loads(pickle.dumps(files.path_text(url)))
    assert (f"{path}", str(path), repr([path])) == (shown, shown, repr([shown]))
    assert revealed(path) == Url.parse(path).whole == url
    assert files.base_name(path) == name
    assert holds_secret(url) == ("SECRET" in url)


def test_identity_survives_signing_again_and_tells_queries_apart():
    def identity(query):
        return Url.parse(f"https://host/get?{query}").identity()

    assert identity("id=1&X-Amz-Signature=a") == identity("id=1&X-Amz-Signature=b") != identity("id=2")


def test_names_grow_before_the_query():
    assert files.join_path("s3://b/d/?region=r", "x") == "s3://b/d/x?region=r"
    assert files.join_path("s3://b", "x") == "s3://b/x"
    assert files.add_suffix("http://host/part?token=t", "-0") == "http://host/part-0?token=t"
    assert files.add_suffix("part", "-0") == "part-0"


def test_file_urls_are_local_paths(tmp_path):
    path = tmp_path / "a b"
    with files.atomic_write(path.as_uri()) as file:
        file.write(b"data")
    assert files.expand_paths(tmp_path.as_uri() + "/a*") == (str(path),)
    assert files.file_version(path.as_uri()) == (str(path), 4, path.stat().st_mtime_ns)
    with pytest.raises(InvalidArgumentError, match="file:///"):
        files.open_file("file://folder/name")


def test_a_url_that_went_through_pathlib_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for operation in files.expand_paths, files.make_folder:
        with pytest.raises(MissingFileError, match="pathlib"):
            operation(type(tmp_path)("s3://bucket/data"))


def test_other_schemes_go_to_fsspec(tmp_path):
    pytest.importorskip("fsspec")
    folder = f"memory://{tmp_path.name}/data"
    files.make_folder(folder)
    for data in b"old", b"new":
        with files.atomic_write(f"{folder}/a") as file:
            file.write(data)
    assert files.expand_paths(folder) == files.expand_paths(f"{folder}/*") == (f"{folder}/a",)
    assert files.read_bytes(f"{folder}/a") == b"new"
    files.remove_file(f"{folder}/a")
    assert files.list_folder(folder) == []
    with pytest.raises(InvalidArgumentError, match="s3://, gs://"):
        files.open_file("nonesuch://a/b")
