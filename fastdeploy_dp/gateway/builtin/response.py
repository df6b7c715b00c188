"""The response to one generation request, from the dispatch of its jobs to its ending."""

import asyncio
from abc import abstractmethod

import msgspec
from msgspec import UNSET

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.builtin.choice import ChoiceDecoder
from fastdeploy_dp.gateway.builtin.job import SequenceJob
from fastdeploy_dp.gateway.builtin.prompts import Generation
from fastdeploy_dp.gateway.dispatch.backend import Backend
from fastdeploy_dp.gateway.http.record import TokenCounts
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import KEEP_ALIVE_INTERVAL, PendingResponse
from fastdeploy_dp.gateway.http.sse import EventStream
from fastdeploy_dp.gateway.protocols.answers import CompletionDetails, PromptDetails, TokenUsage
from fastdeploy_dp.gateway.protocols.deltas import ChoiceDelta
from fastdeploy_dp.gateway.protocols.encoders import AnswerEncoder
from fastdeploy_dp.gateway.protocols.requests import GenerationRequest
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import FinishReason, Output

# Headers wait this long for a first token, so that an early failure can still have its own status code.
HEADER_DELAY = 1.0

_encode = msgspec.json.encode


class GenerationResponse(PendingResponse):
    def __init__(
        self,
        request: ModelRequest,
        options: GenerationRequest,
        generation: Generation,
        tokenizer: Tokenizer,
        encoder: AnswerEncoder,
        backend: Backend,
    ) -> None:
        super().__init__()
        self._request = request
        self._options = options
        self._encoder = encoder
        self._dispatcher = backend.dispatcher
        common = {"backend": backend, "arrived": request.arrived, "wanted_rank": request.wanted_rank}
        self._jobs = [
            SequenceJob(self, index, prompt, sampling, options.cache_salt, **common)  # type: ignore[arg-type]
            for index, (prompt, sampling) in enumerate(generation.sequences)
        ]
        form = self._form = generation.form
        self._choices = [ChoiceDecoder(job.index, job.prompt, options, tokenizer, form) for job in self._jobs]
        self._prompt_tokens = sum(len(job.prompt) for job in self._jobs[:: options.n])
        self._completion_tokens = self._reasoning_tokens = self._cached_tokens = 0
        self._unfinished = len(self._jobs)
        self._first_rank: int | None = None

    async def run(self) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(self._request.http.receive))
        try:
            for job in self._jobs:
                self._dispatcher.submit(job)
            await self._respond()
        finally:
            watcher.cancel()
            self._end_jobs(Column.ENDED_ABORT)
            tokens = TokenCounts(self._prompt_tokens, self._cached_tokens, self._completion_tokens)
            self._request.record.note_jobs(self._jobs, tokens, self._error)
            # Jobs refer back to this object, and the cycle would keep their tokens until a full collection.
            self._jobs.clear()

    def on_output(self, job: SequenceJob, output: Output) -> FinishReason | None:
        if output.grammar_error:
            problem = f"the answer cannot be held to the schema: {output.grammar_error}; simplify the schema"
            self.on_failure(ApiError(400, problem, code="invalid_schema"))
            return None
        if output.position == 0:
            if self._first_rank is None:
                self._first_rank = job.rank
            if job.index % self._options.n == 0:
                self._cached_tokens += output.cached_tokens
        return self._accept(self._choices[job.index].decode(output))

    def _accept(self, delta: ChoiceDelta) -> FinishReason | None:
        self._completion_tokens += len(delta.token_ids)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.finish:
            self._unfinished -= 1
            self._wakeup.set()
        self._on_delta(delta)
        return delta.finish

    def _end_jobs(self, ending: Column) -> None:
        for job in self._jobs:
            self._dispatcher.finish(job, ending)

    @property
    def _is_complete(self) -> bool:
        return self._error is not None or not self._unfinished

    def _headers(self) -> dict[str, str]:
        rank = self._jobs[0].rank if self._first_rank is None else self._first_rank
        return {} if rank is None else {"x-dp-rank": str(rank)}

    def _usage(self) -> TokenUsage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        details = CompletionDetails(self._reasoning_tokens) if self._form.reasoning else UNSET
        return TokenUsage(
            prompt, completion, prompt + completion, PromptDetails(self._cached_tokens), details
        )

    @abstractmethod
    def _on_delta(self, delta: ChoiceDelta) -> None: ...

    @abstractmethod
    async def _respond(self) -> None: ...


class JsonGeneration(GenerationResponse):
    def _on_delta(self, delta: ChoiceDelta) -> None:
        self._answers[delta.index].extend(delta)

    async def _respond(self) -> None:
        self._answers = [ChoiceDelta(job.index) for job in self._jobs]
        while not self._is_complete:
            await self._wait_for_news(KEEP_ALIVE_INTERVAL)
        if self._error:
            raise self._error
        await self._request.respond(json_response(await self._body(), headers=self._headers()))

    async def _body(self) -> object:
        return self._encoder.body(self._answers, self._usage())


class StreamedGeneration(GenerationResponse):
    def on_output(self, job: SequenceJob, output: Output) -> FinishReason | None:
        """The fast path. Most tokens add only text, so their events differ in nothing else."""
        token, frame = output.token, self._text_frames[job.index]
        if frame is None or output.finish or token is None:
            return super().on_output(job, output)
        choice, before, after = frame
        self._completion_tokens += 1
        text = choice.text.push(token)
        if choice.stops:
            text, stopped = choice.up_to_stop(text, output.position)
            if stopped:
                return self._accept(ChoiceDelta(job.index, text, finish="stop"))
        if text and not self._stream.write(before + _encode(text) + after):
            self._on_backlog()
        return None

    def _on_delta(self, delta: ChoiceDelta) -> None:
        has_text = delta.text or delta.reasoning
        if has_text or delta.calls or delta.finish or delta.scored or self._options.return_token_ids:
            usage = self._usage() if self._has_usage_in_each_chunk else UNSET
            self._send_events(self._encoder.delta_event(delta, usage))
        # A choice takes the fast path from its second token on, or once its reasoning is over.
        if (
            self._allows_fast_path
            and not delta.finish
            and (choice := self._choices[delta.index]).is_plain_text
        ):
            self._text_frames[delta.index] = (choice, *self._encoder.text_event_frame(delta.index))

    def _prepare_fast_path(self) -> None:
        options, stream_options = self._options, self._options.stream_options
        self._has_usage_in_each_chunk = stream_options.include_usage and stream_options.continuous_usage_stats
        has_more_than_text = self._has_usage_in_each_chunk or options.return_token_ids
        self._allows_fast_path = not has_more_than_text and self._jobs[0].sampling.logprobs is None
        self._text_frames: list[tuple[ChoiceDecoder, bytes, bytes] | None] = [None] * len(self._jobs)

    async def _respond(self) -> None:
        self._prepare_fast_path()
        stream = self._stream = EventStream(self._request.http.scope, self._request.send)
        stream.write(self._opening_events())
        stream.was_written = False
        await self._wait_for_news(HEADER_DELAY)
        if self._error:
            raise self._error
        await stream.open(self._headers() | {"x-dp-failover": "continue"})
        await self._stream_until_complete()
        if not self._error:
            self._send_events(await self._closing_events())
        await self._end_stream()

    def _opening_events(self) -> bytes:
        return self._encoder.opening_events([job.prompt for job in self._jobs])

    async def _closing_events(self) -> bytes:
        return self._encoder.closing_events(self._usage())
