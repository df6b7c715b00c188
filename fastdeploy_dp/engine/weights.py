"""Reads a checkpoint's tensors, checks them against its config, and regroups them for the model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.architectures import ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, weight_files
from fastdeploy_dp.checkpoint.tensor_file import BFLOAT16, map_tensors, to_bfloat16, to_float32
from fastdeploy_dp.errors import StartupError

EXPERT_PARTS = ("gate_up", "down")
_SANDWICH_NORMS = {
    "after_attention": "post_attention",
    "mlp": "pre_feedforward",
    "after_mlp": "post_feedforward",
}


def expert_matrix(layer: int, expert: int, part: str) -> str:
    """The name of one of an expert's matrices. `part` is one of EXPERT_PARTS."""
    return f"{layer}.experts.{expert}.{part}"


@dataclass(frozen=True)
class Matrix:
    """One or more projections of the same input, stacked as [outputs, inputs].

    The parts are views of the checkpoint, so nothing is read from disk until `read`.
    """

    parts: tuple[NDArray[Any], ...]
    order: NDArray[np.intp] | None = None  # the rows of the stacked parts to use, if not all in turn
    expert: int | None = None  # the number of the expert that it belongs to
    quantizable: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        outputs = sum(map(len, self.parts)) if self.order is None else len(self.order)
        return outputs, self.parts[0].shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtypes = {part.dtype for part in self.parts}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """`dtype` must be `self.dtype`, float32 or bfloat16."""
        convert = to_bfloat16 if dtype == BFLOAT16 else to_float32
        rows, result = self._rows, np.empty(self.shape, dtype)
        for part in self.parts:
            inside = (rows >= 0) & (rows < len(part))
            result[inside] = part[rows[inside]] if part.dtype == dtype else convert(part[rows[inside]])
            rows = rows - len(part)
        return result

    def slices(self, outputs: int) -> "Iterator[Matrix]":
        """Cuts it into matrices of this many consecutive outputs. The last may have fewer."""
        rows = self._rows
        return (replace(self, order=rows[first : first + outputs]) for first in range(0, len(rows), outputs))

    @property
    def _rows(self) -> NDArray[np.intp]:
        return np.arange(self.shape[0]) if self.order is None else self.order


@cache
def alternating(width: int) -> NDArray[np.intp]:
    """The order of a `gate_up` matrix: each gate beside its up, so that one kernel can finish both."""
    return np.arange(2 * width).reshape(2, width).T.ravel()


class Weights:
    """The model's matrices and vectors, by name. Raises StartupError if a tensor is missing or misshapen.

    If `held_experts` is given, the other experts of every layer are left out.
    """

    def __init__(self, folder: Path, spec: ModelSpec, held_experts: Collection[int] | None = None) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}
        self._folder, self._spec = folder, spec
        self._tensors = {
            name.replace("language_model.", ""): tensor  # as beside a vision model
            for file in weight_files(folder)
            for name, tensor in map_tensors(file).items()
            if tensor.dtype != np.int8
        }
        fused = spec.architecture.fused_tensors
        is_fused = any(name.endswith(fused.projections) for name in self._tensors)
        self._expert_names = fused if is_fused else spec.architecture.expert_tensors
        hidden = spec.hidden_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._add_matrix("embedding", hidden, {"model.embed_tokens": spec.vocab_size})
        for layer in range(spec.layers):
            source = f"model.layers.{layer}"
            attention = f"{source}.self_attn"
            qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            self._add_matrix(f"{layer}.qkv", hidden, qkv, _rotary_order(spec))
            self._add_matrix(f"{layer}.out", queries, {f"{attention}.o_proj": hidden})
            if spec.experts and layer in spec.experts.layers:
                self._add_router(layer, spec.experts)
                self._add_experts(layer, spec.experts, held_experts)
                if width := spec.experts.shared_width:
                    self._add_mlp(layer, f"{source}.{self._expert_names.shared}", width)
            else:
                self._add_mlp(layer, f"{source}.mlp", spec.intermediate_size)
            self._add_norm(f"{layer}.attention_norm", f"{source}.input_layernorm", hidden)
            norms = _SANDWICH_NORMS if spec.architecture.sandwich_norms else {"mlp": "post_attention"}
            for ours, theirs in norms.items():
                self._add_norm(f"{layer}.{ours}_norm", f"{source}.{theirs}_layernorm", hidden)
            if spec.architecture.head_norm:
                self._add_norm(f"{layer}.q_norm", f"{attention}.q_norm", spec.head_dim)
                self._add_norm(f"{layer}.k_norm", f"{attention}.k_norm", spec.head_dim)
        self._add_norm("norm", "model.norm", hidden)
        # A fine-tuned model may have a head of its own although its config still says that it is tied.
        self.head = "head" if "lm_head.weight" in self._tensors or not spec.tied_embeddings else "embedding"
        if self.head == "head":
            self._add_matrix("head", hidden, {"lm_head": spec.vocab_size})
        elif "lm_head.bias" in self._tensors:
            self.vectors["embedding.bias"] = to_float32(self._checked_tensor("lm_head.bias", spec.vocab_size))

    def _add_mlp(self, layer: int, source: str, width: int) -> None:
        hidden = self._spec.hidden_size
        gate_up = {f"{source}.gate_proj": width, f"{source}.up_proj": width}
        self._add_matrix(f"{layer}.gate_up", hidden, gate_up, alternating(width))
        self._add_matrix(f"{layer}.down", width, {f"{source}.down_proj": hidden})

    def _add_router(self, layer: int, experts: ExpertSpec) -> None:
        source, names = f"model.layers.{layer}", self._expert_names
        router = self._checked_tensor(
            f"{source}.{names.router}.weight", experts.count, self._spec.hidden_size
        )
        # It is small, and rounding it would change which experts are chosen.
        self.matrices[f"{layer}.router"] = Matrix((router,), quantizable=False)
        if names.selection_bias:
            bias = self._checked_tensor(f"{source}.{names.selection_bias}", 1, experts.count)
            self.vectors[f"{layer}.selection_bias"] = to_float32(bias[0])

    def _add_experts(self, layer: int, experts: ExpertSpec, held: Collection[int] | None) -> None:
        projections = self._expert_names.projections
        names = [f"model.layers.{layer}.{name}" for name in projections]
        hidden, width, dtypes = self._spec.hidden_size, experts.width, set()
        for expert in range(experts.count) if held is None else sorted(held):
            if len(names) == 3:
                gate, up = (self._checked_tensor(name.format(expert), width, hidden) for name in names[:2])
                down = self._checked_tensor(names[2].format(expert), hidden, width)
            else:
                gate, up = np.split(
                    self._checked_tensor(names[0], experts.count, 2 * width, hidden)[expert], 2
                )
                down = self._checked_tensor(names[1], experts.count, hidden, width)[expert]
            gate_up = Matrix((gate, up), alternating(width), expert)
            self.matrices[expert_matrix(layer, expert, "gate_up")] = gate_up
            self.matrices[expert_matrix(layer, expert, "down")] = Matrix((down,), expert=expert)
            dtypes |= {gate.dtype, up.dtype, down.dtype}
        if len(dtypes) > 1:
            raise StartupError(
                f"the experts of layer {layer} in {self._folder} are of several types; "
                "save them all as bfloat16, float16 or float32"
            )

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
        self.vectors[name] = (
            to_float32(self._checked_tensor(f"{source}.weight", size)) + self._spec.architecture.gain_offset
        )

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
    if not spec.architecture.interleaved_rope:
        return None
    rotated = spec.heads + spec.kv_heads
    order = np.arange((rotated + spec.kv_heads) * spec.head_dim).reshape(-1, spec.head_dim)
    order[:rotated] = np.hstack([order[:rotated, 0::2], order[:rotated, 1::2]])
    return order.ravel()


def to_int8(matrix: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns integers [outputs, inputs] and scales [outputs, 1], whose product is about `matrix`."""
    rows = to_float32(matrix)
    scales = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(rows / scales).astype(np.int8), scales
