"""The steps of `Dataset.decode_images`. Each means what torchvision's transform of that name does.

>>> from feedline.image import CenterCrop, ChannelsFirst, Normalize, Resize
>>> for_evaluation = Resize(256), CenterCrop(224), Normalize(0.5, 0.25), ChannelsFirst()
"""

from feedline.formats.images.steps import (
    CenterCrop,
    ChannelsFirst,
    ColorJitter,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "Normalize",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
]
