"""Random calls of the JPEG extension, for the tests and for `make fuzz`."""

import functools
import io
from random import Random

import numpy as np
from kernel_cases import mutated, outcome, rendering
from pictures import jpegs
from PIL import Image

from feedline.formats.kernels import python as python_kernels

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Callers refuse a larger picture from its header.
MOST_PIXELS = 1 << 20


@functools.cache
def _files():
    return [
        data for size in [(1, 1), (3, 17), (33, 2), (64, 64), (70, 131), (120, 150)] for data in jpegs(*size).values()
    ]


def _by_pillow(data, unit, channels):
    image = Image.open(io.BytesIO(data))
    image.draft("L" if channels == 1 else None, (image.width // unit, image.height // unit))
    return np.atleast_3d(image.convert(MODES[channels]))


def compare(extension, seed: int) -> bool:
    """Whether the extension took the file. If that is sound, Pillow and the Python kernel must agree with it."""
    rng = Random(seed)
    sound = data = rng.choice(_files())
    height, width = Image.open(io.BytesIO(sound)).size[::-1]
    for _ in range(rng.choice([0, 0, 1, 1, 3])):
        # Headers are a small part of a file, and have the most paths.
        end = rng.choice([min(len(data), 700), len(data)])
        data = bytes(mutated(rng, data[:end])) + data[end:]
    # An array has no spare byte at its end, as bytes have, so a sanitizer sees every read beyond it.
    file = np.frombuffer(data, np.uint8).copy()
    size = extension.jpeg_size(file)
    if size and size[0] * size[1] > MOST_PIXELS:
        return False
    unit, channels = rng.choice([1, 1, 2, 4, 8]) if min(height, width) >= 64 else 1, rng.choice([1, 2, 3, 3, 3, 4])
    *arguments, out = rendering(rng, height, width, channels)
    try:
        (taken,) = extension.render_jpegs((file, unit, *arguments, out))
    except ValueError:
        return False
    if taken and data == sound:
        channels = out.shape[0 if arguments[-1] else 2]
        expected = outcome(python_kernels, "render_image", (_by_pillow(data, unit, channels), unit, *arguments, out))
        assert expected[1][-1] == out.tobytes(), f"seed {seed}: {size}, unit {unit}, {arguments}"
    return taken
