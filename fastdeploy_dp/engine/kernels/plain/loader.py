"""Loads a model's matrices into Paddle tensors, on a CPU or on a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.checkpoint.tensor_file import TensorLayout
from fastdeploy_dp.engine.kernels.plain.kernels import PlainKernels
from fastdeploy_dp.engine.kernels.plain.runtime import paddle
from fastdeploy_dp.engine.weight_cache import WeightCache
from fastdeploy_dp.engine.weights import Matrix, to_int8
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

# The KV cache's default share of the GPU memory that the weights leave free. The rest is for activations
# and Paddle's workspaces.
_GPU_KV_SHARE = 0.8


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
) -> PlainKernels:
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(threads)
    mapped = cache.load(matrices, Float32Packing(int8))
    return PlainKernels(spec, {name: paddle.from_dlpack(mapped[name]) for name in matrices}, kv_blocks)


def load_on_gpu(
    spec: ModelSpec, matrices: Mapping[str, Matrix], cache: WeightCache, kv_blocks: int | None
) -> PlainKernels:
    if not paddle.is_compiled_with_cuda() or not paddle.device.cuda.device_count():
        raise StartupError("Paddle sees no GPU; install paddlepaddle-gpu, or start with --device cpu")
    paddle.set_device("gpu:0")  # a rank sees only its own device
    try:
        tensors = {}
        for name, matrix in matrices.items():
            tensors[name] = paddle.to_tensor(matrix.read(matrix.dtype))
            cache.on_progress()
        if kv_blocks is None:
            free, _ = paddle.cuda.mem_get_info()
            kv_blocks = max(1, int(free * _GPU_KV_SHARE) // (spec.kv_bytes_per_token * BLOCK_SIZE))
        return PlainKernels(spec, tensors, kv_blocks, device="gpu:0")
    except MemoryError:
        raise StartupError(
            "the weights and the KV cache do not fit in the GPU's free memory; "
            "lower --kv-cache-tokens, free the GPU, or choose a smaller model"
        ) from None
