"""What Keras knows and does not tell its input. It is read from the calls that are under way.

An input's hooks are called alike for a probe and for an epoch, with no number, and arguments of `fit` that a custom
adapter cannot honour are dropped without a word.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError

_INSTEAD = {
    "y": "Give batches of (inputs, targets).",
    "sample_weight": "Give batches of (inputs, targets, weights).",
    "class_weight": "Give batches of (inputs, targets, weights), with a map that looks each weight up.",
    "steps_per_epoch": "Write keras.dataset(ds, steps).",
}


class KerasCall(NamedTuple):
    # `fit`, `evaluate` or `predict`.
    name: str
    model: Any
    # Keras's `EpochIterator`, which counts the steps.
    loop: Any
    # None outside training: in a probe, `evaluate` or `predict`.
    epoch: int | None


def current_call() -> KerasCall:
    frame, loop = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("keras.src."):
            continue
        name, values = frame.f_code.co_name, frame.f_locals
        if name == "_enumerate_iterator":
            loop = values["self"]
        elif name in ("fit", "evaluate", "predict"):
            if not hasattr(loop, "_num_batches") or (name == "fit" and "epoch" not in frame.f_code.co_varnames):
                break
            for argument, advice in _INSTEAD.items():
                if values.get(argument) is not None:
                    raise InvalidArgumentError(f"{name}({argument}=) does not work with a Feedline dataset. {advice}")
            return KerasCall(name, values["self"], loop, values.get("epoch"))
    raise FailedPreconditionError(
        "Feedline cannot tell which epoch Keras is in. It works under the fit, evaluate and predict of Keras 3.16; in "
        "a loop of your own, iterate over ds.with_epoch(epoch)."
    )
