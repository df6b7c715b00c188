"""Rotary position embeddings: how fast each pair of a head's features turns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SCALINGS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """It rounds to float32 where `transformers` does, since at large positions that changes the angles."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def rotations(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns [tokens, head_dim]. Each row holds the cosines, then the sines."""
        frequencies = np.array(self.frequencies, np.float32)
        angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitude, np.float32)


def scaling_of(parameters: Mapping[str, Any]) -> str:
    return str(parameters.get("rope_type", parameters.get("type", "default")))


def read_rope(parameters: Mapping[str, Any] | None, head_dim: int) -> Rope:
    """`parameters` are as in config.json, or None for a layer without positions.

    Each scaling divides the low frequencies by a factor. They differ in how much of the others they keep.
    """
    if parameters is None:
        return Rope((0.0,) * (head_dim // 2))
    theta, exponents = float(parameters["rope_theta"]), np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    scaling, magnitude = scaling_of(parameters), 1.0
    kept: NDArray[Any] = np.zeros_like(frequencies)
    factor = 1.0 if scaling == "default" else float(parameters["factor"])
    if scaling == "llama3":
        turns = float(parameters["original_max_position_embeddings"]) / (2 * math.pi / frequencies)
        low, high = float(parameters["low_freq_factor"]), float(parameters["high_freq_factor"])
        kept = np.clip((turns - low) / (high - low), 0, 1)
    elif scaling == "yarn":
        kept, magnitude = _yarn(parameters, head_dim, theta, factor)
    return Rope(tuple(((1 - kept) * frequencies / factor + kept * frequencies).tolist()), magnitude)


def _yarn(
    parameters: Mapping[str, Any], head_dim: int, theta: float, factor: float
) -> tuple[NDArray[np.float32], float]:
    """The share that each frequency keeps, and the magnitude."""

    def pair_that_turns(times: float) -> float:
        """In the original context."""
        wavelength = float(parameters["original_max_position_embeddings"]) / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = (
        pair_that_turns(parameters.get(f"beta_{end}") or n) for end, n in (("fast", 32), ("slow", 1))
    )
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    kept = 1 - np.clip((np.arange(head_dim // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual = gain(above) / gain(below) if above and below else gain(1)
    return kept.astype(np.float32), float(parameters.get("attention_factor") or usual)
