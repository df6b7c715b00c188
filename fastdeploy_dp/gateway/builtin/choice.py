"""Turns a rank's outputs for one choice into text, reasoning, tool calls and log probabilities."""

from itertools import accumulate

import msgspec

from fastdeploy_dp.checkpoint.tokenizer import Detokenizer, Tokenizer
from fastdeploy_dp.gateway.builtin.prompts import AnswerForm
from fastdeploy_dp.gateway.builtin.reasoning import ReasoningParser
from fastdeploy_dp.gateway.builtin.tool_calls import ToolCallParser
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta, TokenScore
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, GenerationRequest
from fastdeploy_dp.ipc.messages import Logprobs, Output
from fastdeploy_dp.ipc.stop_strings import StopMatcher


def token_name(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.piece(token).decode(errors="backslashreplace")


class ChoiceDecoder:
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
        self._reasoning = None
        if form.reasoning:
            self._reasoning = ReasoningParser(form.reasoning, starts_text=form.starts_text)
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
            return TokenScore(token_name(self._tokenizer, token), offset, None, None)
        details: dict[str, object]
        if isinstance(self._request, ChatRequest):
            top = [self._chat_entry(*pair) for pair in logprobs.top]
            details = {**self._chat_entry(token, logprobs.chosen), "top_logprobs": top}
        else:
            pairs = (*logprobs.top, (token, logprobs.chosen))
            details = {token_name(self._tokenizer, other): value for other, value in pairs}
        return TokenScore(
            token_name(self._tokenizer, token),
            offset,
            logprobs.chosen,
            msgspec.Raw(msgspec.json.encode(details)),
        )

    def _chat_entry(self, token: int, logprob: float) -> dict[str, object]:
        name = token_name(self._tokenizer, token)
        return {"token": name, "logprob": logprob, "bytes": list(self._tokenizer.piece(token))}
