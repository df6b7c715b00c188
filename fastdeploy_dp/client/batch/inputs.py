"""Reads a job's input, which is a file of requests or a folder of images, and gives each entry a unique id.

An input can be iterated several times. Only a JSON array is ever held in memory all at once.
"""

import codecs
import hashlib
import io
import json
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np

from fastdeploy_dp.client.batch.request import (
    URL_PREFIXES,
    BatchRequest,
    normalize_fields,
    read_image,
    read_request,
)
from fastdeploy_dp.errors import ConfigError, OperationError

MAX_LINE_CHARACTERS = 64 << 20
MAX_ARRAY_BYTES = 256 << 20
MAX_ID_CHARACTERS = 1024
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# Stripped from each line. Concatenated files contain byte order marks, and DOS tools end a file with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\u00a0\u200b\x1a"
# Undecodable bytes become a lone surrogate, so that only their own line is invalid, not the whole file.
_MARK_BAD_BYTES = "fastdeploy_dp.mark_bad_bytes"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udc80", error.end))
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


@dataclass(frozen=True)
class InputEntry:
    """One line, array item or image of the input."""

    number: int  # counted from 1
    label: str  # how messages refer to it: "line 7", "item 7", or the image's file name
    custom_id: str
    has_explicit_id: bool  # False if `custom_id` defaults to the line number
    content: object  # the line's fields, or its text if it is not a JSON object
    request: BatchRequest | str  # for an invalid entry, the error message

    def fingerprint(self) -> int:
        """A hash of the entry, including its image file, by which a later run detects changed input.

        It is part of the output format (see docs/batch.md), so the calculation must never change.
        """
        text = json.dumps([self.custom_id, self.content], sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(text.encode())
        if isinstance(self.request, BatchRequest) and isinstance(self.request.image, Path):
            with suppress(ValueError):  # an unreadable image is reported when the request is sent
                digest.update(read_image(self.request.image))
        return int.from_bytes(digest.digest()[:8], "big")


class FileInput:
    """A file with one request on each line, or with one JSON array of requests."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[InputEntry]:
        """Skips blank lines. Raises ConfigError if the file cannot be read."""
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                with io.TextIOWrapper(file, encoding, _MARK_BAD_BYTES) as text:
                    is_array = text.read(4096).lstrip(_PADDING).startswith("[")
                    text.seek(0)
                    for number, line in enumerate(self._items(text) if is_array else _bounded_lines(text), 1):
                        if line != "":
                            yield self._entry("item" if is_array else "line", number, line)
        except OSError as error:
            _cannot_read(error)

    def _items(self, text: io.TextIOWrapper) -> Iterator[str]:
        """The JSON text of each item of the array."""
        if self.path.stat().st_size > MAX_ARRAY_BYTES:
            raise ConfigError(
                f"{self.path} is a JSON array of over {MAX_ARRAY_BYTES >> 20} MiB; "
                "write one request on each line instead, as `jq -c '.[]'` does"
            )
        try:
            items = _decode_array(text.read().strip(_PADDING).encode(errors="surrogatepass"))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(
                f"{self.path} begins with [ but is not one JSON array ({error}); "
                "correct it, or write one JSON object on each line"
            ) from None
        return (bytes(item).decode(errors="surrogatepass") for item in items)

    def _entry(self, kind: str, number: int, line: str | None) -> InputEntry:
        content: object = line
        given_id = None
        request: BatchRequest | str
        try:
            content = fields = _decode(line)
            given_id = _custom_id(fields.get("custom_id", ""))
            request = self._resolve_image_path(read_request(fields))
        except ValueError as error:
            request = str(error)
        return InputEntry(
            number, f"{kind} {number}", given_id or str(number), bool(given_id), content, request
        )

    def _resolve_image_path(self, request: BatchRequest) -> BatchRequest:
        if isinstance(request.image, str) and not request.image.startswith(URL_PREFIXES):
            return replace(request, image=self.path.parent / request.image)
        return request


class ImageFolderInput:
    """The images in a folder and its subfolders, in natural order: page 2 comes before page 10.

    Raises ConfigError if a folder cannot be read.
    """

    def __init__(self, path: Path, prompt: str) -> None:
        self.path = path
        self._prompt = prompt
        self._names: list[str] = []
        self.other_files: list[str] = []
        seen: set[str] = set()
        for folder, folders, files in os.walk(path, onerror=_cannot_read, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # symbolic links may form a cycle
                folders.clear()
                continue
            seen.add(real)
            # Sorted, so that a folder that is reachable by two paths gets the same path in every run.
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in files:
                if not name.startswith("."):
                    kept = self._names if name.lower().endswith(IMAGE_SUFFIXES) else self.other_files
                    kept.append(os.path.relpath(os.path.join(folder, name), path))
        self._names.sort(key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))

    def __iter__(self) -> Iterator[InputEntry]:
        for number, name in enumerate(self._names, 1):
            shown = os.fsencode(name).decode(errors="backslashreplace")
            request = read_request({"prompt": self._prompt, "image": self.path / name})
            yield InputEntry(number, shown, shown, True, {"prompt": self._prompt}, request)


def open_input(path: Path, prompt: str | None) -> FileInput | ImageFolderInput:
    """Raises ConfigError if `path` is no usable input, or if `prompt` does not go with it."""
    if os.path.isdir(path):
        if prompt is None:
            raise ConfigError(
                f"{path} is a folder; pass --prompt with the text to send with each image in it"
            )
        return ImageFolderInput(path, prompt)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a regular file; the input is read more than once, so save it first")
    if prompt is not None and os.path.exists(path):
        raise ConfigError(f"--prompt is only for a folder of images; put the prompts in the lines of {path}")
    return FileInput(path)


def _cannot_read(error: OSError) -> NoReturn:
    raise ConfigError(f"cannot read {error.filename or 'the input'}: {error.strerror}; check the path")


def _bounded_lines(text: io.TextIOWrapper) -> Iterator[str | None]:
    """Yields each line stripped, or None for a line of more than MAX_LINE_CHARACTERS."""
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) <= MAX_LINE_CHARACTERS or line.endswith("\n"):
            yield line.strip(_PADDING)
            continue
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)
        yield None


def _decode(line: str | None) -> dict[str, Any]:
    if line is None:
        raise ValueError(f"over {MAX_LINE_CHARACTERS:,} characters long; write one request on each line")
    try:
        fields = msgspec.json.decode(line.encode())
        if line.count("[") + line.count("{") > 200 and _nests_deeper(fields, 200):
            raise RecursionError
    except UnicodeError:
        raise ValueError("not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        near = f" at {line.encode()[int(offset[1]) :][:20].decode(errors='ignore')!r}" if offset else ""
        raise ValueError(f"{error}{near}; write one whole JSON object on each line") from None
    if not isinstance(fields, dict):
        raise ValueError('expected one JSON object for each request, like {"prompt": "..."}')
    return normalize_fields(fields)


def _nests_deeper(value: object, levels: int) -> bool:
    """Deep nesting may decode here, yet hit the recursion limit when it is encoded from a deeper stack."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_nests_deeper(item, levels - 1) for item in inner)


def _custom_id(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas writes integers as floats if their column has missing values
    if type(value) not in (str, int) or len(str(value)) > MAX_ID_CHARACTERS:
        raise ValueError(
            f"custom_id: expected a whole number, or text of up to {MAX_ID_CHARACTERS} characters"
        )
    return str(value)


class InputIndex:
    """Refers to an entry by its position in the input, counted from 0.

    It keeps hashes of the ids in arrays, because a set of a million strings would take several times as much
    memory.
    Raises ConfigError if the input is unreadable, or holds no valid request.
    """

    def __init__(self, source: FileInput | ImageFolderInput) -> None:
        self.path = source.path
        self._source = source
        id_hashes, numbers, explicit, invalid = array("q"), array("I"), bytearray(), bytearray()
        for entry in source:
            id_hashes.append(hash(entry.custom_id))
            numbers.append(entry.number)
            explicit.append(entry.has_explicit_id)
            invalid.append(isinstance(entry.request, str))
        if not id_hashes:
            kind = "images" if isinstance(source, ImageFolderInput) else "requests"
            raise ConfigError(f"{self.path} holds no {kind}; check the path")
        if all(invalid):
            first = next(iter(source))
            raise ConfigError(f"{self.path} holds no valid request; {first.label}: {first.request}")
        self._id_hashes = np.frombuffer(id_hashes, np.int64)
        self._rename_counts = np.zeros(len(id_hashes), np.uint8)
        has_explicit_id = np.frombuffer(explicit, bool)
        self._order = self._rename_duplicates(numbers, has_explicit_id)
        # A line that repeats an earlier line's custom_id is invalid too.
        self.is_invalid = np.frombuffer(invalid, bool) | (has_explicit_id & (self._rename_counts > 0))

    def __len__(self) -> int:
        return len(self._id_hashes)

    def __iter__(self) -> Iterator[InputEntry]:
        """Reads the input again, and yields its entries with their unique ids.

        Lines that were appended after indexing are left for the next run. Raises OperationError if the ids of
        the indexed lines have changed.
        """
        entries = iter(self._source)
        for id_hash, rename_count in zip(self._id_hashes, self._rename_counts, strict=True):
            entry = next(entries, None)
            if entry and rename_count:
                entry = _renamed(entry, int(rename_count))
            if not entry or hash(entry.custom_id) != id_hash:
                raise OperationError(f"{self.path} was changed while the job ran; run the command again")
            yield entry

    def find(self, custom_id: str) -> int | None:
        """The position of the entry with this id, or None if there is none."""
        id_hash = hash(custom_id)
        insertion_point = int(self._id_hashes.searchsorted(id_hash, sorter=self._order))
        position = self._order[min(insertion_point, len(self) - 1)]
        return int(position) if self._id_hashes[position] == id_hash else None

    def _rename_duplicates(self, numbers: "array[int]", explicit: np.ndarray) -> np.ndarray:
        """Makes the ids unique, and returns the positions sorted by id hash.

        The first line that names an id explicitly keeps it. Every other line with that id gets a fallback id.
        A fallback id may be taken too, so this repeats until no duplicate is left.
        """
        while True:
            order = np.lexsort((~explicit | (self._rename_counts > 0), self._id_hashes))
            in_order = self._id_hashes[order]
            duplicates = order[1:][in_order[1:] == in_order[:-1]]
            if not len(duplicates):
                return order
            for position in duplicates:
                self._rename_counts[position] += 1
                new_id = _fallback_id(numbers[position], int(self._rename_counts[position]))
                self._id_hashes[position] = hash(new_id)


def _fallback_id(number: int, rename_count: int) -> str:
    return f"line-{number}" + "_" * (rename_count - 1)


def _renamed(entry: InputEntry, rename_count: int) -> InputEntry:
    repeated = f"custom_id: an earlier line has {entry.custom_id!r} too; give each line its own"
    request = repeated if entry.has_explicit_id else entry.request
    return replace(entry, custom_id=_fallback_id(entry.number, rename_count), request=request)
