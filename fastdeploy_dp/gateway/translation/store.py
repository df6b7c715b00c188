"""Keeps responses for `previous_response_id`, in an SQLite file that all API servers share."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from fastdeploy_dp.gateway.api_error import ApiError

LIFETIME_HOURS = 24
LOCK_TIMEOUT = 5.0  # seconds to wait for another API server's write
_PAGE_BYTES = 4096
_EMPTY_BYTES = 3 * _PAGE_BYTES  # the schema, the table and its index
# The file ends with the deployment, so it need not survive a crash of the machine.
_SETUP = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS responses (id TEXT UNIQUE, stored_at REAL, response BLOB, messages BLOB);
"""
_OLDEST = "SELECT rowid, stored_at FROM responses ORDER BY rowid LIMIT 1"
_USED_PAGES = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"

T = TypeVar("T")
log = logging.getLogger(__name__)


class ResponseStore:
    """Each entry holds its whole conversation, so that older entries can be evicted before it."""

    def __init__(self, path: Path, max_bytes: int, clock: Callable[[], float] = time.time) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "response-store")  # it alone uses the connection
        self._is_failing = False

    async def put(self, response_id: str, response: bytes, messages: bytes) -> bool:
        """False if the entry is larger than the store, or cannot be written."""
        try:
            return await self._run(self._put, response_id, response, messages)
        except ApiError:
            return False

    async def get(self, response_id: str, column: Literal["response", "messages"]) -> bytes | None:
        """The JSON of the response, or of the chat messages that led to it. Raises ApiError."""
        query = f"SELECT {column} FROM responses WHERE id = ? AND stored_at > ?"
        row = await self._run(lambda: self._database.execute(query, (response_id, self._cutoff())).fetchone())
        return row[0] if row else None

    async def delete(self, response_id: str) -> bool:
        """Whether there was such an entry. Raises ApiError."""
        query = "DELETE FROM responses WHERE id = ? AND stored_at > ?"
        return await self._run(
            lambda: self._database.execute(query, (response_id, self._cutoff())).rowcount > 0
        )

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except sqlite3.Error as error:
            message = f"the response store cannot be used ({error}); free disk space, or set TMPDIR"
            if not self._is_failing:
                log.warning("%s", message)
            self._is_failing = True
            raise ApiError(500, message) from None
        self._is_failing = False
        return result

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, LOCK_TIMEOUT, isolation_level=None)
        database.executescript(_SETUP)
        return database

    def _cutoff(self) -> float:
        return self._clock() - LIFETIME_HOURS * 3600

    def _put(self, response_id: str, response: bytes, messages: bytes) -> bool:
        # Each page loses 4 bytes to a pointer, and the table and its index may each need another page.
        needed = ((len(response) + len(messages)) // (_PAGE_BYTES - 4) + 3) * _PAGE_BYTES
        if needed > self._max_bytes - _EMPTY_BYTES:
            return False
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            while oldest := database.execute(_OLDEST).fetchone():
                (pages,) = database.execute(_USED_PAGES).fetchone()
                if oldest[1] > self._cutoff() and pages * _PAGE_BYTES + needed <= self._max_bytes:
                    break
                database.execute("DELETE FROM responses WHERE rowid = ?", oldest[:1])
            entry = (response_id, self._clock(), response, messages)
            database.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", entry)
        return True
