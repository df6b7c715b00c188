"""One generation request, from its jobs' dispatch to its one ending."""

import asyncio
import time
from abc import ABC, abstractmethod

import msgspec
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway import shapes
from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.choice import Choice, Piece
from fastdeploy_dp.gateway.dispatcher import Dispatcher
from fastdeploy_dp.gateway.job import Job
from fastdeploy_dp.gateway.schema import ChatRequest, Generation
from fastdeploy_dp.gateway.served_model import ServedModel
from fastdeploy_dp.gateway.sse import MAX_BACKLOG_BYTES, EventStream
from fastdeploy_dp.ipc.ledger import Column
from fastdeploy_dp.ipc.messages import FinishReason, Output, Sampling

# Headers wait this long for a first token, so that an early failure can still have its own status.
HEADER_DELAY = 1.0
KEEP_ALIVE_INTERVAL = 5.0


class Exchange(ABC):
    def __init__(
        self,
        dispatcher: Dispatcher,
        model: ServedModel,
        name: str,
        request: Generation,
        prepared: list[tuple[list[int], Sampling]],
        arrived: float,
    ) -> None:
        self._dispatcher = dispatcher
        self._request = request
        shape = shapes.ChatShape if isinstance(request, ChatRequest) else shapes.CompletionShape
        self._shape: shapes.Shape = shape(request, name, model.tokenizer)
        self._jobs = [
            Job(
                self,
                index,
                prompt,
                sampling,
                request.cache_salt,
                model_version=model.version,
                arrived=arrived,
            )
            for index, (prompt, sampling) in enumerate(prepared)
        ]
        tools = model.tool_use(request)
        self._choices = [Choice(job.index, job.prompt, request, model.tokenizer, tools) for job in self._jobs]
        self._prompt_tokens = sum(len(job.prompt) for job in self._jobs[:: request.n])
        self._completion_tokens = self._cached_tokens = 0
        self._unfinished = len(self._jobs)
        self._rank: int | None = None
        self._error: ApiError | None = None
        self._attention = asyncio.Event()

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        leaving = asyncio.create_task(self._notice_leaving(receive))
        try:
            for job in self._jobs:
                job.wanted_rank = scope["state"].get("wanted_rank")
                self._dispatcher.submit(job)
            await self._respond(scope, receive, send)
        finally:
            leaving.cancel()
            self._end_jobs(Column.ENDED_ABORT)
            outcome = f" error={str(self._error)!r}" if self._error else ""
            tokens = f"prompt_tokens={self._prompt_tokens} completion_tokens={self._completion_tokens}"
            scope["state"]["summary"] = f" rank={self._rank} {tokens}{outcome}"
            # Jobs refer back to this object, and the cycle would keep their tokens until a full collection.
            self._jobs.clear()

    def on_output(self, job: Job, output: Output) -> FinishReason | None:
        if output.grammar_error:
            problem = f"the answer cannot be held to the schema: {output.grammar_error}; simplify the schema"
            self.on_failure(ApiError(400, problem, code="invalid_schema"))
            return None
        if output.position == 0:
            if self._rank is None:
                self._rank = job.rank
            if job.index % self._request.n == 0:
                self._cached_tokens += output.cached_tokens
        piece = self._choices[job.index].take(output)
        self._completion_tokens += len(piece.token_ids)
        if piece.finish:
            self._unfinished -= 1
            self._attention.set()
        self._take(piece)
        return piece.finish

    def on_failure(self, error: ApiError) -> None:
        self._give_up(error, Column.ENDED_ERROR)

    def _give_up(self, error: ApiError, ending: Column) -> None:
        if not self._over:
            self._error = error
            self._end_jobs(ending)
            self._attention.set()

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up(ApiError(499, "the client left"), Column.ENDED_ABORT)

    def _end_jobs(self, ending: Column) -> None:
        for job in self._jobs:
            self._dispatcher.end(job, ending)

    @property
    def _over(self) -> bool:
        return self._error is not None or not self._unfinished

    async def _next_event(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout, self._attention.set)
        try:
            await self._attention.wait()
        finally:
            timer.cancel()
        self._attention.clear()

    def _rank_header(self) -> dict[str, str]:
        rank = self._jobs[0].rank if self._rank is None else self._rank
        return {} if rank is None else {"x-dp-rank": str(rank)}

    def _usage(self) -> shapes.Json:
        return shapes.usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens)

    @abstractmethod
    def _take(self, piece: Piece) -> None: ...

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class WholeExchange(Exchange):
    def _take(self, piece: Piece) -> None:
        self._answers[piece.index].extend(piece)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._answers = [Piece(job.index) for job in self._jobs]
        while not self._over:
            await self._next_event(KEEP_ALIVE_INTERVAL)
        if self._error:
            raise self._error
        body = {**self._shape.body(self._answers), "usage": self._usage()}
        await json_response(body, headers=self._rank_header())(scope, receive, send)


class StreamedExchange(Exchange):
    def _take(self, piece: Piece) -> None:
        if not (piece.text or piece.calls or piece.finish or piece.scored or self._request.return_token_ids):
            return
        chunk, options = self._shape.body([piece]), self._request.stream_options
        if options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if len(self._stream.backlog) > MAX_BACKLOG_BYTES:
            self._error = ApiError(408, "the client read this stream too slowly")
            # Not from here: the dispatcher is in the middle of delivering to one of the jobs.
            asyncio.get_running_loop().call_soon(self._end_jobs, Column.ENDED_ABORT)
        elif not self._error:
            self._write(chunk)

    def _write(self, event: shapes.Json) -> None:
        self._last_write = time.monotonic()
        if not self._stream.write(b"data: " + msgspec.json.encode(event) + b"\n\n"):
            self._attention.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = self._stream = EventStream(send)
        for chunk in self._shape.opening([job.prompt for job in self._jobs]):
            self._write(chunk)
        self._attention.clear()
        self._last_write = 0.0
        await self._next_event(HEADER_DELAY)
        if self._error:
            raise self._error
        await stream.open(self._rank_header())
        while not self._over:
            if time.monotonic() - self._last_write >= KEEP_ALIVE_INTERVAL / 2:
                stream.write(b": waiting\n\n")
            await stream.flush()
            await self._next_event(KEEP_ALIVE_INTERVAL / 2)
        if self._error:
            self._write(self._error.body())
        else:
            if self._request.stream_options.include_usage:
                self._write({**self._shape.body([]), "usage": self._usage()})
            stream.write(b"data: [DONE]\n\n")
        await stream.flush()
        # After an error the response is left unfinished, and the server cuts the connection: some
        # clients skip error events, and would take a clean end for a whole answer.
        if not self._error:
            await stream.close()
