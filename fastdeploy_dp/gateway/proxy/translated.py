"""The response to a request that an external engine answers as a chat, and the client gets in another API."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.proxy.chat_reader import ChatReader, engine_error
from fastdeploy_dp.gateway.proxy.job import ProxyJob, ProxyListener
from fastdeploy_dp.gateway.proxy.response import ProxyResponse
from fastdeploy_dp.gateway.translation.writer import AnswerWriter
from fastdeploy_dp.ipc.counters import Column


class TranslatedResponse(ProxyResponse):
    """The job keeps the chat events, so the stream moves to another rank as any chat does."""

    def __init__(
        self, request: ModelRequest, make_job: Callable[[ProxyListener], ProxyJob], writer: AnswerWriter
    ) -> None:
        super().__init__(request, make_job)
        self._writer = writer
        self._reader = ChatReader(writer)
        if request.fields["stream"]:
            self._stream.write(writer.begin(prompt_tokens=0))  # it waits there for the headers

    async def run(self, receive: Receive) -> Response | None:
        if (answer := await super().run(receive)) is None:
            return None
        if answer.status_code != 200:
            raise engine_error(answer.status_code, bytes(answer.body))
        events = self._reader.read(bytes(answer.body)) + await self._writer.end(self._reader.outcome)
        headers = {"x-dp-rank": answer.headers["x-dp-rank"]}
        if self._request.fields["stream"]:  # the engine did not stream after all
            return Response(bytes(self._stream.backlog) + events, 200, headers, "text/event-stream")
        return json_response(self._writer.body(), headers=headers)

    def on_events(self, data: bytes) -> None:
        self._translate(self._reader.read_events, data)

    async def _send_last_events(self) -> None:
        if self._answer:
            self._translate(self._reader.read, self._answer.body)
        if not self._error:
            self._send_events(await self._writer.end(self._reader.outcome))

    def _translate(self, read: Callable[[bytes], bytes], data: bytes) -> None:
        if self._error:
            return
        try:
            events = read(data)
        except ApiError as error:
            self._error = error
            # Later, because the dispatcher is in the middle of delivering to the job.
            asyncio.get_running_loop().call_soon(self._end_jobs, Column.ENDED_ERROR)
            self._wakeup.set()
        else:
            if events and not self._stream.write(events):
                self._on_backlog()

    def _error_events(self, error: ApiError) -> bytes:
        return self._writer.error_events(error)
