"""Reads a JSON request body within limits of size, time and nesting."""

import asyncio
import codecs
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from fastdeploy_dp.gateway.api_error import ApiError

BODY_TIMEOUT = 120.0
INLINE_BODY_BYTES = 8 << 10  # larger bodies are parsed and tokenized in a thread
MAX_DEPTH = 64
# The decoder holds the GIL, and building millions of lists or keys would take it seconds.
MAX_CONTAINERS = 200_000
MAX_KEYS = 500_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is over {limit} bytes; send less, or raise --max-body-bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def collect() -> bytes:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return bytes(body)

    try:
        return await asyncio.wait_for(collect(), BODY_TIMEOUT)
    except ClientDisconnect:
        raise ApiError(499, "the client left") from None
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body did not arrive whole within {BODY_TIMEOUT:g} s") from None


def parse_object(body: bytes) -> dict[str, Any]:
    """A field that is null is left out, as if it had not been sent."""
    content = parse_json(body)
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in content.items() if value is not None}


def parse_json(body: bytes) -> Any:
    _check_structure(body)
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None


def _check_structure(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH and body.count(b":") <= MAX_KEYS:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    brackets = marks[marks != ord(":")]
    if len(brackets) > 2 * MAX_CONTAINERS or len(marks) - len(brackets) > MAX_KEYS:
        raise ApiError(400, f"the body has over {MAX_CONTAINERS} arrays and objects, or over {MAX_KEYS} keys")
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(np.where(opening, 1, -1)).max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"the body nests over {MAX_DEPTH} levels")
