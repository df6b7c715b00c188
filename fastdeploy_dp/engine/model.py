"""The transformer decoder. Architectures differ only in their weights and in their ModelSpec."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.architectures import Activation, ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.interface import Batch, Kernels, Operation, RemoteExperts, Tensor
from fastdeploy_dp.engine.weights import Weights

Vectors = Mapping[str, NDArray[np.float32]]


def _projection(kernels: Kernels, vectors: Vectors, name: str, glu: Activation | None = None) -> Operation:
    return kernels.linear(name, vectors.get(f"{name}.bias"), glu)


def _mlp(index: int, activation: Activation, kernels: Kernels, vectors: Vectors) -> Operation:
    gate_up = _projection(kernels, vectors, f"{index}.gate_up", activation)
    down = _projection(kernels, vectors, f"{index}.down")
    return lambda x: down(gate_up(x))


def _mixture_of_experts(
    index: int, experts: ExpertSpec, kernels: Kernels, vectors: Vectors, remote: RemoteExperts | None
) -> Operation:
    router, bias = kernels.linear(f"{index}.router", None), vectors.get(f"{index}.selection_bias")
    shared = _mlp(index, "silu", kernels, vectors) if experts.shared_width else None

    def mix(x: Tensor) -> Tensor:
        chosen, weights = kernels.route(router(x), experts, bias)
        mixed = kernels.combine(kernels.apply_experts(index, x, chosen, remote), weights)
        return kernels.add(mixed, shared(x)) if shared else mixed

    return mix


class _DecoderLayer:
    def __init__(
        self, index: int, spec: ModelSpec, kernels: Kernels, vectors: Vectors, remote: RemoteExperts | None
    ) -> None:
        def norm(**groups: int) -> Operation:
            """Each keyword names a gain vector, and says how many consecutive groups of a row use it."""
            gains = [np.tile(vectors[f"{index}.{name}"], (count, 1)) for name, count in groups.items()]
            return kernels.rms_norm(np.concatenate(gains), spec.norm_eps)

        self._index, self._kernels = index, kernels
        self._attention_norm = norm(attention_norm=1)
        self._qkv = _projection(kernels, vectors, f"{index}.qkv")
        has_head_norm = f"{index}.q_norm" in vectors
        self._head_norm = norm(q_norm=spec.heads, k_norm=spec.kv_heads) if has_head_norm else None
        self._out = _projection(kernels, vectors, f"{index}.out")
        self._mlp_norm = norm(mlp_norm=1)
        self._after_attention: Operation = lambda x: x
        self._after_mlp: Operation = lambda x: x
        if spec.architecture.sandwich_norms:
            self._after_attention, self._after_mlp = norm(after_attention_norm=1), norm(after_mlp_norm=1)
        if spec.experts and index in spec.experts.layers:
            self._mlp = _mixture_of_experts(index, spec.experts, kernels, vectors, remote)
        else:
            self._mlp = _mlp(index, spec.activation, kernels, vectors)
        self._residual_scale = spec.multipliers.residual

    def attend(self, x: Tensor) -> Tensor:
        qkv = self._qkv(self._attention_norm(x))
        if self._head_norm:
            qkv = self._head_norm(qkv)
        attended = self._out(self._kernels.attend(self._index, qkv))
        return self._kernels.add(x, self._after_attention(attended), self._residual_scale)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._kernels.add(x, self._after_mlp(self._mlp(self._mlp_norm(x))), self._residual_scale)


class Decoder:
    """With `remote_experts`, a step calls it for the experts' outputs instead of computing them."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        weights: Weights,
        on_progress: Callable[[], None],
        remote_experts: RemoteExperts | None = None,
    ) -> None:
        vectors = weights.vectors
        self._embedding_scale = spec.multipliers.embedding
        self._kernels = kernels
        self._ropes = spec.ropes
        layers = [
            _DecoderLayer(index, spec, kernels, vectors, remote_experts) for index in range(spec.layers)
        ]
        # The last feed-forward affects only its own row's logits, which most of a prompt's rows do not need.
        *halves, last = (half for layer in layers for half in (layer.attend, layer.feed_forward))
        self._layers = kernels.chain(halves, spec.hidden_size, on_progress)
        norm = kernels.rms_norm(vectors["norm"][None] * spec.multipliers.logits, spec.norm_eps)
        head = _projection(kernels, vectors, weights.head)
        self._head = kernels.chain([last, norm, head], spec.hidden_size, on_progress)

    def forward(self, batch: Batch) -> Tensor:
        """Stores the batch's keys and values, and returns a hidden state for each of its tokens."""
        self._kernels.begin(batch, np.hstack([rope.rotations(batch.positions) for rope in self._ropes]))
        x = self._kernels.embed("embedding", batch.tokens)
        x *= self._embedding_scale
        return self._layers(x)

    def logits(self, hidden: Tensor, rows: list[int]) -> NDArray[np.float32]:
        """The logits of the given rows of `hidden`. The next call may overwrite the result."""
        if rows != list(range(hidden.shape[0])):
            hidden = self._kernels.select_rows(hidden, rows)
        return self._kernels.to_numpy(self._head(hidden))
