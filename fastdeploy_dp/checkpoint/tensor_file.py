"""A model's weight files: maps and writes safetensors, and tells whether two models' weights are the same.

The safetensors package does not fit here: it copies each tensor, so ranks could not share the memory, and it
cannot load bfloat16 into numpy.
"""

import json
import math
import mmap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.checkpoint.model_spec import read_json, weight_files
from fastdeploy_dp.errors import StartupError

# numpy has no bfloat16, so its bits are held as uint16. Paddle uses the same convention.
BFLOAT16 = np.dtype(np.uint16)
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "I8": np.dtype(np.int8),
}
_ALIGNMENT = 64
# On some file systems, such as ext4 and XFS, a recent Linux caches a file in huge pages if it is written in
# whole pieces of this size. A kernel that streams through the mapped weights then has far fewer TLB misses.
_HUGE_PAGE = 2 << 20

TensorLayout = tuple[np.dtype[Any], tuple[int, ...]]
SAMPLE_LENGTH = 1024  # in values for a tensor, and in bytes for a file
SAMPLES_PER_FILE = 32  # for an external engine's files, which we do not parse
_PROVENANCE = ("_name_or_path", "transformers_version")  # they change no answer
_MODEL_FILES = (".safetensors", ".bin", ".pt", ".gguf", ".pdparams")


def map_tensors(path: Path, *, huge_pages: bool = False) -> dict[str, NDArray[Any]]:
    """Read-only views of the floating-point and int8 tensors. Raises StartupError for a damaged file.

    `huge_pages` asks Linux to use huge pages for what it has to read from disk.
    """
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if huge_pages:
            with suppress(OSError):  # Linux may be built without them
                data.madvise(mmap.MADV_HUGEPAGE)
        start = 8 + int.from_bytes(data[:8], "little")
        if start > len(data):
            raise ValueError("its header is cut short")
        return {
            name: np.frombuffer(
                data, _DTYPES[entry["dtype"]], math.prod(entry["shape"]), start + entry["data_offsets"][0]
            ).reshape(entry["shape"])
            for name, entry in json.loads(data[8:start]).items()
            if entry.get("dtype") in _DTYPES
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise StartupError(f"{path} is not a valid safetensors file ({error}); fetch it again") from None


def write_tensors(
    file: BinaryIO, layouts: Mapping[str, TensorLayout], tensors: Iterable[NDArray[Any]]
) -> None:
    """Writes `tensors` one at a time, in the order of `layouts`, so a model need not fit in memory."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header, end = {}, 0
    for name, (dtype, shape) in layouts.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": names[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    pending = bytearray(len(text).to_bytes(8, "little") + text)
    for tensor in tensors:
        pending += np.ascontiguousarray(tensor).data
        if whole := len(pending) - len(pending) % _HUGE_PAGE:
            file.write(pending[:whole])
            del pending[:whole]
    file.write(pending)


def to_float32(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype == BFLOAT16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)


def to_bfloat16(tensor: NDArray[Any]) -> NDArray[Any]:
    """Rounds to the nearest, and a tie to the even one."""
    bits = to_float32(tensor).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, BFLOAT16)


def model_identity(folder: Path) -> str:
    """A hash of config.json and of samples from the start, middle and end of each tensor.

    Hashing all weights could take minutes, and training changes so many that the samples will show it.
    Batch output files store the result, so it must stay the same in later releases.
    """
    config = {k: v for k, v in read_json(folder / "config.json").items() if k not in _PROVENANCE}
    digest = blake2b(json.dumps(config, sort_keys=True).encode(), digest_size=8)
    tensors = {name: t.reshape(-1) for file in weight_files(folder) for name, t in map_tensors(file).items()}
    for name, values in sorted(tensors.items()):
        digest.update(f"{name} {values.dtype}".encode())
        for start in (0, len(values) // 2, max(len(values) - SAMPLE_LENGTH, 0)):
            digest.update(values[start : start + SAMPLE_LENGTH].tobytes())
    return digest.hexdigest()


def files_identity(model: Path, name: str) -> str:
    """Like `model_identity`, for an external engine's model file or folder.

    A relative `model` means that the engine finds the model itself. Then `name` is hashed instead.
    """
    digest = blake2b(b"" if model.is_absolute() else name.encode(), digest_size=8)
    files = sorted(model.iterdir()) if model.is_absolute() and model.is_dir() else [model]
    for path in files:
        if path.is_file() and (path == model or path.suffix in _MODEL_FILES):
            with path.open("rb") as file:
                size = file.seek(0, 2)
                for place in range(SAMPLES_PER_FILE):
                    file.seek(size * place // SAMPLES_PER_FILE)
                    digest.update(file.read(SAMPLE_LENGTH))
    return digest.hexdigest()
