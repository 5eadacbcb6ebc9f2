"""Types that `Dataset`'s signatures and overloads share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol, TypedDict, TypeVar

from feedline.iterators.plans.placeholders import Placeholder

if TYPE_CHECKING:
    from collections.abc import Sequence
    from concurrent.futures import Executor

T_co = TypeVar("T_co", covariant=True)
Count = int | Placeholder
ExecutorName = Literal["thread", "process", "ray"]


class SupportsIndexing(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T_co: ...


class TuningOptions(TypedDict, total=False):
    deterministic: bool | None
    name: str | None


class WorkerOptions(TuningOptions, total=False):
    executor: ExecutorName | Executor


class MapOptions(WorkerOptions, total=False):
    synchronous: bool | None
    use_unbounded_threadpool: bool


class ImageOptions(TypedDict, total=False):
    masks: Sequence[str | int]
    boxes: Sequence[str | int]
    channels: int
    seed: Count | None
    num_parallel_calls: Count | None
    exif_orientation: bool
    max_pixels: int
