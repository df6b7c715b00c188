"""Host memory for a KV cache."""

import math
import mmap

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.errors import StartupError


def reserve(*shape: int) -> NDArray[np.float32]:
    """Zeros that take up memory only once they are written. Raises StartupError."""
    size = math.prod(shape) * 4
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise StartupError(
            f"cannot reserve {size / 1e9:.1f} GB for the KV cache; lower --kv-cache-tokens"
        ) from None
    return np.frombuffer(memory, np.float32).reshape(shape)
