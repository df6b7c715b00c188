"""Reads a descriptor line by line on the event loop."""

import asyncio
import os
from collections.abc import Callable


class LineReader:
    """Calls `on_line` with each line, and `on_end` at the end. A line over `limit` arrives in pieces.

    The caller still owns the descriptor, and must close it.
    """

    def __init__(
        self,
        descriptor: int,
        on_line: Callable[[bytes], None],
        on_end: Callable[[], None] = lambda: None,
        limit: int = 1 << 20,
    ) -> None:
        self._descriptor = descriptor
        self._on_line = on_line
        self._on_end = on_end
        self._limit = limit
        self._rest = b""  # the beginning of a line whose end has yet to come
        self._open = True
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._end()
            return False
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > self._limit:
            lines.append(self._rest)
            self._rest = b""
        for line in lines:
            self._on_line(line)
        return True

    def _end(self) -> None:
        self._open = False
        asyncio.get_running_loop().remove_reader(self._descriptor)
        if self._rest:
            self._on_line(self._rest)
        self._on_end()

    def finish(self) -> None:
        """Delivers what has been written so far, and stops reading."""
        while self._open and self._read():
            pass
        if self._open:
            self._end()
