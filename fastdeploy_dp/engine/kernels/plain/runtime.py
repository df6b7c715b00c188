"""Imports Paddle, and undoes its changes to logging and signal handlers. Always import it from here."""

import ctypes
import gc
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.kernels.interface import Tensor
from fastdeploy_dp.engine.kernels.openmp import load_openmp

__all__ = ["paddle", "to_tensor"]


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Paddle adds a handler to the root logger and lowers its level, which would print every line twice."""
    handlers, level = logging.root.handlers[:], logging.root.level
    yield
    logging.root.handlers[:] = handlers
    logging.root.setLevel(level)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The import creates several hundred thousand permanent objects, which each collection would scan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """Paddle's signal handlers report SIGTERM as a crash, so SIGTERM is blocked until they are removed."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
        paddle.disable_signal_handler()
        # Paddle installs its handlers from C, so `getsignal` still returns the earlier ones.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if (handler := signal.getsignal(number)) is not None:
                    signal.signal(number, handler)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


load_openmp()
# Paddle warns about any other value. Its thread count is set later, with `set_num_threads`.
os.environ["OMP_NUM_THREADS"] = "1"

with _signal_handlers_kept(), warnings.catch_warnings(), _root_logger_kept(), _collector_paused():
    warnings.filterwarnings("ignore", "No ccache found")
    import paddle


def to_tensor(array: NDArray[Any]) -> Tensor:
    """Copies an array to the current device. On a CPU, `paddle.to_tensor` leaks 100 bytes per call."""
    tensor = paddle.empty(array.shape, array.dtype.name)
    if not tensor.place.is_cpu_place():
        return paddle.to_tensor(array)
    array = np.ascontiguousarray(array)
    ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
    return tensor
