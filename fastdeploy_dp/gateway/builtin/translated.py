"""The responses to a chat request that was translated from another API. The request's writer shapes them."""

from functools import cached_property

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.job import SequenceJob
from fastdeploy_dp.gateway.builtin.response import GenerationResponse, JsonGeneration, StreamedGeneration
from fastdeploy_dp.gateway.protocols.deltas import ChoiceDelta
from fastdeploy_dp.gateway.translation.writer import AnswerWriter, Outcome
from fastdeploy_dp.ipc.messages import FinishReason, Output


class _TranslatedGeneration(GenerationResponse):
    _finish_reason: FinishReason | None = None

    @cached_property
    def _writer(self) -> AnswerWriter:
        assert self._request.writer
        return self._request.writer

    def _write(self, delta: ChoiceDelta) -> bytes:
        writer, self._finish_reason = self._writer, delta.finish
        events = writer.add_reasoning(delta.reasoning) if delta.reasoning else b""
        if delta.text:
            events += writer.add_text(delta.text)
        for call in delta.calls:
            if call.name:
                events += writer.begin_call(call.name)
            if call.arguments:
                events += writer.extend(call.arguments)
        return events

    def _outcome(self) -> Outcome:
        stops = self._choices[0].stops
        return Outcome(
            self._finish_reason,
            stops.matched if stops else None,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            output_tokens=self._completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
        )


class TranslatedJson(_TranslatedGeneration, JsonGeneration):
    async def _body(self) -> object:
        self._write(self._answers[0])
        await self._writer.end(self._outcome())
        return self._writer.body()


class TranslatedStream(_TranslatedGeneration, StreamedGeneration):
    _is_plain_text = False  # whether each further token only adds to the open block of text

    def on_output(self, job: SequenceJob, output: Output) -> FinishReason | None:
        """The fast path, which makes no ChoiceDelta."""
        if not self._is_plain_text or output.finish or output.token is None:
            return GenerationResponse.on_output(self, job, output)
        self._completion_tokens += 1
        text = self._choices[0].text.push(output.token)
        if text and not self._stream.write(self._writer.extend(text)):
            self._on_backlog()
        return None

    def _on_delta(self, delta: ChoiceDelta) -> None:
        if events := self._write(delta):
            self._send_events(events)
        choice = self._choices[0]
        self._is_plain_text = self._writer.open_kind == "text" and choice.is_plain_text and not choice.stops

    def _opening_events(self) -> bytes:
        return self._writer.begin(self._prompt_tokens)

    async def _closing_events(self) -> bytes:
        return await self._writer.end(self._outcome())

    def _error_events(self, error: ApiError) -> bytes:
        return self._writer.error_events(error)
