"""`ImageFolder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from feedline._dataset import Dataset
from feedline._sources.image_folder import PictureFiles, PictureList, list_pictures


class ImageFolder(Dataset[dict[str, Any]]):
    """The pictures in class folders, such as `root/cat/1.jpg`, still encoded. It is indexable.

    Each element is `{"image": bytes, "label": np.int64, "path": str}`, in torchvision's order. The folders are listed
    now, and a picture is read only when it is wanted. Hidden files and files that are not pictures are passed over.

    Args:
        root: A local or remote folder that holds one folder for each class.
        classes: The names of the folders to read, in the order of their labels. By default it is all of them, sorted.
            Pass the training set's `classes` for a validation set that may lack some.

    Raises:
        InvalidArgumentError: There are no class folders, or one holds no pictures.

    >>> import os, PIL.Image
    >>> for name in "dog", "cat":
    ...     os.makedirs(f"pets/{name}")
    ...     PIL.Image.new("RGB", (64, 48)).save(f"pets/{name}/1.jpg")
    >>> pets = fl.ImageFolder("pets")
    >>> pets.classes, pets[1]["path"], int(pets[1]["label"])
    (['cat', 'dog'], 'pets/dog/1.jpg', 1)
    """

    def __init__(self, root: Any, classes: Sequence[str] | None = None) -> None:
        self._plan = PictureFiles(list_pictures(root, classes))

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return list(cast(PictureList, self._plan.inputs[0]).classes)
