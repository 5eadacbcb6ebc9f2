"""The figures behind `Iterator.stats()`."""

from __future__ import annotations

from typing import Any

from feedline.iterators.plan import Node
from feedline.iterators.stream import Meter


def stage_stats(meters: dict[Node, Meter]) -> list[dict[str, Any]]:
    return [
        {"stage": stage.name, "elements": meter.elements, "seconds": _own(stage, meters), "dropped": meter.dropped}
        for stage, meter in meters.items()
    ]


def _own(stage: Node, meters: dict[Node, Meter]) -> float:
    """A stage's time without its inputs'. Those of `prefetch` run on another thread, so its time is the wait."""
    inputs = 0.0 if stage.name == "prefetch" else sum(meters[source].seconds for source in stage.inputs)
    return max(0.0, meters[stage].seconds - inputs)
