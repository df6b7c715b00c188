"""Tells whether two folders, perhaps on different machines, hold the same model."""

import json
from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_json, weight_files
from fastdeploy_dp.checkpoint.tensor_file import map_tensors

SAMPLE_LENGTH = 1024  # in values for a tensor, and in bytes for a file
SAMPLES_PER_FILE = 32  # for an external engine's files, which we do not parse
_PROVENANCE = ("_name_or_path", "transformers_version")  # they change no answer
_MODEL_FILES = (".safetensors", ".bin", ".pt", ".gguf", ".pdparams")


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
