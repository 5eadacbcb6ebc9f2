"""`Lane`, which the function of `from_lanes` is given, and its share of a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from feedline._operators.lane_checks import LaneShare, refuse_unseeded_share
from feedline._operators.shard import Shard
from feedline._sources.file_shares import read_factor, share_of_files
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import Node, stages

if TYPE_CHECKING:
    from feedline._dataset import Dataset

T = TypeVar("T")
# A rank that reads more than so many times its share is warned.
_TOLERATED = 2


@dataclass(frozen=True)
class Lane:
    """One lane, as `Dataset.from_lanes` passes it to your function.

    Args:
        index: The lane's number, from 0.
        count: How many lanes there are.
    """

    index: int
    count: int

    def share(self, ds: Dataset[T]) -> Dataset[T]:
        """Takes this lane's part of a dataset. In each pass, the lanes' parts do not overlap and together cover it.

        Of an indexable dataset, a lane reads only its own elements. Of a file source, with `shuffle_files`, maps and
        filters after it, it reads about 1/`count` of the bytes. It reads all of anything else, with a warning.

        Args:
            ds: The dataset that all lanes divide.

        Returns:
            A dataset of this lane's elements.

        Raises:
            InvalidArgumentError: `ds` shuffles without a seed, so the lanes would not agree on its order.

        >>> numbers = fl.Dataset.range(6).shuffle(seed=0)
        >>> sorted(int(x) for x in fl.Dataset.from_lanes(lambda lane: lane.share(numbers), 4))
        [0, 1, 2, 3, 4, 5]
        """
        if not isinstance(whole := getattr(ds, "_plan", None), Node):
            raise InvalidArgumentError(f"lane.share takes a Dataset, not a {type(ds).__name__}")
        refuse_unseeded_share(whole)
        part = None if whole.random_access() else share_of_files(whole, self.index, self.count)
        return ds._with(LaneShare(part or _EveryNth(whole, self.count, self.index, False), whole))


class _EveryNth(Shard):
    def check_child(self, child: Node) -> None:
        refuse_unseeded_share(child)


def shares_in(plan: Node) -> list[LaneShare]:
    return [stage for stage in stages(plan) if isinstance(stage, LaneShare)]


def times_read(share: LaneShare, lanes: Sequence[int], count: int) -> float:
    """About how many times their share of it these lanes read."""
    return 1.0 if share.whole.random_access() else read_factor(share.whole, lanes, count)


def costly_shares(plan: Node, lanes: Sequence[int], count: int) -> Iterator[str]:
    """A warning for the shares in a lane's plan that cannot be read alone, and one for those of too few files."""
    shares = [share for share in shares_in(plan) if count > 1 and not share.whole.random_access()]
    if whole := [share.whole.name for share in shares if isinstance(share.input, _EveryNth)]:
        yield (
            f"Each of the {count} lanes reads all of the dataset that ends in {whole[0]}, and keeps one element in "
            f"{count}. Give lane.share an indexable dataset, or a file source with only shuffle_files, maps and "
            "filters after it, and put the other stages after lane.share."
        )
    factors = [times_read(share, lanes, count) for share in shares if not isinstance(share.input, _EveryNth)]
    if max(factors, default=0) > _TOLERATED:
        yield (
            f"This rank reads about {max(factors):.1f} times its share of the files, since the lanes that share a "
            f"compressed file each read all of it. Cut the data into more files, about {10 * count:,} for {count} "
            "lanes; or use plain text or Parquet with many row groups; or use fewer lanes."
        )
