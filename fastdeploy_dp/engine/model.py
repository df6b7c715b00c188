"""The decoder that Llama, Qwen2, Qwen3 and ERNIE 4.5 share. They differ in which weights they have."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.interface import Attention, Batch, Kernels, Operation
from fastdeploy_dp.engine.rope import Rope
from fastdeploy_dp.engine.runtime import Tensor, paddle, to_tensor

Vectors = Mapping[str, NDArray[np.float32]]


def _projection(kernels: Kernels, vectors: Vectors, name: str) -> Operation:
    linear = kernels.linear(name)
    if f"{name}.bias" not in vectors:
        return linear
    bias = to_tensor(vectors[f"{name}.bias"])
    return lambda x: linear(x) + bias


class _Layer:
    def __init__(self, index: int, spec: ModelSpec, kernels: Kernels, vectors: Vectors) -> None:
        def norm(name: str) -> Operation:
            return kernels.rms_norm(vectors[f"{index}.{name}"], spec.norm_eps)

        self._index = index
        self._attention_norm = norm("attention_norm")
        self._qkv = _projection(kernels, vectors, f"{index}.qkv")
        self._qk_norms = (norm("q_norm"), norm("k_norm")) if f"{index}.q_norm" in vectors else None
        self._qkv_sizes = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        self._out = _projection(kernels, vectors, f"{index}.out")
        self._mlp_norm = norm("mlp_norm")
        self._gate_up = _projection(kernels, vectors, f"{index}.gate_up")
        self._swiglu = kernels.swiglu(spec.intermediate_size)
        self._down = _projection(kernels, vectors, f"{index}.down")

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        qkv = self._qkv(self._attention_norm(x))
        if self._qk_norms:
            q_norm, k_norm = self._qk_norms
            q, k, v = paddle.split(qkv, self._qkv_sizes, axis=1)
            qkv = paddle.concat([q_norm(q.contiguous()), k_norm(k.contiguous()), v], axis=1)
        x = x + self._out(attention(self._index, qkv))
        return x + self._down(self._swiglu(self._gate_up(self._mlp_norm(x))))


class Model:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, vectors: Vectors, on_progress: Callable[[], None]
    ) -> None:
        self._kernels = kernels
        self._on_progress = on_progress
        self._rope = Rope(spec)
        self._layers = [_Layer(index, spec, kernels, vectors) for index in range(spec.layers)]
        self._norm = kernels.rms_norm(vectors["norm"], spec.norm_eps)
        self._head = _projection(kernels, vectors, "embedding" if spec.tied_embeddings else "head")

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values, and returns a hidden state for each of its tokens."""
        attention = self._kernels.attention(batch, self._rope.rotations(batch.positions))
        x = self._kernels.embed("embedding", batch.tokens)
        for layer in self._layers:
            x = layer(x, attention)
            self._on_progress()
        return x

    def logits(self, hidden: Tensor, rows: list[int]) -> NDArray[np.float32]:
        chosen = paddle.index_select(hidden, to_tensor(np.array(rows)))
        logits: NDArray[np.float32] = self._head(self._norm(chosen)).numpy()
        self._on_progress()
        return logits
