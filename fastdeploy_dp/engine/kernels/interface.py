"""The operations that the model needs. Activations are contiguous float32 [tokens, features]."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.staging import KvStaging
from fastdeploy_dp.checkpoint.architectures import Activation, ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.weights import Matrix, expert_matrix

# A numpy array with the tuned kernels, and a Paddle tensor with the plain ones.
Tensor: TypeAlias = Any
Operation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BatchEntry:
    """One sequence's part of a batch: its tokens from position `start` on, and all of its KV blocks."""

    start: int
    tokens: list[int]
    blocks: list[int]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """The tokens that one step computes. The entries are concatenated, with one row for each token."""

    def __init__(self, entries: list[BatchEntry]) -> None:
        self.entries = entries
        self.first_rows = list(accumulate((len(entry.tokens) for entry in entries[:-1]), initial=0))
        self.tokens = np.array([token for entry in entries for token in entry.tokens], np.int64)
        self.positions = np.array([p for entry in entries for p in range(entry.start, entry.stop)], np.int64)


class RemoteExperts(Protocol):
    """Gets experts' outputs from wherever the experts are. An exception that it raises ends the step."""

    def __call__(
        self, layer: int, x: NDArray[np.float32], experts: NDArray[np.int32], out: NDArray[np.float32], /
    ) -> None:
        """Sets `out[row, n]` to the output of expert `experts[row, n]` for `x[row]`.

        The arrays are valid only during the call.
        """


class Kernels(Protocol):
    """An implementation owns the matrices and the KV cache, because it chooses their layouts.

    The operations from `linear` on may only be used inside a `chain`, where a tensor may be a placeholder
    without values. The result of `embed`, `select_rows` or a chain may be overwritten by its next call.
    """

    kv_blocks: int
    kv_staging: KvStaging

    def with_weights(self, matrices: Mapping[str, Matrix], cache: WeightCache) -> "Kernels":
        """Kernels for other matrices of the same shapes, with the same KV cache. Raises StartupError.

        A GPU has no room for both, so there this object loses its matrices.
        """

    def begin(self, batch: Batch, rotations: NDArray[np.float32]) -> None:
        """Starts a step: tells `attend` each row's sequence, position, and rotations by each rope."""

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor: ...

    def select_rows(self, x: Tensor, rows: list[int]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def expert_outputs(
        self, layer: int, x: NDArray[np.float32], rows: NDArray[Any], experts: NDArray[Any]
    ) -> NDArray[np.float32]:
        """Returns a new array whose row n is the output of expert `experts[n]` for `x[rows[n]]`.

        It shares no buffer with a step, so a `RemoteExperts` may call it. Raises ValueError if an expert is
        not held here, or if the arrays do not fit the model or each other.
        """

    def chain(
        self, operations: Sequence[Operation], width: int, on_progress: Callable[[], None]
    ) -> Operation:
        """Combines `operations` into one that applies them in order to rows of `width` features.

        It calls `on_progress` between operations, often enough that a long step does not look frozen.
        """

    def linear(
        self, matrix: str, bias: NDArray[np.float32] | None, glu: Activation | None = None
    ) -> Operation:
        """With `glu`, the matrix's outputs are pairs of gate and up. Each gives activation(gate) * up."""

    def rms_norm(self, gains: NDArray[np.float32], eps: float) -> Operation:
        """`gains` is [groups, size]. Normalises each of a row's first `groups` groups of `size` features.

        Any features after them are copied. For example, Qwen3 normalises query and key heads, not values.
        """

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + y * scale."""

    def route(
        self, logits: Tensor, experts: ExpertSpec, bias: NDArray[np.float32] | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's experts, best first, and their weights. `bias` affects only the choice."""

    def apply_experts(self, layer: int, x: Tensor, chosen: Tensor, remote: RemoteExperts | None) -> Tensor:
        """Each row of the result holds the outputs of that row's chosen experts, side by side."""

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Sums each row's expert outputs, times their weights."""

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Applies rope, stores the keys and values, and attends to each sequence's context.

        The rows of `qkv` are [queries, keys, values]. They may be overwritten.
        """


class HeldExperts:
    """Which experts a rank holds, going by the names of the `matrices` that it has loaded."""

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
