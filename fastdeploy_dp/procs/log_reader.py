"""Reads a log that is being written and rotated."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from fastdeploy_dp.procs.logs import rotated_path


class LogReader:
    """Keeps open the file that it is in, so that a rotation takes no line away. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def new_lines(self) -> Iterator[bytes]:
        """The whole lines written since the last call; the first begins with the rotated file."""
        with ExitStack() as opened:
            # Found before the open file is read to its end, since nothing is added to it once they exist.
            newer = self._newer_files(opened)
            yield from self._read_on()
            for file in newer:
                self.close()
                self._file = os.fdopen(os.dup(file.fileno()), "rb")
                yield from self._read_on()

    def _newer_files(self, opened: ExitStack) -> list[BinaryIO]:
        """Oldest first. They are opened newest first, or a rotation in between could hide one."""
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

    def _read_on(self) -> Iterator[bytes]:
        if not (file := self._file):
            return
        if os.fstat(file.fileno()).st_size < file.tell():  # someone has emptied it
            file.seek(0)
        while (line := file.readline()).endswith(b"\n"):
            yield line[:-1]
        file.seek(-len(line), os.SEEK_CUR)

    def close(self) -> None:
        if self._file:
            self._file.close()
