"""What the model asks of a set of kernels. Activations are contiguous float32 [tokens, features]."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.shared_blocks import Window
from fastdeploy_dp.engine.runtime import Tensor

Operation = Callable[[Tensor], Tensor]
Attention = Callable[[int, Tensor], Tensor]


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
    """Owns the matrices and the KV cache, since their layouts are the kernels' choice."""

    kv_blocks: int
    window: Window

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor: ...

    def linear(self, matrix: str) -> Operation: ...

    def rms_norm(self, weight: NDArray[np.float32], eps: float) -> Operation:
        """Normalises each run of `len(weight)` features: a whole row, or each head in it."""

    def swiglu(self, width: int) -> Operation:
        """From rows of [gate, up] to rows of `width`."""

    def attention(self, batch: Batch, rotations: NDArray[np.float32]) -> Attention:
        """A function of a layer's number and its rows of [queries, keys, values], which it may overwrite.

        It applies rope, stores the keys and values, and attends to each sequence's past.
        """
