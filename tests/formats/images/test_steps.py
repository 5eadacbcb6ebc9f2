"""The steps of `feedline.image` against Pillow, with and without the libjpeg-turbo extension."""

import io
from collections import Counter

import jpeg_cases
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import by_pillow, distance, encoded, exif, jpegs, picture, without_partial_decoding
from PIL import Image, ImageEnhance, ImageOps

import feedline as fl
from feedline.formats.images import jpeg
from feedline.formats.images.canvases import Canvas, PictureCanvas
from feedline.formats.images.rendering import Renderer
from feedline.formats.images.steps import Recipe
from feedline.formats.kernels.codes import Adjustment
from feedline.image import (
    CenterCrop,
    ChannelsFirst,
    ColorJitter,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
JPEGS = jpegs(99, 150)
ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]


class InPillow(Canvas):
    """Applies each step in turn, as torchvision does to a Pillow image."""

    def __init__(self, image, resample=Image.BILINEAR):
        self.image, self.resample = image, resample

    height = property(lambda self: self.image.height)
    width = property(lambda self: self.image.width)

    def crop(self, top, left, height, width):
        self.image = self.image.crop((left, top, left + width, top + height))

    def resize(self, height, width):
        self.image = self.image.resize((width, height), self.resample)

    def pad(self, margins):
        self.image = ImageOps.expand(self.image, margins)

    def flip(self):
        self.image = ImageOps.mirror(self.image)

    def adjust(self, adjustments):
        for kind, amount in adjustments if self.resample == Image.BILINEAR else ():
            if kind != Adjustment.HUE:
                self.image = ENHANCERS[kind](self.image).enhance(amount)
            elif self.image.mode != "L":
                hue, *others = self.image.convert("HSV").split()
                turned = hue.point([(old + int(amount)) % 256 for old in range(256)])
                self.image = Image.merge("HSV", [turned, *others]).convert("RGB")


def draws_for(recipe, seed):
    return np.random.default_rng(seed).random(recipe.draws).tolist()


def rendered(data, *steps, seed=0, channels=3, exif_orientation=False):
    recipe = Recipe(steps, channels)
    renderer = Renderer(recipe, 1 << 27, exif_orientation)
    plan = renderer.plan(data, draws_for(recipe, seed))
    out = np.empty(recipe.shape(plan.canvas.height, plan.canvas.width), recipe.dtype)
    assert renderer.render([plan], [out]) == (1, None)
    return out


def in_pillow(image, *steps, seed=0, resample=Image.BILINEAR):
    recipe, canvas = Recipe(steps, 3), InPillow(image, resample)
    recipe.apply(canvas, draws_for(recipe, seed))
    return np.atleast_3d(canvas.image)


def sides(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


seeds = st.integers(0, 1000)
crops = st.one_of(
    st.builds(CenterCrop, sides(1, 30)),
    st.builds(RandomCrop, sides(1, 30), st.sampled_from([0, 0, 3, (2, 40), (1, 0, 2, 5)])),
)
resizes = st.builds(Resize, st.integers(30, 90) | sides(30, 90)) | st.builds(RandomResizedCrop, sides(30, 90))
flips = st.builds(RandomFlip, st.sampled_from([0.5, 1]))
geometry = st.builds(
    lambda first, crop, last: [*first, *crop, *last],
    st.lists(resizes | flips | st.just(RandomCrop(30)), max_size=2),
    st.lists(crops, max_size=1),
    st.lists(flips, max_size=1) | st.just([Resize((9, 14))]),
).filter(lambda steps: sum(isinstance(step, Resize | RandomResizedCrop) for step in steps) <= 2)


@settings(max_examples=200)
@given(geometry, seeds, st.sampled_from([("JPEG", 3), ("JPEG", 1), ("BMP", 3)]), st.integers(1, 8))
def test_geometry_is_within_two_levels_of_pillow(steps, seed, form, orientation):
    """The picture is noise, which shows any shift, and too small to be decoded at a reduced scale."""
    kind, channels = form
    data = encoded(picture(45, 61, MODES[channels], grain=1), kind, exif=exif(orientation))
    expected = in_pillow(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), *steps, seed=seed)
    assert distance(rendered(data, *steps, seed=seed, channels=channels, exif_orientation=True), expected).max() <= 2


@given(geometry, seeds)
def test_masks_and_boxes_follow_the_picture(steps, seed):
    recipe, ids = Recipe(steps, 3), np.arange(1, 45 * 61 + 1, dtype=np.int32).reshape(45, 61)
    renderer, inside = Renderer(recipe, 1 << 27, False), np.zeros((45, 61), bool)
    plan = renderer.plan(encoded(picture(), "BMP"), draws_for(recipe, seed))
    inside[10:33, 7:40] = True
    masks = renderer.masks(plan, {"ids": ids, "inside": inside})
    assert np.array_equal(
        masks["ids"], in_pillow(Image.fromarray(ids), *steps, seed=seed, resample=Image.NEAREST)[..., 0]
    )
    ((x0, y0, x1, y1),) = renderer.boxes(plan, {"box": [[7, 10, 40, 33]]})["box"]
    assert 0 <= x0 <= x1 <= plan.canvas.width
    assert 0 <= y0 <= y1 <= plan.canvas.height
    rows, columns = np.nonzero(masks["inside"])
    if len(rows) and sum(isinstance(step, Resize | RandomResizedCrop) for step in steps) < 2:
        outline = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert np.abs(np.subtract(outline, [x0, y0, x1, y1])).max() <= 0.501


@settings(max_examples=600)
@given(st.sampled_from(list(JPEGS)), sides(1, 99), seeds)
def test_a_crop_is_exactly_the_slice_of_the_whole(kind, size, seed):
    whole = Image.fromarray(by_pillow(JPEGS[kind], "RGB"))
    steps = RandomCrop(size), RandomFlip()
    assert np.array_equal(rendered(JPEGS[kind], *steps, seed=seed), in_pillow(whole, *steps, seed=seed))


def test_a_crop_may_need_codes_that_the_files_own_tables_lack():
    """Neighbouring blocks are alike, but the first of a trimmed row is far from what comes before it."""
    y, x = np.mgrid[:200, :400]
    shades = 128 + 110 * np.cos(np.pi * x / 200) * np.cos(y / 400) + np.random.default_rng(0).integers(9, size=x.shape)
    data = encoded(
        Image.fromarray(np.where(x + y < 64, 128 + 1.5 * (x + y), shades).astype("u1")),
        "JPEG",
        quality=98,
        optimize=True,
    )
    for seed in range(20):
        steps, whole = [RandomCrop((60, 150))], Image.open(io.BytesIO(data))
        assert np.array_equal(rendered(data, *steps, seed=seed, channels=1), in_pillow(whole, *steps, seed=seed))


@settings(max_examples=400)
@given(st.sampled_from(list(JPEGS)), sides(1, 40), st.sampled_from(list(MODES)), seeds, st.booleans())
def test_the_pixels_are_the_same_without_the_extension(kind, size, channels, seed, flawed):
    # Only a decoder that reads to the end of the file meets these bytes.
    data = JPEGS[kind][:-2] + b"stray bytes" * 3 * flawed + b"\xff\xd9"
    steps = RandomResizedCrop(size, (0.01, 1)), RandomCrop((1 + size[0] // 2, 1 + size[1] // 2))
    with_it = rendered(data, *steps, seed=seed, channels=channels)
    with without_partial_decoding():
        assert np.array_equal(rendered(data, *steps, seed=seed, channels=channels), with_it)


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("size", [(40, 60), (20, 30), (10, 15)])
def test_a_reduced_scale_is_the_same_without_the_extension(kind, size):
    steps = CenterCrop((80, 120)), Resize(size)
    with_it = rendered(JPEGS[kind], *steps)
    with without_partial_decoding():
        assert np.array_equal(rendered(JPEGS[kind], *steps), with_it)


@pytest.mark.parametrize("kind", JPEGS)
def test_the_extension_takes_every_ordinary_jpeg(kind):
    decoder = jpeg.partial_decoder() or pytest.skip("the extension is not in use")
    axis = 8, 40, 10, 0, 10, False
    call = JPEGS[kind], 2, axis, axis, (), (), False, np.empty((10, 10, 3), np.uint8)
    assert decoder.render_jpegs(call, call) == [kind not in ("cmyk", "4 x 2", "2 x 4")] * 2


def test_the_extension_survives_random_calls_in_silence(capfd):
    decoder = jpeg.partial_decoder() or pytest.skip("the extension is not in use")
    assert 50 < sum(jpeg_cases.compare(decoder, seed) for seed in range(500)) < 450
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("side", [90, 40, 20])
def test_a_reduced_scale_shows_the_same_region(side, mode, orientation):
    data = encoded(picture(403, 301, mode, grain=50), "JPEG", quality=95, exif=exif(orientation))
    steps = RandomCrop(250), Resize(side + 5), CenterCrop(side)
    expected = in_pillow(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"), *steps)
    assert distance(rendered(data, *steps, exif_orientation=True), expected).mean() < 2


@given(st.tuples(*[st.sampled_from([0, 0.4, 2])] * 3, st.sampled_from([0, 0.5])), seeds, st.sampled_from([1, 3]))
def test_colours_are_pillows(amounts, seed, channels):
    image = picture(mode=MODES[channels], grain=1)
    steps = RandomCrop(40, 2), ColorJitter(*amounts), RandomFlip(), CenterCrop(30), ColorJitter(contrast=0.3)
    found = rendered(encoded(image, "BMP"), *steps, seed=seed, channels=channels)
    assert np.array_equal(found, in_pillow(image, *steps, seed=seed))


def test_colours_leave_alpha_alone():
    image = picture(mode="RGBA")
    found = rendered(encoded(image, "PNG"), step := ColorJitter(0.5, 0.5, 0.5, 0.2), channels=4)
    assert np.array_equal(found, np.dstack([in_pillow(image.convert("RGB"), step), image.getchannel("A")]))


@pytest.mark.parametrize("channels", MODES)
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float16, 2e-3)])
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_normalize_and_channels_first(channels, dtype, error, jitter):
    data, mean, std = JPEGS["4:2:0"], np.linspace(0.3, 0.6, channels), np.linspace(0.2, 0.3, channels)
    steps, last = (RandomResizedCrop((37, 50)), ColorJitter(jitter)), Normalize(mean, std, dtype)
    pixels, found = rendered(data, *steps, channels=channels), rendered(data, *steps, last, channels=channels)
    assert found.dtype == dtype
    assert np.abs(found - (pixels / 255 - mean) / std).max() < error
    for ending in (last, ChannelsFirst()), (ChannelsFirst(), last):
        assert np.array_equal(rendered(data, *steps, *ending, channels=channels), found.transpose(2, 0, 1))
    assert np.array_equal(rendered(data, *steps, ChannelsFirst(), channels=channels), pixels.transpose(2, 0, 1))


def planned(step, height, width, count=1):
    """The top, left, height and width that are read, and the result's height and width."""
    recipe = Recipe([step], 3)
    for draws in np.random.default_rng(0).random((count, recipe.draws)).tolist():
        recipe.apply(canvas := PictureCanvas(height, width), draws)
        down, across = canvas.passes[-1].down, canvas.passes[-1].across
        yield down.start, across.start, down.length, across.length, canvas.height, canvas.width


def test_sizes_and_places_are_torchvisions():
    assert next(planned(Resize(256), 375, 500))[4:] == (256, 341)
    assert next(planned(Resize([256]), 500, 333))[4:] == (384, 256)
    # Halves are rounded to even.
    assert next(planned(CenterCrop(224), 229, 231))[:4] == (2, 4, 224, 224)
    assert set(planned(RandomCrop((3, 4), (1, 0)), 4, 3, 99)) == {(y, x, 3, 4, 3, 4) for y in (0, 1) for x in (0, 1)}
    assert next(planned(RandomResizedCrop(8, (0.9, 1)), 30, 300))[:4] == (0, 130, 30, 40)
    assert next(planned(RandomResizedCrop(8, (0.9, 1)), 300, 30))[:4] == (130, 0, 40, 30)


def test_random_parts_cover_their_ranges():
    top, left, height, width, *_ = np.array(list(planned(RandomResizedCrop(8, (0.1, 0.4), (0.5, 2)), 900, 900, 2000))).T
    quartiles = np.linspace(0, 1, 5)
    assert np.allclose(np.quantile(height * width / 900**2, quartiles), 0.1 + 0.3 * quartiles, atol=0.015)
    assert np.allclose(np.quantile(np.log2(width / height), quartiles), 2 * quartiles - 1, atol=0.08)
    for start, length in (top, height), (left, width):
        assert np.allclose(np.quantile(start / (900 - length), quartiles), quartiles, atol=0.04)


def test_colours_change_in_every_order_by_amounts_within_their_ranges():
    recipe, drawn = Recipe([ColorJitter(0.2, 1.5, (2, 3), 0.1)], 3), []
    for seed in range(600):
        recipe.apply(canvas := PictureCanvas(1, 1), draws_for(recipe, seed))
        drawn.append(dict(canvas.passes[0].adjustments))
    assert len(Counter(map(tuple, drawn))) == 24
    amounts = np.array([[each[kind] for kind in Adjustment] for each in drawn]) / [1, 1, 1, 255]
    assert np.allclose([amounts.min(0), amounts.max(0)], [[0.8, 0, 2, -0.1], [1.2, 2.5, 3, 0.1]], atol=0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Resize(0), "size must be at least 1"),
        (lambda: Resize(22.5), "size must be an integer"),
        (lambda: CenterCrop((1, 2, 3)), "size must be 1 or 2 numbers"),
        (lambda: RandomCrop(3, -1), "padding"),
        (lambda: RandomResizedCrop(3, (1, 0.5)), "the least and then the greatest"),
        (lambda: RandomResizedCrop(3, ratio=(0, 1)), "ratio"),
        (lambda: RandomFlip(2), "p must be from 0 to 1"),
        (lambda: ColorJitter(hue=0.6), "hue must be from 0 to 0.5"),
        (lambda: ColorJitter(-1), "brightness"),
        (lambda: Normalize([124, 116, 104], [58, 57, 57]), "divide both by 255"),
        (lambda: Normalize(0.5, 0), "std"),
        (lambda: Normalize(0.5, 1, np.uint8), "np.float32 or np.float16"),
        (lambda: Recipe([Normalize([0.5] * 3, 1)], 1), "channels=1"),
        (lambda: Recipe([], 5), "channels"),
        (lambda: Recipe([RandomFlip], 3), r"as RandomFlip\(...\)"),
        (lambda: Recipe([[RandomFlip()]], 3), r"write \*steps"),
        (lambda: Recipe([np.fliplr], 3), "in a map"),
        (lambda: Recipe([ChannelsFirst(), RandomFlip()], 3), "cannot follow ChannelsFirst"),
        (lambda: Recipe([Normalize(0, 1), ChannelsFirst(), Normalize(0, 1)], 3), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_steps(make, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        make()
