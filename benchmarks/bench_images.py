"""`decode_images` beside DALI on the CPU, mlx-data, SPDL, tf.data and Pillow, all reading one folder of JPEGs."""

import io
import itertools
from functools import partial

import data
import image_peers
import numpy as np
from harness import Bound, Ratio, isolated, peak_megabytes, rate
from image_peers import JITTER, MEAN, SIDE, STD, Work

SMALL, LARGE = data.ROOT / "pictures-small", data.ROOT / "pictures-large"
# By folder: how many pictures, how many of those differ, their width and height, and the grain that a sensor adds.
CONTENTS = {SMALL: (2048, 256, (500, 375), 0), LARGE: (48, 3, (4000, 3000), 3)}
WORKS = {
    "imagenet": Work(SMALL, 64, imagenet=True),
    "crops": Work(SMALL, 32, imagenet=False),
    "jitter": Work(SMALL, 64, imagenet=True),
    "large": Work(LARGE, 4, imagenet=True, reduction=4),
}


def _photos(size, grain):
    import skimage.data
    from PIL import Image

    rng = np.random.default_rng(0)
    for load in itertools.cycle([skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea]):
        pixels = np.asarray(Image.fromarray(load()).rotate(rng.uniform(-9, 9)).resize(size))
        noisy = pixels + grain * rng.standard_normal((*size[::-1], 1), np.float32) if grain else pixels
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def _written(name):
    work = WORKS[name]
    count, distinct, size, grain = CONTENTS[work.folder]
    if not work.folder.exists():
        unfinished, photos = work.folder.with_suffix(".partial"), list(itertools.islice(_photos(size, grain), distinct))
        for number in range(count):
            (unfinished / str(number % 8)).mkdir(parents=True, exist_ok=True)
            (unfinished / str(number % 8) / f"{number}.jpg").write_bytes(photos[number % distinct])
        unfinished.rename(work.folder)
    return work


def feedline(work, *colour_steps):
    import feedline as fl
    from feedline.image import ChannelsFirst, Normalize, RandomCrop, RandomFlip, RandomResizedCrop

    steps = RandomCrop(SIDE), RandomFlip()
    if work.imagenet:
        steps = RandomResizedCrop(SIDE), RandomFlip(), *colour_steps, Normalize(MEAN, STD), ChannelsFirst()
    ds = fl.ImageFolder(work.folder).shuffle(seed=0).decode_images(*steps, seed=0).batch(work.batch_size).prefetch()
    epochs = itertools.count()
    return lambda: ds.with_epoch(next(epochs))


def feedline_with_jitter(work):
    from feedline.image import ColorJitter

    return feedline(work, ColorJitter(*JITTER))


def image_rate(library, name):
    work = _written(name)
    make_epoch = globals().get(library) or getattr(image_peers, library)
    return rate(make_epoch(work), len(work.files()), epochs=1)


def count_pictures(name):
    return len(_written(name).files())


def large_photo_memory():
    """What decoding 12 megapixels to 224 adds to the peak, over the 36 MB of one whole picture."""
    import feedline as fl
    from feedline.image import CenterCrop, Resize

    def decode(name):
        fl.ImageFolder(WORKS[name].folder).decode_images(Resize(256), CenterCrop(SIDE))[0]
        return peak_megabytes()

    # Writing the pictures takes memory too, so it is done in another process.
    for name in "crops", "large":
        isolated(partial(count_pictures, name))
    before = decode("crops")
    return (decode("large") - before) / 36


def beside(title, name, ours, peers, bar):
    return Ratio(title, partial(image_rate, ours, name), {peer: partial(image_rate, peer, name) for peer in peers}, bar)


PEERS = "dali", "mlx", "spdl", "tf_data"
BENCHMARKS = [
    beside("imagenet_with_jitter", "jitter", "feedline_with_jitter", ["pillow_with_jitter"], 3),
    beside("large_photos", "large", "feedline", PEERS, 1.2),
    Bound("large_photo_memory", large_photo_memory, at_most=0.25, unit="x"),
]
