"""Key names share no cached prompt. real/test_key_names.py shows the effect on the real engines."""

import asyncio
import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.isolation import Slots, takes_one_slot, without_cache_counts
from fastdeploy_dp.gateway.proxy.job import text_block_hashes
from fastdeploy_dp.ipc.openai_wire import COMPLETIONS
from tests.external.scripted import ScriptedEngine, receive


def blocks_of(name, topic):
    return text_block_hashes({"prompt": topic * 200}, name)


requests = st.tuples(
    st.sampled_from(["alice", "bob"]),
    st.sampled_from("ab"),
    st.sampled_from(["whole", "refused", "two choices"]),
    st.integers(0, 6),
    st.integers(0, 3),
)


@given(st.lists(requests, max_size=12), st.integers(0, 3))
def test_no_request_reuses_a_slot_in_which_another_name_was_last(arrivals, count):
    slots, last_names = Slots(count), {}

    async def pass_time(steps):
        for _ in range(steps):
            await asyncio.sleep(0)

    async def run(name, topic, kind, delay, duration):
        await pass_time(delay)
        with suppress(ConnectionError):
            body = {"n": 2} if kind == "two choices" else {}
            async with slots.assign(
                blocks_of(name, topic), takes_one=takes_one_slot(COMPLETIONS, body)
            ) as fields:
                assert not fields.get("cache_prompt", True) or last_names[fields["id_slot"]] == name
                if kind == "refused":
                    raise ConnectionError
                last_names.update(dict.fromkeys(range(count) if body else [fields["id_slot"]], name))
                await pass_time(duration)

    async def run_all():
        await asyncio.gather(*(run(*arrival) for arrival in arrivals))

    asyncio.run(run_all())


def test_each_conversation_keeps_its_slot_and_its_cache():
    async def turns():
        slots, given = Slots(3), []
        for name, topic in [("alice", "a"), ("bob", "a"), ("alice", "b")] * 2:
            async with slots.assign(blocks_of(name, topic), takes_one=True) as fields:
                given.append((fields["id_slot"], fields.get("cache_prompt", True)))
        return given

    assert asyncio.run(turns()) == [(slot, reuses) for reuses in (False, True) for slot in range(3)]


def test_an_engine_without_a_means_reports_no_cached_tokens():
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 8}}
    events = [{"choices": [{"text": "cache", "finish_reason": "stop"}]}, {"choices": [], "usage": usage}]
    engine = ScriptedEngine(ENGINE_ADAPTERS["command"], lambda path, body: events)
    body = {"prompt": "a", "stream_options": {"include_usage": True}}
    alone, beside_others = receive(engine, body), receive(engine, body, key_name="bob")
    assert (alone.events, alone.end.usage.cached_tokens, beside_others.end.usage.cached_tokens) == (
        events,
        8,
        None,
    )
    assert beside_others.events == json.loads(json.dumps(events).replace(": 8", ": 0"))


def test_the_input_tokens_of_messages_do_not_reveal_the_cached_ones():
    def start(fresh, read):
        return {"message": {"usage": {"input_tokens": fresh, "cache_read_input_tokens": read}}}

    assert json.loads(without_cache_counts(json.dumps(start(1, 8)).encode())) == start(9, 0)
