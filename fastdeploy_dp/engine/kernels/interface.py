"""The operations that the model needs. Activations are contiguous float32 [tokens, features]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.shared_blocks import KvStaging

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


class Kernels(Protocol):
    """An implementation owns the matrices and the KV cache, because it chooses their layouts.

    The operations from `linear` on may only be used inside a `chain`, where a tensor may be a placeholder
    without values. The result of `embed`, `select_rows` or a chain may be overwritten by its next call.
    """

    kv_blocks: int
    kv_staging: KvStaging

    def begin(self, batch: Batch, rotations: NDArray[np.float32]) -> None:
        """Starts a step: tells `attend` each row's sequence, position and rope angles."""

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor: ...

    def select_rows(self, x: Tensor, rows: list[int]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def chain(
        self, operations: Sequence[Operation], width: int, on_progress: Callable[[], None]
    ) -> Operation:
        """Combines `operations` into one that applies them in order to rows of `width` features.

        It calls `on_progress` between operations, often enough that a long step does not look frozen.
        """

    def linear(self, matrix: str, bias: NDArray[np.float32] | None) -> Operation: ...

    def rms_norm(self, gains: NDArray[np.float32], eps: float) -> Operation:
        """`gains` is [groups, size]. Normalises each of a row's first `groups` groups of `size` features.

        Any features after them are copied. For example, Qwen3 normalises query and key heads, not values.
        """

    def swiglu(self, x: Tensor) -> Tensor:
        """Turns rows of [gate, up] into silu(gate) * up, which is half as wide."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Applies rope, stores the keys and values, and attends to each sequence's context.

        The rows of `qkv` are [queries, keys, values]. They may be overwritten.
        """
