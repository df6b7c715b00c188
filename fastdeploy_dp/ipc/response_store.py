"""The SQLite file with a node's stored responses, and the socket at which other nodes query it."""

import os
import socket
import sqlite3
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import zmq

from fastdeploy_dp.ipc.sockets import Frames, ZmqContext

LIFETIME_HOURS = 24
LOCK_TIMEOUT = 5.0  # seconds to wait for another API server's write
_PAGE_BYTES = 4096
_EMPTY_BYTES = 3 * _PAGE_BYTES  # the schema, the table and its index
# The file ends with the deployment, so it need not survive a crash of the machine.
_SETUP = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS responses (
    id TEXT UNIQUE, stored_at REAL, owner BLOB, response BLOB, messages BLOB
);
"""
_OLDEST = "SELECT rowid, stored_at FROM responses ORDER BY rowid LIMIT 1"
_USED_PAGES = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"


class StoreQuery(msgspec.Struct, frozen=True):
    """Asks for a column: the response's JSON, that of the chat messages that led to it, or its owner."""

    what: Literal["response", "messages", "owner", "delete"]
    response_id: str
    owner: str  # the name of the API key. Another owner's response is not found, except by "owner"


class StoreFile:
    """Use it from one thread. Its methods raise sqlite3.Error.

    Each entry holds its whole conversation, so that older entries can be evicted before it.
    """

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self._path = folder / "responses.sqlite"
        self._clock = clock

    def answer(self, query: StoreQuery) -> bytes:
        """Empty if there is no such entry."""
        where = "id = ?1 AND stored_at > ?2 AND (owner = ?3 OR ?4)"
        arguments = query.response_id, self._cutoff(), query.owner.encode(), query.what == "owner"
        if query.what == "delete":
            return (
                b"deleted"
                * self._database.execute(f"DELETE FROM responses WHERE {where}", arguments).rowcount
            )
        row = self._database.execute(
            f"SELECT {query.what} FROM responses WHERE {where}", arguments
        ).fetchone()
        return bytes(row[0]) if row else b""

    def put(self, response_id: str, owner: str, response: bytes, messages: bytes, max_bytes: int) -> bool:
        """False if the entry is larger than the store."""
        # Each page loses 4 bytes to a pointer, and the table and its index may each need another page.
        needed = ((len(response) + len(messages)) // (_PAGE_BYTES - 4) + 3) * _PAGE_BYTES
        if needed > max_bytes - _EMPTY_BYTES:
            return False
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            while oldest := database.execute(_OLDEST).fetchone():
                (pages,) = database.execute(_USED_PAGES).fetchone()
                if oldest[1] > self._cutoff() and pages * _PAGE_BYTES + needed <= max_bytes:
                    break
                database.execute("DELETE FROM responses WHERE rowid = ?", oldest[:1])
            entry = (response_id, self._clock(), owner.encode(), response, messages)
            database.execute("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?, ?)", entry)
        return True

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, LOCK_TIMEOUT, isolation_level=None)
        database.executescript(_SETUP)
        return database

    def _cutoff(self) -> float:
        return self._clock() - LIFETIME_HOURS * 3600


def serve_store(context: ZmqContext, address: str, listener: socket.socket, folder: Path) -> None:
    """Answers each StoreQuery in a thread, until the context is closed."""
    file = StoreFile(folder)

    def answer(request: list[bytes]) -> Frames:
        try:
            return [file.answer(msgspec.json.decode(request[0], type=StoreQuery))]
        except (msgspec.DecodeError, sqlite3.Error) as error:
            raise ValueError(error) from None

    context.answer_forever(context.bind(zmq.REP, address, {zmq.USE_FD: os.dup(listener.fileno())}), answer)
