"""Feeds a response with the built-in engine's tokens, by way of the writer of the client's API."""

from collections.abc import Callable
from typing import Any

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.choice import ChoiceDecoder
from fastdeploy_dp.gateway.builtin.job import SequenceJob
from fastdeploy_dp.gateway.builtin.prompts import Generation
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import ModelResponse
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta, OutputWriter, TextWriter
from fastdeploy_dp.gateway.protocols.requests import GenerationRequest
from fastdeploy_dp.ipc.messages import FinishReason, Output

HEADER_DELAY = 1.0


class TokenSource:
    def __init__(
        self,
        request: ModelRequest,
        options: GenerationRequest,
        generation: Generation,
        tokenizer: Tokenizer,
        writer: OutputWriter,
        dispatcher: Dispatcher,
    ) -> None:
        self.response = ModelResponse(request, writer, dispatcher, options.stream, HEADER_DELAY)
        self._options = options
        self._writer = writer
        self._sequences = generation.sequences
        self._choices = [
            ChoiceDecoder(index, sequence.prompt, options, tokenizer, generation.form)
            for index, sequence in enumerate(self._sequences)
        ]
        # For each choice whose further tokens add nothing but text, what the fast path needs.
        self._plain: list[tuple[ChoiceDecoder, TextWriter] | None] = [None] * len(self._choices)
        self._outcome = self.response.outcome
        self._outcome.prompt_tokens = sum(len(each.prompt) for each in self._sequences[:: options.n])
        self._unfinished = len(self._choices)
        self._write: Callable[[bytes], None] = self.response.write if options.stream else lambda events: None

    def make_jobs(self, **common: Any) -> list[SequenceJob]:
        return [
            SequenceJob(self, index, *sequence, **common) for index, sequence in enumerate(self._sequences)
        ]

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
        if text:
            self._write(write_text(text))
        return None

    def _decode(self, job: SequenceJob, output: Output) -> FinishReason | None:
        if output.position == 0:
            if self.response.rank is None:
                self.response.rank = job.rank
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
        if events := self._writer.add(delta, outcome):
            self._write(events)
        if not self._unfinished:
            self.response.complete()
        return delta.finish

    def on_failure(self, error: ApiError) -> None:
        self.response.fail(error)
