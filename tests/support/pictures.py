"""Pictures for tests, in the forms that cameras and other programs save them in."""

import io
import struct
import zlib
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
from PIL import Image

from feedline.formats.images import jpeg

# Each pass of an interlaced PNG: its first row and column, and the steps between them.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def picture(height=45, width=61, mode="RGB", grain=8):
    coarse = np.random.default_rng(0).integers(0, 256, (height // grain + 1, width // grain + 1, 4), np.uint8)
    image = Image.merge("RGBA", [Image.fromarray(plane).resize((width, height)) for plane in coarse.transpose(2, 0, 1)])
    return image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def by_pillow(data, *modes):
    image = Image.open(io.BytesIO(data))
    for mode in modes:
        image = image.convert(mode)
    return np.atleast_3d(image)


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second)


def jpegs(height, width):
    """One of each kind, by name. High qualities make even small ones long enough for the extension to trim them."""
    colour = picture(height, width, grain=2)
    found = {}
    with suppress(ModuleNotFoundError):
        import simplejpeg

        found |= {name: simplejpeg.encode_jpeg(np.array(colour), 95, colorsubsampling=name) for name in ("440", "411")}
    for name in "4:4:4", "4:2:2", "4:2:0":
        found[name] = encoded(colour, "JPEG", subsampling=name, quality=95)
        found[f"{name} progressive"] = encoded(colour, "JPEG", subsampling=name, progressive=True)
        found[f"{name} restarts"] = encoded(colour, "JPEG", subsampling=name, restart_marker_blocks=3)
    found["full blocks"] = encoded(colour, "JPEG", quality=100)
    found["own tables"] = encoded(colour, "JPEG", quality=98, optimize=True)
    found["rgb"] = encoded(colour, "JPEG", keep_rgb=True)
    found["grey"] = encoded(colour.convert("L"), "JPEG", quality=100)
    found["grey, subsampled"] = encoded(colour.convert("L"), "JPEG", subsampling="4:2:0", quality=100)
    found["cmyk"] = encoded(colour.convert("CMYK"), "JPEG")
    return found | {"4 x 2": sampled_jpeg(height, width, 4, 2), "2 x 4": sampled_jpeg(height, width, 2, 4)}


def sampled_jpeg(height, width, across, down):
    """Pillow cannot write every sampling, so this is the blocks of a grey file under the header of a colour one."""
    count = -(-height // (8 * down)) * -(-width // (8 * across)) * (across * down + 2)
    # Every block has the same mean, since it now follows another neighbour.
    noise = np.random.default_rng(0).integers(-60, 60, (count, 4, 8))
    blocks = 128 + np.concatenate([noise, -noise], axis=1)
    grey = encoded(Image.fromarray(blocks.reshape(-1, 8).astype(np.uint8)), "JPEG", quality=95)
    frame, scan = grey.index(b"\xff\xc0"), grey.index(b"\xff\xda")
    components = bytes([1, 16 * across + down, 0, 2, 17, 0, 3, 17, 0])
    header = struct.pack(">HHBHHB", 0xFFC0, 17, 8, height, width, 3) + components + grey[frame + 13 : scan]
    return grey[:frame] + header + bytes.fromhex("ffda000c03010002000300003f00") + grey[scan + 10 :]


@contextmanager
def without_partial_decoding():
    with mock.patch.object(jpeg, "partial_decoder", lambda: None):
        yield


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png(samples, depth, colour_type, *extra_chunks, interlaced=False):
    """Pillow writes only some of PNG's modes. `samples` is height x width x channels."""

    def packed(row):
        bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
        return b"\0" + np.packbits(bits.astype(np.uint8)).tobytes()

    passes = [samples[y::down, x::across] for y, x, down, across in (ADAM7 if interlaced else [(0, 0, 1, 1)])]
    stream = zlib.compress(b"".join(packed(row) for part in passes if part.size for row in part))
    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], depth, colour_type, 0, 0, interlaced)
    pixels = [chunk(b"IDAT", stream[:9]), chunk(b"IDAT", stream[9:])]
    return b"".join([b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), *extra_chunks, *pixels, chunk(b"IEND", b"")])


def with_segment(data, marker, content):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + data[2:]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()
