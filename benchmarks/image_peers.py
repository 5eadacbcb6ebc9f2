"""The image pipelines of `bench_images.py` in other libraries, each written to be as quick as that library allows.

Each function takes a `Work`, and returns a function that runs one epoch.
"""

import io
import math
import os
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

SIDE, SCALE, RATIO, JITTER = 224, (0.08, 1.0), (3 / 4, 4 / 3), (0.4, 0.4, 0.4, 0.1)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CORES = len(os.sched_getaffinity(0))


class Work(NamedTuple):
    folder: Path
    batch_size: int
    # A random resized crop, a flip and normalized planes. Otherwise it is a plain crop and a flip.
    imagenet: bool
    # By how much every JPEG can be reduced while it is decoded, for a library that takes only one factor.
    reduction: int = 1

    def files(self):
        return [(str(path), int(path.parent.name)) for path in sorted(self.folder.glob("*/*.jpg"))]


def resized_crop_box(height, width):
    """Left, top, right and bottom."""
    for _ in range(10):
        area, ratio = height * width * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
        columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if columns <= width and rows <= height:
            left, top = random.randint(0, width - columns), random.randint(0, height - rows)
            return left, top, left + columns, top + rows
    return 0, 0, width, height


def normalized(images):
    """One picture at a time, while it is in the processor's cache."""
    batch = np.empty((len(images), 3, SIDE, SIDE), np.float32)
    for planes, image in zip(batch, images, strict=True):
        np.multiply(image.transpose(2, 0, 1).copy(), (1 / 255 / STD)[:, None, None], out=planes)
        planes -= (MEAN / STD)[:, None, None]
    return batch


def dali(work):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=work.batch_size, num_threads=CORES, device_id=None, seed=0)
    def graph():
        data, labels = fn.readers.file(file_root=str(work.folder), shuffle_after_epoch=True)
        mirror = fn.random.coin_flip()
        if not work.imagenet:
            place = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
            return fn.flip(fn.decoders.image_crop(data, crop=(SIDE, SIDE), **place), horizontal=mirror), labels
        parts = fn.decoders.image_random_crop(data, random_area=SCALE, random_aspect_ratio=RATIO)
        resized = fn.resize(parts, size=(SIDE, SIDE))
        return fn.crop_mirror_normalize(resized, mean=list(255 * MEAN), std=list(255 * STD), mirror=mirror), labels

    pipeline, steps = graph(), len(work.files()) // work.batch_size
    return lambda: (np.asarray(pipeline.run()[0].as_tensor()) for _ in range(steps))


def mlx(work):
    import mlx.data

    rows = mlx.data.buffer_from_vector([{"image": path.encode(), "label": label} for path, label in work.files()])

    def epoch():
        stream = rows.shuffle().to_stream().load_image("image")
        if work.imagenet:
            stream = stream.image_random_area_crop("image", SCALE, RATIO).image_resize("image", SIDE, SIDE)
        else:
            stream = stream.image_random_crop("image", SIDE, SIDE)
        stream = stream.image_random_h_flip("image", 0.5).batch(work.batch_size)
        return (stream.key_transform("image", normalized) if work.imagenet else stream).prefetch(CORES, CORES)

    return epoch


def spdl(work):
    import cv2
    import simplejpeg
    from spdl.pipeline import PipelineBuilder

    cv2.setNumThreads(1)

    def load(path):
        data = Path(path).read_bytes()
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        if work.imagenet:
            box = resized_crop_box(height, width)
            factor = next(n for n in (8, 4, 2, 1) if n == 1 or min(box[2] - box[0], box[3] - box[1]) >= n * SIDE)
            left, top, right, bottom = (edge // factor for edge in box)
            pixels = simplejpeg.decode_jpeg(data, min_height=height // factor, min_width=width // factor)
            image = cv2.resize(pixels[top:bottom, left:right], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        else:
            top, left = random.randint(0, height - SIDE), random.randint(0, width - SIDE)
            image = simplejpeg.decode_jpeg(data)[top : top + SIDE, left : left + SIDE]
        return cv2.flip(image, 1) if random.random() < 0.5 else image

    def load_batch(rows):
        paths, labels = zip(*rows, strict=True)
        return (normalized if work.imagenet else np.stack)(list(map(load, paths))), np.array(labels)

    files = work.files()

    def epoch():
        builder = PipelineBuilder().add_source(random.sample(files, len(files))).aggregate(work.batch_size)
        pipeline = builder.pipe(load_batch, concurrency=CORES).add_sink(2).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=120)

    return epoch


def tf_data(work):
    import tensorflow as tf

    def load(path, label):
        data = tf.io.read_file(path)
        shape = tf.image.extract_jpeg_shape(data) // [work.reduction, work.reduction, 1]
        if work.imagenet:
            bounds = {"area_range": SCALE, "aspect_ratio_range": RATIO, "min_object_covered": 0}
            corner, size, _ = tf.image.sample_distorted_bounding_box(shape, [[[0.0, 0.0, 1.0, 1.0]]], **bounds)
        else:
            corner, size = tf.random.uniform([2], 0, 1 << 30, tf.int32) % (shape[:2] - SIDE + 1), [SIDE, SIDE]
        window = tf.concat([corner[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(data, window, 3, work.reduction, dct_method="INTEGER_ACCURATE")
        if not work.imagenet:
            return tf.image.random_flip_left_right(image), label
        image = tf.image.random_flip_left_right(tf.image.resize(image, (SIDE, SIDE), antialias=True))
        return tf.transpose(image, (2, 0, 1)) * (1 / 255 / STD)[:, None, None] - (MEAN / STD)[:, None, None], label

    paths, labels = map(list, zip(*work.files(), strict=True))
    rows = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)).map(load, tf.data.AUTOTUNE)
    return rows.batch(work.batch_size).prefetch(tf.data.AUTOTUNE).as_numpy_iterator


def pillow_with_jitter(work):
    """The calls that torchvision's transforms make, under torch's loader."""
    import torch
    from PIL import Image, ImageEnhance, ImageOps

    def turn_hue(image):
        hue, saturation, value = image.convert("HSV").split()
        turned = np.asarray(hue) + np.uint8(int(255 * random.uniform(-JITTER[3], JITTER[3])) % 256)
        return Image.merge("HSV", [Image.fromarray(turned), saturation, value]).convert("RGB")

    def enhancing(kind, spread):
        return lambda image: kind(image).enhance(random.uniform(1 - spread, 1 + spread))

    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    changes, files = [*map(enhancing, kinds, JITTER), turn_hue], work.files()
    mean, std = (torch.from_numpy(values)[:, None, None] for values in (MEAN, STD))

    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            path, label = files[index]
            image = Image.open(io.BytesIO(Path(path).read_bytes())).convert("RGB")
            image = image.crop(resized_crop_box(image.height, image.width)).resize((SIDE, SIDE), Image.BILINEAR)
            image = ImageOps.mirror(image) if random.random() < 0.5 else image
            for change in random.sample(changes, len(changes)):
                image = change(image)
            planes = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
            return planes.div_(255).sub_(mean).div_(std), label

    options = {"shuffle": True, "num_workers": CORES, "persistent_workers": True}
    return torch.utils.data.DataLoader(Pictures(), work.batch_size, **options).__iter__
