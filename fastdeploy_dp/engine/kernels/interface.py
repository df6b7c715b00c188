"""What the model asks of a set of kernels. Activations are contiguous float32 [tokens, features]."""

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
class Span:
    """Consecutive tokens of one sequence, and the KV blocks of that whole sequence."""

    start: int
    tokens: list[int]
    blocks: list[int]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """A step's spans, laid end to end with one row for each token."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.first_rows = list(accumulate((len(span.tokens) for span in spans[:-1]), initial=0))
        self.tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        self.positions = np.array([p for span in spans for p in range(span.start, span.stop)], np.int64)


class Kernels(Protocol):
    """Owns the matrices and the KV cache, since their layouts are the kernels' choice.

    The methods after `chain` are for use inside one, where a tensor may be only a placeholder. What `embed`
    or a chain returns holds good until its next call.
    """

    kv_blocks: int
    kv_staging: KvStaging

    def begin(self, batch: Batch, rotations: NDArray[np.float32]) -> None:
        """Says which tokens the rows are, for `attend`."""

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor: ...

    def select_rows(self, x: Tensor, rows: list[int]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def chain(
        self, operations: Sequence[Operation], width: int, on_progress: Callable[[], None]
    ) -> Operation:
        """All of them in turn, on rows of `width`. Reports progress after each one that may take long."""

    def linear(self, matrix: str, bias: NDArray[np.float32] | None) -> Operation: ...

    def rms_norm(self, gains: NDArray[np.float32], eps: float) -> Operation:
        """`gains` is [runs, size]: a row's first runs are normalised one by one, and the rest is kept."""

    def swiglu(self, x: Tensor) -> Tensor:
        """From rows of [gate, up] to rows half as wide."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Applies rope, stores the keys and values, and attends to each sequence's past.

        It may overwrite `qkv`, the rows of [queries, keys, values].
        """
