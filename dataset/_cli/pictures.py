"""`feedline inspect` for pictures, which are described together and not file by file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from feedline._cli.output import Console
from feedline._sources.image_folder import is_picture_name, list_pictures, pictures_in
from feedline._wording import counted, table
from feedline.formats.errors import Error
from feedline.formats.images.picture import DEFAULT_MAX_PIXELS, Picture
from feedline.formats.storage.files import (
    base_name,
    folder_of,
    is_folder,
    is_remote,
    join_path,
    list_folder,
    path_text,
    pinned,
    read_bytes,
)
from feedline.formats.storage.urls import Url

# Folders of these names hold parts of a dataset, and are not its classes.
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_CLASSES_SHOWN = 10


def are_pictures(paths: Sequence[str]) -> bool:
    """A folder of pictures often holds a few other files too."""
    return 2 * sum(map(is_picture_name, paths)) > len(paths)


def inspect_pictures(names: Sequence[str], paths: Sequence[str], sample: int | None, output: Console) -> None:
    pictures = list(filter(is_picture_name, paths))
    if len(names) > 1 or not is_folder(root := path_text(names[0])):
        _describe([f"{path_text(name)}" for name in names], pictures, {}, sample, output)
        return
    splits = [join_path(root, name) for name in list_folder(root) if name.lower() in _SPLITS]
    for number, folder in enumerate(list(filter(is_folder, splits)) or [root]):
        output.lines([""] * bool(number))
        inside, top = pictures if folder is root else pictures_in(folder), folder_of(join_path(pinned(folder), "any"))
        if any(folder_of(path) != top for path in inside):
            _describe_classes(folder, sample, output)
        elif inside:
            _describe([f"{folder}"], inside, {}, sample, output)


def _describe_classes(folder: str, sample: int | None, output: Console) -> None:
    try:
        listed = list_pictures(folder, None)
    except Error as error:
        output.fail(str(error))
        return
    counts = Counter(listed.labels.tolist())
    classes = {name: counts[label] for label, name in enumerate(listed.classes)}
    _describe([f"{folder}"], listed.listing.paths, classes, sample, output)


def _describe(
    names: list[str], paths: Sequence[str], classes: dict[str, int], sample: int | None, output: Console
) -> None:
    chosen = paths[:: -(-len(paths) // (sample or len(paths)))]
    sizes, turned = _read_headers(chosen, output)
    code = _code(names, paths, has_classes=bool(classes), turned=bool(turned))
    entry: dict[str, Any] = {"path": " ".join(names), "format": "pictures", "records": len(paths), "classes": classes}
    output.document.setdefault("files", []).append(entry | {"code": code})
    in_classes = f" in {counted(len(classes), 'class')}" if classes else ""
    lines = [f"{entry['path']}: {counted(len(paths), 'picture')}{in_classes}"]
    shown = [(str(label), name, f"{count:,}") for label, (name, count) in enumerate(classes.items())]
    if shown:
        more = [("", "...", "")] * (len(shown) > _CLASSES_SHOWN)
        lines += ["", *table([("label", "class", "pictures"), *shown[:_CLASSES_SHOWN], *more], right={0, 2})]
    if sizes:
        heights, widths = map(_range_of, zip(*sizes, strict=True))
        judged = f", to judge by {len(chosen):,} of them" * (len(chosen) < len(paths))
        lines += ["", f"They are {heights} high and {widths} wide{judged}."]
    output.lines([*lines, "", *code.split("\n")])


def _range_of(numbers: Sequence[int]) -> str:
    return " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)}))


def _read_headers(paths: Sequence[str], output: Console) -> tuple[list[tuple[int, int]], int]:
    """The upright sizes, and how many pictures are not stored upright."""
    sizes, turned = [], 0
    for path in paths:
        try:
            picture = Picture(read_bytes(path), DEFAULT_MAX_PIXELS, exif_orientation=True)
        except (Error, OSError) as error:
            output.fail(f"{path}: {error}")
        else:
            sizes.append(picture.size)
            turned += any(picture.orientation)
    return sizes, turned


def _code(names: list[str], paths: Sequence[str], *, has_classes: bool, turned: bool) -> str:
    given = repr(names[0] if len(names) == 1 else names)
    imports = ["import feedline as fl", "from feedline.image import CenterCrop, Resize"]
    options = ", exif_orientation=True" * turned
    if has_classes:
        source = [f"pictures = fl.ImageFolder({given})"]
    else:
        suffixes = tuple(sorted({f".{base_name(path).rpartition('.')[2]}" for path in paths}))
        name = "path.rpartition('?')[0]" if is_remote(paths[0]) and Url.parse(paths[0]).query else "path"
        if is_remote(paths[0]):
            read = "next(iter(fl.RecordDataset(path, lambda file: file.read())))"
        else:
            read, imports = "Path(path).read_bytes()", ["from pathlib import Path", *imports]
        source = [
            f"paths = fl.Dataset.list_files({given}, shuffle=False).filter(lambda path: {name}.endswith({suffixes!r}))",
            f"pictures = paths.map(lambda path: {{'image': {read}, 'path': path}}, fl.AUTOTUNE)",
        ]
    return "\n".join([*imports, *source, f"ds = pictures.decode_images(Resize(256), CenterCrop(224){options})"])
