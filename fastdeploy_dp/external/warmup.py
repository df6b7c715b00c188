"""Waits for an engine to come up, and sends it warm-up requests to find out which tasks it can do."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from fastdeploy_dp.checkpoint.template_fit import PROBE_TOOLS, Messages, find_fit
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.client import CONNECTION_ERRORS, TASK_OF_ROUTE, EngineError, describe_error
from fastdeploy_dp.external.control import HEALTH_TIMEOUT, ManagedEngine
from fastdeploy_dp.external.engines import api_for
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.collect import CollectedAnswer, as_stream, blank, shape
from fastdeploy_dp.external.streams.events import IncompleteAnswer, is_done, parse_event, token_ids
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES, error_message
from fastdeploy_dp.ipc.sse import SseParser

POLL_INTERVAL = 0.1
FORCED_IDS = [97, 43, 71]  # any tokens that a model would not choose by itself
# By route. An engine can do a task if it answers one of that task's requests.
WARMUP_REQUESTS: dict[str, Json] = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/v1/score": {"text_1": "Hi", "text_2": "Hi"},
    "/classify": {"input": "Hi"},
    "/pooling": {"input": "Hi"},
}
# "pool" is for models that take a text on no other route, such as reward models.
_INSTEAD_OF_POOL = {"generate", "embed", "classify"}


class Probe(NamedTuple):
    """A small request that the engine has answered. Sending it again shows whether the engine still works."""

    path: str
    body: Json


async def wait_until_healthy(engine: ManagedEngine, cfg: Config, on_phase: Callable[[str], None]) -> None:
    """Also fills in the client's `api`, models and context length. The caller must set a deadline."""
    reported = None
    while problem := await _poll(engine, cfg):
        if cfg.attach and problem != reported:
            on_phase(f"waiting for {engine.url}, which {problem}")
            reported = problem
        await asyncio.sleep(POLL_INTERVAL)


async def _poll(engine: ManagedEngine, cfg: Config) -> str | None:
    """Why the engine is not ready yet, as a phrase like "does not answer". None if it is ready."""
    try:
        models = await engine.list_models()
    except EngineError as error:
        _raise_if_unauthorized(engine, error)
        if error.status not in (200, 404):  # FastDeploy's later nodes send an error object with 200
            return f"answers {error.status} {error_message(error.body)}"
        models = []
    except (*CONNECTION_ERRORS, msgspec.DecodeError) as error:
        return f"does not answer ({describe_error(error)})"
    first = models[0] if models else {}
    engine.api = api_for(cfg, first.get("owned_by"))
    engine.info.owned_by = engine.api.owned_by
    engine.info.models = [str(model.get("id")) for model in models] or [cfg.served_model_name or cfg.model]
    length = first.get("max_model_len") or (first.get("meta") or {}).get("n_ctx")
    engine.info.max_model_len = length if isinstance(length, int) else cfg.max_model_len or 0
    try:
        problem = await engine.health_problem()
    except asyncio.TimeoutError:
        return "is slow to answer"
    if problem and "404" in problem and models and not engine.api.owned_by:
        engine.health_path = "/v1/models"  # an unknown kind of server may have no /health
    return "has no weights" if engine.pause_reasons else problem


async def warm_up(engine: ManagedEngine, cfg: Config) -> dict[str, Probe]:
    """Maps each task that the engine can do to the request that showed it. Raises StartupError if none."""

    async def get_page(path: str) -> str:
        with suppress(EngineError, *CONNECTION_ERRORS):
            return await engine.fetch_monitoring(path)
        return ""

    safe = await engine.api.safe_tasks(cfg, get_page)
    engine.info.tasks = safe or []
    tasks: dict[str, Probe] = {}
    failures = []
    for path, fields in WARMUP_REQUESTS.items():
        task = TASK_OF_ROUTE[path]
        is_needless = task in tasks or (task == "pool" and tasks.keys() & _INSTEAD_OF_POOL)
        if not is_needless and (safe is None or task in (safe or ["generate"])):
            body = {"model": engine.info.models[0], **fields}
            try:
                await engine.fetch(path, body, cfg.startup_timeout)
                tasks[task] = Probe(path, body)
                if path == COMPLETIONS and (slow := engine.api.slow_first_fields):
                    await engine.fetch(path, {**body, **slow}, cfg.startup_timeout)
            except EngineError as error:
                _raise_if_unauthorized(engine, error)
                failures.append(f"{path} with {error.status} {error_message(error.body)}")
            except CONNECTION_ERRORS as error:
                raise StartupError(
                    f"{engine.url} did not finish a warm-up request ({describe_error(error)}); see its log"
                ) from None
    if not tasks:
        raise StartupError(f"{engine.url} is up but fails every warm-up request; it answers {failures[0]}")
    return tasks


async def _events(engine: ManagedEngine, path: str, timeout: float, body: Json) -> list[Json]:
    """Those of a streamed answer, or none if it fails."""
    try:
        answer = await engine.fetch(path, body, timeout)
        parsed = (parse_event(raw) for raw in SseParser().feed(answer) if not is_done(raw))
        return [event for event in parsed if event]
    except (EngineError, IncompleteAnswer, msgspec.DecodeError, *CONNECTION_ERRORS):
        return []


async def learn_blank_answers(engine: ManagedEngine, timeout: float) -> dict[str, str]:
    """See `Announcement`. An unknown kind of server has none, since its streams can only be replayed."""
    blanks = {}
    for path in (CHAT, COMPLETIONS) if engine.api.owned_by else ():
        body = {"model": engine.info.models[0], **WARMUP_REQUESTS[path], "temperature": 0}
        with suppress(EngineError, msgspec.DecodeError, LookupError, TypeError, *CONNECTION_ERRORS):
            whole = await engine.post_json(path, body, timeout)
            collected = CollectedAnswer(text := json.dumps(blank(whole)))
            for event in await _events(engine, path, timeout, as_stream(body)):
                collected.add(event)
            if shape(json.loads(collected.body())) == shape(whole):
                blanks[path] = text
    return blanks


async def learn_stream_features(
    engine: ManagedEngine, probe: Probe, timeout: float, *, has_plugin: bool
) -> None:
    """Sends `probe` as a stream, to fill in the client's `stream_usage` and `can_force_tokens`."""
    api, body = engine.api, probe.body | {"stream": True}
    events = partial(_events, engine, probe.path, timeout)
    if any(map(api.usage, await events(body))):
        engine.info.stream_usage = "always"
    elif not api.owned_by:  # an unknown kind of server may refuse the option
        asking = body | {"stream_options": {"include_usage": True}}
        engine.info.stream_usage = "on request" if any(map(api.usage, await events(asking))) else "never"
    if has_plugin:
        forcing = body | {"max_tokens": len(FORCED_IDS), "ignore_eos": True, "return_token_ids": True}
        answer = await events(api.force_tokens(forcing, FORCED_IDS))
        ids = [token for event in answer for choice in event["choices"] for token in token_ids(choice)]
        engine.info.can_force_tokens = ids == FORCED_IDS


async def learn_template(engine: ManagedEngine, timeout: float) -> str | None:
    """Fills in the client's `rewritten_messages` by asking the engine, and returns any warning."""
    post = partial(engine.post_json, timeout=timeout)

    async def prompt_length(messages: Messages) -> int:
        body = {"model": engine.info.models[0], "messages": messages, "max_tokens": 1}
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            body |= {"tools": PROBE_TOOLS, "tool_choice": "none"}  # vLLM needs a parser for `auto`
        try:
            if ids := await engine.api.prompt_ids(post, body):
                return len(ids)
            return int(((await post(CHAT, body)).get("usage") or {}).get("prompt_tokens") or 0)
        except EngineError as error:
            if error.status == 500 or engine.api.client_error_status(error.status, error.body):
                raise ValueError(error_message(error.body)) from None
            raise

    try:
        engine.info.rewritten_messages, warning = await find_fit(prompt_length)
    except (EngineError, *CONNECTION_ERRORS) as error:
        return f"the chat template could not be checked ({describe_error(error)}), so messages pass unchanged"
    return warning


async def find_missing_routes(engine: ManagedEngine) -> tuple[str, ...]:
    """The routes of the Responses and Messages APIs that it lacks. It refuses the others' empty requests."""
    missing = []
    for path in () if engine.api.has_agent_apis else (RESPONSES, MESSAGES, COUNT_TOKENS):
        try:
            await engine.fetch(path, {"model": engine.info.models[0]}, HEALTH_TIMEOUT)
        except EngineError as error:
            if error.status in (404, 405, 501):
                missing.append(path)
        except CONNECTION_ERRORS:
            pass  # a handler that fails on such a request is there all the same
    return tuple(missing)


def _raise_if_unauthorized(engine: ManagedEngine, error: EngineError) -> None:
    if error.status in (401, 403):
        raise StartupError(f"{engine.url} refuses our key; put the key that it needs in FD_DP_ENGINE_API_KEY")
