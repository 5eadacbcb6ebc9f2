"""Pictures in class folders: a list of them, and a stage that reads only those that are wanted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from feedline.formats.columns.blocks import ArrayBlock, Block, Rows, StringBlock, StructBlock, object_array
from feedline.formats.columns.origins import Listing
from feedline.formats.columns.trees import Branch
from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage import files
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.urls import revealed
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import digest
from feedline.iterators.plans.kinds import Source
from feedline.iterators.plans.nodes import AUTOTUNE, node
from feedline.iterators.plans.parallelism import Parallelism
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Outcome, OverBudget, Transform
from feedline.iterators.stages.calls import Transforming
from feedline.iterators.stages.in_memory import DirectSource
from feedline.iterators.workers.dispatch import Dispatcher

T = TypeVar("T")

# With all of torchvision's, so that no picture that it would find is lost here.
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff")
# Unzipping an archive from a Mac leaves this beside the classes.
_NOT_CLASSES = (".", "__MACOSX")
_LISTED, _READ = Branch(dict, ("label", "path")), Branch(dict, ("image", "label", "path"))


@node
class PictureList(DirectSource):
    """Unlike other lists of files, it is known by their names alone: there are too many to look each up."""

    classes: tuple[str, ...]
    labels: Rows
    listing: Listing

    name = "list_pictures"

    def settings(self) -> dict[str, Any]:
        return {"pictures": len(self.labels), "classes": len(self.classes), "names": self._digest}

    @cached_property
    def _digest(self) -> str:
        counts = np.bincount(self.labels).tolist()
        return digest(repr((self.classes, counts, list(map(files.base_name, self.listing.paths)))))

    def content_key(self) -> str:
        return repr(list(map(list, files.file_versions(self.listing.paths))))

    def spec(self) -> Any:
        return {"label": TensorSpec((), np.int64), "path": TensorSpec((), str)}

    def cardinality(self) -> int:
        return len(self.labels)

    def rows_at(self, positions: Rows) -> Block:
        paths = object_array([revealed(self.listing.paths[position]) for position in positions.tolist()])
        columns = [ArrayBlock(self.labels[positions]), StringBlock(paths)]
        return StructBlock(_LISTED, columns).located(self.listing.origins(positions))


@node
class PictureFiles(Transforming, Source):
    name = "ImageFolder"

    def spec(self) -> Any:
        return {"image": TensorSpec((), bytes), **self.input.spec()}

    def transform(self, context: Context, labels: Labels) -> Transform:
        return _read_pictures

    def dispatcher(self, context: Context, labels: Labels) -> Dispatcher:
        # Threads are used where reads wait, as on a network.
        return Dispatcher(context, self, _read_pictures, Parallelism(AUTOTUNE))


def _read_pictures(block: Block, labels: Sequence[int]) -> Outcome:
    listed = block.resolve()
    assert isinstance(listed, StructBlock)
    contents: list[bytes] = []
    nbytes, failure = 0, None
    try:
        for path in listed.children[-1].elements():
            if nbytes > MOST_BYTES_AT_ONCE:
                raise OverBudget
            contents.append(files.read_bytes(path))
            nbytes += len(contents[-1])
    except Exception as error:
        failure = error
    others = [column.slice(0, len(contents)) for column in listed.children]
    return StructBlock(_READ, [StringBlock(object_array(contents)), *others]), failure


def is_picture_name(path: str) -> bool:
    return files.base_name(path).lower().endswith(_SUFFIXES)


def list_pictures(root: Any, classes: Any) -> PictureList:
    root = files.pinned(files.path_text(root))
    chosen = None if classes is None else _checked_classes(classes)
    folders = _class_folders(root)
    names = tuple(sorted(folders)) if chosen is None else chosen
    # A validation set may lack some classes, and a few may be chosen from many. Both at once look like a mistake.
    if (absent := [name for name in names if name not in folders]) and (others := sorted(folders.keys() - names)):
        raise MissingFileError(
            f"{root!r} has no folder for the classes {_some(absent)}, but has {_some(others)}, which are not among "
            "classes=; check their spelling"
        )
    pictures = _for_each(root, lambda name: pictures_in(folders[name]) if name in folders else [], names)
    empty = [name for name, paths in zip(names, pictures, strict=True) if not paths]
    if empty and (chosen is None or len(empty) == len(names)):
        raise MissingFileError(
            f"the class folders {_some(empty)} of {root!r} hold no pictures ({' '.join(_SUFFIXES)}). Remove them, or "
            "pass classes=, the names that get labels, in order."
        )
    labels = np.repeat(np.arange(len(names), dtype=np.int64), list(map(len, pictures)))
    return PictureList(names, labels, Listing([path for paths in pictures for path in paths]))


def _class_folders(root: str) -> dict[str, str]:
    if not files.is_folder(root):
        raise MissingFileError(
            f"{root!r} is not a folder; ImageFolder takes the one that holds a folder for each class"
        )
    named = ((files.base_name(path), path) for path in files.inner_folders(root))
    if not (folders := {name: path for name, path in named if not name.startswith(_NOT_CLASSES)}):
        raise MissingFileError(
            f"{root!r} holds no class folders, as in cat/1.jpg and dog/2.jpg. For pictures without classes, use "
            "Dataset.list_files, read each file in a map, and call decode_images(key=None)."
        )
    return folders


def pictures_in(folder: str) -> list[str]:
    try:
        paths = files.expand_paths(folder)
    except MissingFileError:
        return []
    # As in torchvision, a folder's own files come before those of its inner folders.
    return sorted(filter(is_picture_name, paths), key=lambda path: files.plain_path(path).rpartition("/"))


def _for_each(root: str, request: Callable[[str], T], names: Sequence[str]) -> list[T]:
    return map_in_parallel(request, names) if files.is_remote(root) else list(map(request, names))


def _checked_classes(classes: Any) -> tuple[str, ...]:
    names = classes.tolist() if isinstance(classes, np.ndarray) else classes
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"classes must be a list of the names of folders, not {classes!r:.80}")
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgumentError(f"classes names {_some(doubled)} more than once")
    return tuple(names)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)
