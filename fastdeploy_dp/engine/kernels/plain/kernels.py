"""The model's weights, operations and KV cache in stock Paddle, on a CPU or on a GPU."""

import math
import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.staging import KvStaging, OpenPool, explain_mapping_failure, private_pool
from fastdeploy_dp.checkpoint.architectures import Activation, ExpertSpec
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.checkpoint.tensor_file import BFLOAT16, TensorLayout
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.kernels.interface import Batch, HeldExperts, Operation, RemoteExperts, Tensor
from fastdeploy_dp.engine.kernels.plain.runtime import paddle, to_tensor
from fastdeploy_dp.engine.weights import Matrix, expert_matrix, to_int8
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

# Attention runs on groups of queries. These limits bound the memory of a group's scores, keys and values.
_GROUP_QUERIES = 256
_GROUP_CONTEXT = 1 << 16
# The KV cache's default share of the GPU memory that the weights leave free. The rest is for activations
# and Paddle's workspaces.
_GPU_KV_SHARE = 0.8
_GPU_DTYPES: dict[str, np.dtype[Any]] = {"bfloat16": BFLOAT16, "float32": np.dtype(np.float32)}


def lazy_zeros(*shape: int) -> NDArray[np.float32]:
    """Zeros that take up memory only once they are written. Raises StartupError."""
    size = math.prod(shape) * 4
    with explain_mapping_failure(size):
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(shape)


class CopyingStaging(KvStaging):
    """The KV cache is in Paddle tensors, perhaps on a GPU. Only staged blocks are in shared memory."""

    is_zero_copy = False

    def __init__(self, open_pool: OpenPool, caches: list[Tensor]) -> None:
        slots, *token = caches[0].shape
        shape = (slots // BLOCK_SIZE, len(caches), BLOCK_SIZE, *token)
        super().__init__(open_pool, shape[0], math.prod(shape[1:]) * 4, "plain layout")
        self._mirror = np.frombuffer(self.memory, np.float32).reshape(shape)
        self._caches = caches
        self._staged: Counter[int] = Counter()  # how many transfers and leases use each block

    def stage(self, blocks: list[int], *, for_reading: bool) -> None:
        self._staged.update(blocks)
        if for_reading and blocks:
            slots = self._slots(blocks)
            for index, cache in enumerate(self._caches):
                rows = paddle.gather(cache, slots).numpy()
                self._mirror[blocks, index] = rows.reshape(len(blocks), *self._mirror.shape[2:])

    def unstage(self, blocks: list[int], written: int = 0) -> None:
        if written:
            slots = self._slots(blocks[:written])
            for index, cache in enumerate(self._caches):
                rows = self._mirror[blocks[:written], index].reshape(-1, *cache.shape[1:])
                paddle.scatter_(cache, slots, to_tensor(rows))
        self._staged -= Counter(blocks)
        for block in blocks:
            # Frees the pages that lie wholly inside it.
            start = -(-block * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (block + 1) * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if block not in self._staged and end > start:
                self.memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def _slots(self, blocks: list[int]) -> Tensor:
        slots = np.array(blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        return to_tensor(slots.ravel())


@dataclass(frozen=True)
class _Queries:
    rows: range
    slots: NDArray[np.int64]  # where the sequence's tokens are in the cache, up to the last of these queries


class _AttentionGroup:
    """Queries that are attended in one call: equally many per sequence, with contexts padded alike."""

    def __init__(
        self, members: list[_Queries], positions: NDArray[np.int64], windows: set[int | None]
    ) -> None:
        rows = np.array([member.rows for member in members])
        context = max(len(member.slots) for member in members)
        # Pad with the sequence's own last slot. Another slot might hold NaN, which no mask can remove.
        slots = [np.pad(member.slots, (0, context - len(member.slots)), "edge") for member in members]
        ages = positions[rows][:, None, None, :, None] - np.arange(context)
        self.size, self.queries = rows.shape
        self.row_numbers = rows.ravel()
        self.rows = to_tensor(self.row_numbers)
        self.slots = to_tensor(np.concatenate(slots))
        self.masks = {
            window: to_tensor(
                np.where((ages < 0) | (ages >= (window or context)), -np.inf, 0).astype(np.float32)
            )
            for window in windows
        }


class PlainKernels:
    """Matrices are [outputs, inputs]. A layer's keys, like its values, are [slots, kv_heads, head_dim]."""

    def __init__(
        self,
        spec: ModelSpec,
        matrices: Mapping[str, Tensor],
        kv_blocks: int,
        device: str = "cpu",
        int8: bool = False,
        open_pool: OpenPool = private_pool,
        dtype: str = "auto",
    ) -> None:
        self.kv_blocks = kv_blocks
        self._spec = spec
        self._matrices = matrices
        self._held = HeldExperts(spec, matrices)
        self._device, self._int8, self._dtype = device, int8, dtype
        shape = [kv_blocks * BLOCK_SIZE, spec.kv_heads, spec.head_dim]

        def cache() -> Tensor:
            return (
                paddle.from_dlpack(lazy_zeros(*shape)) if device == "cpu" else paddle.zeros(shape, "float32")
            )

        self._kv = [(cache(), cache()) for _ in range(spec.layers)]
        self.kv_staging: KvStaging = CopyingStaging(open_pool, [half for layer in self._kv for half in layer])

    def with_weights(self, matrices: Mapping[str, Matrix], cache: WeightCache) -> "PlainKernels":
        twin = copy(self)
        if self._device == "cpu":
            twin._matrices = _in_memory(matrices, cache, self._int8)
        else:
            self._matrices = twin._matrices = {}
            twin._matrices = _on_gpu(matrices, cache, self._dtype)
        return twin

    def embed(self, matrix: str, tokens: NDArray[np.int64]) -> Tensor:
        return paddle.index_select(self._matrices[matrix], to_tensor(tokens)).astype("float32")

    def select_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return paddle.index_select(x, to_tensor(np.array(rows)))

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        array: NDArray[np.float32] = x.numpy()
        return array

    def chain(
        self, operations: Sequence[Operation], width: int, on_progress: Callable[[], None]
    ) -> Operation:
        def run(x: Tensor) -> Tensor:
            for operation in operations:
                x = operation(x)
                on_progress()
            return x

        return run

    def linear(
        self, matrix: str, bias: NDArray[np.float32] | None, glu: Activation | None = None
    ) -> Operation:
        weight, offset = self._matrices[matrix], None if bias is None else to_tensor(bias)

        def multiply(x: Tensor) -> Tensor:
            y = paddle.matmul(x.astype(weight.dtype), weight, transpose_y=True).astype("float32")
            return y if offset is None else y + offset

        def gated(x: Tensor) -> Tensor:
            (gate, up), functional = (
                paddle.unbind(multiply(x).reshape([len(x), -1, 2]), 2),
                paddle.nn.functional,
            )
            return (functional.silu(gate) if glu == "silu" else functional.gelu(gate, True)) * up

        return gated if glu else multiply

    def rms_norm(self, gains: NDArray[np.float32], eps: float) -> Operation:
        gain = to_tensor(gains)

        def normalise(x: Tensor) -> Tensor:
            if kept := x.shape[1] - gains.size:
                front, rest = paddle.split(x, [gains.size, kept], axis=1)
                return paddle.concat([normalise(front), rest], axis=1)
            groups = x.reshape([-1, *gains.shape])
            return (groups * paddle.rsqrt((groups * groups).mean(-1, keepdim=True) + eps) * gain).reshape(
                x.shape
            )

        return normalise

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x + y * scale

    def route(
        self, logits: Tensor, experts: ExpertSpec, bias: NDArray[np.float32] | None
    ) -> tuple[Tensor, Tensor]:
        probabilities = paddle.nn.functional.softmax(logits)
        scores = probabilities if bias is None else probabilities + to_tensor(bias)
        _, chosen = paddle.topk(scores, experts.per_token)
        weights = paddle.take_along_axis(probabilities, chosen, axis=1)
        if experts.renormalize:
            weights = weights / weights.sum(-1, keepdim=True).clip(min=experts.min_weight_sum)
        return chosen, weights

    def apply_experts(self, layer: int, x: Tensor, chosen: Tensor, remote: RemoteExperts | None) -> Tensor:
        experts = chosen.numpy().astype(np.int32)
        if remote is None:
            rows = np.repeat(np.arange(len(experts)), experts.shape[1])
            return self._expert_outputs(layer, x, rows, experts.ravel()).reshape([len(experts), -1])
        outputs = np.empty((*experts.shape, x.shape[1]), np.float32)
        remote(layer, x.numpy(), experts, outputs)
        return to_tensor(outputs.reshape(len(experts), -1))

    def expert_outputs(
        self, layer: int, x: NDArray[np.float32], rows: NDArray[Any], experts: NDArray[Any]
    ) -> NDArray[np.float32]:
        self._held.check(layer, x, rows, experts)
        if not len(rows):
            return np.empty((0, x.shape[1]), np.float32)
        paddle.set_device(self._device)
        return self.to_numpy(self._expert_outputs(layer, to_tensor(x), rows.astype(np.int64), experts))

    def _expert_outputs(self, layer: int, x: Tensor, rows: NDArray[Any], experts: NDArray[Any]) -> Tensor:
        outputs = []
        for expert in np.unique(experts):
            gate_up = self.linear(expert_matrix(layer, expert, "gate_up"), None, "silu")
            down = self.linear(expert_matrix(layer, expert, "down"), None)
            outputs.append(down(gate_up(paddle.index_select(x, to_tensor(rows[experts == expert])))))
        places = np.argsort(np.argsort(experts, kind="stable"))
        return paddle.index_select(paddle.concat(outputs), to_tensor(places))

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs.reshape([*weights.shape, -1]) * weights.unsqueeze(-1)).sum(1)

    def begin(self, batch: Batch, rotations: NDArray[np.float32]) -> None:
        paddle.set_device(self._device)  # Paddle keeps a current device for each thread
        slots = [
            (np.array(entry.blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[: entry.stop]
            for entry in batch.entries
        ]
        self._new_slots = to_tensor(
            np.concatenate(
                [
                    sequence_slots[entry.start :]
                    for entry, sequence_slots in zip(batch.entries, slots, strict=True)
                ]
            )
        )
        windows = {layer.window for layer in self._spec.attention}
        self._groups = [
            _AttentionGroup(members, batch.positions, windows) for members in _group_queries(batch, slots)
        ]
        self._order = to_tensor(np.argsort(np.concatenate([group.row_numbers for group in self._groups])))
        self._cos_and_sin = paddle.split(to_tensor(rotations[:, None]), 2 * len(self._spec.ropes), axis=2)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        spec, attention = self._spec, self._spec.attention[layer]
        heads = qkv.reshape([qkv.shape[0], -1, spec.head_dim])
        q, k, v = paddle.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], axis=1)
        keys, values = self._kv[layer]
        paddle.scatter_(keys, self._new_slots, self._rotate(k, attention.rope))
        paddle.scatter_(values, self._new_slots, v)
        q = self._rotate(q, attention.rope) * spec.attention_scale
        results = [self._attend(group, q, keys, values, attention.window) for group in self._groups]
        return paddle.gather(paddle.concat(results), self._order)

    def _rotate(self, heads: Tensor, rope: int) -> Tensor:
        (low, high), (cos, sin) = paddle.split(heads, 2, axis=2), self._cos_and_sin[2 * rope : 2 * rope + 2]
        return paddle.concat([low * cos - high * sin, high * cos + low * sin], axis=2)

    def _attend(
        self, group: _AttentionGroup, q: Tensor, keys: Tensor, values: Tensor, window: int | None
    ) -> Tensor:
        size, queries, kv_heads, dim = group.size, group.queries, self._spec.kv_heads, self._spec.head_dim
        heads_per_kv = self._spec.heads // kv_heads

        def context_of(cache: Tensor) -> Tensor:
            return (
                paddle.gather(cache, group.slots).reshape([size, -1, kv_heads, dim]).transpose([0, 2, 1, 3])
            )

        # Heads that share a KV head become extra rows of one matmul, so the keys need not be repeated.
        q = paddle.gather(q, group.rows).reshape([size, queries, kv_heads, heads_per_kv, dim])
        q = q.transpose([0, 2, 3, 1, 4]).reshape([size, kv_heads, heads_per_kv * queries, dim])
        scores = paddle.matmul(q, context_of(keys), transpose_y=True).reshape(
            [size, kv_heads, heads_per_kv, queries, -1]
        )
        weights = paddle.nn.functional.softmax(scores + group.masks[window])
        mixed = paddle.matmul(
            weights.reshape([size, kv_heads, heads_per_kv * queries, -1]), context_of(values)
        )
        mixed = mixed.reshape([size, kv_heads, heads_per_kv, queries, dim]).transpose([0, 3, 1, 2, 4])
        return mixed.reshape([size * queries, -1])


def _group_queries(batch: Batch, slots: list[NDArray[np.int64]]) -> Iterator[list[_Queries]]:
    """Each slice of a prompt is a group of its own. Decodes with similar context lengths share one."""
    decodes = []
    for entry, first, sequence_slots in zip(batch.entries, batch.first_rows, slots, strict=True):
        count = len(entry.tokens)
        if count == 1:
            decodes.append(_Queries(range(first, first + 1), sequence_slots))
            continue
        for start in range(0, count, _GROUP_QUERIES):
            stop = min(start + _GROUP_QUERIES, count)
            yield [_Queries(range(first + start, first + stop), sequence_slots[: entry.start + stop])]
    decodes.sort(key=lambda decode: -len(decode.slots))
    while decodes:
        size = max(1, _GROUP_CONTEXT // len(decodes[0].slots))
        yield decodes[:size]
        decodes = decodes[size:]


@dataclass(frozen=True)
class Float32Packing:
    """Widens matrices to float32, because Paddle has no 16-bit matmul on a CPU.

    With `int8` they are first rounded as the tuned kernels round them. That saves no memory, and serves
    only as a reference.
    """

    int8: bool

    @property
    def name(self) -> str:
        return "float32-of-int8" if self.int8 else "float32"

    def layout(self, matrix: Matrix) -> TensorLayout:
        return np.dtype(np.float32), matrix.shape

    def pack(self, matrix: Matrix) -> NDArray[Any]:
        if self.int8 and matrix.quantizable:
            integers, scales = to_int8(matrix.read(matrix.dtype))
            return integers * scales
        return matrix.read(np.dtype(np.float32))


def load_on_cpu(
    spec: ModelSpec,
    matrices: Mapping[str, Matrix],
    cache: WeightCache,
    threads: int,
    kv_blocks: int,
    int8: bool,
    open_pool: OpenPool,
) -> PlainKernels:
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(threads)
    return PlainKernels(spec, _in_memory(matrices, cache, int8), kv_blocks, int8=int8, open_pool=open_pool)


def _in_memory(matrices: Mapping[str, Matrix], cache: WeightCache, int8: bool) -> dict[str, Tensor]:
    mapped = cache.load(matrices, Float32Packing(int8))
    return {name: paddle.from_dlpack(mapped[name]) for name in matrices}


def _on_gpu(matrices: Mapping[str, Matrix], cache: WeightCache, dtype: str) -> dict[str, Tensor]:
    tensors = {}
    for name, matrix in matrices.items():
        tensors[name] = paddle.to_tensor(matrix.read(_GPU_DTYPES.get(dtype, matrix.dtype)))
        cache.on_progress()
    return tensors


def load_on_gpu(
    spec: ModelSpec,
    matrices: Mapping[str, Matrix],
    cache: WeightCache,
    kv_blocks: int | None,
    ranks_on_gpu: int,
    open_pool: OpenPool = private_pool,
    dtype: str = "auto",
) -> PlainKernels:
    if not paddle.is_compiled_with_cuda() or not paddle.device.cuda.device_count():
        raise StartupError("Paddle sees no GPU; install paddlepaddle-gpu, or start with --device cpu")
    paddle.set_device("gpu:0")  # a rank sees only its own device
    try:
        tensors = _on_gpu(matrices, cache, dtype)
        if kv_blocks is None:
            # Ranks that share the GPU start together, so what is free now may be another's share.
            free, total = paddle.cuda.mem_get_info()
            weights = sum(math.prod(tensor.shape) * tensor.element_size() for tensor in tensors.values())
            room = min(free, total // ranks_on_gpu - weights)
            if (kv_blocks := int(room * _GPU_KV_SHARE) // (spec.kv_bytes_per_token * BLOCK_SIZE)) < 1:
                raise MemoryError
        return PlainKernels(spec, tensors, kv_blocks, device="gpu:0", open_pool=open_pool, dtype=dtype)
    except MemoryError:
        raise StartupError(
            "the weights and the KV cache do not fit in the GPU's free memory; "
            "lower --kv-cache-tokens, free the GPU, put fewer ranks on it, or choose a smaller model"
        ) from None
