"""Runs an agent of `openai-agents` on harness/agent_model, and kills a rank in each of its turns."""

import asyncio
import os
import re
import sys

import openai

from tests.external.real.agent import THOUGHT


def _load_sdk():
    """Its tracing would upload each run, so it is turned off before the package loads."""
    assert "agents" not in sys.modules or os.environ.get("OPENAI_AGENTS_DISABLE_TRACING")
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    import agents

    agents.set_tracing_disabled(True)
    return agents


def check_agent_loop(deployment, prepare_turn, kill_at, kill):
    """`prepare_turn(turn)` makes the next stream stop midway, and returns the id for its request.

    `kill(request_id, rank)` is called when the event of type `kill_at[turn]` first arrives.
    """
    agents = _load_sdk()
    request_ids, ranks, killed, calls = [], [], [], []

    async def on_request(request):
        request_ids.append(await asyncio.to_thread(prepare_turn, len(request_ids)))
        request.headers["x-request-id"] = request_ids[-1]

    async def on_response(response):
        assert response.headers["x-dp-failover"] == "continue"
        ranks.append(int(response.headers["x-dp-rank"]))

    @agents.function_tool
    def get_weather(city: str, unit: str) -> str:
        calls.append((city, unit))
        return "sunny"

    async def run():
        hooks = {"request": [on_request], "response": [on_response]}
        transport = openai.DefaultAsyncHttpxClient(trust_env=False, event_hooks=hooks)
        url = f"{deployment.url}/v1"
        async with openai.AsyncOpenAI(
            base_url=url, api_key="none", max_retries=0, http_client=transport
        ) as client:
            model, settings = (
                agents.OpenAIResponsesModel("agent", client),
                agents.ModelSettings(temperature=0),
            )
            agent = agents.Agent(name="weather", model=model, model_settings=settings, tools=[get_weather])
            result = agents.Runner.run_streamed(agent, "Weather in Lima?", max_turns=2)
            async for event in result.stream_events():
                turn = len(killed)
                if (
                    event.type == "raw_response_event"
                    and turn < len(ranks)
                    and event.data.type == kill_at[turn]
                ):
                    killed.append(ranks[turn])
                    await asyncio.to_thread(kill, request_ids[turn], ranks[turn])
            return result

    moves = deployment.metric("moves_total", outcome="succeeded")
    result = asyncio.run(run())
    assert calls == [("Lima", "celsius")]
    assert result.final_output.strip() == "It is sunny in Lima today, so dress for that and enjoy your walk."
    thoughts = [item.raw_item.content[0].text for item in result.new_items if item.type == "reasoning_item"]
    assert len(thoughts) == 2 and all(re.fullmatch(THOUGHT, thought.strip()) for thought in thoughts)
    assert len(killed) == 2 and deployment.metric("moves_total", outcome="succeeded") == moves + 2
