"""Compiles kernels with LLVM, and loads their machine code into this process."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from fastdeploy_dp.engine.kernels.cpu.code_cache import cached
from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector register
    accumulators: int  # how many vector registers may hold sums; the others hold the operands
    widens_float16: bool  # whether it has an instruction that converts float16 to float32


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
    return CpuTarget(
        triple,
        llvm.get_host_cpu_name(),
        features.flatten(),
        lanes,
        accumulators=24 if arm or lanes == 16 else 12,
        widens_float16=arm or bool(features.get("f16c")),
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
    # The generators already vectorise and unroll, so those passes would only slow the compilation.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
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
