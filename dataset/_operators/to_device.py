"""The stage behind each framework's `to_device`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import node
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Transform, call_directly
from feedline.iterators.stages.calls import Transforming


@node
class ToDevice(Transforming):
    # Called as a run opens, before any reading ahead. Gives the function that moves one element.
    make_mover: Callable[[], Callable[[Any], Any]]
    # It is not a setting, so a checkpoint restores on other devices.
    target: str

    name = "to_device"

    def details(self) -> dict[str, Any]:
        return {"device": self.target}

    def spec(self) -> Any:
        return self.input.spec()

    def transform(self, context: Context, labels: Labels) -> Transform:
        return partial(call_directly, self.make_mover())
