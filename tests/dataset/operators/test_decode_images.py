import io
import pickle
import tarfile
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
from pictures import encoded, exif, picture, png, without_partial_decoding
from PIL import Image
from pipelines import block_size

import feedline as fl
from feedline._operators import decode_images
from feedline.formats.images import jpeg
from feedline.image import CenterCrop, ChannelsFirst, Normalize, RandomCrop, RandomFlip, RandomResizedCrop, Resize

D = fl.Dataset
JPEG, PNG = (encoded(picture(grain=2), kind) for kind in ("JPEG", "PNG"))
STEPS = RandomResizedCrop(16), RandomFlip(), Normalize(0.5, 0.25), ChannelsFirst()


def photos(count=24):
    return D.from_sequence([{"image": PNG if n % 5 == 0 else JPEG, "label": n} for n in range(count)])


def images_of(ds):
    return np.stack([row["image"] for row in ds])


def test_draws_belong_to_the_element_and_the_epoch():
    ds = photos().decode_images(*STEPS, seed=0)
    images = images_of(ds)
    assert (images.shape, images.dtype) == ((24, 3, 16, 16), np.float32)
    assert len({image.tobytes() for image in images}) == 24
    for workers, rows in (None, 1), (3, 2), (2, 7):
        with block_size(rows):
            assert np.array_equal(images_of(photos().decode_images(*STEPS, seed=0, num_parallel_calls=workers)), images)
    assert np.array_equal(np.concatenate([batch["image"] for batch in ds.batch(5).prefetch()]), images)
    assert np.array_equal(images_of(ds.shard(4, 1)), images[1::4])
    assert np.array_equal(pickle.loads(pickle.dumps(ds))[7]["image"], images[7])
    for other in ds.with_epoch(1), photos().decode_images(*STEPS, seed=1), photos().decode_images(*STEPS):
        assert not (images_of(other) == images).all(axis=(1, 2, 3)).any()


@pytest.mark.parametrize("seed", [0, None])
def test_it_resumes(seed):
    fl.testing.assert_resumable(photos(9).shuffle(seed=0).decode_images(*STEPS, seed=seed).batch(2).prefetch())


def test_other_steps_refuse_a_checkpoint():
    state = iter(photos().decode_images(RandomCrop(8), seed=0)).state_dict()
    with pytest.raises(fl.CheckpointError, match="RandomCrop"):
        iter(photos().decode_images(RandomCrop(9), seed=0)).load_state_dict(state)


def test_batches_that_are_kept_stay_as_they_were():
    ds = photos().decode_images(RandomResizedCrop(160), Normalize(0, 1), seed=0)
    assert np.array_equal(np.concatenate([batch["image"] for batch in list(ds.batch(2))]), images_of(ds.with_epoch(0)))
    cached = photos().decode_images(Resize((160, 160)), Normalize(0, 1)).cache().batch(2)
    for batch in cached:
        batch["image"][...] = -1
    assert min(batch["image"].min() for batch in cached.with_epoch(1)) >= 0


def test_every_kind_of_element():
    whole, pair = fl.decode_image(JPEG), namedtuple("pair", "label photo")
    assert np.array_equal(D.from_sequence([JPEG]).decode_images(key=None)[0], whole)
    for element, key in ((7, JPEG), 1), (pair(7, bytearray(JPEG)), "photo"), (pair(7, JPEG), 1):
        label, image = found = D.from_sequence([element]).decode_images(key=key)[0]
        assert (type(found), label, image.tolist()) == (type(element), 7, whole.tolist())
    as_hugging_face_stores_it = {"image": {"bytes": JPEG, "path": "a.jpg"}}
    assert np.array_equal(D.from_sequence([as_hugging_face_stores_it]).decode_images()[0]["image"], whole)
    uneven = [{"image": JPEG}, {"image": JPEG, "text": "a"}, {"image": JPEG}]
    found = list(D.from_sequence(uneven).decode_images(RandomCrop(8), seed=0))
    assert [row.keys() for row in found] == [row.keys() for row in uneven]
    assert np.array_equal(
        images_of(found), images_of(D.from_sequence(uneven[:1] * 3).decode_images(RandomCrop(8), seed=0))
    )


def test_the_spec():
    spec = fl.TensorSpec
    assert photos().decode_images(*STEPS).element_spec == {"image": spec((3, 16, 16), "f4"), "label": spec((), "i8")}
    assert D.from_sequence([JPEG]).decode_images(Resize(9), key=None).element_spec == spec((None, None, 3), "u1")
    ds = D.from_sequence([(JPEG, PNG, np.zeros((45, 61), "i4"), [])])
    found = ds.decode_images(CenterCrop((4, 8)), Resize(2), key=0, masks=(1, 2), boxes=3, channels=1).element_spec
    assert found[::2] == (spec((2, 4, 1), "u1"), spec((2, 4), "i4"))
    assert (found[1].shape[:2], found[3]) == ((2, 4), spec((None, 4), "f4"))


def test_pictures_of_any_size_are_decoded_within_a_budget():
    ds = D.from_sequence([encoded(picture(10 + n, 30), "JPEG") for n in range(12)]).decode_images(key=None)
    with mock.patch.object(decode_images, "MOST_BYTES_AT_ONCE", 2000), block_size(12):
        assert [len(image) for image in ds] == list(range(10, 22))
        assert sorted(map(len, ds.shuffle(seed=0))) == list(range(10, 22))


def test_masks_keep_their_ids_and_follow_the_picture():
    ids = np.random.default_rng(0).integers(0, 4, (9, 12)).repeat(5, 0).repeat(5, 1).astype(np.uint8)
    coloured = Image.fromarray(ids)
    coloured.putpalette(bytes(range(90, 102)))
    masks = {
        "array": ids.astype(np.int64),
        "palette": encoded(coloured, "PNG", transparency=0),
        "two bits": png(ids[..., None], 2, 0),
        "deep": encoded(Image.fromarray(ids.astype(np.uint16) * 300), "PNG"),
        "layers": np.dstack([ids == 1, ids == 2]),
    }
    rows = D.from_sequence([{"image": encoded(Image.fromarray(ids * 60), "PNG"), **masks}] * 6)
    steps = RandomResizedCrop(48, (0.3, 1)), RandomFlip(), ChannelsFirst()
    (batch,) = rows.decode_images(*steps, masks=list(masks), channels=1, seed=0).batch(6)
    found = batch["array"]
    assert [batch[name].dtype for name in masks] == [np.int64, np.uint8, np.uint8, np.uint16, bool]
    assert (found.shape, np.unique(found).tolist()) == ((6, 48, 48), [0, 1, 2, 3])
    assert (np.round(batch["image"][:, 0] / 60) == found).mean() > 0.75
    for same in batch["palette"], batch["two bits"], batch["deep"] / 300:
        assert np.array_equal(same, found)
    assert np.array_equal(batch["layers"], np.stack([found == 1, found == 2], axis=-1))


def test_masks_and_boxes_are_those_of_the_upright_picture():
    ids = np.arange(6, dtype=np.uint8).reshape(2, 3)
    turned = encoded(Image.fromarray(ids), "PNG", exif=exif(6))
    ds = D.from_sequence([(turned, turned, np.rot90(ids, -1), [[0, 0, 2, 3]])])
    image, *masks, boxes = ds.decode_images(key=0, masks=(1, 2), boxes=3, channels=1, exif_orientation=True)[0]
    assert image[..., 0].tolist() == masks[0].tolist() == masks[1].tolist() == [[3, 0], [4, 1], [5, 2]]
    assert boxes.tolist() == [[0, 0, 2, 3]]


def test_boxes_are_moved_and_clipped_and_none_is_removed():
    boxes = np.array([[20, 10, 30, 20], [0, 0, 25, 45], [0, 0, 5, 5]])
    ds = D.from_sequence([{"image": JPEG, "boxes": boxes}, {"image": JPEG, "boxes": []}])
    some, none = ds.decode_images(CenterCrop((25, 41)), Resize((50, 82)), RandomFlip(1), boxes=["boxes"])
    assert some["boxes"].tolist() == [[42, 0, 62, 20], [52, 0, 82, 50], [82, 0, 82, 0]]
    assert (none["boxes"].shape, none["boxes"].dtype, some["boxes"].dtype) == ((0, 4), np.float32, np.float32)


BAD = {
    "cut JPEG": (JPEG[:-300], fl.DataLossError, "JPEG image is cut short"),
    "cut JPEG with an end": (JPEG[:700] + b"\xff\xd9", fl.DataLossError, "JPEG image is cut short"),
    "cut header": (JPEG[:100], fl.DataLossError, "JPEG image is cut short"),
    "cut PNG": (PNG[:-300], fl.DataLossError, "PNG image is cut short"),
    "web page": (b"<html>", fl.InvalidArgumentError, "not a JPEG"),
    "oversized": (encoded(picture(100, 100), "JPEG"), fl.InvalidArgumentError, "more than max_pixels=9999"),
    "small": (encoded(picture(7, 30), "JPEG"), fl.InvalidArgumentError, r"7 high and 30 wide.*put Resize\(8\)"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_picture_is_named_and_dropped_alone(name, tmp_path, capfd):
    data, kind, message = BAD[name]

    def read(sixth):
        with fl.TFRecordWriter(path := tmp_path / f"photos-{len(sixth)}.tfrecord") as writer:
            for n in range(12):
                writer.write(fl.encode_example({"image": sixth if n == 5 else JPEG}))
        rows = fl.TFRecordDataset(path).parse_example({"image": fl.FixedLenFeature((), bytes)})
        return rows.decode_images(RandomCrop(8), seed=0, max_pixels=9999)

    sound, ds, given = images_of(read(JPEG)), read(data), []
    with block_size(8):
        with pytest.raises(kind, match=rf"(?s){message}.*photos-\d+.tfrecord, record 6"):
            given.extend(ds)
        assert np.array_equal(images_of(given), sound[:5])
        assert np.array_equal(images_of(ds.ignore_errors(log_warning=False)), np.delete(sound, 5, axis=0))
    assert capfd.readouterr() == ("", "")


def test_a_sample_that_lacks_its_picture_is_dropped_alone(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in "0.jpg", "1.txt", "2.jpg":
            (member := tarfile.TarInfo(name)).size = len(JPEG)
            archive.addfile(member, io.BytesIO(JPEG))
    ds = fl.TarDataset(tmp_path / "a.tar").decode_images(CenterCrop(8), key="jpg")
    with pytest.raises(fl.InvalidArgumentError, match=r"(?s)looks for 'jpg'.*'txt'.*a\.tar"):
        list(ds)
    assert [row["__key__"] for row in ds.ignore_errors()] == ["0", "2"]


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        (JPEG, {}, "pass key=None"),
        ((JPEG, 1), {}, r"has \[0, 1\]; name one of those in key="),
        ({"image": JPEG}, {"masks": "ids"}, "in masks="),
        ({"image": "cat.jpg"}, {}, "read the file in a map"),
        ({"image": {"bytes": None, "path": "cat.jpg"}}, {}, "read the file in a map"),
        ({"image": picture()}, {}, "decoded already.*decode=False"),
        ({"image": None}, {}, "not NoneType"),
        ({"image": np.array([JPEG], object)}, {}, "before batch"),
        ({"image": JPEG, "m": np.zeros((61, 45))}, {"masks": "m"}, "'m' is 61 high and 45 wide, but its picture is 45"),
        ({"image": JPEG, "m": "mask.png"}, {"masks": "m"}, "'m' must be the bytes of an image"),
        ({"image": JPEG, "m": [[1], []]}, {"masks": "m"}, "'m' must be the bytes of an image"),
        ({"image": JPEG, "m": b"junk"}, {"masks": "m"}, "in the mask 'm', the data is not"),
        ({"image": JPEG, "b": [1, 2, 3, 4]}, {"boxes": "b"}, r"n x 4 numbers, not of shape \(4,\)"),
        ({"image": JPEG, "b": None}, {"boxes": "b"}, "n x 4 numbers, not None"),
        ({"image": JPEG, "b": [[30, 30, 5, 5]]}, {"boxes": "b"}, "a width and a height"),
        (JPEG, {"key": None, "masks": "m"}, "key must name"),
        ({"image": JPEG}, {"masks": "image"}, "different fields"),
        ({"image": JPEG}, {"masks": np.zeros((4, 4))}, "masks must name a dict's key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_that_do_not_fit(element, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(D.from_sequence([element]).decode_images(**options))


def test_a_sliver_is_not_stretched_beyond_memory():
    ds = D.from_sequence([encoded(picture(1, 60000), "JPEG")])
    assert ds.decode_images(Resize(256), CenterCrop(224), key=None)[0].shape == (224, 224, 3)
    for steps in [Resize(256)], [Resize(4000), CenterCrop(224)]:
        with pytest.raises(fl.InvalidArgumentError, match="the steps make the image"):
            ds.decode_images(*steps, key=None)[0]


def test_explain_says_when_the_extension_is_missing():
    ds = photos().decode_images(CenterCrop(8))
    assert ("libjpeg-dev" in ds.explain()) == (jpeg.partial_decoder() is None)
    assert "Randomness" not in ds.explain()
    with without_partial_decoding():
        assert "libjpeg-dev" in ds.explain()
