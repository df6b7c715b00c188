"""Reads and parses a request's body, within limits of size, time, memory and shape."""

import asyncio
import codecs
import io
import re
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.requests import ClientDisconnect, Request

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.counters import NO_RANK, Column, SharedCounters

BODY_TIMEOUT = 120.0
INLINE_BODY_BYTES = 8 << 10  # larger bodies are parsed and tokenized in a thread
PREVALIDATED_BODY_BYTES = 1 << 20
UNZIPPED_PIECE_BYTES = 256 << 10  # other requests get a turn after each piece
_UNSUPPORTED_ENCODINGS = {"br", "compress", "deflate", "zstd"}
MAX_LONE_SURROGATES = 10_000  # each costs memory to replace; a body with more is refused
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(rb"(?i)\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)")


# The budget.
TINY_BODY_BYTES = 64 << 10  # never refused; like headers, these are bounded by the limit on connections
SMALL_BODY_BYTES = 1 << 20  # only these may use the last eighth of the budget
# While the budget is scarce, a client that holds a part of it must move this much in each interval.
PROGRESS_INTERVAL = 5.0
MIN_PROGRESS_BYTES = 64 << 10
STALL_CHECK_INTERVAL = 0.25

# The shape of JSON.
MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
MAX_KEYS = 500_000
MAX_STRINGS = 1_000_000  # not counting keys
MAX_ARRAY_ITEMS = 10 << 20  # the longest context that a model has, as token ids
SLICE_BYTES = 64 << 10  # too few to exceed any limit but MAX_DEPTH

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:,'))


class BodyBudget:
    """The memory that all API servers may use for arriving or queued requests, and for unread answers.

    It counts the bytes that have come, not those that a header promises, so an idle client takes nothing.
    """

    def __init__(self, cfg: Config, counters: SharedCounters) -> None:
        self.reconfigure(cfg)
        self._counters = counters

    def reconfigure(self, cfg: Config) -> None:
        self._budget, self._max_body = cfg.body_budget_bytes, cfg.max_body_bytes
        self._for_large_bodies = max(self._budget - self._budget // 8, cfg.max_body_bytes)

    @property
    def _held(self) -> float:
        return self._counters.total(NO_RANK, Column.BODY_BYTES)

    @property
    def is_scarce(self) -> bool:
        return self._held > self._budget // 2

    def check_room(self, count: int, body_size: int) -> None:
        """Raises ApiError unless a body of `body_size` bytes may take `count` more."""
        limit = self._budget if body_size <= SMALL_BODY_BYTES else self._for_large_bodies
        if body_size > TINY_BODY_BYTES and self._held + count > limit:
            self._counters.server.add(Column.REJECTED)
            message = (
                f"uploads, queued requests and unread answers fill their budget of {self._budget} bytes; "
                "retry shortly, or raise --body-budget-bytes"
            )
            raise ApiError(429, message, code="overloaded")

    def check_room_for_answer(self, size: int) -> None:
        """Unlike a request, an answer may be over --max-body-bytes. It must still pass an empty budget."""
        self.check_room(min(size, self._max_body), size)

    def add(self, count: int) -> None:
        self._counters.server.add(Column.BODY_BYTES, count)


class StallCheck:
    """Tells when a client holds memory that others need, and has stopped sending or reading."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._moved, self._since = 0, time.monotonic()

    def has_stalled(self, moved: int) -> bool:
        """`moved` is the number of bytes so far. Ask every STALL_CHECK_INTERVAL."""
        if moved >= self._moved + MIN_PROGRESS_BYTES:
            self._moved, self._since = moved, time.monotonic()
        return time.monotonic() - self._since > PROGRESS_INTERVAL and self._budget.is_scarce


async def read_body(request: Request, limit: int) -> bytes:
    """Raises ApiError if the body is over `limit` bytes, comes too slowly, or finds the budget full.

    A gzip body is returned unzipped, and it is the unzipped bytes that count.
    """
    budget: BodyBudget = request.scope["extensions"]["connection"]["body_budget"]
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared, limit)
    budget.check_room(declared, declared)
    pieces = _pieces(request, limit)

    async def collect() -> None:
        held = 0
        try:
            async for piece in pieces:
                _check_size(held + len(piece), limit)
                if piece:
                    budget.check_room(len(piece), max(held + len(piece), declared))
                    budget.add(len(piece))
                    held += body.write(piece)
        finally:
            # At once: if it waited a turn of the loop, one refusal would lead to that of every other upload.
            budget.add(-held)

    with io.BytesIO() as body:  # unlike a bytearray, it becomes `bytes` without a copy
        collecting = asyncio.create_task(collect())
        try:
            await _wait_while_it_grows(collecting, body, budget)
            return body.getvalue()
        except ClientDisconnect:
            raise ApiError(499, "the client left") from None
        finally:
            collecting.cancel()


def _pieces(request: Request, limit: int) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding in _UNSUPPORTED_ENCODINGS:
        raise ApiError(415, f"Content-Encoding: {encoding} is not supported; use gzip, or no compression")
    return _unzip(request.stream(), limit) if encoding in ("gzip", "x-gzip") else request.stream()


async def _unzip(pieces: AsyncIterator[bytes], limit: int) -> AsyncIterator[bytes]:
    """Unzips no more than the caller takes, so a small body that holds gigabytes costs only `limit`."""
    unzipper, size = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS), 0
    try:
        async for piece in pieces:
            _check_size(size := size + len(piece), limit)
            while unzipped := unzipper.decompress(piece, UNZIPPED_PIECE_BYTES):
                yield unzipped
                piece = b"" if unzipper.eof else unzipper.unconsumed_tail
                await asyncio.sleep(0)
            if unzipper.unused_data:
                raise zlib.error("more bytes follow its end")
        if not unzipper.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise ApiError(400, f"the body is not one gzip stream, as Content-Encoding says: {error}") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is over {limit} bytes; send less, or raise --max-body-bytes")


async def _wait_while_it_grows(
    collecting: "asyncio.Task[None]", body: io.BytesIO, budget: BodyBudget
) -> None:
    deadline, stall = time.monotonic() + BODY_TIMEOUT, StallCheck(budget)
    while True:
        await asyncio.wait([collecting], timeout=STALL_CHECK_INTERVAL)
        if collecting.done():
            return collecting.result()
        if time.monotonic() >= deadline:
            raise ApiError(408, f"the body did not arrive whole within {BODY_TIMEOUT:g} s")
        if stall.has_stalled(body.tell()) and body.tell() > TINY_BODY_BYTES:
            raise ApiError(408, "the body stalled while other requests needed its memory; send it again")


def parse_object(body: bytes, max_array_items: int = MAX_ARRAY_ITEMS) -> dict[str, Any]:
    """A field that is null is left out, as if it had not been sent."""
    content = parse_json(body, max_array_items)
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in content.items() if value is not None}


def standard_json(body: bytes) -> bytes:
    """Without a byte order mark, and with U+FFFD for each half of an emoji. Most parsers refuse both.

    A client leaves such a half, a lone surrogate, when it cuts a tool's result, and sends it in every turn.
    """
    text = body.removeprefix(codecs.BOM_UTF8)
    if not _SURROGATE.search(text) or b"\0" in text:
        return text
    masked = text.replace(b"\\\\", b"\0")  # an escaped backslash begins no escape, and JSON has no NUL
    return _LONE_SURROGATE.sub(rb"\\ufffd", masked, MAX_LONE_SURROGATES).replace(b"\0", b"\\\\")


def parse_json(body: bytes, max_array_items: int = MAX_ARRAY_ITEMS) -> Any:
    check_json_limits(body, max_array_items)
    text = standard_json(body)
    try:
        if len(text) > PREVALIDATED_BODY_BYTES:
            msgspec.json.decode(text, type=msgspec.Raw)  # finds a syntax error without building any item
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None


def check_json_limits(text: bytes, max_array_items: int = MAX_ARRAY_ITEMS) -> None:
    """Raises ApiError at the first slice that exceeds a limit. The text need not be valid JSON.

    Decoding holds the GIL, and a decoded item takes ten times the space of a short one in JSON. This check
    builds no items, and looks at one slice of the text at a time, so a refusal needs almost no memory.
    """
    if len(text) <= SLICE_BYTES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    depth = brackets = keys = strings = commas_in_a_row = 0
    for marks in _punctuation(text):
        opening = (marks == ord("[")) | (marks == ord("{"))
        at_bracket = opening | (marks == ord("]")) | (marks == ord("}"))
        depths = np.cumsum(np.append(depth, np.where(opening[at_bracket], 1, -1)))
        depth = depths[-1]
        if depths.max() > MAX_DEPTH:
            raise ApiError(400, f"the body nests over {MAX_DEPTH} levels")

        brackets += int(np.count_nonzero(at_bracket))
        keys += int(np.count_nonzero(marks == ord(":")))
        if brackets > 2 * MAX_CONTAINERS or keys > MAX_KEYS:
            message = f"the body has over {MAX_CONTAINERS} arrays and objects, or over {MAX_KEYS} keys"
            raise ApiError(400, f"{message}; split the request")

        strings += int(np.count_nonzero(marks == ord('"')))
        if strings - keys > MAX_STRINGS + 1:  # the slice may end between a key and its colon
            raise ApiError(400, f"the body has over {MAX_STRINGS} strings; split the request")

        # The commas between one bracket and the next. The first run began in an earlier slice.
        commas = marks == ord(",")
        ends = np.append(np.cumsum(commas)[at_bracket], np.count_nonzero(commas))
        runs = np.diff(ends, prepend=-commas_in_a_row)
        commas_in_a_row = runs[-1]
        if runs.max() >= max_array_items:
            message = f"the body has an array of over {max_array_items} items, more than a prompt can hold"
            raise ApiError(400, f"{message}; send less", code="context_length_exceeded")


def _punctuation(text: bytes) -> Iterator[NDArray[np.uint8]]:
    """For each slice: its brackets, colons and commas outside strings, and each string's closing quote."""
    backslash, in_string = b"", False
    for start in range(0, len(text), SLICE_BYTES):
        piece = (backslash + text[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        backslash = b"\\" if piece.endswith(b"\\") else b""  # it escapes the next slice's first character
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION), np.uint8)
        if marks.size:
            quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
            in_string = quoted[-1]
            if not quoted.all():
                yield marks[~quoted]
