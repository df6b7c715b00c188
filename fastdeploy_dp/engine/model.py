"""The decoder that Llama, Qwen2, Qwen3 and ERNIE 4.5 share. They differ in which weights they have."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.interface import Batch, Kernels, Operation, Tensor
from fastdeploy_dp.engine.rope import Rope

Vectors = Mapping[str, NDArray[np.float32]]


def _projection(kernels: Kernels, vectors: Vectors, name: str) -> Operation:
    return kernels.linear(name, vectors.get(f"{name}.bias"))


class _Layer:
    def __init__(self, index: int, spec: ModelSpec, kernels: Kernels, vectors: Vectors) -> None:
        def norm(**runs: int) -> Operation:
            gains = [np.tile(vectors[f"{index}.{name}"], (count, 1)) for name, count in runs.items()]
            return kernels.rms_norm(np.concatenate(gains), spec.norm_eps)

        self._index, self._kernels = index, kernels
        self._attention_norm = norm(attention_norm=1)
        self._qkv = _projection(kernels, vectors, f"{index}.qkv")
        has_head_norm = f"{index}.q_norm" in vectors
        self._head_norm = norm(q_norm=spec.heads, k_norm=spec.kv_heads) if has_head_norm else None
        self._out = _projection(kernels, vectors, f"{index}.out")
        self._mlp_norm = norm(mlp_norm=1)
        self._gate_up = _projection(kernels, vectors, f"{index}.gate_up")
        self._down = _projection(kernels, vectors, f"{index}.down")

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(self._attention_norm(x))
        if self._head_norm:
            qkv = self._head_norm(qkv)
        x = kernels.add(x, self._out(kernels.attend(self._index, qkv)))
        return kernels.add(x, self._down(kernels.swiglu(self._gate_up(self._mlp_norm(x)))))


class Model:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, vectors: Vectors, on_progress: Callable[[], None]
    ) -> None:
        self._kernels = kernels
        self._rope = Rope(spec)
        layers = [_Layer(index, spec, kernels, vectors) for index in range(spec.layers)]
        self._layers = kernels.chain(layers, spec.hidden_size, on_progress)
        norm = kernels.rms_norm(vectors["norm"][None], spec.norm_eps)
        head = _projection(kernels, vectors, "embedding" if spec.tied_embeddings else "head")
        self._head = kernels.chain([norm, head], spec.hidden_size, on_progress)

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values, and returns a hidden state for each of its tokens."""
        self._kernels.begin(batch, self._rope.rotations(batch.positions))
        return self._layers(self._kernels.embed("embedding", batch.tokens))

    def logits(self, hidden: Tensor, rows: list[int]) -> NDArray[np.float32]:
        if rows != list(range(hidden.shape[0])):
            hidden = self._kernels.select_rows(hidden, rows)
        return self._kernels.to_numpy(self._head(hidden))
