"""`decode_image` gives what the file stores: every PNG mode, 16 bits, palettes, orientation, and whatever metadata."""

import io
import zlib

import numpy as np
import pytest
from pictures import chunk, distance, encoded, exif, picture, png, with_segment
from PIL import Image, ImageOps

import feedline as fl

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
CHANNELS = {GREY: 1, RGB: 3, GREY_ALPHA: 2, RGBA: 4}
DIRECT = [(GREY, 1), (GREY, 2), (GREY, 4), *((kind, depth) for kind in CHANNELS for depth in (8, 16))]


def samples_of(depth, channels):
    return np.random.default_rng(0).integers(0, 1 << depth, (11, 13, channels))


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(("kind", "depth"), DIRECT)
def test_every_png_mode_has_its_channels_and_values(kind, depth, transparent, interlaced):
    expected = samples = samples_of(depth, CHANNELS[kind])
    extra, top = [], (1 << depth) - 1
    if transparent and kind in (GREY, RGB):
        samples[0, 1] = samples[0, 0] ^ 1
        extra = [chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())]
        expected = np.dstack([samples, top * (samples != samples[0, 0]).any(axis=2)])
    data = png(samples, depth, kind, *extra, interlaced=interlaced)
    shallow = expected >> 8 if depth == 16 else expected * 255 // top
    assert np.array_equal(fl.decode_image(data), shallow)
    deep = fl.decode_image(data, dtype=np.uint16)
    assert deep.dtype == np.uint16
    assert np.array_equal(deep, expected if depth == 16 else shallow)
    whole = Image.fromarray(shallow.astype(np.uint8).squeeze())
    for channels, mode in enumerate(["L", "LA", "RGB", "RGBA"], 1):
        assert np.array_equal(fl.decode_image(data, channels), np.atleast_3d(whole.convert(mode)))
        upper = fl.decode_image(data, channels, dtype=np.uint16) >> 8 * (depth == 16)
        assert distance(upper, fl.decode_image(data, channels)).max() <= 1


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_a_palette_gives_colours_or_indexes(depth):
    indexes, colours = samples_of(depth, 1), np.random.default_rng(1).integers(0, 256, (1 << depth, 3), np.uint8)
    table = chunk(b"PLTE", colours.tobytes())
    plain, clear = png(indexes, depth, PALETTE, table), png(indexes, depth, PALETTE, table, chunk(b"tRNS", b"\7"))
    assert np.array_equal(fl.decode_image(plain), colours[indexes[..., 0]])
    assert np.array_equal(fl.decode_image(clear)[..., 3:], np.where(indexes, 255, 7))
    for data in plain, clear, png(indexes, depth, GREY):
        assert np.array_equal(fl.decode_image(data, palette="index"), indexes)
    with pytest.raises(fl.DataLossError, match="lacks its palette"):
        fl.decode_image(png(indexes, depth, PALETTE))


@pytest.mark.parametrize("kind", ["GIF", "BMP"])
def test_other_formats_give_their_indexes(kind):
    data = encoded(picture(mode="P"), kind)
    assert np.array_equal(fl.decode_image(data, palette="index")[..., 0], Image.open(io.BytesIO(data)))


def test_a_shallow_depth_in_sixteen_bits_is_kept():
    data = encoded(Image.fromarray(np.full((9, 9), 200, np.uint16)), "PNG")
    for options in {}, {"size": 4}, {"size": 20, "interpolation": "nearest"}, {"crop": (1, 1, 2, 2)}:
        assert np.unique(fl.decode_image(data, dtype=np.uint16, **options)).tolist() == [200]


@pytest.mark.parametrize("size", [(5, 7), (10, 20), (15, 30), (77, 91)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_nearest_is_pillows(kind, size):
    data = encoded(picture(90, 80, grain=1), kind)
    expected = Image.open(io.BytesIO(data)).crop((3, 2, 63, 32)).resize(size[::-1], Image.NEAREST)
    assert np.array_equal(fl.decode_image(data, crop=(2, 3, 30, 60), size=size, interpolation="nearest"), expected)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_comes_before_the_crop(kind, orientation):
    data = encoded(picture(), kind, exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert fl.decode_image(data).shape == (45, 61, 3)
    assert np.array_equal(fl.decode_image(data, exif_orientation=True), upright)
    part, options = upright.crop((5, 3, 35, 23)), {"crop": (3, 5, 20, 30), "exif_orientation": True}
    assert np.array_equal(fl.decode_image(data, **options), part)
    resized = np.array(part.resize((17, 11), Image.BILINEAR))
    assert distance(fl.decode_image(data, size=(11, 17), **options), resized).max() <= 1


def with_bad_metadata():
    samples, bomb = samples_of(8, 3), zlib.compress(bytes(5 << 20))
    chunks = {
        "long text": chunk(b"zTXt", b"Comment\0\0" + bomb),
        "large profile": chunk(b"iCCP", b"icc\0\0" + bomb),
        "profile of an unknown method": chunk(b"iCCP", b"icc\0\7abc"),
        "wrong checksum": chunk(b"tEXt", b"a\0b")[:-1] + b"!",
        "short gamma": chunk(b"gAMA", b"\1"),
        "short resolution": chunk(b"pHYs", b"\1"),
        "no frames": chunk(b"acTL", bytes(8)),
        "damaged exif": chunk(b"eXIf", b"MM\0*\xff\xff\xff\xff"),
    }
    for name, extra in chunks.items():
        yield pytest.param(png(samples, 8, RGB), png(samples, 8, RGB, extra), id=f"PNG, {name}")
    segments = {
        "cut exif": (0xE1, exif(6)[:17]),
        "exif of noise": (0xE1, b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + b"\x1a\1\5\0\xff\xff\xff\x7f" * 9),
        "short JFIF": (0xE0, b"JFIF\0"),
        "unknown JFIF": (0xE0, b"JFIF\0\7\7" + bytes(7)),
        "short profile": (0xE2, b"ICC_PROFILE\0"),
        "short Adobe": (0xEE, b"Adobe"),
        "Photoshop": (0xED, b"Photoshop 3.0\08BIM\x03\xed\0\0\0\0\0\1x"),
    }
    for mode in "RGB", "CMYK":
        data = encoded(picture(mode=mode), "JPEG")
        for name, segment in segments.items():
            yield pytest.param(data, with_segment(data, *segment), id=f"{mode} JPEG, {name}")
    yield pytest.param(encoded(picture(), "WEBP"), encoded(picture(), "WEBP", exif=b"Exif\0\0junk"), id="WebP")


@pytest.mark.parametrize(("clean", "data"), list(with_bad_metadata()))
def test_metadata_never_stops_a_picture(clean, data):
    expected = fl.decode_image(clean)
    assert np.array_equal(fl.decode_image(data, exif_orientation=True), expected)
    assert np.array_equal(fl.Dataset.from_sequence([data]).decode_images(key=None, exif_orientation=True)[0], expected)


@pytest.mark.parametrize("depth", [2, 16])
def test_a_png_that_lacks_rows_is_refused(depth):
    whole = png(samples_of(depth, 1), depth, GREY)
    second_half = whole.rindex(b"IDAT") - 4
    with pytest.raises(fl.DataLossError, match="PNG image is cut short"):
        fl.decode_image(whole[:second_half] + chunk(b"IEND", b""))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": np.float32}, "np.uint8 or np.uint16"),
        ({"dtype": "nothing"}, "np.uint8 or np.uint16"),
        ({"interpolation": "cubic"}, "'bilinear' or 'nearest'"),
        ({"palette": True}, "'rgb' or 'index'"),
        ({"palette": "index", "size": 4}, 'interpolation="nearest"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        fl.decode_image(encoded(picture(), "PNG"), **options)
