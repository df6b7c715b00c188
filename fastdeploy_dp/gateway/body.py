"""Reads a JSON request body within limits of size, time and nesting."""

import asyncio
import codecs
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from fastdeploy_dp.gateway.api_error import ApiError

BODY_TIMEOUT = 120.0
MAX_DEPTH = 64
MAX_CONTAINERS = 200_000  # building millions of lists would hold the event loop for seconds
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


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
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive whole within {BODY_TIMEOUT:g} s") from None


def parse_object(body: bytes) -> dict[str, Any]:
    """A field that is null is left out, as if it had not been sent."""
    _check_structure(body)
    try:
        content = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in content.items() if value is not None}


def _check_structure(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    too_many = len(brackets) > 2 * MAX_CONTAINERS
    if too_many or np.cumsum(np.where(opening, 1, -1)).max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"the body nests over {MAX_DEPTH} levels or has over {MAX_CONTAINERS} containers")
