"""The kernels in use: the C ones, or their Python versions. `python.py` says what each does."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

NATIVE = os.environ.get("FEEDLINE_KERNELS") != "python"

# Type checkers take the signatures from the Python versions.
if not TYPE_CHECKING and NATIVE:
    try:
        from feedline.formats._native import *  # noqa: F403
    except ImportError as error:
        NATIVE = False
        warnings.warn(
            f"Feedline's C kernels are missing ({error}), so much slower Python ones will run. Install a C "
            "compiler and reinstall Feedline, or set FEEDLINE_KERNELS=python to accept this.",
            RuntimeWarning,
            stacklevel=1,
        )
if not NATIVE:
    from feedline.formats.kernels.python import *  # noqa: F403
