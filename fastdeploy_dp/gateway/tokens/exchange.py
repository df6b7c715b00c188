"""One generation request, from its jobs' dispatch to its one ending."""

import asyncio
from abc import abstractmethod

import msgspec
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.dispatcher import Dispatcher
from fastdeploy_dp.gateway.job import Job
from fastdeploy_dp.gateway.reply import KEEP_ALIVE_INTERVAL, Reply
from fastdeploy_dp.gateway.sse import EventStream
from fastdeploy_dp.gateway.tokens import shapes
from fastdeploy_dp.gateway.tokens.choice import Choice, Piece
from fastdeploy_dp.gateway.tokens.schema import ChatRequest, Generation
from fastdeploy_dp.gateway.tokens.served_model import ServedModel
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import FinishReason, Output, Sampling

# Headers wait this long for a first token, so that an early failure can still have its own status.
HEADER_DELAY = 1.0

_encode = msgspec.json.encode


class Exchange(Reply):
    def __init__(
        self,
        dispatcher: Dispatcher,
        model: ServedModel,
        name: str,
        request: Generation,
        prepared: list[tuple[list[int], Sampling]],
        arrived: float,
    ) -> None:
        super().__init__()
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
        tools = self._tools = model.tool_use(request)
        self._choices = [Choice(job.index, job.prompt, request, model.tokenizer, tools) for job in self._jobs]
        self._prompt_tokens = sum(len(job.prompt) for job in self._jobs[:: request.n])
        self._completion_tokens = self._cached_tokens = 0
        self._unfinished = len(self._jobs)
        self._rank: int | None = None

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
        return self._accept(self._choices[job.index].take(output))

    def _accept(self, piece: Piece) -> FinishReason | None:
        self._completion_tokens += len(piece.token_ids)
        if piece.finish:
            self._unfinished -= 1
            self._attention.set()
        self._take(piece)
        return piece.finish

    def _end_jobs(self, ending: Column) -> None:
        for job in self._jobs:
            self._dispatcher.end(job, ending)

    @property
    def _over(self) -> bool:
        return self._error is not None or not self._unfinished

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
    def on_output(self, job: Job, output: Output) -> FinishReason | None:
        """Most tokens add only text, and their events differ in nothing else."""
        token = output.token
        if not (self._plain and output.position) or output.finish or token is None:
            return super().on_output(job, output)
        choice, before, after = self._plain[job.index]
        self._completion_tokens += 1
        text = choice.text.push(token)
        if choice.stops:
            text, stopped = choice.up_to_stop(text, output.position)
            if stopped:
                return self._accept(Piece(job.index, text, finish="stop"))
        if text and not self._stream.write(before + _encode(text) + after):
            self._on_backlog()
        return None

    def _take(self, piece: Piece) -> None:
        if piece.text or piece.calls or piece.finish or piece.scored or self._request.return_token_ids:
            chunk = self._shape.body([piece])
            if self._counts_in_each_chunk:
                chunk["usage"] = self._usage()
            self._send_events(shapes.event(chunk))

    def _prepare(self) -> None:
        request, options = self._request, self._request.stream_options
        self._counts_in_each_chunk = options.include_usage and options.continuous_usage_stats
        has_more = self._counts_in_each_chunk or request.return_token_ids or self._tools
        self._plain: list[tuple[Choice, bytes, bytes]] = []
        if not has_more and self._jobs[0].sampling.logprobs is None:
            self._plain = [(choice, *self._shape.around_text(n)) for n, choice in enumerate(self._choices)]

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._prepare()
        stream = self._stream = EventStream(scope, send)
        for chunk in self._shape.opening([job.prompt for job in self._jobs]):
            stream.write(shapes.event(chunk))
        stream.was_written = False
        await self._next_event(HEADER_DELAY)
        if self._error:
            raise self._error
        await stream.open(self._rank_header())
        await self._keep_stream_open()
        if self._request.stream_options.include_usage:
            self._send_events(shapes.event({**self._shape.body([]), "usage": self._usage()}))
        self._send_events(b"data: [DONE]\n\n")
        await self._end_stream()
