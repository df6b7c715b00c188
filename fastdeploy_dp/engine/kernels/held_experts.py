"""Knows which experts a rank holds, and checks the calls that other ranks make to them."""

from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.weights import expert_matrix


class HeldExperts:
    """`matrices` has the names of the matrices that were loaded."""

    def __init__(self, spec: ModelSpec, matrices: Container[str]) -> None:
        self._hidden_size = spec.hidden_size
        self.by_layer: dict[int, frozenset[int]] = {}
        if experts := spec.experts:
            for layer in experts.layers:
                held = (n for n in range(experts.count) if expert_matrix(layer, n, "down") in matrices)
                self.by_layer[layer] = frozenset(held)

    def check(self, layer: int, x: NDArray[Any], rows: NDArray[Any], experts: NDArray[Any]) -> None:
        """Raises ValueError for bad arguments of `Kernels.expert_outputs`. They could crash a kernel."""
        if x.dtype != np.float32 or x.shape[1:] != (self._hidden_size,):
            raise ValueError(f"experts take rows of {self._hidden_size} float32, not {x.dtype} {x.shape}")
        if rows.ndim != 1 or rows.shape != experts.shape:
            raise ValueError(
                f"rows of shape {rows.shape} do not pair up with experts of shape {experts.shape}"
            )
        numbers = rows.tolist()  # for the few pairs of a decoding step, lists are faster than numpy
        if numbers and not 0 <= min(numbers) <= max(numbers) < len(x):
            raise ValueError(f"a row number is outside the {len(x)} rows given")
        if absent := set(experts.tolist()).difference(self.by_layer.get(layer, ())):
            raise ValueError(f"this rank does not hold expert {min(absent)} of layer {layer}")
