"""Sends a large answer piece by piece, and counts it against the body budget until the client has read it."""

import asyncio

from starlette.types import Message, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body_budget import (
    MIN_PROGRESS_BYTES,
    STALL_CHECK_INTERVAL,
    TINY_BODY_BYTES,
    BodyBudget,
    StallCheck,
)
from fastdeploy_dp.gateway.http.record import RequestRecord
from fastdeploy_dp.gateway.protocols.typed_events import error_response


class AnswerDelivery:
    """Without it, the server would buffer any number of whole answers for clients that read nothing."""

    __slots__ = ("_budget", "_record", "_scope", "_send", "_sent", "_timer", "_was_refused")

    def __init__(self, scope: Scope, send: Send, record: RequestRecord) -> None:
        self._scope, self._send, self._record = scope, send, record
        self._budget: BodyBudget = scope["extensions"]["connection"]["body_budget"]
        self._was_refused = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            try:
                self._budget.check_room_for_answer(int(dict(message["headers"]).get(b"content-length", 0)))
            except ApiError as error:
                await self._refuse(error)
        if self._was_refused:
            return
        if len(message.get("body", b"")) > TINY_BODY_BYTES:
            await self._send_in_pieces(message["body"], message.get("more_body", False))
        else:
            await self._send(message)

    async def _refuse(self, error: ApiError) -> None:
        self._was_refused, self._record.error = True, error
        response = error_response(error, self._scope["path"])
        await self._send({"type": "http.response.start", "status": 429, "headers": response.raw_headers})
        await self._send({"type": "http.response.body", "body": response.body})

    async def _send_in_pieces(self, body: bytes, has_more: bool) -> None:
        self._sent = 0
        self._cut_if_stalled(StallCheck(self._budget))
        self._budget.add(len(body))
        try:
            while self._sent < len(body):
                piece = body[self._sent : self._sent + MIN_PROGRESS_BYTES]
                self._sent += len(piece)
                more = has_more or self._sent < len(body)
                await self._send({"type": "http.response.body", "body": piece, "more_body": more})
                await asyncio.sleep(0)  # so that a lost connection is noticed, and other requests get a turn
        finally:
            self._timer.cancel()
            self._budget.add(-len(body))

    def _cut_if_stalled(self, stall: StallCheck) -> None:
        if stall.has_stalled(self._sent):
            self._record.error = ApiError(408, "the client stopped reading while others needed the memory")
            self._scope["extensions"]["connection"]["transport"].abort()
        self._timer = asyncio.get_running_loop().call_later(STALL_CHECK_INTERVAL, self._cut_if_stalled, stall)
