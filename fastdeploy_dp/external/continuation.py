"""Continues, on this engine, a stream that another began.

The engine gets a completion request of token ids, and its events are put into the stream's own form.
"""

from collections.abc import Callable

from fastdeploy_dp.external.dialect import Dialect, Json
from fastdeploy_dp.external.plain_text import SAMPLING_FIELDS, stop_strings
from fastdeploy_dp.external.server import Server
from fastdeploy_dp.external.streams import DONE, TrackedStream, as_event, text_of
from fastdeploy_dp.ipc.proxy import ProxyOutput, ResumeState
from fastdeploy_dp.ipc.stop_strings import StopMatcher


class Continuation(TrackedStream):
    def __init__(
        self, key: int, dialect: Dialect, emit: Callable[[ProxyOutput], None], body: Json, trail: ResumeState
    ) -> None:
        super().__init__(key, dialect, emit, keeps_ids=bool(body.get("return_token_ids")))
        self._body = body
        self._trail = trail
        self._options = body.get("stream_options") or {}
        # Matched here: the engine would miss one that began before the seam.
        self._stops = StopMatcher(stop_strings(body), include=bool(body.get("include_stop_str_in_output")))
        self._unsent = ""
        self._prompt_tokens = 0

    async def request(self, server: Server) -> Json | None:
        """What to ask of the engine; None if the stream is complete without that."""
        body, trail, dialect = self._body, self._trail, self._dialect
        prompt = trail.prompt or await dialect.prompt_ids(server.ask, body)
        self._prompt_tokens = len(prompt)
        output, withheld = await self._seam(server)
        self._send(withheld)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        limit = limit or (None if "messages" in body else dialect.default_completion_tokens)
        limits = [limit - trail.tokens] if limit and limit > 0 else []
        limits += [server.max_model_len - len(prompt) - len(output)] if server.max_model_len else []
        if not self.is_complete and min(limits, default=1) <= 0:
            self._reason = "length"
            self._finish(DONE)
        if self.is_complete:
            return None
        request = {name: value for name, value in body.items() if name in SAMPLING_FIELDS}
        request |= dialect.prompt_fields(prompt + output) | dialect.id_fields
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        if limits:
            request["max_tokens"] = min(limits)
        if (least := (body.get("min_tokens") or 0) - trail.tokens) > 0:
            request["min_tokens"] = min([least, *limits])
        return request

    async def _seam(self, server: Server) -> tuple[list[int], str]:
        """The output's ids so far, and what of their text the client has not had."""
        trail, dialect, sent = self._trail, self._dialect, "".join(self._trail.texts)
        if not dialect.can_tokenize:
            return trail.ids, ""
        if len(trail.ids) == trail.tokens:
            # Some tokenizers drop the first token's space when they decode it alone.
            text, sent_text = (await dialect.detokenize(server.ask, trail.ids)).lstrip(), sent.lstrip()
            if text.startswith(sent_text) and "\ufffd" not in (withheld := text[len(sent_text) :]):
                return trail.ids, withheld
        # Ids are missing, or end within a character: the text that the client has is all that is sure.
        return await dialect.tokenize(server.ask, sent), ""

    def _take(self, event: bytes, chunk: Json, choice: Json | None) -> None:
        if choice is not None:
            self._count(chunk, choice)
            self._send(text_of(choice))

    def _send(self, new: str) -> None:
        armed = self._trail.tokens + self._total > (self._body.get("min_tokens") or 0)
        text, stopped = self._stops.push(new, armed=armed)
        if stopped:
            self._reason = "stop"
        if self._reason:
            self._unsent += text
            if stopped:
                self._finish(DONE)
        elif text:
            self._held.append(self._event(text, None))
            self._release(text)

    def _finish(self, last: bytes) -> None:
        counted = (self._usage or {}).get("completion_tokens") or 0
        self._total = max(self._total, counted)
        self._held.append(self._event(self._unsent + self._stops.flush(), self._reason or "stop"))
        self._usage = self._whole_usage()
        if self._options.get("include_usage"):
            self._held.append(as_event({**self._trail.envelope, "choices": [], "usage": self._usage}))
        super()._finish(DONE)

    def _event(self, text: str, reason: str | None) -> bytes:
        content = {"delta": {"content": text}} if "messages" in self._body else {"text": text}
        choice: Json = {"index": 0, **content, "logprobs": None, "finish_reason": reason}
        if self._keeps_ids:
            self._dialect.put_ids(choice, self._ids)
        chunk = {**self._trail.envelope, "choices": [choice]}
        if self._options.get("include_usage") and self._options.get("continuous_usage_stats"):
            chunk["usage"] = self._whole_usage()
        return as_event(chunk)

    def _whole_usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._trail.tokens + self._total
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
