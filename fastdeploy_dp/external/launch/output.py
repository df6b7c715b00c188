"""Passes an engine's output on to its rank's log, without ever making the engine wait.

If the engine wrote straight into the launcher's pipe, it would block as soon as the launcher stopped reading,
for example after Ctrl-Z.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from typing import IO

from fastdeploy_dp.external.launch.diagnosis import Diagnosis
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.logs import TAIL_LINES

MAX_LINE_BYTES = 1 << 16
MAX_BACKLOG_LINES = 10_000
LINES_PER_FLUSH = 500  # far fewer than the logging queue holds
CLOSE_TIMEOUT = 5.0

log = logging.getLogger(__name__)


class EngineOutput:
    """Reads `pipe` on the event loop, and logs its lines.

    The logging queue drops the newest lines when it is full, but it is the last lines that explain why an
    engine failed. So a burst waits in a backlog here, which drops the oldest lines when it is full, and goes
    to the logging queue only as fast as the launcher reads.
    """

    def __init__(self, pipe: IO[bytes], diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._pipe = pipe
        self._backlog: deque[bytes] = deque(maxlen=MAX_BACKLOG_LINES)
        self._dropped = self._logged = 0
        self._logging: asyncio.Task[None] | None = None
        self._reader = LineReader(pipe.fileno(), self._on_line, limit=MAX_LINE_BYTES)

    def _on_line(self, line: bytes) -> None:
        self._diagnosis.read(line)
        self._dropped += len(self._backlog) == MAX_BACKLOG_LINES
        self._backlog.append(line)
        if self._logging is None or self._logging.done():
            self._logging = asyncio.create_task(self._log_backlog())

    async def _log_backlog(self) -> None:
        while self._backlog:
            if self._dropped:
                log.warning(
                    "dropped %d lines of the engine's output, because they could not be written in time",
                    self._dropped,
                )
                self._dropped = 0
            log.info("%s", self._backlog.popleft().decode(errors="replace"))
            self._logged += 1
            if self._logged % LINES_PER_FLUSH == 0:
                await asyncio.to_thread(_flush_log)

    async def close(self) -> None:
        """Call this once the engine has ended. It waits, with a deadline, until the last line is written."""
        self._reader.finish()
        self._pipe.close()
        if self._logging:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._logging, CLOSE_TIMEOUT)
        # If time ran out, skip ahead to the lines that an error message would quote.
        while len(self._backlog) > TAIL_LINES:
            self._backlog.popleft()
            self._dropped += 1
        await self._log_backlog()
        _flush_log()


def _flush_log() -> None:
    """Waits until the logging queue is empty, for at most the queue's own FLUSH_TIMEOUT."""
    for handler in logging.getLogger().handlers:
        handler.flush()
