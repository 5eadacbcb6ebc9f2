"""Random keys, derived by hashing and never by adding. Seeded orders depend on this file: it must not change."""

from __future__ import annotations

import os
from hashlib import blake2b
from typing import NamedTuple

from feedline.formats.arguments import integer


class Unseeded(NamedTuple):
    """Stands for a seed that the user did not give.

    `token` is drawn when the dataset is built. It is the seed itself if `pinned`; otherwise each iterator draws one.
    """

    token: int
    pinned: bool

    def __repr__(self) -> str:
        return "None"


Seed = int | Unseeded


def seed_argument(seed: int | None, *, pinned: bool = False) -> Seed:
    return Unseeded(draw_entropy(), pinned) if seed is None else integer("seed", seed)


def draw_entropy() -> int:
    """48 bits, which every JSON parser keeps exactly."""
    return int.from_bytes(os.urandom(6))


def derive_key(*parts: object) -> int:
    """A 64-bit key from Python ints, ASCII strings and tuples of them."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())
