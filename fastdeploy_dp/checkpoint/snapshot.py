"""Checks a trainer's checkpoint, and keeps it as a whole model that outlives the trainer's own files."""

import json
import os
import re
import shutil
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_json, weight_files
from fastdeploy_dp.errors import ConfigError

# A larger checkpoint would take too long to copy, so it is linked. That survives its deletion on the same
# file system. It does not survive being overwritten, which a rank then notices by the files' identity.
MAX_COPIED_BYTES = 1 << 30
MAX_HEADER_BYTES = 100 << 20  # as in the safetensors package
GGUF_METADATA_SLACK = 1024  # bytes by which the names in two GGUF files of one shape may differ
_MARK = ".snapshot"
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|pdparams|index\.json)")
_GGUF_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def is_snapshot(model: Path) -> bool:
    return (model / _MARK).exists()


def shape_of(model: Path) -> str:
    """What a checkpoint must share with this model. Empty if we cannot read its files."""
    with suppress(ConfigError, OSError):
        return _shape(_files(model)) if model.is_absolute() else ""
    return ""


def check_checkpoint(checkpoint: Path, running: Path, shape: str) -> list[Path]:
    """Returns its weight files. `shape` is that of the `running` model, whose files may be gone by now.

    Raises ConfigError if it is missing, half-written or of another shape.
    """
    files = _files(checkpoint)
    found = _shape(files)
    if found.isdecimal() and shape.isdecimal():
        if abs(int(found) - int(shape)) <= GGUF_METADATA_SLACK:
            return files
        difference = f"it has {found} bytes, and the running model {shape}"
    elif shape in ("", found):
        return files
    else:
        difference = "its tensors are not those of the running model"
        with suppress(ConfigError, OSError):
            ours, theirs = _tensors(_files(running)), _tensors(files)
            for name in sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))[:1]:
                has, needs = theirs.get(name, "missing"), ours.get(name, "missing")
                difference = f"{name} is {has} there, and {needs} in the running model"
    raise ConfigError(
        f"{checkpoint} does not fit: {difference}; for another shape, use `restart --rolling --model`"
    )


def find_snapshot(folder: Path) -> Path | None:
    """The model in it, which is the folder itself or a GGUF file. None if no snapshot has been taken."""
    return min(folder.glob("*.gguf"), default=folder) if is_snapshot(folder) else None


def take_snapshot(checkpoint: Path, running: Path, shape: str, folder: Path) -> Path:
    """Only the tensors come from the checkpoint. The config and the tokenizer stay. Raises ConfigError."""
    try:
        files = check_checkpoint(checkpoint, running, shape)
        before = _stamps(files)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        size = sum(size for size, _ in before)
        is_small = size <= MAX_COPIED_BYTES and 4 * size < shutil.disk_usage(folder).free
        if files[0].suffix != ".gguf":
            source = running if (running / "config.json").exists() else checkpoint
            for file in source.iterdir():
                if file.is_file() and file.name != _MARK and not _WEIGHT_FILE.fullmatch(file.name):
                    shutil.copyfile(file, folder / file.name)
            if files[0].name != "model.safetensors":
                shutil.copyfile(checkpoint / _INDEX, folder / _INDEX)
        for file in files:
            (folder / file.name).unlink(missing_ok=True)  # from a try that was interrupted
            shutil.copyfile(file, folder / file.name) if is_small else _link(file, folder / file.name)
        if _stamps(files) != before:
            raise ConfigError(f"{checkpoint} is still being written; wait until the trainer has saved it")
        (folder / _MARK).touch()
    except OSError as error:
        raise ConfigError(f"cannot keep {checkpoint} in {folder}: {error}; check both") from None
    return find_snapshot(folder) or folder


def _link(file: Path, link: Path) -> None:
    try:
        os.link(file.resolve(), link)
    except OSError:
        link.symlink_to(file.resolve())


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def _files(model: Path) -> list[Path]:
    if not model.exists():
        raise ConfigError(f"{model} does not exist; give a checkpoint that every node can read")
    if model.is_file():
        if model.suffix != ".gguf":
            raise ConfigError(f"{model} is a file; give the checkpoint's folder")
        stem = _GGUF_PART.sub("", model.name)
        return sorted(each for each in model.parent.iterdir() if _GGUF_PART.sub("", each.name) == stem)
    try:
        return weight_files(model)
    except ConfigError as error:
        problem = str(error).partition(";")[0]
        raise ConfigError(f"{problem}; wait until the trainer has saved all of it, as safetensors") from None


def _shape(files: list[Path]) -> str:
    """A hash of the tensors' names and shapes. GGUF files are not parsed, and go by their size."""
    if files[0].suffix == ".gguf":
        return str(sum(file.stat().st_size for file in files))
    return "#" + blake2b(json.dumps(_tensors(files), sort_keys=True).encode(), digest_size=8).hexdigest()


def _tensors(files: list[Path]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for file in files:
        try:
            with file.open("rb") as data:
                length = min(int.from_bytes(data.read(8), "little"), MAX_HEADER_BYTES)
                entries = json.loads(data.read(length))
            entries.pop("__metadata__", None)
            shapes |= {name: entry["shape"] for name, entry in entries.items()}
            end = 8 + length + max(entry["data_offsets"][1] for entry in entries.values())
        except (ValueError, LookupError, TypeError, AttributeError):
            end = 0
        if end != file.stat().st_size:
            raise ConfigError(f"{file} is half-written or damaged; wait until the trainer has saved it")
    # With tied embeddings, one trainer saves the head and another does not.
    if read_json(files[0].parent / "config.json", required=False).get("tie_word_embeddings", True):
        shapes.pop("lm_head.weight", None)
    return shapes
