"""Feeds a response with the built-in engine's tokens, by way of the writer of the client's API."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import msgspec

from fastdeploy_dp.checkpoint.tokenizer import Detokenizer, Tokenizer
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.backend import SequenceJob
from fastdeploy_dp.gateway.builtin.prompts import AnswerForm, Generation
from fastdeploy_dp.gateway.builtin.reasoning import ReasoningParser
from fastdeploy_dp.gateway.builtin.tool_calls import ToolCallParser
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import ModelResponse
from fastdeploy_dp.gateway.protocols.output import TOKEN_ID, ChoiceDelta, OutputWriter, TextWriter, TokenScore
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, GenerationRequest
from fastdeploy_dp.ipc.messages import FinishReason, Logprobs, Output
from fastdeploy_dp.ipc.stop_strings import StopMatcher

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
        delta = choice.decode(output)
        delta.weights = job.binding.weights or delta.weights
        self._outcome.weights = job.binding.first.name if job.binding.first else None
        finish = self._add(delta)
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


def token_name(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.piece(token).decode(errors="backslashreplace")


class ChoiceDecoder:
    """Turns a rank's outputs for one choice into text, reasoning, tool calls and log probabilities."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        request: GenerationRequest,
        tokenizer: Tokenizer,
        form: AnswerForm,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._request = request
        self._tokenizer = tokenizer
        self._length = 0
        self.text = Detokenizer(
            tokenizer, skip_special=request.skip_special_tokens, starts_text=form.starts_text
        )
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self.stops = StopMatcher(stops, include=request.include_stop_str_in_output) if stops else None
        self._calls = ToolCallParser(form.tools) if form.tools else None
        if form.tools:
            self.text.keep(set(tokenizer.format_ids).difference(tokenizer.reasoning_tags.values()))
        self._reasoning = None
        if form.reasoning:
            self._reasoning = ReasoningParser(
                form.reasoning, starts_text=form.starts_text, has_answer_tags=form.has_answer_tags
            )
            self.text.keep(tokenizer.reasoning_tags.values())

    @property
    def is_plain_text(self) -> bool:
        """Whether the rest of the answer needs no parsing."""
        return not (self._calls or self._reasoning)

    def decode(self, output: Output) -> ChoiceDelta:
        piece = ChoiceDelta(self._index, finish=output.finish)
        if output.position == 0:
            piece.prompt = self._prompt
            if self._request.echo:
                self._echo(piece, output.prompt_logprobs)
        new = ""
        if output.token is not None:
            piece.token_ids.append(output.token)
            if output.logprobs:
                piece.scored.append(self._score(output.token, self._length, output.logprobs))
            if output.finish != "stop" or self._request.include_stop_str_in_output:
                new = self.text.push(output.token)
        if output.finish:
            new += self.text.flush()
        self._length += len(new)
        new, stopped = self.up_to_stop(new, output.position)
        piece.text += new + self.stops.flush() if output.finish and self.stops else new
        if stopped:
            piece.finish = "stop"
        if self._reasoning:
            parts = self._reasoning.read(piece.text, last=piece.finish is not None)
            piece.reasoning, piece.text, piece.reasoning_tokens = parts
            if isinstance(self._request, ChatRequest) and not self._request.include_reasoning:
                piece.reasoning = ""
            if self._reasoning.is_done:
                self._reasoning = None
        if self._calls:
            piece.text, piece.calls = self._calls.read(piece.text, last=piece.finish is not None)
            piece.has_called = self._calls.has_called
        return piece

    def up_to_stop(self, new: str, position: int) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string ended it."""
        return (
            self.stops.push(new, armed=position + 1 >= self._request.min_tokens)
            if self.stops
            else (new, False)
        )

    def _echo(self, piece: ChoiceDelta, scores: list[Logprobs] | None) -> None:
        text = Detokenizer(self._tokenizer, skip_special=self._request.skip_special_tokens, starts_text=True)
        parts = [text.push(token) for token in self._prompt]
        if scores is not None:
            offsets = accumulate(map(len, parts), initial=0)
            piece.scored = list(map(self._score, self._prompt, offsets, [None, *scores]))
        piece.text = "".join(parts) + text.flush()
        self._length = len(piece.text)

    def _score(self, token: int, offset: int, logprobs: Logprobs | None) -> TokenScore:
        if logprobs is None:
            return TokenScore(self._name(token), offset, None, None)
        details: dict[str, object]
        if isinstance(self._request, ChatRequest):
            top = [self._chat_entry(*pair) for pair in logprobs.top]
            details = {**self._chat_entry(token, logprobs.chosen), "top_logprobs": top}
        else:
            pairs = (*logprobs.top, (token, logprobs.chosen))
            details = {self._name(other): value for other, value in pairs}
        encoded = msgspec.Raw(msgspec.json.encode(details))
        return TokenScore(self._name(token), offset, logprobs.chosen, encoded, logprobs.rank)

    def _name(self, token: int) -> str:
        as_id = self._request.return_tokens_as_token_ids
        return f"{TOKEN_ID}{token}" if as_id else token_name(self._tokenizer, token)

    def _chat_entry(self, token: int, logprob: float) -> dict[str, object]:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.piece(token))}
