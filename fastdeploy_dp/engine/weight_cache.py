"""Caches a model's matrices, packed for the CPU kernels, in one file that all ranks map."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.download import check_disk_space
from fastdeploy_dp.checkpoint.model_spec import files_fingerprint
from fastdeploy_dp.checkpoint.tensor_file import TensorLayout, map_tensors, write_tensors
from fastdeploy_dp.engine.cache_files import locked, mark_used, remove_unused, write_atomically
from fastdeploy_dp.engine.weights import Matrix
from fastdeploy_dp.errors import StartupError

_LAYOUT_VERSION = 1  # increase it when a `Packing` changes, or what `Weights` puts in a matrix
_CHECKSUMS = "checksums"


class Packing(Protocol):
    """A way to arrange a matrix in memory. Its `name` is part of the cache file's name."""

    @property
    def name(self) -> str: ...

    def layout(self, matrix: Matrix) -> TensorLayout: ...

    def pack(self, matrix: Matrix) -> NDArray[Any]: ...


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastdeploy_dp"


@dataclass(frozen=True)
class WeightCache:
    cache_dir: Path
    model_folder: Path
    on_phase: Callable[[str], None]
    on_progress: Callable[[], None]

    def load(self, matrices: Mapping[str, Matrix], packing: Packing) -> dict[str, NDArray[Any]]:
        """Read-only views of the packed matrices. A missing or damaged file is written first.

        Raises StartupError.
        """
        source = blake2b(bytes(self.model_folder.resolve()), digest_size=8).hexdigest()
        version = f"{files_fingerprint(self.model_folder)}-v{_LAYOUT_VERSION}-"
        path = self.cache_dir / "weights" / source / f"{version}{packing.name}.safetensors"
        layouts = {name: packing.layout(matrix) for name, matrix in matrices.items()}
        if packed := self._read(path, layouts):
            return packed
        announced = False

        def keep_waiting() -> bool:
            nonlocal announced
            if not announced:
                self.on_phase("waiting for packed weights")
            announced = True
            self.on_progress()
            return True  # if the rank that holds the lock hangs, --startup-timeout ends this wait

        try:
            with locked(path.parent, keep_waiting):
                if packed := self._read(path, layouts):
                    return packed
                self.on_phase("packing weights")
                for old in path.parent.glob("*.safetensors"):
                    if old == path or not old.name.startswith(version):
                        old.unlink(missing_ok=True)
                remove_unused(path.parent.parent.glob("*/*.safetensors"))
                size = sum(math.prod(shape) * dtype.itemsize for dtype, shape in layouts.values())
                check_disk_space(path.parent, size, "packing the weights", "--cache-dir")
                write_atomically(path, lambda file: self._write(file, matrices, packing))
                return map_tensors(path)
        except OSError as error:
            raise StartupError(
                f"cannot write packed weights to {path.parent}: {error.strerror}; "
                "point --cache-dir at a writable folder with room for the model"
            ) from None

    def _read(self, path: Path, layouts: Mapping[str, TensorLayout]) -> dict[str, NDArray[Any]] | None:
        try:
            packed = map_tensors(path)
        except StartupError:
            return None
        checksums = packed.pop(_CHECKSUMS, None)
        if checksums is None or {name: (t.dtype, t.shape) for name, t in packed.items()} != layouts:
            return None
        found = []
        for name in layouts:
            found.append(_checksum(packed[name]))
            self.on_progress()
        if np.array(found).tobytes() != checksums.tobytes():
            return None
        mark_used(path)
        return packed

    def _write(self, file: BinaryIO, matrices: Mapping[str, Matrix], packing: Packing) -> None:
        def tensors() -> Iterator[NDArray[Any]]:
            checksums = []
            for matrix in matrices.values():
                tensor = packing.pack(matrix)
                checksums.append(_checksum(tensor))
                yield tensor
                self.on_progress()
            yield np.array(checksums).view(np.float32)

        layouts = {name: packing.layout(matrix) for name, matrix in matrices.items()}
        write_tensors(file, layouts | {_CHECKSUMS: (np.dtype(np.float32), (len(matrices),))}, tensors())


def _checksum(tensor: NDArray[Any]) -> np.uint32:
    # A plain sum runs at memory speed, and faults in pages that the first step needs anyway. It also makes
    # fsync unnecessary: a file that a power cut left incomplete fails the check and is written again.
    return np.uint32(tensor.reshape(-1).view(np.uint32).sum(dtype=np.uint32))
