"""The files under --cache-dir, which all ranks share: their locks and expiry, and the packed weights.

Each expert has a file with its packed matrices of all layers, so a node packs only the experts that its ranks
hold. One more file has everything else.
"""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.download import check_disk_space
from fastdeploy_dp.checkpoint.model_spec import files_fingerprint
from fastdeploy_dp.checkpoint.snapshot import is_snapshot
from fastdeploy_dp.checkpoint.tensor_file import TensorLayout, map_tensors, write_tensors
from fastdeploy_dp.engine.weights import Matrix
from fastdeploy_dp.errors import StartupError

UNUSED_SECONDS = 30 * 24 * 3600
_LAYOUT_VERSION = 3  # increase it when a `Packing` changes, or what `Weights` puts in a matrix
_CHECKSUMS = "checksums"
# A matrix is packed this many outputs at a time, so packing needs little memory however large the model is.
_SLICE_OUTPUTS = 512


@contextmanager
def locked(folder: Path, keep_waiting: Callable[[], bool]) -> Iterator[bool]:
    """Waits for the folder's lock while `keep_waiting()` is true, and yields whether it got the lock.

    The lock is released if its holder dies. Raises OSError.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        held = False
        while not held:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                if not keep_waiting():
                    break
                time.sleep(0.02)
        yield held


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """`path` appears only once it is complete. The caller must hold the folder's lock. Raises OSError."""
    path.unlink(missing_ok=True)  # ranks that still map the old file keep their pages
    try:
        # A file without a name leaves nothing behind, even after SIGKILL.
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644)
    except OSError:
        # Some file systems lack O_TMPFILE. There, the next writer overwrites an interrupted writer's file.
        partial = path.with_stem("partial")
        with partial.open("wb") as file:
            write(file)
        partial.replace(path)
        return
    with open(descriptor, "wb") as file:
        write(file)
        file.flush()
        # Only linkat follows the /proc link, and Python uses linkat only if `src_dir_fd` is given.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(path)


def remove_unused(paths: Iterable[Path]) -> None:
    """Removes the files that no start has used for 30 days. Another deployment may be doing the same."""
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                path.unlink()


class Packing(Protocol):
    """A way to arrange a matrix in memory. Its `name` is part of the cache file's name.

    Packing slices of _SLICE_OUTPUTS outputs and joining the results must equal packing the whole matrix.
    """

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
        """Read-only views of the packed matrices. Missing or damaged files are written first.

        Raises StartupError.
        """
        source = blake2b(bytes(self.model_folder.resolve()), digest_size=8).hexdigest()
        version = f"{files_fingerprint(self.model_folder)}-v{_LAYOUT_VERSION}-"
        # Those of a trainer's checkpoint go with it, or each update would leave a model behind.
        is_update = is_snapshot(self.model_folder)
        folder = (
            self.model_folder / "packed" / "weights" if is_update else self.cache_dir / "weights" / source
        )
        missing: dict[Path, dict[str, Matrix]] = {}
        for name, matrix in matrices.items():
            suffix = "" if matrix.expert is None else f"-expert{matrix.expert}"
            missing.setdefault(folder / f"{version}{packing.name}{suffix}.safetensors", {})[name] = matrix
        packed: dict[str, NDArray[Any]] = {}

        def map_intact_files() -> None:
            for path, contents in list(missing.items()):
                if found := self._read(path, _layouts(contents, packing)):
                    packed.update(found)
                    del missing[path]

        map_intact_files()
        if not missing:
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
            with locked(folder, keep_waiting):
                map_intact_files()
                if not missing:
                    return packed
                self.on_phase("packing weights")
                for old in folder.glob("*.safetensors"):
                    if old in missing or not old.name.startswith(version):
                        old.unlink(missing_ok=True)
                remove_unused(folder.parent.glob("*/*.safetensors"))
                layouts = (packing.layout(matrix) for name, matrix in matrices.items() if name not in packed)
                size = sum(math.prod(shape) * dtype.itemsize for dtype, shape in layouts)
                check_disk_space(folder, size, "packing the weights", "--cache-dir")
                for path, contents in missing.items():
                    write_atomically(path, partial(self._write, matrices=contents, packing=packing))
                    packed.update(map_tensors(path, huge_pages=True))
                del packed[_CHECKSUMS]
                return packed
        except OSError as error:
            raise StartupError(
                f"cannot write packed weights to {folder}: {error.strerror}; "
                "point --cache-dir at a writable folder with room for the model"
            ) from None

    def _read(self, path: Path, layouts: Mapping[str, TensorLayout]) -> dict[str, NDArray[Any]] | None:
        try:
            packed = map_tensors(path, huge_pages=True)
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
                sums = []
                for piece in map(packing.pack, matrix.slices(_SLICE_OUTPUTS)):
                    sums.append(_checksum(piece))
                    yield piece
                    self.on_progress()
                checksums.append(_checksum(np.array(sums)))
            yield np.array(checksums).view(np.float32)

        layouts = _layouts(matrices, packing)
        write_tensors(file, layouts | {_CHECKSUMS: (np.dtype(np.float32), (len(matrices),))}, tensors())


def _layouts(matrices: Mapping[str, Matrix], packing: Packing) -> dict[str, TensorLayout]:
    return {name: packing.layout(matrix) for name, matrix in matrices.items()}


def _checksum(tensor: NDArray[Any]) -> np.uint32:
    # A plain sum runs at memory speed, and faults in pages that the first step needs anyway. It also makes
    # fsync unnecessary: a file that a power cut left incomplete fails the check and is written again.
    return np.uint32(tensor.reshape(-1).view(np.uint32).sum(dtype=np.uint32))
