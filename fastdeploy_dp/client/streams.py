"""Asks for streamed completions, and notes everything that a client could hold against one."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

import aiohttp
import msgspec

from fastdeploy_dp.client.comparison import Answer, Question


class _Choice(msgspec.Struct):
    text: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Error(msgspec.Struct):
    message: str = "no message"


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class _Broken(Exception):
    pass


class _Reception:
    """What has arrived of one stream."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.text = ""
        self.done = False
        self._finished = False
        self._usage: _Usage | None = None
        self._last_token = time.monotonic()
        self._longest_pause = 0.0

    @property
    def pause(self) -> float:
        return time.monotonic() - self._last_token

    @property
    def longest_pause(self) -> float:
        return max(self._longest_pause, self.pause)

    def take(self, data: bytes) -> None:
        if self.done:
            raise _Broken("the stream went on after [DONE]")
        if data == b"[DONE]":
            self.done = True
            return
        event = _decode_event(data)
        if event.error:
            raise _Broken(f"error event: {event.error.message}")
        self._usage = event.usage or self._usage
        for choice in event.choices:
            self.text += choice.text
            self._finished |= choice.finish_reason is not None
            if choice.token_ids:
                self.token_ids += choice.token_ids
                self._longest_pause, self._last_token = self.longest_pause, time.monotonic()

    def check_whole(self) -> None:
        if not self.done:
            raise _Broken("the stream ended without [DONE]")
        if not self._finished:
            raise _Broken("the stream had no finish_reason")
        if self._usage is None or self._usage.completion_tokens != len(self.token_ids):
            raise _Broken("usage does not count the tokens that arrived")


class StreamClient:
    """Use with `async with`. Takes the URLs in turn, and never retries.

    A stream fails after `patience` seconds without a token.
    """

    def __init__(self, urls: Sequence[str], model: str, *, api_key: str | None, patience: float) -> None:
        self.open_streams: Counter[int] = Counter()  # by the rank that began them
        self._urls = cycle(urls)
        self._model = model
        self._patience = patience
        self._session = aiohttp.ClientSession(
            # A connection per request: one that the server closed for idling would count as a failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            trust_env=False,
        )

    async def __aenter__(self) -> "StreamClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, question: Question) -> Answer:
        """A failure is part of the answer, and is not raised."""
        reception, failure = _Reception(), None
        try:
            url = f"{next(self._urls)}/v1/completions"
            async with self._session.post(url, json=self._body(question), allow_redirects=False) as response:
                await self._receive(response, reception)
            reception.check_whole()
        except _Broken as error:
            failure = str(error)
        except asyncio.TimeoutError:
            failure = f"no token for {self._patience:g} s"
        except msgspec.DecodeError as error:
            failure = f"malformed event: {error}"
        except (aiohttp.ClientError, OSError) as error:
            failure = f"the connection failed or was cut ({type(error).__name__})"
        return Answer(question, tuple(reception.token_ids), reception.text, reception.longest_pause, failure)

    def _body(self, question: Question) -> dict[str, object]:
        sampling = {"temperature": 0} if question.seed is None else {"temperature": 1, "seed": question.seed}
        return {
            "model": self._model,
            "prompt": question.prompt,
            "max_tokens": question.max_tokens,
            **sampling,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    async def _receive(self, response: aiohttp.ClientResponse, reception: _Reception) -> None:
        if response.status != 200:
            raise _Broken(f"HTTP {response.status}: {_error_message(await response.read())}")
        header = response.headers.get("x-dp-rank", "")
        rank = Counter([int(header)] if header.isdecimal() else [])
        self.open_streams += rank
        try:
            unfinished = b""
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        reception.take(line.removeprefix(b"data:").strip())
                if reception.pause > self._patience:  # keep-alive comments defeat the socket's own timeout
                    raise asyncio.TimeoutError
        finally:
            self.open_streams -= rank


def _error_message(body: bytes) -> str:
    try:
        return (_decode_event(body).error or _Error()).message
    except msgspec.DecodeError:
        return body[:200].decode(errors="replace")
