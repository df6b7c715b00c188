"""Tells whether two folders, perhaps on different machines, hold the same model."""

from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors

SAMPLE = 1024  # values from the start, the middle and the end of each tensor
PLACES = 32  # of a file whose format we do not read
_MODEL_FILES = (".safetensors", ".bin", ".pt", ".gguf", ".pdparams")


def model_identity(folder: Path) -> str:
    """Reading all weights would take minutes, and any training changes far more than the samples miss."""
    digest = blake2b(repr(read_spec(folder)).encode(), digest_size=8)
    tensors = {name: t.reshape(-1) for file in weight_files(folder) for name, t in map_tensors(file).items()}
    for name, values in sorted(tensors.items()):
        digest.update(f"{name} {values.dtype}".encode())
        for start in (0, len(values) // 2, max(len(values) - SAMPLE, 0)):
            digest.update(values[start : start + SAMPLE].tobytes())
    return digest.hexdigest()


def files_identity(model: Path, name: str) -> str:
    """The same for an external engine's file or folder. If we have neither, the name is all that we know."""
    digest = blake2b(b"" if model.is_absolute() else name.encode(), digest_size=8)
    files = sorted(model.iterdir()) if model.is_absolute() and model.is_dir() else [model]
    for path in files:
        if path.is_file() and (path == model or path.suffix in _MODEL_FILES):
            with path.open("rb") as file:
                size = file.seek(0, 2)
                for place in range(PLACES):
                    file.seek(size * place // PLACES)
                    digest.update(file.read(SAMPLE))
    return digest.hexdigest()
