"""The random generators that users' datasets and samplers draw from: seeding them, and saving their state."""

from __future__ import annotations

import base64
import json
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def global_generators() -> dict[str, Any]:
    """Python's and NumPy's modules stand for their global generators. torch is not imported for this."""
    found = {"python": random, "numpy": np.random}
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.default_generator
    return found


def is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.RandomState, np.random.Generator, *([torch.Generator] if torch else []))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def seed_globals(key: int) -> None:
    """Python and NumPy use one algorithm, so each gets other bits of the 64-bit `key`, or they would draw alike."""
    random.seed(key)
    np.random.seed(key >> 32)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(key)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leaves the global generators as they were, so that loading does not change the draws of the training loop."""
    states = [(generator, _get_state(generator)) for generator in global_generators().values()]
    try:
        yield
    finally:
        for generator, state in states:
            _set_state(generator, state)


def saved_state(generator: Any) -> str:
    state = _get_state(generator)
    data = state.numpy().tobytes() if _is_torch(generator) else json.dumps(state, default=np.ndarray.tolist).encode()
    return base64.b64encode(zlib.compress(data, 1)).decode()


def restore_state(generator: Any, saved: str) -> None:
    data = zlib.decompress(base64.b64decode(saved))
    if _is_torch(generator):
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(data, np.uint8).copy()))
    elif hasattr(generator, "setstate"):
        version, words, gauss = json.loads(data)
        generator.setstate((version, tuple(words), gauss))
    else:
        _set_state(generator, json.loads(data))


def _is_torch(generator: Any) -> bool:
    return hasattr(generator, "manual_seed")


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if _is_torch(generator):
        return generator.get_state()
    state = generator.get_state(legacy=False)
    if "key" in state["state"]:
        # `set_state` reads a list many times faster than an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
