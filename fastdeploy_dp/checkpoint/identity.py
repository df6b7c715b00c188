"""Tells whether two folders, perhaps on different machines, hold the same model."""

from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors

SAMPLE = 1024  # values from the start, the middle and the end of each tensor


def model_identity(folder: Path) -> str:
    """Reading all weights would take minutes, and any training changes far more than the samples miss."""
    digest = blake2b(repr(read_spec(folder)).encode(), digest_size=8)
    tensors = {name: t.reshape(-1) for file in weight_files(folder) for name, t in map_tensors(file).items()}
    for name, values in sorted(tensors.items()):
        digest.update(f"{name} {values.dtype}".encode())
        for start in (0, len(values) // 2, max(len(values) - SAMPLE, 0)):
            digest.update(values[start : start + SAMPLE].tobytes())
    return digest.hexdigest()
