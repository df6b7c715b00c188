"""Compiles kernels with LLVM, caches their machine code on disk for all ranks, and loads it."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from fastdeploy_dp.engine.disk_cache import locked, mark_used, remove_unused, write_atomically
from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE

_DIGEST_BYTES = 16
# In seconds. Compiling takes well under one, so a rank that holds the lock for this long is frozen.
_LOCK_TIMEOUT = 10


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector register
    accumulators: int  # how many vector registers may hold sums; the others hold the operands
    widens_float16: bool  # whether it has an instruction that converts float16 to float32
    int8_group: int = 1  # products of integers that one instruction adds to a lane; see products.py

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_fast_bfloat16(self) -> bool:
        """AMD's instruction does twice the work of float32's. Intel's does half, so it does not count."""
        return self.has("avx512bf16") and self.has("sse4a")

    @property
    def prefetches_well(self) -> bool:
        """AMD's cores with AVX-512 read several sequential streams faster without our help."""
        return self.has("avx512f") and self.has("sse4a")


@cache
def host_target() -> CpuTarget:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems; the architecture's baseline still works
        features = llvm.FeatureMap()
    arm = triple.startswith("aarch64")
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
    has_vnni = features.get("avx512vnni" if lanes == 16 else "avxvnni")
    return CpuTarget(
        triple,
        llvm.get_host_cpu_name(),
        features.flatten(),
        lanes,
        accumulators=24 if arm or lanes == 16 else 12,
        widens_float16=arm or bool(features.get("f16c")),
        int8_group=4 if has_vnni else 2 if features.get("avx512bw" if lanes == 16 else "avx2") else 1,
    )


def _machine(target: CpuTarget) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


def optimise(source: str, target: CpuTarget) -> tuple[Any, Any]:
    """Returns the optimised LLVM module, and the target machine that can emit its code."""
    machine, module = _machine(target), llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The generators already vectorise and unroll. LLVM's usual passes would also hoist addresses and sums out
    # of their loops, where they no longer fit in the registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def _digest_of_generators() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return blake2b(b"".join(path.read_bytes() for path in sources), digest_size=16).hexdigest()


# Read at import, so that it describes the code in this process even if the package is upgraded later.
_GENERATORS_DIGEST = _digest_of_generators()


class Kernel:
    """The machine code of `generate(*arguments)`, from the disk cache or compiled now.

    `generate` is called only on a cache miss. The cache key covers the source files of this package and the
    `repr` of the arguments, so a generator must depend on nothing else, apart from BLOCK_SIZE.

    `address` is the kernel's entry point, and is valid for as long as this object lives.
    """

    def __init__(
        self, generate: Callable[..., Code], *arguments: Hashable, target: CpuTarget, cache_folder: Path
    ) -> None:
        def build() -> bytes:
            module, machine = optimise(str(generate(*arguments)), target)
            return bytes(machine.emit_object(module))

        key = _GENERATORS_DIGEST, BLOCK_SIZE, llvm.llvm_version_info, target, generate.__qualname__, arguments
        machine_code = cached(cache_folder, repr(key), build)
        # LLVM's execution engine links the machine code into this process, and owns it from then on.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")


def cached(folder: Path, key: str, build: Callable[[], bytes]) -> bytes:
    """Returns the entry for `key`, or calls `build` and stores its result.

    `key` must cover everything that the result depends on. If the folder is unusable, nothing is stored.
    """
    path = folder / f"{_digest(key.encode()).hex()}.kernel"
    if content := _read(path):
        return content
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with suppress(OSError), locked(folder, lambda: time.monotonic() < deadline) as held:
        if held and not (content := _read(path)):
            content = built = build()
            remove_unused(folder.glob("*.kernel"))
            write_atomically(path, lambda file: file.write(_checksum(path, built) + built))
    return content or build()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if checksum != _checksum(path, content):
        return None
    mark_used(path)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    """Includes the file's name, so that another kernel's code under this name is rejected too."""
    return _digest(path.name.encode() + content)


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()
