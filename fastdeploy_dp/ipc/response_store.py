"""The folder with a node's stored responses, and the socket at which other nodes query it.

Each response is a file, written under a temporary name and then renamed. So API servers share the folder
without a lock, and one that freezes or dies holds up no other. Files are grouped in segments, which are
evicted whole, oldest first:

    responses/SEGMENT/HASH   SEGMENT is the time of its first entry in ns, and HASH that of a response's id
    responses/SEGMENT/size   gets one byte for each block that is written, so its length is the segment's size

An entry is _HEADER, a CRC-32 of the rest, and an _Entry as MessagePack.
"""

import errno
import logging
import os
import re
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Literal

import msgspec
import zmq

from fastdeploy_dp.ipc.sockets import Frames, ZmqContext

LIFETIME_HOURS = 24
_FORMAT = 1
_HEADER = b"fastdeploy_dp stored response, format %d\n" % _FORMAT
_ANY_HEADER = re.compile(rb"fastdeploy_dp stored response, format (\d{1,4})\n")
_BLOCK = 4096
_SEGMENTS = 32  # in a full store
_ATTEMPTS = 2 * _SEGMENTS  # to write an entry; each but the first follows an eviction
_HOUR = 3600 * 10**9  # a segment takes new entries for this long

log = logging.getLogger(__name__)


class UnreadableEntry(Exception):
    """It is damaged, or has a later format. The message is for the client."""


class StoreQuery(msgspec.Struct, frozen=True):
    """Asks for a response's JSON, that of the chat messages that led to it, or its owner; or deletes it."""

    what: Literal["response", "messages", "owner", "delete"]
    response_id: str
    owner: str  # the name of the API key. Another owner's response is not found, except by "owner"


class _Entry(msgspec.Struct):
    stored_at: int
    owner: str
    response: bytes
    messages: bytes  # the whole conversation, so that older entries can be evicted before this one


class StoreFolder:
    """Any number of threads and processes may use it at once. Its methods raise OSError."""

    def __init__(self, folder: Path, clock: Callable[[], int] = time.time_ns) -> None:
        self._root = folder.resolve() / "responses"
        self._clock = clock

    def answer(self, query: StoreQuery) -> bytes:
        """Empty if there is no such entry. Raises UnreadableEntry."""
        for segment in reversed(self._segments()):
            with suppress(FileNotFoundError):
                entry = _read(path := segment / _file_name(query.response_id))
                if self._clock() - entry.stored_at > LIFETIME_HOURS * _HOUR:
                    break
                if query.what == "owner":
                    return entry.owner.encode()
                if entry.owner != query.owner:
                    break
                if query.what == "delete":
                    path.unlink()
                    return b"deleted"
                return entry.response if query.what == "response" else entry.messages
        return b""

    def put(self, response_id: str, owner: str, response: bytes, messages: bytes, max_bytes: int) -> bool:
        """False if the entry is larger than the store. On a full disk, older entries make room."""
        content = msgspec.msgpack.encode(_Entry(self._clock(), owner, response, messages))
        data = _HEADER + _checksum(content) + content
        size = -(-len(data) // _BLOCK) * _BLOCK
        if size > max_bytes:
            return False
        # An empty response only records an owner, and the first one counts.
        if not response and self.answer(StoreQuery("owner", response_id, owner)):
            return True
        for _ in range(_ATTEMPTS):
            try:
                _write(self._segment_for(size, max_bytes) / _file_name(response_id), data, size)
                return True
            except FileNotFoundError:
                pass  # the segment has just been evicted by another server, or deleted
            except OSError as error:
                segments = self._segments()
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or sum(map(_size, segments)) < size:
                    raise
                _remove(segments[0])
        return False

    def _segments(self) -> list[Path]:
        """Oldest first."""
        try:
            if self._root.parent.stat().st_uid != os.getuid():
                raise PermissionError(errno.EPERM, "it belongs to another user", str(self._root.parent))
            with os.scandir(self._root) as found:
                names = [each.name for each in found if each.name.isdecimal() and each.is_dir()]
            return [self._root / name for name in sorted(names, key=int)]
        except FileNotFoundError:
            return []

    def _segment_for(self, size: int, max_bytes: int) -> Path:
        """The newest one if it has room. Else a new one, for whose share older ones are evicted."""
        segments, share, now = self._segments(), max_bytes // _SEGMENTS, self._clock()
        if segments and now - int(segments[-1].name) < _HOUR and _size(segments[-1]) + size <= share:
            return segments[-1]
        room = max_bytes - max(size, share)
        for segment in reversed(segments):
            room -= _size(segment)
            if room < 0 or now - int(segment.name) > (LIFETIME_HOURS + 1) * _HOUR:
                _remove(segment)
        new = self._root / str(now)
        for folder in (self._root.parent, self._root, new):  # someone may have deleted them
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return new


def _file_name(response_id: str) -> str:
    return blake2b(response_id.encode(), digest_size=16).hexdigest()


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "big")


def _size(segment: Path) -> int:
    try:
        return (segment / "size").stat().st_size * _BLOCK
    except FileNotFoundError:
        return 0


def _remove(segment: Path) -> None:
    shutil.rmtree(segment, ignore_errors=True)  # another server may be removing it too


def _write(path: Path, data: bytes, size: int) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file, (path.parent / "size").open("ab") as tally:
            file.write(data)
            file.flush()
            tally.write(bytes(size // _BLOCK))
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def _read(path: Path) -> _Entry:
    data, start = memoryview(path.read_bytes()), len(_HEADER) + 4
    if data[:start] != _HEADER + _checksum(data[start:]):
        if (header := _ANY_HEADER.match(data)) and int(header[1]) > _FORMAT:
            problem = "was stored by a later release; upgrade fastdeploy-dp on its node, or send"
        else:
            problem = "is damaged; send"
        log.warning("cannot read the stored response %s, which will expire like any other", path)
        raise UnreadableEntry(f"the response {problem} the whole conversation instead")
    return msgspec.msgpack.decode(data[start:], type=_Entry)


def serve_store(context: ZmqContext, address: str, listener: socket.socket, folder: Path) -> None:
    """Answers each StoreQuery in a thread, until the context is closed.

    The reply is one frame with the answer, or an empty one and then the message of an UnreadableEntry.
    """
    store = StoreFolder(folder)

    def answer(request: list[bytes]) -> Frames:
        try:
            return [store.answer(msgspec.json.decode(request[0], type=StoreQuery))]
        except UnreadableEntry as error:
            return [b"", str(error).encode()]
        except (msgspec.DecodeError, OSError) as error:
            raise ValueError(error) from None

    context.answer_forever(context.bind(zmq.REP, address, {zmq.USE_FD: os.dup(listener.fileno())}), answer)
