"""Passes an operator's `call` on to an engine, and keeps clients away from an engine that it pauses."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineClient, EngineError, describe_error
from fastdeploy_dp.external.engines.base import PauseRoute
from fastdeploy_dp.external.pause import NOTICE
from fastdeploy_dp.ipc.messages import EngineAnswer, EngineCall

MAX_ANSWER_BYTES = 8 << 20
IDLE_CHECK_INTERVAL = 0.05


async def call_engine(
    engine: EngineClient, call: EngineCall, is_busy: Callable[[], bool], drain_timeout: float
) -> EngineAnswer:
    """A call that pauses the engine first waits for its open requests to end or move, or they would fail."""
    routes, path = engine.adapter.pause_routes, call.path.partition("?")[0].rstrip("/")
    pausing = next((route for route in routes if route.pause == path), None)
    is_new_pause = pausing and _reason(pausing) not in engine.pause.reasons
    if pausing and is_new_pause:
        engine.pause.set(_reason(pausing), True)
        began = time.monotonic()
        while (waited := time.monotonic() - began) < NOTICE or (is_busy() and waited < drain_timeout):
            await asyncio.sleep(IDLE_CHECK_INTERVAL)
    answer = await _send(engine, call)
    has_worked = 200 <= answer.status < 300
    if pausing and is_new_pause and not has_worked:
        engine.pause.set(_reason(pausing), False)
    for route in routes:
        if route.resume == path and has_worked and not await _is_still_paused(engine, route):
            engine.pause.set(_reason(route), False)
    return answer


def _reason(route: PauseRoute) -> str:
    return f"an operator has called {route.pause}"


async def _send(engine: EngineClient, call: EngineCall) -> EngineAnswer:
    try:
        if (call.method, call.path) == ("GET", "/metrics"):  # which may be on another port
            status, body = 200, (await engine.fetch_monitoring(call.path)).encode()
        else:
            response = await engine.send_as_is(call.method, call.path, call.body)
            status, body = response.status, response.body or b""
    except EngineError as error:
        status, body = error.status, error.body
    except CONNECTION_ERRORS as error:
        status, body = 0, f"the engine cannot be reached ({describe_error(error)})".encode()
    return EngineAnswer(call.key, status, body[:MAX_ANSWER_BYTES])


async def _is_still_paused(engine: EngineClient, route: PauseRoute) -> bool:
    if route.check:
        with suppress(EngineError, msgspec.DecodeError, *CONNECTION_ERRORS):
            return any(msgspec.json.decode(await engine.fetch(route.check), type=dict[str, bool]).values())
    return False
