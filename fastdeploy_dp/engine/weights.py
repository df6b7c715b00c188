"""Reads a checkpoint's tensors, checks them against its config, and regroups them for the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec, weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors, to_float32
from fastdeploy_dp.errors import StartupError

# A large model's output head takes gigabytes in float32, so it is quantized this many rows at a time.
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Matrix:
    """One or more projections of the same input, stacked as [outputs, inputs].

    The parts are views of the checkpoint, so nothing is read from disk until `read`.
    """

    parts: tuple[NDArray[Any], ...]
    order: NDArray[np.intp] | None = None  # a permutation to apply to the outputs

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtypes = {part.dtype for part in self.parts}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """`dtype` must be `self.dtype` or float32."""
        stacked = np.concatenate([part if part.dtype == dtype else to_float32(part) for part in self.parts])
        return stacked if self.order is None else stacked[self.order]


class Weights:
    """The model's matrices and vectors, by name. Raises StartupError if a tensor is missing or misshapen."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}
        self._folder = folder
        self._tensors = {
            name: tensor
            for file in weight_files(folder)
            for name, tensor in map_tensors(file).items()
            if tensor.dtype != np.int8
        }
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._add_matrix("embedding", hidden, {"model.embed_tokens": spec.vocab_size})
        for layer in range(spec.layers):
            source = f"model.layers.{layer}"
            attention, mlp = f"{source}.self_attn", f"{source}.mlp"
            qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            self._add_matrix(f"{layer}.qkv", hidden, qkv, _rotary_order(spec))
            self._add_matrix(f"{layer}.out", queries, {f"{attention}.o_proj": hidden})
            self._add_matrix(f"{layer}.gate_up", hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner})
            self._add_matrix(f"{layer}.down", inner, {f"{mlp}.down_proj": hidden})
            self._add_norm(f"{layer}.attention_norm", f"{source}.input_layernorm", hidden)
            self._add_norm(f"{layer}.mlp_norm", f"{source}.post_attention_layernorm", hidden)
            if spec.family == "qwen3":
                self._add_norm(f"{layer}.q_norm", f"{attention}.q_norm", spec.head_dim)
                self._add_norm(f"{layer}.k_norm", f"{attention}.k_norm", spec.head_dim)
        self._add_norm("norm", "model.norm", hidden)
        if not spec.tied_embeddings:
            self._add_matrix("head", hidden, {"lm_head": spec.vocab_size})

    def _checked_tensor(self, name: str, *shape: int) -> NDArray[Any]:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape:
            found = "no such float tensor" if tensor is None else str(list(tensor.shape))
            raise StartupError(
                f"config.json in {self._folder} calls for {name} of shape {list(shape)}, but the weights "
                f"have {found}; fetch the model again"
            )
        return tensor

    def _add_norm(self, name: str, source: str, size: int) -> None:
        self.vectors[name] = to_float32(self._checked_tensor(f"{source}.weight", size))

    def _add_matrix(
        self, name: str, inputs: int, sources: dict[str, int], order: NDArray[np.intp] | None = None
    ) -> None:
        parts = tuple(
            self._checked_tensor(f"{source}.weight", size, inputs) for source, size in sources.items()
        )
        self.matrices[name] = Matrix(parts, order)
        if any(f"{source}.bias" in self._tensors for source in sources):
            biases = [
                to_float32(self._checked_tensor(f"{source}.bias", size)) for source, size in sources.items()
            ]
            bias = np.concatenate(biases)
            self.vectors[f"{name}.bias"] = bias if order is None else bias[order]


def _rotary_order(spec: ModelSpec) -> NDArray[np.intp] | None:
    """The order of ERNIE's qkv outputs that lets it use the same rope kernel as the other models.

    ERNIE rotates the features (2i, 2i + 1) together, and the others (i, i + head_dim / 2). Reordering
    queries and keys in the same way does not change their dot products.
    """
    if spec.family != "ernie4_5":
        return None
    rotated = spec.heads + spec.kv_heads
    order = np.arange((rotated + spec.kv_heads) * spec.head_dim).reshape(-1, spec.head_dim)
    order[:rotated] = np.hstack([order[:rotated, 0::2], order[:rotated, 1::2]])
    return order.ravel()


def to_int8(matrix: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns integers [outputs, inputs] and scales [outputs, 1], whose product is about `matrix`."""
    integers, scales = np.empty(matrix.shape, np.int8), np.empty((len(matrix), 1), np.float32)
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        rows = to_float32(matrix[part])
        scales[part] = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        integers[part] = np.rint(rows / scales[part])
    return integers, scales
