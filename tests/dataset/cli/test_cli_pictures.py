from pathlib import Path

import pytest
from command_line import feedline
from pictures import encoded, exif, picture
from remote_servers import WebServer, serving
from store_stubs import GcsStub, HubStub

JPEG = encoded(picture(), "JPEG")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def elements_by(entry):
    exec(entry["code"], names := {})
    return list(names["ds"])


def test_class_folders():
    tall = encoded(picture(), "JPEG", exif=exif(6))
    write({"pets/cat/1.jpg": JPEG, "pets/cat/2.jpg": tall, "pets/dog/1.jpg": JPEG, "pets/README.md": b"Pets"})
    done = feedline("inspect", "pets")
    assert (done.status, done.err) == (0, "")
    for line in "pets: 3 pictures in 2 classes", "45 to 61 high", "fl.ImageFolder('pets')", "exif_orientation=True":
        assert line in done.out
    (entry,) = feedline("inspect", "pets/", "--json").json["files"]
    assert entry["classes"] == {"cat": 2, "dog": 1}
    assert [row["label"] for row in elements_by(entry)] == [0, 0, 1]


def test_train_and_test_are_not_classes():
    write(dict.fromkeys(["pets/train/cat/1.jpg", "pets/train/dog/1.jpg", "pets/test/1.jpg"], JPEG))
    test, train = feedline("inspect", "pets", "--json").json["files"]
    assert (train["classes"], test["classes"]) == ({"cat": 1, "dog": 1}, {})
    assert (len(elements_by(train)), len(elements_by(test))) == (2, 1)


@pytest.mark.parametrize("arguments", [["photos"], ["photos/*"], ["photos/1.jpg", "photos/2.PNG"]])
def test_pictures_without_classes(arguments):
    write({"photos/1.jpg": JPEG, "photos/2.PNG": encoded(picture(), "PNG"), "photos/labels.csv": b"a,b\n"})
    (entry,) = feedline("inspect", *arguments, "--json").json["files"]
    assert [row["image"].shape for row in elements_by(entry)] == [(224, 224, 3)] * 2


@pytest.mark.parametrize("store", ["bucket", "hub"])
def test_folders_in_a_store(store, monkeypatch):
    pictures = dict.fromkeys(["pets/train/cat/1.jpg", "pets/train/dog/1.jpg", "pets/test/1.jpg"], JPEG)
    monkeypatch.setenv("no_proxy", "*")
    with serving(GcsStub()) as bucket, serving(WebServer()) as cdn, serving(HubStub(cdn)) as hub:
        if store == "hub":
            pytest.importorskip("huggingface_hub")
            monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "hf", {"endpoint": hub.url, "token": False})
            hub.commit(pictures)
            url = "hf://datasets/me/set/pets"
        else:
            bucket.files |= pictures
            url = f"gs://anonymous@b/pets?endpoint_override={bucket.url}"
        test, train = feedline("inspect", url, "--json").json["files"]
        assert (train["classes"], test["classes"]) == ({"cat": 1, "dog": 1}, {})
        assert (len(elements_by(train)), len(elements_by(test))) == (2, 1)


def test_faults_are_named():
    write({"pets/cat/1.jpg": JPEG, "pets/cat/2.jpg": b"<html>"})
    done = feedline("inspect", "pets")
    assert (done.status, "pets/cat/2.jpg: the data is not a JPEG" in done.err) == (1, True)
    Path("pets/dog").mkdir()
    done = feedline("inspect", "pets")
    assert (done.status, "'dog' of 'pets' hold no pictures" in done.err) == (1, True)
