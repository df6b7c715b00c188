"""The response to one generation request: it joins the ranks' tokens to the writer of the client's API."""

import asyncio
from collections.abc import Callable

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.builtin.choice import ChoiceDecoder
from fastdeploy_dp.gateway.builtin.job import SequenceJob
from fastdeploy_dp.gateway.builtin.prompts import Generation
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend
from fastdeploy_dp.gateway.http.record import TokenCounts
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import KEEP_ALIVE_INTERVAL, PendingResponse
from fastdeploy_dp.gateway.http.sse import EventStream
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta, Outcome, TextWriter, Writer
from fastdeploy_dp.gateway.protocols.requests import GenerationRequest
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.messages import FinishReason, Output

# Headers wait this long for a first token, so that an early failure can still have its own status code.
HEADER_DELAY = 1.0


class GenerationResponse(PendingResponse):
    def __init__(
        self,
        request: ModelRequest,
        options: GenerationRequest,
        generation: Generation,
        tokenizer: Tokenizer,
        writer: Writer,
        backend: Backend,
    ) -> None:
        super().__init__()
        self._request = request
        self._options = options
        self._writer = writer
        self._dispatcher = backend.dispatcher
        common = {
            "version": backend.version,
            "key_name": request.record.key,
            "arrived": request.arrived,
            "wanted_rank": request.wanted_rank,
        }
        self._jobs = [
            SequenceJob(self, index, *sequence, **common)  # type: ignore[arg-type]
            for index, sequence in enumerate(generation.sequences)
        ]
        self._choices = [
            ChoiceDecoder(job.index, job.prompt, options, tokenizer, generation.form) for job in self._jobs
        ]
        # For each choice whose further tokens add nothing but text, what the fast path needs.
        self._plain: list[tuple[ChoiceDecoder, TextWriter] | None] = [None] * len(self._jobs)
        self._outcome = Outcome(prompt_tokens=sum(len(job.prompt) for job in self._jobs[:: options.n]))
        self._unfinished = len(self._jobs)
        self._first_rank: int | None = None
        self._stream = EventStream(request.http.scope, request.send)
        self._write: Callable[[bytes], bool] = self._stream.write if options.stream else lambda events: True

    async def run(self) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(self._request.http.receive))
        try:
            for job in self._jobs:
                self._dispatcher.submit(job)
            await (self._send_stream() if self._options.stream else self._send_body())
        finally:
            watcher.cancel()
            self._end_jobs(Column.ENDED_ABORT)
            outcome = self._outcome
            tokens = TokenCounts(outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens)
            self._request.record.note_jobs(self._jobs, tokens, self._error)
            # Jobs refer back to this object, and the cycle would keep their tokens until a full collection.
            self._jobs.clear()

    async def _send_body(self) -> None:
        while not self._is_complete:
            await self._wait_for_news(KEEP_ALIVE_INTERVAL)
        if self._error:
            raise self._error
        await self._writer.end(self._outcome)
        await self._request.respond(json_response(self._writer.body(), headers=self._headers()))

    async def _send_stream(self) -> None:
        self._stream.write(self._writer.begin(self._outcome.prompt_tokens))
        self._stream.was_written = False
        await self._wait_for_news(HEADER_DELAY)
        if self._error:
            raise self._error
        await self._stream.open(self._headers() | {"x-dp-failover": "continue"})
        await self._stream_until_complete()
        if not self._error:
            self._send_events(await self._writer.end(self._outcome))
        await self._end_stream()

    def on_output(self, job: SequenceJob, output: Output) -> FinishReason | None:
        token, plain = output.token, self._plain[job.index]
        if plain is None or output.finish or token is None:
            return self._decode(job, output)
        # The fast path, which makes no ChoiceDelta. Most tokens take it.
        choice, write_text = plain
        self._outcome.output_tokens += 1
        text = choice.text.push(token)
        if choice.stops:
            text, stopped = choice.up_to_stop(text, output.position)
            if stopped:
                return self._add(ChoiceDelta(job.index, text, finish="stop"))
        if text and not self._write(write_text(text)):
            self._on_backlog()
        return None

    def _decode(self, job: SequenceJob, output: Output) -> FinishReason | None:
        if output.position == 0:
            if self._first_rank is None:
                self._first_rank = job.rank
            if job.index % self._options.n == 0:
                self._outcome.cached_tokens += output.cached_tokens
        choice = self._choices[job.index]
        finish = self._add(choice.decode(output))
        if (
            choice.is_plain_text
            and not output.logprobs
            and (write_text := self._writer.text_writer(job.index))
        ):
            self._plain[job.index] = choice, write_text
        return finish

    def _add(self, delta: ChoiceDelta) -> FinishReason | None:
        outcome = self._outcome
        outcome.output_tokens += len(delta.token_ids)
        outcome.reasoning_tokens += delta.reasoning_tokens
        if delta.finish:
            stops = self._choices[delta.index].stops
            outcome.finish_reason, outcome.stop_string = delta.finish, stops.matched if stops else None
            self._unfinished -= 1
            self._wakeup.set()
        if (events := self._writer.add(delta, outcome)) and not self._error and not self._write(events):
            self._on_backlog()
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

    def _error_events(self, error: ApiError) -> bytes:
        return self._writer.error_events(error)
