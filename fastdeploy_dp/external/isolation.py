"""Keeps key names from sharing an engine's prefix cache.

A shared cache would let one key confirm guesses at another's prompt, by `cached_tokens` or by the time that
an answer takes. vLLM takes a salt. On llama-server we choose the slot. Other engines have no means that we
know of, so we can only remove their cache counts from the answers.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256

import msgspec

from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS, RESPONSES
from fastdeploy_dp.ipc.sse import EVENT_END, event_data

MIN_SHARED = 0.1  # the part of a prompt that a slot must hold to be preferred, as in llama-server itself
_NO_REUSE: Json = {"cache_prompt": False, "id_slot": -1}


def salt_fields(key_name: str, body: Json) -> Json:
    """A client's own salt still separates its requests, but no choice of it gives another name's salt."""
    return {"cache_salt": sha256(msgspec.json.encode([key_name, body.get("cache_salt")])).hexdigest()}


def takes_one_slot(path: str, body: Json) -> bool:
    """Whether llama-server runs this request in the slot that `id_slot` names, and in no other."""
    prompt = body.get("prompt")
    return (
        path in (CHAT, COMPLETIONS, RESPONSES, "/completion", "/infill")
        and all(body.get(name, 1) in (1, None) for name in ("n", "n_cmpl"))
        and not (isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt))
    )


class Slots:
    """Assigns llama-server's slots, each of which keeps its latest prompt.

    We remember that prompt by its block hashes, which include the key name. A request may reuse a slot's
    cache only if they begin alike, and so only if the same name was there last. With a `count` of 0, as for a
    server that also caches prompts outside its slots, no request reuses anything.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._idle: dict[int, list[bytes]] = {slot: [] for slot in range(count)}  # the longest idle first
        self._room = asyncio.Semaphore(count)
        self._unassigned = 0  # running requests whose slots the server chooses
        self._epoch = 0  # grows when such a request ends

    @asynccontextmanager
    async def assign(self, blocks: list[bytes], *, takes_one: bool) -> AsyncIterator[Json]:
        """Waits for a slot, and yields the fields to add to the request. The block must raise if it fails."""
        if not (self._count and takes_one):
            self._unassigned += 1
            try:
                yield _NO_REUSE
            finally:
                self._unassigned, self._epoch = self._unassigned - 1, self._epoch + 1
                self._idle = {slot: [] for slot in self._idle}
            return
        async with self._room:
            shared = {slot: sum(map(bytes.__eq__, held, blocks)) for slot, held in self._idle.items()}
            slot = max(shared, key=shared.__getitem__)
            if shared[slot] <= MIN_SHARED * len(blocks):
                slot = next(iter(shared))
            del self._idle[slot]
            epoch, is_own = self._epoch, shared[slot] > 0 and not self._unassigned
            try:
                yield {"id_slot": slot} | ({} if is_own else {"cache_prompt": False})
                is_own = True  # a request that fails may never have reached the slot
            finally:
                self._idle[slot] = blocks if is_own and epoch == self._epoch else []


def without_cache_counts(answer: bytes) -> bytes:
    """Takes the JSON of an answer or an event in any of the APIs, and sets its cache counts to 0."""
    if b"cache" in answer:
        with suppress(msgspec.DecodeError):
            parsed = msgspec.json.decode(answer, type=Json)
            for holder in (parsed, parsed.get("response"), parsed.get("message")):
                if isinstance(holder, dict):
                    _clear_counts(holder)
            return msgspec.json.encode(parsed)
    return answer


def events_without_cache_counts(events: bytes) -> bytes:
    if b"cache" not in events:
        return events
    return EVENT_END.join(
        event.replace(data, without_cache_counts(data)) if (data := event_data(event)) else event
        for event in events.split(EVENT_END)
    )


def _clear_counts(holder: Json) -> None:
    for name in ("timings", "metrics", "tokens_cached"):  # llama-server's and FastDeploy's own
        holder.pop(name, None)
    usage = holder.get("usage")
    for counts in (usage, *usage.values()) if isinstance(usage, dict) else ():
        for name in counts if isinstance(counts, dict) else ():
            if "cache" in name and isinstance(counts[name], int):
                if name.endswith("_input_tokens") and "input_tokens" in counts:  # Messages counts these apart
                    counts["input_tokens"] += counts[name]
                counts[name] = 0
