"""The angles of rotary position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec


class Rope:
    """Rounds to float32 where `transformers` does: at far positions that rounding shows in the angle."""

    def __init__(self, spec: ModelSpec) -> None:
        exponents = np.arange(0, spec.head_dim, 2, dtype=np.float32) / spec.head_dim
        frequencies = 1 / (spec.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if scaling := spec.rope_scaling:
            # Llama 3 slows the long waves, keeps the short ones, and blends those between.
            turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
            span = scaling.high_freq_factor - scaling.low_freq_factor
            kept = np.clip((turns - scaling.low_freq_factor) / span, 0, 1)
            frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
        self._frequencies = frequencies

    def rotations(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """[tokens, head_dim]: the cosines, then the sines."""
        angles = np.outer(positions.astype(np.float32), self._frequencies).astype(np.float64)
        return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
