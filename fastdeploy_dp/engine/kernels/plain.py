"""The kernels in stock Paddle operations: the GPU's path, and the reference for the tuned ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.shared_blocks import Window
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.engine.kernels.interface import Attention, Batch, Operation
from fastdeploy_dp.engine.kernels.kv_memory import MirrorWindow, reserve
from fastdeploy_dp.engine.runtime import Tensor, paddle, to_tensor
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

# These bound the scores, and the copies of keys and values, that attention holds at once.
_GROUP_QUERIES = 256
_GROUP_CONTEXT = 1 << 16


@dataclass(frozen=True)
class _Queries:
    rows: range
    slots: NDArray[np.int64]  # of the sequence's tokens, up to the last of these queries


class _Group:
    """Equally many queries from each of some sequences, with their pasts padded to one length."""

    def __init__(self, members: list[_Queries], positions: NDArray[np.int64]) -> None:
        rows = np.array([member.rows for member in members])
        context = max(len(member.slots) for member in members)
        # Padding repeats a slot of the sequence's own: a stale one might hold NaN, which no mask removes.
        slots = [np.pad(member.slots, (0, context - len(member.slots)), "edge") for member in members]
        future = np.arange(context) > positions[rows][:, None, None, :, None]
        self.size, self.queries = rows.shape
        self.row_numbers = rows.ravel()
        self.rows = to_tensor(self.row_numbers)
        self.slots = to_tensor(np.concatenate(slots))
        self.mask = to_tensor(np.where(future, -np.inf, 0).astype(np.float32))


class PlainKernels:
    """Matrices are [outputs, inputs]. A layer's keys, like its values, are [slots, kv_heads, head_dim]."""

    def __init__(
        self, spec: ModelSpec, matrices: Mapping[str, Tensor], kv_blocks: int, device: str = "cpu"
    ) -> None:
        self.kv_blocks = kv_blocks
        self._spec = spec
        self._matrices = matrices
        self._device = device
        shape = [kv_blocks * BLOCK_SIZE, spec.kv_heads, spec.head_dim]

        def cache() -> Tensor:
            return paddle.from_dlpack(reserve(*shape)) if device == "cpu" else paddle.zeros(shape, "float32")

        self._kv = [(cache(), cache()) for _ in range(spec.layers)]
        self.window: Window = MirrorWindow([half for layer in self._kv for half in layer])

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor:
        return paddle.index_select(self._matrices[matrix], to_tensor(tokens)).astype("float32")

    def linear(self, matrix: str) -> Operation:
        weight = self._matrices[matrix]
        return lambda x: paddle.matmul(x.astype(weight.dtype), weight, transpose_y=True).astype("float32")

    def rms_norm(self, weight: NDArray[np.float32], eps: float) -> Operation:
        gain = to_tensor(weight)

        def normalise(x: Tensor) -> Tensor:
            runs = x.reshape([-1, len(weight)])
            return (runs * paddle.rsqrt((runs * runs).mean(-1, keepdim=True) + eps) * gain).reshape(x.shape)

        return normalise

    def swiglu(self, width: int) -> Operation:
        def activate(x: Tensor) -> Tensor:
            gate, up = paddle.split(x, [width, width], axis=1)
            return paddle.nn.functional.silu(gate) * up

        return activate

    def attention(self, batch: Batch, rotations: NDArray[np.float32]) -> Attention:
        paddle.set_device(self._device)  # Paddle keeps a current device for each thread
        spec = self._spec
        slots = [
            (np.array(span.blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[: span.stop]
            for span in batch.spans
        ]
        written = to_tensor(
            np.concatenate([own[span.start :] for span, own in zip(batch.spans, slots, strict=True)])
        )
        groups = [_Group(members, batch.positions) for members in _grouped(batch, slots)]
        batch_order = to_tensor(np.argsort(np.concatenate([group.row_numbers for group in groups])))
        cos, sin = paddle.split(to_tensor(rotations[:, None]), 2, axis=2)

        def rotate(heads: Tensor) -> Tensor:
            low, high = paddle.split(heads, 2, axis=2)
            return paddle.concat([low * cos - high * sin, high * cos + low * sin], axis=2)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            heads = qkv.reshape([len(rotations), -1, spec.head_dim])
            q, k, v = paddle.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], axis=1)
            keys, values = self._kv[layer]
            paddle.scatter_(keys, written, rotate(k))
            paddle.scatter_(values, written, v)
            q = rotate(q) * spec.head_dim**-0.5
            results = [self._attend(group, q, keys, values) for group in groups]
            return paddle.gather(paddle.concat(results), batch_order)

        return attend

    def _attend(self, group: _Group, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        size, queries, kv_heads, dim = group.size, group.queries, self._spec.kv_heads, self._spec.head_dim
        sharing = self._spec.heads // kv_heads

        def past(cache: Tensor) -> Tensor:
            return (
                paddle.gather(cache, group.slots).reshape([size, -1, kv_heads, dim]).transpose([0, 2, 1, 3])
            )

        # The heads that share a KV head become further rows of one product, so keys are never repeated.
        q = paddle.gather(q, group.rows).reshape([size, queries, kv_heads, sharing, dim])
        q = q.transpose([0, 2, 3, 1, 4]).reshape([size, kv_heads, sharing * queries, dim])
        scores = paddle.matmul(q, past(keys), transpose_y=True).reshape(
            [size, kv_heads, sharing, queries, -1]
        )
        shares = paddle.nn.functional.softmax(scores + group.mask)
        mixed = paddle.matmul(shares.reshape([size, kv_heads, sharing * queries, -1]), past(values))
        mixed = mixed.reshape([size, kv_heads, sharing, queries, dim]).transpose([0, 3, 1, 2, 4])
        return mixed.reshape([size * queries, -1])


def _grouped(batch: Batch, slots: list[NDArray[np.int64]]) -> Iterator[list[_Queries]]:
    """Each slice of a prompt on its own, and decodes of like length together."""
    decodes = []
    for span, first, own in zip(batch.spans, batch.first_rows, slots, strict=True):
        count = len(span.tokens)
        if count == 1:
            decodes.append(_Queries(range(first, first + 1), own))
            continue
        for start in range(0, count, _GROUP_QUERIES):
            stop = min(start + _GROUP_QUERIES, count)
            yield [_Queries(range(first + start, first + stop), own[: span.start + stop])]
    decodes.sort(key=lambda decode: -len(decode.slots))
    while decodes:
        size = max(1, _GROUP_CONTEXT // len(decodes[0].slots))
        yield decodes[:size]
        decodes = decodes[size:]
