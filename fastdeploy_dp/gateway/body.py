"""Reads a JSON request body within limits of size, time and memory."""

import asyncio
import codecs
import io
import re
import time
import zlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body_budget import (
    STALL_CHECK_INTERVAL,
    TINY_BODY_BYTES,
    BodyBudget,
    StallCheck,
)
from fastdeploy_dp.gateway.json_limits import MAX_ARRAY_ITEMS, check_json_limits

BODY_TIMEOUT = 120.0
INLINE_BODY_BYTES = 8 << 10  # larger bodies are parsed and tokenized in a thread
PREVALIDATED_BODY_BYTES = 1 << 20
UNZIPPED_PIECE_BYTES = 256 << 10  # other requests get a turn after each piece
_UNSUPPORTED_ENCODINGS = {"br", "compress", "deflate", "zstd"}
MAX_LONE_SURROGATES = 10_000  # each costs memory to replace; a body with more is refused
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(rb"(?i)\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)")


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
