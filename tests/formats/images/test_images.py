import io
import struct
import sys
import threading
import zlib
from random import Random

import memory_cap
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import by_pillow, distance, encoded, picture
from PIL import Image

import feedline as fl

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
FORMATS = ["JPEG", "PNG", "GIF", "BMP", "WEBP"]


@pytest.mark.parametrize(
    ("kind", "mode", "options", "own"),
    [
        ("JPEG", "RGB", {}, 3),
        ("JPEG", "RGB", {"progressive": True}, 3),
        ("JPEG", "L", {}, 1),
        ("JPEG", "CMYK", {}, 3),
        *[("PNG", mode, {}, own) for own, mode in MODES.items()],
        ("PNG", "1", {}, 1),
        ("PNG", "P", {}, 3),
        ("PNG", "P", {"transparency": bytes(range(200))}, 4),
        ("PNG", "L", {"transparency": 128}, 2),
        ("GIF", "P", {}, 3),
        ("GIF", "P", {"transparency": 90}, 4),
        ("GIF", "P", {"save_all": True, "append_images": [Image.new("RGB", (61, 45))]}, 3),
        ("BMP", "RGB", {}, 3),
        ("BMP", "L", {}, 1),
        ("BMP", "P", {}, 3),
        ("WEBP", "RGB", {}, 3),
        ("WEBP", "RGB", {"lossless": True}, 3),
        ("WEBP", "RGBA", {}, 4),
    ],
)
def test_every_format_and_mode_gives_every_channel_count(kind, mode, options, own):
    data = encoded(picture(mode=mode), kind, **options)
    for channels in None, 0, *MODES:
        image = fl.decode_image(data, channels)
        assert (image.dtype, image.flags.c_contiguous, image.flags.writeable) == (np.uint8, True, True)
        # A JPEG stores its grey, which differs a little from that of its clipped colours.
        assert distance(image, by_pillow(data, MODES[own], MODES[channels or own])).mean() <= 0.2 * (kind == "JPEG")
    assert np.array_equal(fl.decode_image(data, crop=(3, 5, 7, 11)), fl.decode_image(data)[3:10, 5:16])
    assert fl.decode_image(data, size=(9, 100)).shape == (9, 100, own)


def test_sixteen_bits_are_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 300, 32768, 65535]], np.uint16))
    assert fl.decode_image(encoded(image, "PNG")).ravel().tolist() == [0, 1, 128, 255]
    # Older versions of Pillow write transparency only from this mode.
    image = image if int(Image.__version__.partition(".")[0]) >= 11 else image.convert("I")
    assert fl.decode_image(encoded(image, "PNG", transparency=300))[0, :, 1].tolist() == [255, 0, 255, 255]


@st.composite
def boxes(draw, height, width):
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    return top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left))


JPEGS = [
    encoded(picture(150, 70, mode, grain=2), "JPEG", **options)
    for mode, options in [
        ("L", {}),
        *[("RGB", {"subsampling": kind}) for kind in range(3)],
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_blocks": 3}),
    ]
]


@settings(max_examples=300)
@given(st.sampled_from(JPEGS), boxes(150, 70))
def test_a_cropped_jpeg_is_exactly_a_slice_of_the_whole(data, box):
    top, left, height, width = box
    assert np.array_equal(fl.decode_image(data, crop=box), by_pillow(data)[top : top + height, left : left + width])


@given(boxes(45, 61), st.tuples(st.integers(1, 90), st.integers(1, 90)), st.sampled_from(["L", "RGB"]))
def test_resizing_agrees_with_pillow(box, size, mode):
    image, (top, left, height, width) = picture(mode=mode, grain=1), box
    expected = image.crop((left, top, left + width, top + height)).resize(size[::-1], Image.BILINEAR)
    assert distance(fl.decode_image(encoded(image, "BMP"), crop=box, size=size), np.atleast_3d(expected)).max() <= 1


@pytest.mark.parametrize("side", [150, 99, 49, 24, 10])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_decoded_at_a_smaller_scale_shows_the_same_region(side, progressive):
    data = encoded(picture(403, 301, grain=50), "JPEG", quality=95, progressive=progressive)
    expected = Image.open(io.BytesIO(data)).crop((37, 21, 238, 224)).resize((side, side), Image.BILINEAR)
    assert distance(fl.decode_image(data, crop=(21, 37, 203, 201), size=side), np.asarray(expected)).mean() < 2


def test_a_harmless_flaw_is_read_and_the_crop_is_drawn_once():
    data, asked = JPEGS[3][:-2] + b"left over bytes" * 3 + b"\xff\xd9", []
    image = fl.decode_image(data, crop=lambda *shape: asked.append(shape) or (0, 0, *shape))
    assert np.array_equal(image, fl.decode_image(JPEGS[3]))
    assert asked == [(150, 70)]


# 16 x 16 grey pixels that brighten from left to right.
ARITHMETIC = bytes.fromhex(
    "ffd8ffe000104a46494600010100000100010000ffdb004300100b0c0e0c0a100e0d0e1211101318281a181616183123251d283a333d3c39"
    "33383740485c4e404457453738506d51575f626768673e4d71797064785c656763ffc9000b080010001001011100ffcc000600101005ffda"
    "0008010100003f00ff0066092a60a95b59e1f1729bacc0ffd9"
)


def test_an_arithmetic_coded_jpeg_may_be_longer_than_pillows_buffer(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 8)
    assert distance(fl.decode_image(ARITHMETIC, 2)[5, :, 0], np.arange(16) * 16).max() < 8


def test_a_kind_that_is_not_supported_is_not_called_damaged():
    twelve_bits, bmp = JPEGS[3].replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), encoded(picture(), "BMP")
    for data in twelve_bits, bmp[:30] + b"\4" + bmp[31:], encoded(picture(), "TIFF"):
        with pytest.raises(fl.Error, match=r"is not .*convert it to PNG"):
            fl.decode_image(data)


def test_an_error_of_the_crop_function_is_not_taken_for_damage():
    with pytest.raises(ZeroDivisionError):
        fl.decode_image(encoded(picture(), "PNG"), crop=lambda height, width: 1 / 0)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("crop", [None, (0, 0, 5, 5)])
def test_a_cut_image_is_refused(kind, crop):
    data = encoded(picture(), kind)
    for size in range(12, len(data) - 20, 37):
        with pytest.raises(fl.DataLossError, match=f"(?i){kind} image is cut short or damaged"):
            fl.decode_image(data[:size], crop=crop)


def test_a_jpeg_that_was_cut_and_given_an_end_is_refused():
    with pytest.raises(fl.DataLossError, match="premature end"):
        fl.decode_image(JPEGS[3][:2000] + b"\xff\xd9")


@pytest.mark.parametrize("kind", FORMATS)
def test_random_damage_gives_an_image_or_one_of_our_errors(kind):
    data, refused = encoded(picture(40, 20), kind), 0
    for rng in map(Random, range(200)):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), rng.choice([40, 700])))] = rng.randrange(256)
        try:
            assert fl.decode_image(damaged, 3, crop=(0, 0, 1, 1), size=4, max_pixels=10**6).shape == (4, 4, 3)
        except (fl.DataLossError, fl.InvalidArgumentError):
            refused += 1
    assert refused > (190 if kind == "PNG" else 0)


def claiming_to_be_enormous():
    data = {kind: bytearray(encoded(picture(), kind)) for kind in FORMATS}
    data["lossless"] = bytearray(encoded(picture(), "WEBP", lossless=True))
    data["extended"] = bytearray(encoded(picture(mode="RGBA"), "WEBP"))
    struct.pack_into(">HH", data["JPEG"], data["JPEG"].index(b"\xff\xc0") + 5, 65000, 65000)
    struct.pack_into(">II", data["PNG"], 16, 10**6, 10**6)
    struct.pack_into(">I", data["PNG"], 29, zlib.crc32(data["PNG"][12:29]))
    struct.pack_into("<HH", data["GIF"], 6, 65000, 65000)
    struct.pack_into("<II", data["BMP"], 18, 10**6, 10**6)
    struct.pack_into("<HH", data["WEBP"], 26, 16383, 16383)
    struct.pack_into("<I", data["lossless"], 21, (1 << 28) - 1)
    data["extended"][24:30] = b"\x00\xff\x00" * 2
    return data


def test_an_enormous_image_is_refused_before_memory_is_spent(tmp_path, run_python):
    pytest.importorskip("simplejpeg")
    for name, data in claiming_to_be_enormous().items():
        (tmp_path / f"{name}.image").write_bytes(data)
    printed = run_python(
        """
        import pathlib, PIL.Image, simplejpeg, feedline as fl
        from memory_cap import allow_megabytes

        allow_megabytes(100)
        for path in pathlib.Path().glob("*.image"):
            try:
                fl.decode_image(path.read_bytes())
            except fl.InvalidArgumentError as error:
                print(error)
    """,
        env=memory_cap.environment(),
    ).stdout
    assert printed.count("more than max_pixels=134217728") == 7


@pytest.mark.parametrize("kind", FORMATS)
def test_the_limit_is_exact(kind):
    data = encoded(picture(), kind)
    assert fl.decode_image(data, max_pixels=45 * 61).shape == (45, 61, 3)
    with pytest.raises(fl.InvalidArgumentError, match="45 high and 61 wide, more than max_pixels=2744"):
        fl.decode_image(data, max_pixels=45 * 61 - 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_other_threads_run_during_a_decode(kind):
    data, decoding, seen = encoded(picture(500, 500), kind), threading.Event(), []
    fl.decode_image(data)
    watcher = threading.Thread(target=lambda: seen.append(decoding.wait()))
    interval = sys.getswitchinterval()
    # No thread is now made to give up the GIL, so the watcher runs only if the decoder lets go of it.
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        decoding.set()
        assert any(fl.decode_image(data).size and seen for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"<html>", {}, "starts with b'<html>'"),
        ("cat.jpg", {}, "read_bytes"),
        ([JPEGS[0]], {}, "before batching"),
        (JPEGS[0], {"channels": 5}, "channels"),
        (JPEGS[0], {"size": 0}, "size"),
        (JPEGS[0], {"size": (1.5, 2)}, "size"),
        (JPEGS[0], {"crop": (1, 2, 3)}, "top, left, height, width"),
        (JPEGS[0], {"crop": (100, 0, 51, 1)}, "150 high and 70 wide"),
        (JPEGS[0], {"crop": (-1, 0, 5, 5)}, "inside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(data, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        fl.decode_image(data, **options)
