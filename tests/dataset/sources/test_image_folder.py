import os
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
from pictures import encoded, picture
from pipelines import block_size
from remote_servers import WebServer, serving

import feedline as fl
from feedline._sources import image_folder

# In torchvision's order: capitals first, digits as text, and a folder's own files before its inner folders.
PICTURES = ["Zebra/1.JPG", "cat/10.png", "cat/2.jpeg", "cat/z.webp", "cat/kittens/a.jpg", "hot dog/[1].bmp"]
OTHERS = [
    "README.txt",
    "cover.jpg",
    ".git/x.jpg",
    "__MACOSX/cat/._1.jpg",
    "cat/._2.jpeg",
    "cat/Thumbs.db",
    "cat/.ipynb_checkpoints/2.jpeg",
]


@pytest.fixture
def root(tmp_path):
    for name in PICTURES + OTHERS:
        (path := tmp_path / "pets [all]" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
    return tmp_path / "pets [all]"


def names_and_labels(ds):
    return [(row["image"].decode(), row["label"]) for row in ds]


def test_it_lists_as_torchvision_does(root):
    ds = fl.ImageFolder(root)
    assert (ds.classes, len(ds)) == (["Zebra", "cat", "hot dog"], 6)
    assert names_and_labels(ds) == list(zip(PICTURES, [0, 1, 1, 1, 1, 2], strict=True))
    assert ds[-1] == {"image": PICTURES[-1].encode(), "label": 2, "path": str(root / PICTURES[-1])}
    assert [type(value) for value in ds[0].values()] == [bytes, np.int64, str]
    assert {name: spec.dtype for name, spec in ds.element_spec.items()} == {"image": bytes, "label": "i8", "path": str}


def test_a_pickled_folder_keeps_its_classes(root):
    folder = fl.ImageFolder(root)
    copy = pickle.loads(pickle.dumps(folder))
    assert copy.classes == folder.classes and names_and_labels(copy) == names_and_labels(folder)


def test_a_remote_folder_gives_the_same(root, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(WebServer()) as server:
        server.files |= {f"pets/{name}": name.encode() for name in PICTURES + OTHERS}
        remote = fl.ImageFolder(f"{server.url}/pets")
        assert remote.classes == fl.ImageFolder(root).classes
        assert names_and_labels(remote.shuffle(seed=0)) == names_and_labels(fl.ImageFolder(root).shuffle(seed=0))


def test_a_web_servers_escapes_do_not_change_the_order(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    names = ["cat/Z.jpg", "cat/[1].jpg", "cat/é.jpg", "cat/a/1.jpg", "cat/ü/1.jpg"]
    with serving(WebServer()) as server:
        server.files |= {f"pets/{name}": name.encode() for name in names}
        assert names_and_labels(fl.ImageFolder(f"{server.url}/pets")) == [(name, 0) for name in names]


def test_a_class_may_be_named_like_a_picture(root):
    (root / "cat").rename(root / "cat.gif")
    assert fl.ImageFolder(root).classes == ["Zebra", "cat.gif", "hot dog"]


def test_classes_choose_folders_and_labels(root):
    assert names_and_labels(fl.ImageFolder(root, ["hot dog", "Zebra"])) == [(PICTURES[5], 0), (PICTURES[0], 1)]
    lacking_one = fl.ImageFolder(root, ["Zebra", "ant", "cat", "hot dog"])
    assert [row["label"] for row in lacking_one] == [0, 2, 2, 2, 2, 3]


def test_only_wanted_pictures_are_read(root):
    ds = fl.ImageFolder(root)
    for name in PICTURES[::2]:
        (root / name).unlink()
    assert [name for name, _ in names_and_labels(ds.shard(2, 1))] == PICTURES[1::2]
    with pytest.raises(FileNotFoundError, match=r"1\.JPG"):
        list(ds)
    assert sorted(name for name, _ in names_and_labels(ds.shuffle(seed=0).ignore_errors())) == sorted(PICTURES[1::2])


def test_large_files_are_read_within_a_budget(root):
    with mock.patch.object(image_folder, "MOST_BYTES_AT_ONCE", 15), block_size(6):
        assert sorted(name for name, _ in names_and_labels(fl.ImageFolder(root).shuffle(seed=0))) == sorted(PICTURES)


def test_a_checkpoint_follows_the_folder_but_not_other_pictures(root, tmp_path):
    fl.testing.assert_resumable(fl.ImageFolder(root).shuffle(seed=0).batch(2))
    it = iter(fl.ImageFolder(root))
    next(it)
    moved = shutil.copytree(root, tmp_path / "moved")
    (again := iter(fl.ImageFolder(moved))).load_state_dict(it.state_dict())
    assert next(again)["image"].decode() == PICTURES[1]
    (moved / "cat/z.webp").rename(moved / "hot dog/A.webp")
    with pytest.raises(fl.CheckpointError, match="list_pictures"):
        iter(fl.ImageFolder(moved)).load_state_dict(it.state_dict())


def test_a_damaged_picture_is_named_after_a_shuffle(root):
    for name in PICTURES:
        (root / name).write_bytes(encoded(picture(), "JPEG")[: 900 if name == "cat/z.webp" else None])
    ds = fl.ImageFolder(root).shuffle(seed=0).decode_images()
    with pytest.raises(fl.DataLossError, match=r"(?s)cut short.*cat/z\.webp"):
        list(ds)
    assert len(list(ds.ignore_errors())) == 5


def test_folders_that_do_not_fit(root):
    def refused(message, *arguments):
        with pytest.raises(fl.InvalidArgumentError, match=message):
            fl.ImageFolder(*arguments)

    refused("is not a folder", root / "nowhere")
    refused("no class folders.*list_files", root / "Zebra")
    refused("no folder for the classes 'Cat', but has 'cat'", root, ["Zebra", "Cat", "hot dog"])
    refused("more than once", root, ["cat", "cat"])
    refused("a list of the names", root, "cat")
    os.mkdir(root / "ant")
    os.mkdir(root / "bee")
    (root / "bee/notes.txt").touch()
    refused("'ant', 'bee' of .* hold no pictures.*pass classes=", root)
    refused("hold no pictures", root, ["ant"])
    assert len(fl.ImageFolder(root, ["ant", "cat"])) == 4
