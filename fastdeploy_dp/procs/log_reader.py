"""Reads a log that is being written and rotated."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from fastdeploy_dp.procs.logs import rotated_path


class LogReader:
    """Keeps its current file open, so that no line is lost when the log rotates. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def new_lines(self) -> Iterator[bytes]:
        """The complete lines written since the previous call. The first call includes the rotated file."""
        with ExitStack() as opened:
            # Look for newer files first. Once one exists, the current file no longer grows, so reading that
            # to its end afterwards misses nothing.
            newer = self._newer_files(opened)
            yield from self._read_to_end()
            for file in newer:
                self.close()
                self._file = os.fdopen(os.dup(file.fileno()), "rb")
                yield from self._read_to_end()

    def _newer_files(self, opened: ExitStack) -> list[BinaryIO]:
        """Opens the files that are newer than the current one, and returns them oldest first.

        They are opened newest first, because in the other order a rotation in between could hide one.
        """
        current = os.fstat(self._file.fileno()) if self._file else None
        found: dict[int, BinaryIO] = {}
        for path in (self._path, rotated_path(self._path)):
            with suppress(FileNotFoundError):
                file = opened.enter_context(path.open("rb"))
                status = os.fstat(file.fileno())
                if current and (status.st_ino == current.st_ino or status.st_mtime_ns < current.st_mtime_ns):
                    break
                found[status.st_ino] = file
        return list(reversed(found.values()))

    def _read_to_end(self) -> Iterator[bytes]:
        if not (file := self._file):
            return
        if os.fstat(file.fileno()).st_size < file.tell():  # the file was truncated
            file.seek(0)
        while (line := file.readline()).endswith(b"\n"):
            yield line[:-1]
        file.seek(-len(line), os.SEEK_CUR)

    def close(self) -> None:
        if self._file:
            self._file.close()
