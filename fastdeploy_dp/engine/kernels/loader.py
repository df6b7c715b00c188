"""Chooses the tuned or the plain kernels, and loads the model's matrices for them.

Each kind is imported only when it is chosen, because both Paddle and LLVM are large and slow to load.
"""

import ctypes
from collections.abc import Mapping

from fastdeploy_dp.cache.staging import OpenPool, private_pool
from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.config.builtin_options import uses_int8
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.kernels.interface import Kernels
from fastdeploy_dp.engine.weights import Matrix

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def load_kernels(
    kind: str,
    spec: ModelSpec,
    matrices: Mapping[str, Matrix],
    cache: WeightCache,
    *,
    threads: int,
    kv_blocks: int | None,
    quantization: str | None = None,
    dtype: str = "auto",
    ranks_on_gpu: int = 1,
    open_pool: OpenPool = private_pool,
) -> Kernels:
    """`kind` is "gpu", or for a CPU "tuned" or "plain". Raises ConfigError or StartupError."""
    int8 = uses_int8(quantization, on_gpu=kind == "gpu")
    if kind == "gpu":
        from fastdeploy_dp.engine.kernels.plain.kernels import load_on_gpu

        return load_on_gpu(spec, matrices, cache, kv_blocks, ranks_on_gpu, open_pool, dtype)
    if kv_blocks is None:
        raise ValueError("on a CPU the size of the KV cache must be given")
    _keep_freed_memory()
    if kind == "plain":
        from fastdeploy_dp.engine.kernels.plain.kernels import load_on_cpu

        return load_on_cpu(spec, matrices, cache, threads, kv_blocks, int8, open_pool)

    from fastdeploy_dp.engine.kernels.cpu.jit import host_target
    from fastdeploy_dp.engine.kernels.cpu.tiles import PanelPacking
    from fastdeploy_dp.engine.kernels.cpu.tuned import TunedKernels

    packing = PanelPacking.choose(host_target(), dtype, int8, matrices["embedding"].dtype)
    packed = cache.load(matrices, packing)
    outputs = {name: matrix.shape[0] for name, matrix in matrices.items()}
    folder = cache.cache_dir / "kernels"
    return TunedKernels(
        spec,
        packed,
        outputs,
        packing,
        threads=threads,
        kv_blocks=kv_blocks,
        code_folder=folder,
        open_pool=open_pool,
    )


def _keep_freed_memory() -> None:
    """Makes malloc keep the memory of freed activations.

    By default it returns large blocks to Linux at once, and the next allocation pays for page faults.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 64 << 20)
