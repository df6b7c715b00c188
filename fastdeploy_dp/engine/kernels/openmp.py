"""Loads the OpenMP library, whose threads both the tuned kernels and Paddle run on."""

import ctypes
import os
from functools import cache

from fastdeploy_dp.errors import StartupError


@cache
def load_openmp() -> ctypes.CDLL:
    """Call this before importing Paddle, which would load the library without our setting.

    Raises StartupError if the library is not installed.
    """
    # libgomp reads this once, when it is loaded. By default an idle thread spins for milliseconds, on a
    # core that another rank may need. This count only covers the microseconds between the parts of a step.
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")
    try:
        return ctypes.CDLL("libgomp.so.1")
    except OSError:
        raise StartupError("libgomp.so.1 is missing; install the libgomp1 or libgomp package") from None
